"""The maths of curvature blocks: running averages, damped inverses and eigenbases.

A Kronecker block's eigenvalues are the products of its factors'. The eigenvalue correction (EKFAC;
George et al., arXiv 1806.03884) replaces them by the second moments of the per-example gradients in
that basis, which are the best diagonal there is for it.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from msgspec import Meta, Struct, field
from msgspec.structs import replace
from torch import Tensor

from retape._core.errors import RetapeError
from retape.optim.form import NONE, Form, Spectrum, Sums, as_matrix, from_matrix
from retape.optim.gram import diagonal, unpack
from retape.optim.options import Count, NotNegative

_RETRIES = 12
_LEAST_COUNT = 1e-30  # sums under a smaller weight have underflowed


class Estimate(Struct, frozen=True, forbid_unknown_fields=True):
    """A block's running average, and the inverses or the spectrum that steps use."""

    form: Form
    factors: dict[str, Tensor]  # "input" and "output", or "diagonal"
    note: str
    # The total weight of the steps so far. Dividing by it removes start-up bias.
    mass: Annotated[float, Meta(ge=1, le=sys.float_info.max)]
    inverses: dict[str, Tensor]
    damping: NotNegative  # what the inverses were asked to include
    age: Count  # steps that have used the inverses
    stale: bool  # whether the factors have changed since then
    spectrum: dict[str, Tensor]  # under the eigenvalue correction
    spectrum_mass: NotNegative  # of its moments; 0 while they are the factors' own eigenvalues


class Curvature(Struct, frozen=True):
    """All that K-FAC knows: running averages, and the sums of the batches since the last step."""

    estimates: list[Estimate] = field(default_factory=list)
    pending: dict[Form, Sums] = field(default_factory=dict)
    examples: float = 0.0  # the total weight of `pending`
    unit: float = 0.0  # its largest weight, which counts as 1, so that no weights are out of range
    updates: int = 0

    def with_batch(self, blocks: dict[Form, Sums], examples: float, unit: float) -> "Curvature":
        """Count one more batch, whose weights are in `unit`. `blocks` may be written to."""
        largest = max(unit, self.unit)
        pending = {form: sums.times(self.unit / largest) for form, sums in self.pending.items()}
        for form, sums in blocks.items():
            sums = sums.times(unit / largest)
            if form in pending:
                sums.add_(pending[form])
            pending[form] = sums
        total = self.examples * (self.unit / largest) + examples * (unit / largest)
        return Curvature(self.estimates, pending, total, largest, self.updates + 1)

    def averaged(self, options: Sequence[Mapping[str, Any]]) -> list[Estimate]:
        """Return the estimates with `pending` folded in, changing nothing."""
        known = {estimate.form: estimate for estimate in self.estimates}
        fresh = [
            _average(known.get(new.form), new, float(options[new.form.first]["decay"]))
            for new in _normalize(self.pending, self.examples)
        ]
        renewed = {index for estimate in fresh for index in estimate.form.members}
        return [old for old in self.estimates if renewed.isdisjoint(old.form.members)] + fresh


def _normalize(pending: Mapping[Form, Sums], examples: float) -> list[Estimate]:
    """Divide sums by their counts. Where batches disagree on a form, the most general one wins."""
    forms_of: dict[int, list[Form]] = defaultdict(list)
    for form in pending:
        for index in form.members:
            forms_of[index].append(form)
    estimates: list[Estimate] = []
    taken: set[int] = set()
    for form in sorted(pending):  # "diagonal" sorts first
        if not taken.isdisjoint(form.members):
            continue
        taken.update(form.members)
        sums = pending[form]
        # A batch that skipped the layer counts, with a gradient of zero. One that gave the layer
        # another form is not in these sums, so it must not count.
        others = [pending[other] for other in forms_of[form.first] if other != form]
        count = examples - sum(other.counts["examples"] for other in others)
        count = max(count, sums.counts["examples"], _LEAST_COUNT)
        if form.kind == "diagonal":
            factors = {"diagonal": sums.tensors["diagonal"] / count}
        else:
            a, g = _factors(sums, "", form, count)
            if form.two_sided:
                other_a, other_g = _factors(sums, *form.sides()[1], count)
                a, g = _nearest_product(a, g, other_g, other_a)
            factors = {"input": a, "output": g}
        measured = {"moments": sums.tensors["moments"] / count} if "moments" in sums.tensors else {}
        estimates.append(Estimate(form, factors, sums.note, 1.0, {}, 0.0, 0, True, measured, 0.0))
    return estimates


