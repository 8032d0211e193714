"""Sums of outer products, which are most of the cost of K-FAC.

A factor is (groups, n, n), or (groups, n) if diagonal. While it is being summed, a dense factor
is packed, to skip the half that symmetry implies: for each group, bands of rows up to and
including their block on the diagonal, then any bias's row, all in one flat vector.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor


def gram(x: Tensor, rank: int, groups: int, dense: bool, bias: bool = False) -> Tensor:
    """Sum `v v^T` over the first `rank` dimensions, where v ends in a 1 if `bias`."""
    rows, width = math.prod(x.shape[:rank]), math.prod(x.shape[rank:]) // groups
    if not dense:
        term = x.square().sum(tuple(range(rank))).reshape(groups, width)
        return F.pad(term, (0, 1), value=rows) if bias else term
    if rows and _slides(x, rank):
        products, sums = _sliding_products(x, rank, groups)
        return pack(products, sums if bias else None)
    if rank > 1 and x.stride(rank - 1) < x.stride(rank) and rows >= 2 * width * len(x) > 0:
        # Large images with channels first: a product for each image spares a transposing copy.
        x = x.permute(0, *range(rank, x.dim()), *range(1, rank)).reshape(len(x), groups, width, -1)
        return pack((x @ x.mT).sum(0), x.sum((0, 3)) if bias else None)
    if groups > 1:
        x = x.reshape(rows, groups, width).transpose(0, 1)
        return pack(x.mT @ x, x.sum(1) if bias else None)
    x = x.reshape(rows, width)
    bands, used = _bands(width)
    packed = x.new_empty(used + bias * width)
    for start, stop, place in bands:
        band = packed[place : place + (stop - start) * stop].view(-1, stop)
        torch.mm(x[:, start:stop].T, x[:, :stop], out=band)
    if bias:
        torch.sum(x, 0, out=packed[used:])
    return packed[None]


def weighted_gram(x: Tensor, weights: Tensor, groups: int, dense: bool, bias: bool) -> Tensor:
    """Like `gram`, with a weight for each row. What a row of weight 0 holds does not matter."""
    rank, others = weights.dim(), weights != 1
    if not others.any():
        return gram(x, rank, groups, dense, bias)
    width = math.prod(x.shape[rank:]) // groups
    if dense and _slides(x, rank) and not weights[others].any():
        # Copying the other patches costs more than subtracting these, if that loses at most a bit.
        whole, excess = gram(x, rank, groups, dense, bias), gram(x[others], 1, groups, dense, bias)
        if (torch.cat(packed_diagonal(whole - 2 * excess, width), 1) >= 0).all():
            return whole - excess
    weights, rows = weights[weights > 0], x[weights > 0]
    rows = rows.reshape(len(rows), groups * width)
    packed = gram(rows * weights.sqrt()[:, None], 1, groups, dense)
    if not bias:
        return packed
    last = (weights @ rows).view(groups, width) if dense else weights.sum().expand(groups, 1)
    return torch.cat([packed, last], 1)


def packed_diagonal(packed: Tensor, width: int) -> list[Tensor]:
    """Return views (groups, some) that make up the diagonal, which bounds every other entry."""
    groups, length, offset = *packed.shape, int(packed.storage_offset())
    return [
        packed.as_strided((groups, stop - start), (length, stop + 1), offset + place + start)
        for start, stop, place in _bands(width)[0]
    ]


def packed_length(width: int, dense: bool, bias: bool = False) -> int:
    """Return the length of what `gram` returns for each group."""
    return _bands(width)[1] + bias * width if dense else width + bias


def pack(products: Tensor, sums: Tensor | None = None) -> Tensor:
    """Pack a dense factor, and the sums of its features if it has a bias."""
    parts = [products[:, a:b, :b].flatten(1) for a, b, _ in _bands(products.shape[1])[0]]
    return torch.cat(parts if sums is None else [*parts, sums], 1)


def unpack(packed: Tensor, width: int, bias: bool, count: float) -> Tensor:
    """Return the dense factor as a mean of `count` terms, which with a bias must be its rows."""
    bands, used = _bands(width)
    full = packed.new_empty(len(packed), width + bias, width + bias)
    for start, stop, place in bands:
        band = packed[:, place : place + (stop - start) * stop].unflatten(1, (-1, stop)) / count
        full[:, :start, start:stop] = band[..., :start].mT
        full[:, start:stop, :stop] = band
    if bias:
        full[:, -1, :-1] = full[:, :-1, -1] = packed[:, used:] / count
        full[:, -1, -1] = 1
    return full


def diagonal(factor: Tensor) -> Tensor:
    """Return a view of a factor's diagonal."""
    return factor if factor.dim() == 2 else factor.diagonal(dim1=1, dim2=2)


@functools.lru_cache(maxsize=1024)
def _bands(width: int) -> tuple[list[tuple[int, int, int]], int]:
    """Return each band's first row, last row plus 1 and place in the vector, and their total."""
    # Narrower bands skip more, but multiply less efficiently, as do those that break alignment.
    # A state_dict taken between two batches holds packed sums: this is part of its format.
    count = 1 if width < 256 else min(round(width / 160), 8)
    height = max(16 * math.ceil(width / count / 16), 1)
    bands, place = [], 0
    for start in range(0, width, height):
        stop = min(start + height, width)
        bands.append((start, stop, place))
        place += (stop - start) * stop
    return bands, place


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
