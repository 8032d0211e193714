"""The backward passes that turn a capture and a per-example loss into curvature sums."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from retape._core.errors import RetapeWarning
from retape.layers.analysis import Analysis, analysed
from retape.layers.fallback import fallback_gradients
from retape.layers.probe import probe
from retape.layers.record import Gradients, Record, listening, widened
from retape.layers.recorder import Recorder
from retape.layers.selection import own_parameters
from retape.layers.uses import Use, make_use, uses_by_parameter, whole_gradient
from retape.optim.eigen import Spectrum
from retape.optim.form import Form, diagonal_form
from retape.optim.statistics import Sums, block_sums

_SIZES = (1.0, 0.5, 0.25)  # of the probe's weights
_ROOT_MEAN_SQUARE = math.sqrt(sum(size**2 for size in _SIZES) / len(_SIZES))


def measure(
    recorder: Recorder,
    per_example: Tensor,
    weights: Tensor,
    parameters: Sequence[Tensor],
    options: Sequence[Mapping[str, Any]],
    spectra: Mapping[Form, Spectrum],
    *,
    seed: int,
    scale: float,
    backward: Callable[[], object] | None,
) -> dict[Form, Sums]:
    """Return the batch's sums, with the examples' `weights`.

    Every backward pass carries `scale` on each example's loss. If given, `backward` is such a
    pass that the caller wants run anyway; it comes last, since it frees the graph.
    """
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    index = {id(parameter): i for i, parameter in enumerate(parameters)}
    with analysed(recorder, per_example, trainable, scale) as analysis:

        def last_pass(records: list[Record]) -> Gradients:
            assert backward is not None
            with torch.enable_grad(), listening(records) as heard:
                backward()
            excess = scale / analysis.scale
            return heard if excess == 1 else {key: widened(g) / excess for key, g in heard.items()}

        collected = fallback_gradients(analysis, analysis.unruled, weights)
        signs = _random_signs(len(per_example), seed)
        overheard = backward is not None and _needs_one_plain_pass(analysis)
        uses = probe(analysis, signs, last_pass if overheard else None)
        uses = _weighted(analysis, uses, weights, signs)
        if backward is not None and not overheard:
            last_pass([])
        _warn_of_hooks(analysis, uses)
        blocks = block_sums(uses, weights, index, options, spectra)

    if not collected and not analysis.traced:
        return blocks
    called = {r.module for r in analysis.graph.records if r.module is not None}
    owned = {id(p) for module in called for p in own_parameters(module).values()}
    claimed = {key for _, key in analysis.graph.explained}

    def cause(key: int) -> str:
        if key in claimed:
            return "also used outside its layer"
        return "no layer rule" if key in owned else "no captured call of its layer"

    for form, sums in blocks.items():
        key = id(parameters[form.members[0]])
        if key in analysis.traced:
            sums.note = f"{cause(key)}; {sums.note}" if sums.note else cause(key)
    for key, collector in collected.items():
        note = cause(key) + ("" if collector.replayed else "; one backward pass per example")
        sums = Sums({"diagonal": collector.result()}, {"examples": float(weights.sum())}, note)
        blocks[diagonal_form(index[key])] = sums
    return blocks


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
    if any(analysis.spares.values()) or any(record.needs_graph for record in records):
        return False
    return all(batch in out.shape[:-1] for record in records for out in record.differentiable)


def _weighted(analysis: Analysis, uses: list[Use], weights: Tensor, signs: Tensor) -> list[Use]:
    """Multiply each example's gradients by the root of its weight."""
    roots, uniform = weights.sqrt(), bool((weights == 1).all())
    shared = [use.binding.record for use in uses if use.fit == "shared"]
    again = {} if uniform else analysis.pull(signs * roots, shared)

    def weighted(use: Use) -> Use:
        if use.fit != "shared":
            factors = roots.to(use.grad).view(-1, *[1] * len(use.rows))
            return use if uniform else replace(use, grad=use.grad * factors)
        grad = use.grad if uniform else make_use(use.binding, again).grad[None] / analysis.scale
        return replace(use, grad=grad / _ROOT_MEAN_SQUARE)

    return list(map(weighted, uses))


def _warn_of_hooks(analysis: Analysis, uses: Sequence[Use]) -> None:
    """Blocks are measured at the layers, which a hook on a parameter comes after."""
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
