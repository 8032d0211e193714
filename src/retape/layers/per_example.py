"""Exact per-example gradients from captured calls, each parameter's in its most compact form."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from retape._core.errors import RetapeError
from retape._torch import module_calls
from retape.layers import shares
from retape.layers.analysis import Analysis, Hook, analysed, tolerance
from retape.layers.fallback import fallback_gradients, irregular_weights
from retape.layers.probe import distinct_weights, is_hooked, probe
from retape.layers.record import widened
from retape.layers.recorder import Recorder
from retape.layers.shares import Share
from retape.layers.uses import part_of, uses_by_parameter

T = TypeVar("T")


def map_shares(
    recorder: Recorder,
    per_example: Tensor,
    parameters: Sequence[Tensor],
    function: Callable[[Tensor, Share], T],
    scale: float = 1.0,
    create_graph: bool = False,
) -> dict[int, T]:
    """Return `function(parameter, its per-example gradients)` by id, for those that have any.

    Rules serve where each row belongs to one example, and the fallback elsewhere. Only one
    parameter's gradients are formed at a time. Backward passes carry `scale`.
    """
    with analysed(recorder, per_example, parameters, scale, create_graph) as analysis:
        uses = uses_by_parameter(probe(analysis, distinct_weights(analysis)))
        mixed = [
            p
            for p, own in uses.items()
            if any(use.fit != "exact" or is_hooked(recorder, use) for use in own)
        ]
        collected = fallback_gradients(analysis, analysis.unruled + mixed)
        looped = {key: c.result() for key, c in collected.items() if not c.replayed}
        _check_sums(analysis, parameters, looped)

        results = {}
        for p in parameters:
            if id(p) in collected:
                share: Share = shares.flat(collected.pop(id(p)).result(), 1)
            elif p in uses:
                share = shares.combined([part_of(use, p) for use in uses.pop(p)])
            else:
                continue
            hooks = analysis.hooks_of(p, on_tensor=id(p) not in looped)
            if hooks:
                share = _through_hooks(recorder, p, hooks, share)
            results[id(p)] = function(p, share)
        return results


def _through_hooks(recorder: Recorder, parameter: Tensor, hooks: Hook, share: Share) -> Share:
    """Apply the parameter's hooks to each example's gradient, as backward would."""

    def hooked(gradient: Tensor) -> Tensor:
        given = shares.shaped(gradient, parameter).to(parameter.dtype, copy=True)
        return shares.flat(hooks(given)).to(gradient)

    total = shares.weighted_sum(share, torch.ones(shares.examples(share)))
    total = shares.flat(shares.shaped(total, parameter).to(parameter.dtype)).to(total)
    expected = hooked(total)
    if torch.equal(expected, total):
        return share
    rows = torch.stack([hooked(row) for row in shares.dense(share)])
    size = torch.maximum(torch.linalg.vector_norm(rows), torch.linalg.vector_norm(expected))
    if torch.linalg.vector_norm(rows.sum(0) - expected) > tolerance([parameter.dtype]) * size:
        raise _not_additive(recorder, parameter, own=True)
    return rows


@torch.no_grad()
def _check_sums(
    analysis: Analysis, parameters: Sequence[Tensor], gradients: dict[int, Tensor]
) -> None:
    """Gradients from separate backward passes add up only if backward is linear."""
    batch, scale, records = analysis.batch, analysis.scale, analysis.graph.records
    if not gradients or batch == 1:
        return
    chosen = [p for p in parameters if id(p) in gradients]
    totals = analysis.pull(torch.ones(batch), (), chosen)
    # A parameter's own gradient can be all rounding, like a bias's before BatchNorm. So errors are
    # measured against the gradient of the whole model, with weights that keep it from cancelling.
    whole = analysis.pull(irregular_weights(batch), records, parameters)
    floor = sum(float(torch.linalg.vector_norm(widened(g))) ** 2 for g in whole.values()) ** 0.5
    for p in chosen:
        total, rows = widened(totals.get(id(p), torch.zeros_like(p))) / scale, gradients[id(p)]
        size = max(floor / abs(scale), *(float(torch.linalg.vector_norm(t)) for t in (rows, total)))
        if torch.linalg.vector_norm(rows.sum(0) - total) > analysis.noise * size:
            raise _not_additive(analysis.recorder, p, own=module_calls.has_gradient_hooks(p))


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
