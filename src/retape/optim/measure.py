"""The backward passes that turn a capture and a per-example loss into curvature sums."""

import dataclasses
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from retape._core.errors import RetapeError, RetapeWarning
from retape.layers.analysis import analyse, full_precision
from retape.layers.audit import unnoticed_by
from retape.layers.fallback import fallback_gradients
from retape.layers.hooks import hooks_of
from retape.layers.pieces import ScaleShift, parameters_of
from retape.layers.probe import Finding, probe, proven_layouts, rounding
from retape.layers.record import (
    Gradients,
    explaining_freed_graph,
    listen,
    pull_back,
    uniform,
    widened,
)
from retape.layers.recorder import Recorder
from retape.layers.selection import own_parameters
from retape.layers.uses import Binding, Layout, Use, example_gradients, make_use
from retape.optim.eigen import Spectrum
from retape.optim.form import Form
from retape.optim.statistics import Sums, block_sums, magnitude

# Enough for half precision. Where nothing overflows, as in bfloat16, a GradScaler's scale doubles
# without end, and the squares of its gradients would overflow long before they do.
LARGEST_SCALE = 2.0**24


def measure(
    recorder: Recorder,
    per_example: Tensor,
    parameters: Sequence[Tensor],
    options: Callable[[int], Mapping[str, Any]],
    layouts: dict[str, Layout | None],
    spectra: Mapping[Form, Spectrum],
    *,
    seed: int,
    scale: float,
    backward: Callable[[], object] | None,
) -> dict[Form, Sums]:
    """Return the batch's sums, and add to `layouts` those that later batches can rely on.

    Every backward pass carries `scale` on each example's loss. If given, `backward` is such a
    pass that the caller wants run anyway; it comes last, since it frees the graph.
    """
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    records, bindings, unruled, claimed, traced, accumulators, wrappers = analyse(
        recorder, per_example, trainable
    )
    batch, index = len(per_example), {id(p): i for i, p in enumerate(parameters)}
    given, scale = scale, math.copysign(min(abs(scale), LARGEST_SCALE), scale)
    calls = [binding.record for binding in bindings]
    probing = any(binding.key not in layouts for binding in bindings)
    apart = any(record.needs_graph for record in calls)
    with recorder.paused(), full_precision(trainable), explaining_freed_graph():
        plain: Gradients = {}
        signed: Gradients = {}
        known = layouts
        with unnoticed_by(wrappers):
            if probing or apart or backward is None:
                plain = pull_back(per_example, uniform(per_example, scale), calls)
            if probing:
                noise = rounding(per_example, records)
                found = probe(recorder, per_example, bindings, plain, scale, noise)
                found = [finding for finding in found if finding.judged]
                _warn_of_hooks(recorder, found, accumulators, scale)
                known = layouts | {f.binding.key: f.use.layout for f in found}
                lasting = _lasting(found, per_example, lambda p: options(index[id(p)]))
                layouts.update((f.binding.key, f.use.layout) for f in lasting)
            # Where rows cannot be assigned to examples, give each loss a random sign: the products
            # of different examples' gradients then cancel in expectation.
            if shared := [b.record for b in bindings if b.key in known and known[b.key] is None]:
                generator = torch.Generator().manual_seed(seed)
                signs = 1 - 2 * torch.randint(2, (batch,), generator=generator, device="cpu")
                signed = pull_back(per_example, signs.to(per_example) * scale, shared)
            collected = fallback_gradients(
                recorder, per_example, records, unruled, scale, squares=True
            )

        def uses_in(gradients: Gradients) -> list[Use]:
            return [_located(b, gradients, signed, known, batch) for b in bindings]

        if apart or backward is None:
            uses = uses_in(plain)
            if backward is not None:
                with torch.enable_grad():
                    backward()
        else:
            with torch.enable_grad():
                plain = listen(backward, calls)
            if scale != given:
                plain = {key: widened(grad) * (scale / given) for key, grad in plain.items()}
            uses = uses_in(plain)
        blocks = block_sums(uses, batch, index, options, spectra, scale)

    if not collected and not traced:
        return blocks
    called = {r.module for r in records if r.module is not None}
    owned = {id(p) for module in called for p in own_parameters(module).values()}

    def cause(key: int) -> str:
        if key in claimed:
            return "also used outside its layer"
        return "no layer rule" if key in owned else "no captured call of its layer"

    for form, sums in blocks.items():
        if (key := id(parameters[form.members[0]])) in traced:
            sums.note = f"{cause(key)}; {sums.note}" if sums.note else cause(key)
    for key, collector in collected.items():
        note = cause(key) + ("" if collector.replayed else "; one backward pass per example")
        sums = Sums({"diagonal": collector.result()}, {"examples": batch}, note)
        blocks[Form("diagonal", index[key])] = sums
    return blocks


