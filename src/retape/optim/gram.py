"""Sums of outer products, which are most of the cost of K-FAC.

A factor is (groups, n, n), or (groups, n) if diagonal. A wide one is summed in a packed form with
four dimensions, which leaves out the half that symmetry implies, until `unpack`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_BAND = 112  # narrower bands skip more of the matrix, but multiply less efficiently


def gram(x: Tensor, rank: int, groups: int, dense: bool, bias: bool = False) -> Tensor:
    """Sum `v v^T` over the first `rank` dimensions: v is a row's features, then 1 if `bias`."""
    rows, width = math.prod(x.shape[:rank]), math.prod(x.shape[rank:]) // groups
    if not dense:
        squares = x.square().sum(tuple(range(rank))).reshape(groups, width)
        return F.pad(squares, (0, 1), value=rows) if bias else squares
    if rows == 0 or width == 0:
        products, sums = x.new_zeros(groups, width, width), x.new_zeros(groups, width)
    elif _slides(x, rank):
        products, sums = _sliding_products(x, rank, groups)
    elif rank > 1 and x.stride(rank - 1) < x.stride(rank) and rows // len(x) >= 2 * width:
        # Large images with channels first: a product for each image spares a transposing copy.
        images = x.permute(0, *range(rank, x.dim()), *range(1, rank))
        images = images.reshape(len(x), groups, width, -1)
        products = (images @ images.mT).sum(0)
        if not bias:
            return pack(products)
        sums = images.sum((0, 3))
    else:
        return _row_products(x.reshape(rows, groups, width), bias)
    if bias:
        products = F.pad(products, (0, 1, 0, 1), value=rows)
        products[:, -1, :-1] = products[:, :-1, -1] = sums
    return pack(products)


def unpack(factor: Tensor, size: int) -> Tensor:
    """Return a result of `gram`, for vectors of length `size`, as a plain factor."""
    if factor.dim() < 4:
        return factor
    groups, count, band, _ = factor.shape
    full = factor.new_empty(groups, count, band, count, band)
    for row in range(count):
        for offset, block in enumerate(factor[:, row].split(band, 2)):
            full[:, row, :, (row + offset) % count] = block
            if offset:
                full[:, (row + offset) % count, :, row] = block.mT
    return full.view(groups, count * band, -1)[:, :size, :size]


def diagonal(factor: Tensor) -> Tensor:
    """Return a view of a factor's diagonal."""
    return factor if factor.dim() == 2 else factor.diagonal(dim1=-2, dim2=-1)


def _bands(size: int, groups: int) -> tuple[int, int]:
    """Return the number of bands, which is odd, and their width.

    Multiplying each band with itself and the next half of the bands, in a circle, meets every
    pair once. Unlike a triangle, that is one batched product.
    """
    count = 1 if groups > 1 or size < 4 * _BAND else min(size // _BAND | 1, 15)
    return count, math.ceil(size / count)


def _row_products(x: Tensor, bias: bool) -> Tensor:
    rows, groups, width = x.shape
    count, band = _bands(width + bias, groups)
    if count == 1:
        x = (F.pad(x, (0, 1), value=1.0) if bias else x).transpose(0, 1)
        return torch.bmm(x.mT, x)
    filler = x.new_zeros(rows, 1, count * band - width)
    if bias:
        filler[..., 0] = 1
    circle = torch.cat([x, filler, x[..., : count // 2 * band]], 2)
    right = circle[:, 0].unfold(1, (count // 2 + 1) * band, band).transpose(0, 1)
    return torch.bmm(right[..., :band].mT, right)[None]


def pack(products: Tensor) -> Tensor:
    """Return a dense factor in the form that `gram` gives for its size, so that they add up."""
    groups, size, _ = products.shape
    count, band = _bands(size, groups)
    if count == 1:
        return products
    rows = F.pad(products, (0, count * band - size) * 2).split(band, 1)
    reach = (count // 2 + 1) * band
    return torch.stack([row.roll(-i * band, 2)[..., :reach] for i, row in enumerate(rows)], 1)


def _slides(x: Tensor, rank: int) -> bool:
    """Whether x is (batch, height, ..., channels, kernel height, ...) of windows one line apart."""
    return (
        rank >= 2
        and x.dim() >= rank + 2
        and x.stride(1) == x.stride(rank + 1)
        and x.shape[1] >= x.shape[rank + 1] > 1
    )


def _sliding_products(x: Tensor, rank: int, groups: int) -> tuple[Tensor, Tensor]:
    """Return the summed products of convolution patches, and the sum of the patches.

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
    products = blocks.permute(2, 3, 0, 4, 5, 1, 6).reshape(groups, kernel * channels * rest, -1)
    sums = lines.sum(3).unfold(0, height, 1).sum(3).view(kernel, groups, channels, rest)
    return products, sums.permute(1, 2, 0, 3).reshape(groups, -1)
