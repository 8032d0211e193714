"""Solve batches of linear systems by their matrices, in the least-squares sense if singular."""

from collections.abc import Callable

import torch
from torch import Tensor

from retape.solvers.iterative import Product, norm

_MOST_NOISE = 256  # times a matrix's rounding error. A larger change means a kink in the residual.


def matrix_of(product: Product, like: Tensor) -> Tensor:
    """Build each problem's matrix, a column at a time."""
    units = torch.eye(like.shape[1], dtype=like.dtype, device=like.device)
    return torch.stack([product(unit.expand_as(like)) for unit in units], dim=2)


def solve(
    matrix: Tensor, b: Tensor, eps: float, rebuild: Callable[[], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return `x`, and the part of `b` that no `x` can give.

    A singular value counts as zero if it is within the noise of the matrix: its rounding, of `eps`,
    and how much it differs when `rebuild` computes it again with other rounding errors.
    """
    wide = b.dtype if b.device.type == "mps" else torch.float64
    scaled, rows, columns = _equilibrate(matrix.to(wide))
    right = b.to(wide)[..., None] * rows
    factors = torch.linalg.lu_factor_ex(scaled)[:2]
    x, outside = torch.linalg.lu_solve(*factors, right), torch.zeros_like(right)
    if b.dtype == torch.float64:  # for which the factors have no digits to spare
        x = x + torch.linalg.lu_solve(*factors, _accurate_residual(scaled, x, right))
    rounding = eps + b.shape[1] ** 0.5 * torch.finfo(wide).eps
    is_finite = scaled.isfinite().all(2).all(1)
    doubtful = is_finite & ~(_condition(scaled, factors) * rounding < 1 / (4 * _MOST_NOISE))
    if doubtful.any():
        u, values, vh = torch.linalg.svd(scaled[doubtful])
        change = ((rebuild().to(wide) - matrix) * rows * columns.mT)[doubtful]
        noise = 4 * (change @ vh.mT).norm(dim=1).nan_to_num()
        least = rounding * values[:, :1]
        is_zero = (values <= least + noise.minimum(_MOST_NOISE * least))[..., None]
        parts = u.mT @ right[doubtful]
        fitted = vh.mT @ (parts / values[..., None]).where(~is_zero, 0)
        x[doubtful] = fitted.where(is_zero.any(1, keepdim=True), x[doubtful])
        outside[doubtful] = u @ parts.where(is_zero, 0)
    return (x * columns)[..., 0].to(b.dtype), (outside / rows)[..., 0].to(b.dtype)


def _accurate_residual(matrix: Tensor, x: Tensor, b: Tensor) -> Tensor:
    """Return `b - matrix @ x` to six more digits, for float64 entries near 1.

    The leading 20 bits of the two factors multiply and add up with no rounding at all.
    """
    unit = (x.abs().amax(1, keepdim=True).log2().ceil() - 20).exp2()
    coarse_matrix = (matrix * 2**20).round() / 2**20
    coarse_x = ((x / unit).round() * unit).nan_to_num(0, 0, 0)
    rest = (matrix - coarse_matrix) @ coarse_x + matrix @ (x - coarse_x)
    return b - coarse_matrix @ coarse_x - rest


def _equilibrate(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Scale rows and columns by powers of two, so that their units do not look like singularity."""
    rows, columns = torch.ones_like(matrix[..., :1]), torch.ones_like(matrix[..., :1])
    for _ in range(12):  # each pass halves the exponents that are left
        sizes = matrix.abs()
        row, column = (_inverse_root(sizes.amax(dim))[..., None] for dim in (2, 1))
        if (row == 1).all() and (column == 1).all():
            break
        matrix, rows, columns = matrix * row * column.mT, rows * row, columns * column
    return matrix, rows, columns


def _inverse_root(sizes: Tensor) -> Tensor:
    return (-sizes.log2() / 2).nan_to_num(0, 0, 0).round().exp2()


def _condition(matrix: Tensor, factors: tuple[Tensor, Tensor]) -> Tensor:
    """Estimate the condition number, by a step of inverse iteration."""
    probe = torch.arange(1, matrix.shape[1] + 1, dtype=matrix.dtype, device=matrix.device)
    first = torch.linalg.lu_solve(*factors, probe.square().sin().expand_as(matrix[:, 0])[..., None])
    second = torch.linalg.lu_solve(*factors, first / first.norm(dim=1, keepdim=True), adjoint=True)
    return norm(second[..., 0])[:, 0] * matrix.norm(dim=(1, 2))  # type: ignore[no-any-return]
