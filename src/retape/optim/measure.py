"""The backward passes that turn a capture and a per-example loss into curvature sums."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from retape._core.errors import RetapeWarning
from retape._torch.module_calls import own_parameters
from retape.layers.analysis import Analysis, analyze
from retape.layers.factored import widened
from retape.layers.fallback import fallback_gradients
from retape.layers.loss_graph import LossGraph, output_gradients
from retape.layers.probe import probe
from retape.layers.recorder import Gradients, Record, Recorder
from retape.layers.uses import Use, make_use, uses_by_parameter, whole_gradient
from retape.optim.blocks import Curvature
from retape.optim.form import Form, Sums, diagonal_form
from retape.optim.statistics import block_sums

_SIZES = (1.0, 0.5, 0.25)  # of the probe's weights
_ROOT_MEAN_SQUARE = math.sqrt(sum(size**2 for size in _SIZES) / len(_SIZES))


def measure(
    recorder: Recorder,
    losses: Tensor,
    weights: Tensor,
    parameters: Sequence[Tensor],
    options: Sequence[Mapping[str, Any]],
    curvature: Curvature,
    scale: float,
    backward: Callable[[], object] | None,
) -> dict[Form, Sums]:
    """Return the sums that a batch adds to `curvature`, with the examples' `weights`.

    Every backward pass scales each example's loss by `scale`. If given, `backward` is such a pass
    that the caller wants run anyway. It comes last, since it frees the graph.
    """
    index = {parameter: i for i, parameter in enumerate(parameters)}
    with analyze(recorder, losses, parameters, scale) as analysis:

        def last_pass(records: list[Record]) -> Gradients:
            assert backward is not None
            with torch.enable_grad(), output_gradients(records) as found:
                backward()
            excess = scale / analysis.scale
            return found if excess == 1 else {key: widened(g) / excess for key, g in found.items()}

        replayed, looped = fallback_gradients(analysis, analysis.unbound, weights)
        signs = _random_signs(len(losses), curvature.updates)
        is_fused = backward is not None and _needs_one_plain_pass(analysis)
        uses = probe(analysis, signs, last_pass if is_fused else None)
        uses = _weighted(analysis, uses, weights, signs)
        if backward is not None and not is_fused:
            last_pass([])
        _warn_of_hooks(analysis, uses)
        spectra = {e.form: e.spectrum for e in curvature.estimates if e.spectrum}
        blocks = block_sums(uses, weights, index, options, spectra)

    for p, squares in (replayed | looped).items():
        note = "one backward pass per example" if p in looped else ""
        counts = {"examples": float(weights.sum())}
        blocks[diagonal_form(index[p])] = Sums({"diagonal": squares}, counts, note)
    reasons = _why_without_rule(analysis.graph, [*analysis.traced, *analysis.unbound])
    for form, sums in blocks.items():
        sums.note = "; ".join(filter(None, (reasons.get(parameters[form.first]), sums.note)))
    return blocks


def _why_without_rule(graph: LossGraph, parameters: Sequence[Tensor]) -> dict[Tensor, str]:
    """Return a remark for the summary on each of `parameters`."""
    if not parameters:
        return {}
    modules = {record.module for record in graph.records if record.module is not None}
    reasons = dict.fromkeys(parameters, "no captured call of its layer")
    reasons.update((p, "no layer rule") for m in modules for p in own_parameters(m).values())
    reasons.update((p, "also used outside its layer") for _, p in graph.explained)
    return {p: reasons[p] for p in parameters}


def _random_signs(batch: int, seed: int) -> Tensor:
    """Return weights for the probe that differ in size between neighbours, with random signs.

    Where rows are shared, the products of different examples' gradients then cancel in expectation,
    so the probe's pass also gives an unbiased estimate. The global generator is not touched.
    """
    generator = torch.Generator().manual_seed(seed)
    draws = torch.randint(2 * len(_SIZES), (batch + 1,), generator=generator, device="cpu")
    places = (draws[0] + torch.arange(batch, device="cpu")) % len(_SIZES)
    return torch.tensor(_SIZES, device="cpu")[places] * (1 - 2 * (draws[1:] % 2))


def _needs_one_plain_pass(analysis: Analysis) -> bool:
    """Whether the probe can do without the graph after its plain pass: no rows look packed."""
    batch, records = analysis.batch, [binding.record for binding in analysis.bindings]
    if any(analysis.alternatives.values()) or any(record.needs_graph for record in records):
        return False
    return all(batch in out.shape[:-1] for record in records for out in record.differentiable)


def _weighted(analysis: Analysis, uses: list[Use], weights: Tensor, signs: Tensor) -> list[Use]:
    """Multiply each example's gradients by the root of its weight."""
    roots, uniform = weights.sqrt(), bool((weights == 1).all())
    shared = [use.binding.record for use in uses if use.fit == "shared"]
    again = {} if uniform else analysis.backward(signs * roots, shared)

    def weighted(use: Use) -> Use:
        if use.fit != "shared":
            factors = roots.to(use.grad).view(-1, *[1] * len(use.rows))
            return use if uniform else replace(use, grad=use.grad * factors)
        grad = use.grad if uniform else make_use(use.binding, again).grad[None] / analysis.scale
        return replace(use, grad=grad / _ROOT_MEAN_SQUARE)

    return list(map(weighted, uses))


def _warn_of_hooks(analysis: Analysis, uses: Sequence[Use]) -> None:
    """Blocks are measured at the layers' outputs, so they miss what a parameter's hook does."""
    for parameter, own in uses_by_parameter(uses).items():
        hooks = analysis.hooks_of(parameter)
        if hooks is None:
            continue
        gradient = whole_gradient(own, parameter).to(parameter.dtype)
        if gradient.isfinite().all() and not torch.equal(hooks(gradient.clone()), gradient):
            warnings.warn(
                f"A hook on {analysis.recorder.name_of(parameter)!r} changes its gradient, but its "
                "curvature is that of the gradients before the hook. A step mixes the entries of a "
                "block, so even those that the hook sets to zero can move. Make the change in the "
                "forward pass, as torch.nn.utils.prune does, or use SR, which follows such hooks.",
                RetapeWarning,
                stacklevel=5,
            )