def _lasting(
    findings: Sequence[Finding], per_example: Tensor, options: Callable[[Tensor], Mapping[str, Any]]
) -> list[Finding]:
    """Leave out the layouts that may be an accident of this batch, where that would matter.

    Sequences that are packed end to end look like flattened ones while their lengths are equal.
    Only "expand" without the eigenvalue correction does not ask which rows belong together.
    """
    proven = proven_layouts(per_example)

    def lasts(binding: Binding, use: Use) -> bool:
        if use.layout is None or use.rows[use.layout.dim] == len(per_example) or proven(binding):
            return True
        if isinstance(use.piece, ScaleShift) or use.piece.weight is None:
            return False
        group = options(use.piece.weight)
        return group["sharing"] == "expand" and not group["eigenvalue_correction"]

    return [f for f in findings if len(per_example) == 1 or lasts(f.binding, f.use)]


def _warn_of_hooks(
    recorder: Recorder, findings: Sequence[Finding], accumulators: Mapping[int, Node], scale: float
) -> None:
    """Blocks are measured at the layers, which a hook on a parameter comes after."""
    uses: dict[Tensor, list[Use]] = defaultdict(list)
    for finding in findings:
        for parameter in parameters_of(finding.use.piece):
            uses[parameter].append(finding.use)
    for parameter in uses:
        if (hooks := hooks_of(parameter, accumulators.get(id(parameter)))) is None:
            continue
        own = [example_gradients(use, parameter, 1) for use in uses[parameter]]
        gradient = (torch.cat(own).sum(0) / scale).to(parameter.dtype)
        hooked = hooks(gradient.clone())
        if gradient.isfinite().all() and not torch.equal(hooked, gradient):
            warnings.warn(
                f"A hook on {recorder.name_of(parameter)!r} changes its gradient, but its "
                "curvature is that of the gradients before the hook. A step mixes the entries of a "
                "block, so even those that the hook sets to zero can move. Make the change in the "
                "forward pass, as torch.nn.utils.prune does, or use SR, which follows such hooks.",
                RetapeWarning,
                stacklevel=5,
            )


def _located(
    binding: Binding,
    plain: Gradients,
    signed: Gradients,
    layouts: Mapping[str, Layout | None],
    batch: int,
) -> Use:
    if binding.key in layouts and layouts[binding.key] is None:
        return make_use(binding, signed)
    use = make_use(binding, plain)
    fits = [dim for dim, length in enumerate(use.rows) if length % batch == 0]
    # With no layout known, its gradient is zero, so any that fits will do, or it is not finite.
    layout = layouts.get(binding.key, Layout(fits[0], False, True) if fits else None)
    if layout is not None and layout.dim not in fits:
        raise RetapeError(
            f"Layer {binding.record.name!r} has rows {tuple(use.rows)}, but dimension {layout.dim} "
            f"was noted as holding its batch of {batch}. Either the optimizer's state was damaged, "
            "or the layer's rule changes the order of its rows. Build a new optimizer."
        )
    return dataclasses.replace(use, layout=layout)


def non_finite(blocks: Mapping[Form, Sums]) -> list[int]:
    """Return the parameters whose sums are not finite."""
    sizes = to_floats([magnitude(form, sums) for form, sums in blocks.items()])
    bad = [form for form, size in zip(blocks, sizes, strict=True) if not math.isfinite(size)]
    return sorted(index for form in bad for index in form.members)


def to_floats(scalars: Sequence[Tensor]) -> list[float]:
    """Read scalars with a single wait for the device."""
    if all(scalar.is_cpu for scalar in scalars):
        return [scalar.item() for scalar in scalars]
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).tolist()
