"""Solve batches of linear systems that are known only by their product with a vector.

Vectors are `(batch, n)` tensors, and `product` maps each row by that row's own matrix. A method
only proposes a correction; `solve` measures the true residual, so no method has to be trusted.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from retape._core.errors import UsageError

Product = Callable[[Tensor], Tensor]
Method = Callable[[Product, Tensor], Tensor]

_ALWAYS_DIRECT = 32  # unknowns: building the matrix takes no more products than one GMRES cycle
_AT_MOST_DIRECT = 2048  # unknowns: beyond this the matrix is too large even as a last resort
_CYCLE = 32  # vectors that GMRES keeps before it restarts
_ROUNDS = 50
_STRIDE = 4  # fixed-point steps between two looks at the residual
_SLOWEST_RATE = 0.9  # at which they go on: about 100 steps for five digits
_PROBES = 4  # products that measure the sizes of the equations
_UNEVEN = 30  # times smaller than the largest, at which an equation is solved in its own scale
_PROGRESS = 0.95  # a round must shrink the residual below this share for another to follow


def solve(
    product: Product, b: Tensor, method: str | Method, goal: float, floor: float
) -> tuple[Tensor, Tensor]:
    """Return `x`, and for each row the norm of `b - product(x)` relative to that of `b`.

    A row whose norm is below `floor` would underflow in `product`, and counts as that large.

    A norm says nothing of equations in far smaller units than the rest. If an equation is off by
    much of its own size, the sizes are measured, and the system is solved again in those units.
    """
    x, error, residual = _refine(product, b, method, goal, floor)
    reach = x.abs().mean(1, keepdim=True) * product(_probe(b, 1)).abs()
    if not (residual.abs() > goal**0.5 * (b.abs() + reach)).any():
        return x, error
    sizes = torch.stack([product(_probe(b, k + 2)).abs() for k in range(_PROBES)]).amax(0)
    weights = (sizes.amax(1, keepdim=True) / sizes).nan_to_num(1, 1)
    if weights.max() < _UNEVEN:
        return x, error
    return _refine(lambda v: product(v) * weights, b * weights, method, goal, floor)[:2]


def _probe(like: Tensor, seed: int) -> Tensor:
    """Return rows of numbers between -1 and 1, in no pattern that a matrix would share."""
    steps = torch.arange(1, like.shape[1] + 1, device=like.device, dtype=like.dtype)
    return steps.square().mul(seed).sin().expand_as(like)


def _refine(
    product: Product, b: Tensor, method: str | Method, goal: float, floor: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Like `solve`, in the units given. Also return the residual."""
    # Methods get rows of norm 1. The residual is measured with the rows in their true proportions,
    # or rows that are not independent after all would go unnoticed.
    peak = b.abs().amax(1, keepdim=True)
    finite = peak.isfinite()
    unit = float(peak.where(finite, 0).max().clamp(max=1)) or 1.0
    b, peak = b.where(finite, 0) / unit, (peak.where(finite, 0) / unit).clamp(min=floor)
    scale = peak * _norm(b / peak).clamp(min=1)
    b = b / scale
    direct, gmres = _Direct(), functools.partial(_gmres, goal=goal)
    iterate = functools.partial(_iterate, goal=goal)
    methods: list[Method]
    if callable(method):
        methods = [method]
    elif method != "auto":
        methods = [direct] if method == "direct" else [gmres]
    elif b.shape[1] <= _ALWAYS_DIRECT:
        methods = [direct]
    else:
        methods = [iterate, gmres]
        methods += [direct] if b.shape[1] <= _AT_MOST_DIRECT else []

    def measure(x: Tensor) -> tuple[Tensor, Tensor]:
        residual = b - product(x * scale) / scale
        return residual, _norm(residual)

    x, residual, error = torch.zeros_like(b), b, _norm(b)
    for correction in methods:
        for _ in range(_ROUNDS):
            if not (pending := error > goal).any():
                break
            step = correction(product, residual * pending)
            if not isinstance(step, Tensor) or step.shape != b.shape:
                raise UsageError(
                    f"linear_solve must return a tensor of the shape of b, {tuple(b.shape)}; it "
                    f"returned {getattr(step, 'shape', step)!r}."
                )
            remaining, size = measure(x + step)
            if (worse := ~(size <= error.clamp(min=goal))).any():
                step = step.where(~worse, 0)
                remaining, size = measure(x + step)
            progress = pending & (size < _PROGRESS * error)
            x, residual, error = x + step, remaining, size
            if not progress.any() or correction is iterate:
                break
    # A row that was not finite stays so, as a scaler of gradients expects.
    scale = (scale * unit).where(finite, torch.nan)
    return x * scale, error[:, 0], residual * scale