def _factors(sums: Sums, prefix: str, form: Form, examples: float) -> tuple[Tensor, Tensor]:
    a, g = sums.tensors[prefix + "input"], sums.tensors[prefix + "output"]
    rows = max(sums.counts[prefix + "rows"], _LEAST_COUNT)
    return (
        unpack(a, form.inputs, form.bias != NONE, rows) if form.dense_input else a / rows,
        unpack(g, form.outputs, False, examples) if form.dense_output else g / examples,
    )


def _nearest_product(a: Tensor, g: Tensor, b: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """Return the one Kronecker product with the same partial traces as `g (x) a + h (x) b`.

    Adding the factors instead would pair one use's activations with the other's, at a scale
    that has nothing to do with the gradients.
    """
    ta, tg, tb, th = (diagonal(factor).sum() for factor in (a, g, b, h))
    total = (tg + th).clamp_min(torch.finfo(a.dtype).tiny)
    right = (tg / total) * a + (th / total) * b
    trace = diagonal(right).sum().clamp_min(torch.finfo(a.dtype).tiny)
    return right, (ta / trace) * g + (tb / trace) * h


def _average(old: Estimate | None, new: Estimate, decay: float) -> Estimate:
    """Fold `new` into the running average. No tensor of `old` is written to."""
    if old is None or old.form != new.form:
        return new
    mass = decay * old.mass + 1
    kept = dict.fromkeys(new.factors, 1 - 1 / mass)
    if new.form.kind == "kronecker":
        # A step in which no gradient reached the layer has an input factor of zero. Leave it out.
        before, now = (bool(diagonal(e.factors["output"]).any()) for e in (old, new))
        kept["input"] = kept["input"] if before == now else float(before)
    factors = {
        name: x.lerp_(old.factors[name].to(x), kept[name]) for name, x in new.factors.items()
    }
    merged = replace(old, factors=factors, note=new.note, mass=mass, stale=True)
    if not new.spectrum:
        return merged
    mass, moments = decay * old.spectrum_mass + 1, new.spectrum["moments"]
    moments.lerp_(old.spectrum["moments"].to(moments), 1 - 1 / mass)
    return replace(merged, spectrum=old.spectrum | {"moments": moments}, spectrum_mass=mass)


def before_step(estimate: Estimate, group: Mapping[str, Any]) -> Estimate:
    """Return the estimate with what a step needs: a spectrum, or recent enough inverses."""
    damping = float(group["damping"])
    renewed = replace(estimate, age=1, stale=False, spectrum={}, spectrum_mass=0.0)
    if group["eigenvalue_correction"] and estimate.form.kind == "kronecker":
        if not estimate.spectrum:
            return replace(renewed, inverses={}, damping=0.0, spectrum=decompose(estimate.factors))
    elif damping != estimate.damping or _is_due(estimate, group):
        return replace(renewed, inverses=invert(estimate.factors, damping), damping=damping)
    return replace(estimate, age=estimate.age + 1)


def after_step(estimate: Estimate, group: Mapping[str, Any]) -> Estimate:
    """Renew an eigenbasis if that is due, and carry the moments over to it.

    It comes after the step, so that a batch's moments are used in the basis they were measured in.
    """
    if not estimate.spectrum or not _is_due(estimate, group):
        return estimate
    old, new = estimate.spectrum, decompose(estimate.factors)
    moments = old["moments"].to(new["moments"])
    if "output" in new:
        moments = (new["output"].mT @ old["output"].to(moments)).square() @ moments
    if "input" in new:
        moments = moments @ (old["input"].to(moments).mT @ new["input"]).square()
    return replace(estimate, spectrum=new | {"moments": moments}, age=0, stale=False)


def _is_due(estimate: Estimate, group: Mapping[str, Any]) -> bool:
    return estimate.stale and estimate.age >= int(group["invert_every"])


def invert(factors: Mapping[str, Tensor], damping: float) -> dict[str, Tensor]:
    """Invert a block, with the factored damping of Martens and Grosse (section 6.3).

    `(A + pi sqrt(damping)) (x) (G + sqrt(damping) / pi)`, where pi^2 is the ratio of the factors'
    mean eigenvalues, does not depend on how a scale is split between A and G.
    """
    if "diagonal" in factors:
        return {"diagonal": 1 / (factors["diagonal"] + damping)}
    a, g = factors["input"], factors["output"]
    mean_a, mean_g = (diagonal(factor).mean(1) for factor in (a, g))
    # If either factor vanishes, the whole block does, and only the damping is left.
    alive = torch.minimum(mean_a, mean_g) > torch.finfo(a.dtype).tiny
    pi = torch.where(alive, mean_a.sqrt() / mean_g.sqrt(), 1.0)
    root = math.sqrt(damping)
    return {
        "input": _damped_inverse(a, alive, root * pi),
        "output": _damped_inverse(g, alive, root / pi),
    }


def _damped_inverse(factor: Tensor, alive: Tensor, shift: Tensor) -> Tensor:
    if factor.dim() == 2:
        return 1 / (factor * alive[:, None] + shift[:, None])
    floor = torch.finfo(factor.dtype).eps * diagonal(factor).amax(1)
    for _ in range(_RETRIES):
        damped = factor * alive[:, None, None]
        diagonal(damped).add_(shift[:, None])
        root, failed = torch.linalg.cholesky_ex(damped)
        if not failed.any():
            return torch.cholesky_inverse(root).contiguous()
        # Rounding has left an eigenvalue below minus the damping.
        shift = torch.where(failed != 0, 10 * torch.maximum(shift, floor), shift)
    raise RetapeError(
        "A Kronecker factor is not positive definite, even with far more damping, so it cannot "
        "have come from gradients. The optimizer's state is damaged; load an earlier state_dict."
    )


def decompose(factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the spectrum of a block. A diagonal block is its own."""
    if "diagonal" in factors:
        return {"moments": factors["diagonal"]}
    spectrum, values = {}, dict(factors)
    for name, factor in factors.items():
        if factor.dim() == 3:
            values[name], spectrum[name] = _eigh(factor)
    return spectrum | {"moments": values["output"][:, :, None] * values["input"][:, None, :]}


def _eigh(factor: Tensor) -> tuple[Tensor, Tensor]:
    """Decompose a factor, and keep each feature that was always zero on its own axis.

    Such features get distinct negative eigenvalues meanwhile, so that they mix with no others.
    """
    wide = factor.to(torch.float64, copy=True)
    sizes = diagonal(wide)
    dead, largest = sizes == 0, sizes.amax(1, keepdim=True)
    negative = torch.linspace(-2, -1, wide.shape[1]).to(wide) * largest.where(largest > 0, 1)
    sizes.copy_(negative.where(dead, sizes))
    values, vectors = torch.linalg.eigh(wide)
    vectors = vectors.round().where(dead[:, :, None], vectors)
    return values.clamp_min(0).to(factor.dtype), vectors.to(factor.dtype).contiguous()


def in_eigenbasis(
    form: Form, spectrum: Spectrum, values: Tensor, vectors: Sequence[Tensor]
) -> list[Tensor]:
    """Multiply `vectors` by the matrix with the spectrum's eigenvectors and these `values`."""
    values = values.to(vectors[0].device)
    if form.kind == "diagonal":
        return [vectors[0] * values]
    matrix = as_matrix(form, vectors, values.dtype)
    a, g = (spectrum[k].to(values) if k in spectrum else None for k in ("input", "output"))
    matrix = matrix if g is None else g.mT @ matrix
    matrix = matrix * values if a is None else ((matrix @ a) * values) @ a.mT
    return from_matrix(form, matrix if g is None else g @ matrix, vectors)


def precondition(estimate: Estimate, gradients: Sequence[Tensor], damping: float) -> list[Tensor]:
    """Multiply the gradients of the block's members by the inverse of the damped block."""
    spectrum = estimate.spectrum
    if spectrum:
        return in_eigenbasis(
            estimate.form, spectrum, 1 / (spectrum["moments"] + damping), gradients
        )
    return _product(estimate.form, estimate.inverses, gradients)


def multiply(estimate: Estimate, vectors: Sequence[Tensor]) -> list[Tensor]:
    """Multiply a tensor for each of the block's members by the undamped block."""
    if estimate.spectrum:
        return in_eigenbasis(
            estimate.form, estimate.spectrum, estimate.spectrum["moments"], vectors
        )
    return _product(estimate.form, estimate.factors, vectors)


def _product(form: Form, factors: Mapping[str, Tensor], vectors: Sequence[Tensor]) -> list[Tensor]:
    if form.kind == "diagonal":
        return [vectors[0] * factors["diagonal"].to(vectors[0].device)]
    a, g = (factors[name].to(vectors[0].device) for name in ("input", "output"))
    matrix = as_matrix(form, vectors, a.dtype)
    matrix = g @ matrix if g.dim() == 3 else g[:, :, None] * matrix
    return from_matrix(form, matrix @ a if a.dim() == 3 else matrix * a[:, None, :], vectors)
