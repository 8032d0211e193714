"""Choose a method for a batch of linear systems, and judge what it gives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from retape.solvers import dense
from retape.solvers.iterative import CYCLE, Method, Product, fixed_point, gmres, norm, refine

_MAX_DIRECT_UNKNOWNS = 4096  # beyond this, "auto" builds no matrix
_MAX_DIRECT_ENTRIES = 2**27  # of all the matrices of a batch
_ROUNDS = 100
_SLACK = 16  # times the rounding noise of a product, up to which a residual is only that noise
_UNEVEN = 30  # times smaller than the largest, at which an equation is solved in its own scale


@dataclasses.dataclass(frozen=True)
class Operator:
    """A batch of square matrices, and the ways to get at them."""

    product: Product
    matrix: Callable[[], Tensor]
    rebuild: Callable[[], Tensor]  # the same matrices, with other rounding errors
    precision: torch.finfo  # of the products


class Solution(NamedTuple):
    """A row for each problem: its `x`, and two norms relative to that of its `b`."""

    x: Tensor
    unsolved: Tensor  # what the method left, or zero if `x` is as accurate as was asked
    unreachable: Tensor  # what a singular matrix cannot give


def probe(like: Tensor, seed: int = 1) -> Tensor:
    """Return numbers between -1 and 1, in no pattern that a matrix would share."""
    steps = torch.arange(like.shape[-1], device=like.device, dtype=torch.int64) + 7 * seed
    return (steps.square() * seed % 10007).to(like.dtype).sin().expand_as(like)


def roundoff(product: Product, x: Tensor, image: Tensor) -> Tensor:
    """Measure the noise in `image`, the product of `x`. Under TF32 it is far above the dtype's."""
    return norm(product(0.7 * x) / 0.7 - image)


def solve(operator: Operator, b: Tensor, method: str | Method, tolerance: float | None) -> Solution:
    """Solve as accurately as a direct method can, or only to a relative residual of `tolerance`."""
    # Rows are scaled to about 1, so that no square overflows. A row that is not finite gives NaN,
    # as a GradScaler expects. `true_product` undoes the scaling, or else a coupling between rows
    # that are supposed to be independent would go unnoticed.
    peak = b.abs().amax(1, keepdim=True)
    finite = peak.isfinite()
    unit = float(peak.where(finite, 0).max().clamp(max=1)) or 1.0
    scale = (peak.where(finite, 0) / unit).clamp(operator.precision.tiny / operator.precision.eps)
    b = b.where(finite, 0) / unit / scale

    def true_product(x: Tensor) -> Tensor:
        return operator.product(x * scale) / scale

    count, size = b.shape
    fits = size <= _MAX_DIRECT_UNKNOWNS and count * size**2 <= _MAX_DIRECT_ENTRIES
    found = None
    if method != "direct" and not (method == "auto" and size <= CYCLE):
        has_fallback = method == "auto" and fits
        found = _iterated(operator, true_product, b, method, tolerance, has_fallback)
    if found is None or (has_fallback and found.unsolved.any()):
        found = _direct(operator, true_product, b)
    return found._replace(x=found.x * (scale * unit).where(finite, torch.nan))


def _direct(operator: Operator, true_product: Product, b: Tensor) -> Solution:
    matrix, eps = operator.matrix(), operator.precision.eps
    x, outside = dense.solve(matrix, b, eps, operator.rebuild)
    for _ in range(CYCLE):  # only problems that are not quite independent need a second round
        image = true_product(x)
        left = b - outside - image
        terms = b.abs() + (matrix.abs() @ x.abs()[..., None])[..., 0]
        noise = eps * b.shape[1] ** 0.5 * norm(terms).clamp(min=1)
        is_solved = norm(left) <= _SLACK * noise
        if not is_solved.all():
            is_solved = norm(left) <= _SLACK * (noise + roundoff(true_product, x, image))
        if is_solved.all() or not (norm(left) < norm(b) / 2)[~is_solved].all():
            break
        x = x + dense.solve(matrix, left.where(~is_solved, 0), eps, operator.rebuild)[0]
    return Solution(x, _relative_norm(left, b).where(~is_solved, 0), _relative_norm(outside, b))


def _iterated(
    operator: Operator,
    true_product: Product,
    b: Tensor,
    method: str | Method,
    tolerance: float | None,
    has_fallback: bool,
) -> Solution:
    product, eps = operator.product, operator.precision.eps
    aim = tolerance or eps / 4
    x, left = _iterate(product, true_product, b, method, aim, has_fallback)
    terms = b.abs() + norm(x) / b.shape[1] ** 0.5 * product(probe(b)).abs()
    weights: Tensor | float = 1.0
    # A norm says nothing of equations in far smaller units than the rest.
    if not callable(method) and (left.abs() / terms).nan_to_num(0).mean(1).max() > _SLACK * aim:
        sizes = torch.stack([product(probe(b, seed)).abs() for seed in (2, 3, 4, 5)]).amax(0)
        scales = (sizes.amax(1, keepdim=True) / sizes).nan_to_num(1, 1)
        if scales.max() > _UNEVEN:
            weights = scales
            products = (lambda v: product(v) * scales), (lambda v: true_product(v) * scales)
            x, left = _iterate(*products, b * scales, method, aim, has_fallback)
    share = _relative_norm(left, b * weights)
    # A singular system stalls at the rounding noise in `b`. Only its matrix could confirm that.
    is_solved = share <= (tolerance or (aim if has_fallback else 8 * eps))
    if tolerance is None:  # a huge `x` means a singular matrix, however small the residual
        margin = 1e-4 if has_fallback else 1
        is_solved &= eps * norm(terms * weights) <= norm(b * weights) * margin
    return Solution(x, share.clamp(min=eps).where(~is_solved, 0), torch.zeros_like(share))


def _iterate(
    product: Product,
    true_product: Product,
    b: Tensor,
    method: str | Method,
    aim: float,
    has_fallback: bool,
) -> tuple[Tensor, Tensor]:
    """Return `x` and its residual. With a fallback, stop at the cost of building the matrix."""
    goal = aim * norm(b).clamp(min=1)
    x, left = torch.zeros_like(b), b

    def by(fn: Callable[..., Tensor], target: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda residual: fn(product, residual, target)

    if method == "auto":
        # The sum of many steps has a few roundings' worth of error, which a second round removes.
        for target in (torch.maximum(goal, 16 * torch.finfo(b.dtype).eps * norm(b)), goal):
            x, left = refine(true_product, x, left, by(fixed_point, target), target, 1, 1)
    step = functools.partial(method, product) if callable(method) else by(gmres, goal)
    rounds, rate = (max(b.shape[1] // CYCLE, 3), 0.7) if has_fallback else (_ROUNDS, 0.9)
    return refine(true_product, x, left, step, goal, rounds, rate)


def _relative_norm(part: Tensor, b: Tensor) -> Tensor:
    return (norm(part) / norm(b)).where(norm(b) > 0, 0)
