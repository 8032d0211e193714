"""Exact per-example gradients from captured calls, each parameter's in its most compact form."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from retape._core.errors import RetapeError
from retape._torch.module_calls import tensor_hooks
from retape.layers import factored
from retape.layers.analysis import Analysis, Hook, analyze, tolerance
from retape.layers.factored import ExampleGrads, norm, widened
from retape.layers.fallback import fallback_gradients, irregular_weights
from retape.layers.probe import distinct_weights, is_hooked, probe
from retape.layers.recorder import Recorder
from retape.layers.uses import part_of, uses_by_parameter


def for_each_parameter(
    recorder: Recorder,
    losses: Tensor,
    parameters: Sequence[Tensor],
    visit: Callable[[Tensor, ExampleGrads], None],
    scale: float,
    create_graph: bool = False,
) -> None:
    """Call `visit(parameter, its per-example gradients)` for each parameter that has any.

    Rules serve where each row belongs to one example, and the fallback elsewhere. Only one
    parameter's gradients are formed at a time. Backward passes are scaled by `scale`.
    """
    with analyze(recorder, losses, parameters, scale, create_graph) as analysis:
        uses = uses_by_parameter(probe(analysis, distinct_weights(analysis)))
        inexact = [
            p
            for p, own in uses.items()
            if any(use.fit != "exact" or is_hooked(recorder, use) for use in own)
        ]
        formed, looped = fallback_gradients(analysis, analysis.unbound + inexact)
        if looped and analysis.batch > 1:
            _check_sums(analysis, parameters, looped)
        formed.update(looped)
        for p in parameters:
            if p in formed:
                grads: ExampleGrads = factored.flat(formed.pop(p), 1)
            elif p in uses:
                grads = factored.combined([part_of(use, p) for use in uses.pop(p)])
            else:
                continue
            hooks = analysis.hooks_of(p, on_tensor=p not in looped)  # the loop has run those
            visit(p, grads if hooks is None else _through_hooks(recorder, p, hooks, grads))


def _through_hooks(recorder: Recorder, p: Tensor, hooks: Hook, grads: ExampleGrads) -> ExampleGrads:
    """Apply a parameter's hooks to each example's gradient, as backward would."""

    def hooked(gradient: Tensor) -> Tensor:
        given = factored.unflat(gradient, p).to(p.dtype, copy=True)
        return factored.flat(hooks(given)).to(gradient)

    total = factored.weighted_sum(grads, torch.ones(factored.batch_size(grads)))
    total = factored.flat(factored.unflat(total, p).to(p.dtype)).to(total)  # rounded as .grad is
    expected = hooked(total)
    if torch.equal(expected, total):
        return grads
    rows = torch.stack([hooked(row) for row in factored.dense(grads)])
    if norm(rows.sum(0) - expected) > tolerance([p.dtype]) * max(norm(rows), norm(expected)):
        raise _not_additive(recorder, p, "Its hook")
    return rows


@torch.no_grad()
def _check_sums(
    analysis: Analysis, parameters: Sequence[Tensor], looped: dict[Tensor, Tensor]
) -> None:
    """Gradients from separate backward passes add up only if backward is linear."""
    totals = analysis.backward(torch.ones(analysis.batch), (), list(looped))
    # A parameter's own gradient can be all rounding, like a bias's before BatchNorm. So errors are
    # measured against the gradient of the whole model, with weights that keep it from cancelling.
    trainable = [p for p in parameters if p.requires_grad]
    whole = analysis.backward(irregular_weights(analysis.batch), analysis.graph.records, trainable)
    floor = sum(norm(widened(g)) ** 2 for g in whole.values()) ** 0.5 / abs(analysis.scale)
    elsewhere = "A hook on an activation, or the backward of an autograd.Function,"
    for p, rows in looped.items():
        total = widened(totals.get(p, torch.zeros_like(p))) / analysis.scale
        if norm(rows.sum(0) - total) > analysis.tolerance * max(floor, norm(rows), norm(total)):
            raise _not_additive(analysis.recorder, p, "Its hook" if tensor_hooks(p) else elsewhere)


def _not_additive(recorder: Recorder, parameter: Tensor, cause: str) -> RetapeError:
    return RetapeError(
        f"The examples' gradients of {recorder.name_of(parameter)!r} do not add up to the gradient "
        f"of their summed loss. {cause} changes gradients in a way that is not linear, as "
        "clipping, normalizing and noise do, so the batch's gradient has no share for each "
        "example. Remove it while you read per-example gradients."
    )
