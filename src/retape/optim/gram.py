"""Sums of outer products, which are most of the cost of K-FAC.

A factor is (groups, n, n), of which only the lower triangle counts, or (groups, n) if diagonal.
"""

import math

import torch
from torch import Tensor

_STRIP = 128  # narrower strips skip more of the upper triangle, but multiply less efficiently


def gram(x: Tensor, rank: int, groups: int, dense: bool, bias: bool = False) -> Tensor:
    """Sum `v v^T` over the first `rank` dimensions: v is a row's features, then 1 if `bias`."""
    rows, width = math.prod(x.shape[:rank]), math.prod(x.shape[rank:]) // groups
    size = width + bias
    if not dense:
        squares = x.square().sum(tuple(range(rank))).reshape(groups, width)
        return torch.cat([squares, squares.new_full((groups, 1), rows)], 1) if bias else squares

    factor = x.new_zeros(groups, size, size)
    if bias:
        factor[:, -1, -1] = rows
    if rows == 0 or width == 0:
        return factor
    products = factor[:, :width, :width]
    if _slides(x, rank):
        sums = _sliding_products(x, rank, groups, products)
    else:
        matrix = _as_matrices(x, rank, groups)
        _lower_products(matrix, products)
        sums = matrix.sum((0, 3)) if bias else None
    if bias and sums is not None:
        factor[:, -1, :width] = sums
    return factor


def symmetric(factor: Tensor) -> Tensor:
    """Return a copy of a factor with both triangles filled in."""
    return factor.clone() if factor.dim() == 2 else factor.tril() + factor.tril(-1).mT


def diagonal(factor: Tensor) -> Tensor:
    """Return a view of a factor's diagonal."""
    return factor if factor.dim() == 2 else factor.diagonal(dim1=1, dim2=2)


def _as_matrices(x: Tensor, rank: int, groups: int) -> Tensor:
    """Return (parts, groups, features, rows), with the fewest strided copies."""
    rows = math.prod(x.shape[:rank])
    if rank > 1 and x.stride(rank - 1) < x.stride(rank):
        # Channels first, as images are. With long rows, a product for each image needs no copy.
        features = list(range(rank, x.dim()))
        positions, width = rows // len(x), x.numel() // rows // groups
        if positions >= 2 * width:
            return x.permute(0, *features, *range(1, rank)).reshape(len(x), groups, width, -1)
        return x.permute(*features, *range(rank)).reshape(1, groups, width, rows)
    return x.reshape(1, rows, groups, -1).permute(0, 2, 3, 1)


def _lower_products(matrix: Tensor, out: Tensor) -> None:
    parts, groups, width, _ = matrix.shape
    if parts > 1 or groups > 1 or width < 2 * _STRIP or matrix.device.type != "cpu":
        products = matrix @ matrix.mT
        out.copy_(products.sum(0) if parts > 1 else products[0])
        return
    matrix, out = matrix[0, 0], out[0]
    step = 16 * math.ceil(width / 16 / min(width // _STRIP, 8))
    for start in range(0, width, step):
        stop = start + step
        out[start:, start:stop].addmm_(matrix[start:], matrix[start:stop].T)


def _slides(x: Tensor, rank: int) -> bool:
    """Whether x is (batch, height, ..., channels, kernel height, ...) of windows one line apart."""
    return (
        rank >= 2
        and x.dim() >= rank + 2
        and x.stride(1) == x.stride(rank + 1)
        and x.shape[1] >= x.shape[rank + 1] > 1
    )


def _sliding_products(x: Tensor, rank: int, groups: int, out: Tensor) -> Tensor:
    """Write the products of convolution patches to `out`, and return the sum of the patches.

    Kernel lines i and j of the patch at height h are image lines h + i and h + j, so the product
    of two image lines serves every pair (i, j) at that distance. For a kernel of height k this
    takes k times less arithmetic, and k times less memory, than multiplying unfolded patches.
    """
    height, kernel = x.shape[1], x.shape[rank + 1]
    channels, rest = x.shape[rank] // groups, math.prod(x.shape[rank + 2 :])
    first = x.select(rank + 1, 0)
    image = first.as_strided((len(x), height + kernel - 1, *first.shape[2:]), first.stride())
    lines = image.permute(1, *range(rank, image.dim()), 0, *range(2, rank))
    lines = lines.reshape(len(lines), groups, channels * rest, -1)
    blocks = x.new_empty(kernel, kernel, groups, channels * rest, channels * rest)
    for distance in range(kernel):
        products = lines[distance:] @ lines[: len(lines) - distance].mT
        for j in range(kernel - distance):
            torch.sum(products[j : j + height], 0, out=blocks[j + distance, j])
            if distance:
                blocks[j, j + distance] = blocks[j + distance, j].mT
    blocks = blocks.view(kernel, kernel, groups, channels, rest, channels, rest)
    out.copy_(blocks.permute(2, 3, 0, 4, 5, 1, 6).reshape(out.shape))
    sums = lines.sum(3).unfold(0, height, 1).sum(3).view(kernel, groups, channels, rest)
    return sums.permute(1, 2, 0, 3).reshape(groups, -1)
