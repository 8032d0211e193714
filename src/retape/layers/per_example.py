"""Exact per-example gradients from captured calls, each parameter's in its most compact form."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from retape._core.errors import RetapeError
from retape._torch import module_calls
from retape.layers import shares
from retape.layers.analysis import analyse, full_precision
from retape.layers.audit import unnoticed_by
from retape.layers.fallback import fallback_gradients
from retape.layers.hooks import Hook, hooks_of
from retape.layers.pieces import Lookup, parameters_of
from retape.layers.probe import probe, probe_weights, rounding, tolerance
from retape.layers.record import Record, explaining_freed_graph, pull_back, uniform, widened
from retape.layers.recorder import Recorder
from retape.layers.shares import Share
from retape.layers.traced import consumers_in, spread_lookup
from retape.layers.uses import Use, part_of

T = TypeVar("T")


def map_shares(
    recorder: Recorder,
    per_example: Tensor,
    parameters: Sequence[Tensor],
    function: Callable[[Tensor, Share], T],
    scale: float = 1.0,
) -> dict[int, T]:
    """Return `function(parameter, its per-example gradients)` by id, for those that have any.

    Rules serve where each row provably belongs to one example, and the fallback elsewhere. Only one
    parameter's gradients are formed at a time. Backward passes carry `scale`.
    """
    records, bindings, unruled, *_, accumulators, wrappers = analyse(
        recorder, per_example, parameters
    )
    batch, noise = len(per_example), rounding(per_example, records)
    with (
        recorder.paused(),
        full_precision(parameters),
        explaining_freed_graph(),
        unnoticed_by(wrappers),
    ):
        tables = [b for b in bindings if isinstance(b.piece, Lookup) and b.record.stock]
        consumers = consumers_in(per_example) if tables else {}
        spares = {binding.key: spread_lookup(consumers, binding, batch) for binding in tables}
        calls = [b.record for group in (bindings, *spares.values()) for b in group]
        plain = pull_back(per_example, uniform(per_example, scale), calls)

        uses: dict[int, list[Use]] = defaultdict(list)
        rest = {id(parameter): parameter for parameter in unruled}
        for found in probe(recorder, per_example, bindings, plain, scale, noise, spares):
            use, owners = found.use, parameters_of(found.use.piece)
            if use.layout is not None and use.layout.exact and not found.hooked:
                for parameter in owners:
                    uses[id(parameter)].append(use)
            elif found.judged or found.hooked or use.grad.any():
                rest.update((id(parameter), parameter) for parameter in owners)
        collected = fallback_gradients(
            recorder, per_example, records, list(rest.values()), scale, squares=False
        )
        looped = {key: c.result() for key, c in collected.items() if not c.replayed}
        _check_sums(recorder, per_example, records, parameters, looped, scale)

        results = {}
        for p in parameters:
            if (key := id(p)) in collected:
                share: Share = shares.flat(collected.pop(key).result(), 1)
            elif key in uses:
                share = shares.combined([part_of(use, p, batch) for use in uses.pop(key)])
                share = share if scale == 1 else shares.scaled(share, 1 / scale)
            else:
                continue
            if hooks := hooks_of(p, accumulators.get(key), on_tensor=key not in looped):
                share = _through_hooks(recorder, p, hooks, share)
            results[key] = function(p, share)
        return results


def _through_hooks(recorder: Recorder, parameter: Tensor, hooks: Hook, share: Share) -> Share:
    """Apply the parameter's hooks to each example's gradient, as backward would."""

    def hooked(gradient: Tensor) -> Tensor:
        given = shares.shaped(gradient, parameter).to(parameter.dtype, copy=True)
        return shares.flat(hooks(given)).to(gradient)

    total = shares.weighted_sum(share, torch.ones(shares.examples(share)))
    total = shares.flat(shares.shaped(total, parameter).to(parameter.dtype)).to(total)
    if torch.equal(expected := hooked(total), total):
        return share
    rows = torch.stack([hooked(row) for row in shares.dense(share)])
    size = torch.maximum(torch.linalg.vector_norm(rows), torch.linalg.vector_norm(expected))
    if torch.linalg.vector_norm(rows.sum(0) - expected) > tolerance([parameter.dtype]) * size:
        raise _not_additive(recorder, parameter, own=True)
    return rows


def _check_sums(
    recorder: Recorder,
    per_example: Tensor,
    records: Sequence[Record],
    parameters: Sequence[Tensor],
    gradients: dict[int, Tensor],
    scale: float,
) -> None:
    """Gradients from separate backward passes add up only if backward is linear."""
    if not gradients or len(per_example) == 1:
        return
    chosen = [p for p in parameters if id(p) in gradients]
    totals = pull_back(per_example, uniform(per_example, scale), (), chosen)
    # A parameter's own gradient can be all rounding, like a bias's before BatchNorm. So errors are
    # measured against the gradient of the whole model, with weights that keep it from cancelling.
    whole = pull_back(per_example, probe_weights(per_example) * scale, records, parameters)
    floor = sum(float(torch.linalg.vector_norm(widened(g))) ** 2 for g in whole.values()) ** 0.5
    noise = tolerance(module_calls.output_dtypes(consumers_in(per_example)))
    for p in chosen:
        total, rows = widened(totals.get(id(p), torch.zeros_like(p))) / scale, gradients[id(p)]
        size = max(floor / abs(scale), *(float(torch.linalg.vector_norm(t)) for t in (rows, total)))
        if torch.linalg.vector_norm(rows.sum(0) - total) > noise * size:
            raise _not_additive(recorder, p, own=module_calls.has_gradient_hooks(p))


def _not_additive(recorder: Recorder, parameter: Tensor, own: bool) -> RetapeError:
    cause = (
        "Its hook" if own else "A hook on an activation, or the backward of an autograd.Function,"
    )
    return RetapeError(
        f"The examples' gradients of {recorder.name_of(parameter)!r} do not add up to the gradient "
        f"of their summed loss. {cause} changes gradients in a way that is not linear, as "
        "clipping, normalizing and noise do, so the batch's gradient has no share for each "
        "example. Remove it while you read per-example gradients."
    )