def _norm(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)  # type: ignore[no-any-return]


class _Direct:
    """Builds the matrices a column at a time, and factors them once."""

    factors: tuple[Tensor, Tensor] | None = None

    def __call__(self, product: Product, b: Tensor) -> Tensor:
        if self.factors is None:
            units = torch.eye(b.shape[1], dtype=b.dtype, device=b.device)
            matrix = torch.stack([product(unit.expand_as(b)) for unit in units], dim=2)
            self.factors = torch.linalg.lu_factor_ex(matrix)[:2]
        return torch.linalg.lu_solve(*self.factors, b[..., None])[..., 0]  # type: ignore[no-any-return]


def _iterate(product: Product, b: Tensor, goal: float) -> Tensor:
    """Fixed-point iteration, for as long as it converges well.

    It suits a matrix near plus or minus the identity, as an equilibrium layer's is. There GMRES
    takes hardly fewer products, and twice the time.
    """
    image = product(b)
    sign = 1 if torch.vdot(b.flatten(), image.flatten()) > 0 else -1
    x, residual, last = b.clone(), b.sub(image, alpha=sign), float(_norm(b).max())
    steps = _STRIDE
    while True:
        for _ in range(steps):
            x += residual
            residual = residual.sub(product(residual), alpha=sign)
        size = float(_norm(residual).max())
        rate = (size / last) ** (1 / steps)
        if not (size > goal and rate < _SLOWEST_RATE):
            return sign * (x + residual)
        steps, last = min(_STRIDE, math.ceil(math.log(goal / size, rate))), size


def _gmres(product: Product, b: Tensor, goal: float) -> Tensor:
    """One cycle of GMRES (Saad and Schultz, 1986), with Gram-Schmidt done twice.

    The residual is `|b| / |null|`, where `null` is the left null vector of the Hessenberg matrix
    that starts with 1. That takes one product a step, where Givens rotations would take a loop.
    """
    (batch, n), tiny = b.shape, torch.finfo(b.dtype).eps
    steps, size = min(n, _CYCLE), _norm(b)
    basis, hessenberg = b.new_empty(steps + 1, batch, n), b.new_zeros(batch, steps + 1, steps)
    null, active = b.new_zeros(batch, steps + 1), size > goal
    null[:, 0], basis[0] = 1, b * (1 / size).where(active, 0)
    for k in range(1, steps + 1):
        known, w = basis[:k].transpose(0, 1), product(basis[k - 1])[:, None]
        first = w @ known.mT
        w = torch.baddbmm(w, first, known, alpha=-1)
        second = w @ known.mT
        w, column = torch.baddbmm(w, second, known, alpha=-1)[:, 0], (first + second)[:, 0]
        # A row that has finished gets a unit column, which leaves its solution as it is.
        length = _norm(w).where(active, 1)
        hessenberg[:, :k, k - 1], hessenberg[:, k, k - 1 : k] = column, length
        null[:, k : k + 1] = -(null[:, :k] * column).sum(1, keepdim=True) / length
        active = active & (size > goal * _norm(null)) & (length > tiny * _norm(column))
        if not active.any():
            break
        torch.mul(w, (1 / length).where(active, 0), out=basis[k])
    q, r = torch.linalg.qr(hessenberg[:, : k + 1, :k])
    weights = torch.linalg.solve_triangular(r, (size * q[:, 0])[..., None], upper=True)
    return (weights.mT @ basis[:k].transpose(0, 1))[:, 0]  # type: ignore[no-any-return]


def flatten(tensors: list[Tensor], batch_dims: int) -> Tensor:
    """Return `tensors` side by side as real rows, in float32 or better."""
    batch = math.prod(tensors[0].shape[:batch_dims])
    reals = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]
    rows = [x.reshape(batch, x.numel() // max(batch, 1)) for x in reals]
    joined = rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)
    return joined.to(torch.promote_types(joined.dtype, torch.float32))


def unflatten(rows: Tensor, like: list[Tensor]) -> list[Tensor]:
    """Invert `flatten`."""
    widths = [x.numel() * (1 + x.is_complex()) // max(len(rows), 1) for x in like]
    parts = zip(rows.split(widths, dim=1) if len(like) > 1 else [rows], like, strict=True)
    return [
        (torch.complex(p[:, ::2], p[:, 1::2]) if x.is_complex() else p).reshape(x.shape).to(x.dtype)
        for p, x in parts
    ]
