"""The maths of curvature blocks: running averages, damped inverses and preconditioning."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from retape._core.errors import RetapeError
from retape.optim.gram import diagonal, unpack
from retape.optim.statistics import NONE, Form, Sums

_RETRIES = 12


@dataclass(frozen=True)
class Estimate:
    """A block's running average, and the inverses that were last computed from it."""

    form: Form
    factors: dict[str, Tensor]  # "input" and "output", or "diagonal"
    note: str
    mass: float = 1.0  # total weight of the batches so far; dividing by it removes start-up bias
    inverses: dict[str, Tensor] = field(default_factory=dict)
    damping: float = 0.0  # what the inverses were asked to include
    age: int = 0  # steps that have used the inverses
    stale: bool = True  # whether the factors have changed since then


def normalize(pending: Mapping[Form, Sums], examples: int) -> list[Estimate]:
    """Divide sums by their counts. Where batches disagree on a form, the most general one wins."""
    estimates: list[Estimate] = []
    taken: set[int] = set()
    forms_of: dict[int, list[Form]] = {}
    for form in pending:
        for index in form.members:
            forms_of.setdefault(index, []).append(form)
    for form in sorted(pending):  # "diagonal" sorts first
        if not taken.isdisjoint(form.members):
            continue
        taken.update(form.members)
        # A batch that skipped the layer counts, with a gradient of zero. One under a rival form
        # is not represented in these sums, and must not.
        rivals = [rival for rival in forms_of[form.members[0]] if rival != form]
        count = examples - sum(pending[rival].counts["examples"] for rival in rivals)
        sums = pending[form]
        if form.kind == "diagonal":
            factors = {"diagonal": sums.tensors["diagonal"] / count}
        else:
            (a, g), *others = (_pair(sums, *side, count) for side in form.sides())
            for other_a, other_g in others:
                a, g = _nearest_product(a, g, other_g, other_a)
            factors = {"input": a, "output": g}
        estimates.append(Estimate(form, factors, sums.note))
    return estimates


def _pair(sums: Sums, prefix: str, form: Form, examples: int) -> tuple[Tensor, Tensor]:
    a, g = sums.tensors[prefix + "input"], sums.tensors[prefix + "output"]
    rows = max(sums.counts[prefix + "rows"], 1)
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


def average(old: Estimate | None, new: Estimate, decay: float) -> Estimate:
    """Fold `new` into the running average. No tensor of `old` is written to."""
    if old is None or old.form != new.form:
        return new
    mass = decay * old.mass + 1
    factors = {
        name: factor.lerp_(old.factors[name].to(factor), 1 - 1 / mass)
        for name, factor in new.factors.items()
    }
    return Estimate(new.form, factors, new.note, mass, old.inverses, old.damping, old.age)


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


def precondition(
    form: Form, inverses: Mapping[str, Tensor], gradients: Sequence[Tensor]
) -> list[Tensor]:
    """Multiply the gradients of `form.members` by the inverse of the block."""
    if form.kind == "diagonal":
        return [gradients[0] * inverses["diagonal"].to(gradients[0].device)]
    a, g = (inverses[name].to(gradients[0].device) for name in ("input", "output"))
    columns = [gradient.to(a.dtype) for gradient in gradients]
    if form.transposed:
        columns[0] = columns[0].reshape(-1, g.shape[1]).T
    columns = [column.reshape(*g.shape[:2], -1) for column in columns]
    matrix = torch.cat(columns, 2) if len(columns) > 1 else columns[0]
    matrix = g @ matrix if g.dim() == 3 else g[:, :, None] * matrix
    matrix = matrix @ a if a.dim() == 3 else matrix * a[:, None, :]
    parts = list(matrix.split([column.shape[2] for column in columns], 2))
    if form.transposed and form.weight != NONE:
        parts[0] = parts[0].mT
    return [part.reshape(gradient.shape) for part, gradient in zip(parts, gradients, strict=True)]
