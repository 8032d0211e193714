"""One parameter's per-example gradients, and the algebra that need not form them.

In a layer, an example's gradient of a matrix is a sum of outer products, one for each position.
The inner product of two outer products is the product of their sides' inner products, so norms and
Gram matrices follow from the sides alone (Goodfellow, arXiv 1510.01799). That pays while there
are few positions. Each function here counts multiplications, and takes the cheaper way.

Where an example's terms nearly cancel, as in a finite difference, their products cancel twice as
many digits as their sum. The gradients are then formed after all.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_BAND = 64  # examples whose rows of a Gram matrix are computed at once
_CHUNK_ELEMENTS = 1 << 22  # bounds the temporaries
_MARGIN = 1e4  # by which a squared norm must exceed the rounding of its terms


class Outer(NamedTuple):
    """For each example and group, the sum over positions of `left right^T`.

    `right` is (examples, groups, positions, width) and `left` is (examples, groups, positions,
    height). A `left` of integers, (examples, 1, positions), stands for one-hot vectors. If
    `flipped`, the gradient is the transpose of that sum.
    """

    left: Tensor
    right: Tensor
    height: int
    flipped: bool = False

    @property
    def one_hot(self) -> bool:
        return not self.left.is_floating_point()

    @property
    def shape(self) -> tuple[int, int, bool]:
        """Terms can be joined only if this is equal."""
        return self.right.shape[1], self.height, self.flipped

    def map(self, function: Callable[[Tensor], Tensor]) -> "Outer":
        return self._replace(left=function(self.left), right=function(self.right))


# Flattened real gradients, (examples, elements), or terms that add up to them.
Share = Tensor | list[Outer]


def combined(parts: Sequence[Tensor | Outer]) -> Share:
    """Add up the uses of one parameter, into at most one one-hot term and one other."""
    terms = [part for part in parts if isinstance(part, Outer)]
    if len(terms) < len(parts) or len({term.shape for term in terms}) > 1:
        rows = [dense([part]) if isinstance(part, Outer) else part for part in parts]
        return sum(rows[1:], rows[0])
    kinds = [[term for term in terms if term.one_hot == kind] for kind in (True, False)]
    return [_joined(kind, 2) for kind in kinds if kind]


def stacked(shares: Sequence[Share]) -> Share:
    """Put the examples of several batches one after another."""
    if len(shares) == 1:
        return shares[0]
    factored = [share for share in shares if isinstance(share, list)]
    kinds = {tuple((t.one_hot, t.shape) for t in share) for share in factored}
    if len(factored) < len(shares) or len(kinds) > 1:
        return torch.cat([dense(share) for share in shares])
    return [_joined(_equally_long(terms), 0) for terms in zip(*factored, strict=True)]


def examples(share: Share) -> int:
    """Return the batch size."""
    return len(share if isinstance(share, Tensor) else share[0].right)


def doubled(share: Share) -> Share:
    """Return the gradients in double precision."""
    if isinstance(share, Tensor):
        return share.double()
    return [t.map(lambda side: side.double() if side.is_floating_point() else side) for t in share]


def dense(share: Share) -> Tensor:
    """Return the gradients themselves, (examples, elements)."""
    if isinstance(share, Tensor):
        return share
    rows = []
    for term in share:
        left, right, height, flipped = term
        if term.one_hot:
            zeros = right.new_zeros(len(right), 1, height, right.shape[3])
            matrix = zeros.scatter_add_(2, left[..., None].expand_as(right), right)
        else:
            matrix = left.mT @ right
        rows.append((matrix.mT if flipped else matrix).flatten(1))
    return sum(rows[1:], rows[0])


def for_gram(share: Share) -> Share:
    """Return the form in which the inner products of all pairs of examples cost least."""
    if isinstance(share, Tensor):
        return share
    positions, sides, elements = _sizes(share)
    return share if positions**2 * sides < elements else dense(share)


def squared_norms(share: Share) -> Tensor:
    """Return each example's squared norm."""
    if isinstance(share, Tensor):
        return torch.square(torch.linalg.vector_norm(share, dim=1))
    positions, sides, elements = _sizes(share)
    first = share[0]
    if positions == 1 == len(share) and not first.one_hot:
        left, right = (torch.linalg.vector_norm(side, dim=(2, 3)) for side in first[:2])
        return torch.square(left * right).sum(1)
    products = elements * (1 + sum(t.right.shape[2] for t in share if not t.one_hot))
    if positions**2 * sides < products and (norms := _factored_norms(share)) is not None:
        return norms
    norms = first.right.new_empty(examples(share))
    for chosen in _chunks(share, elements):
        norms[chosen] = squared_norms(dense(_examples(share, chosen)))
    return norms


def sum_of_squares(share: Share) -> Tensor:
    """Return the flat sum of the examples' gradients, each squared element by element."""
    if isinstance(share, Tensor):
        return share.square().sum(0)
    (positions, _, elements), first = _sizes(share), share[0]
    if positions == 1 == len(share):
        left = first.left if first.one_hot else first.left.square()
        return dense([_as_one(first._replace(left=left, right=first.right.square()))])[0]
    sums = (sum_of_squares(dense(_examples(share, some))) for some in _chunks(share, elements))
    return functools.reduce(torch.add, sums)


def gram(share: Share) -> Tensor:
    """Return the inner products of all pairs of examples. Only half of them are computed."""
    share = for_gram(share)
    if isinstance(share, list) and _sizes(share)[0] > 1 and _factored_norms(share) is None:
        share = dense(share)
    like = share if isinstance(share, Tensor) else share[0].right
    batch = len(like)
    lower = like.new_zeros(batch, batch)
    if isinstance(share, Tensor):
        for start in range(0, batch, _BAND):
            stop = start + _BAND
            lower[start:stop, :stop] = share[start:stop] @ share[:stop].T
    else:
        size = like.shape[1] * batch * _sizes(share)[0] ** 2
        step = min(max(1, _CHUNK_ELEMENTS // max(size, 1)), _BAND)
        for start in range(0, batch, step):
            stop = min(start + step, batch)
            for a in _examples(share, slice(start, stop)):
                for b in _examples(share, slice(stop)):
                    pairs = _products(_as_one(a), _as_one(b))
                    shape = like.shape[1], stop - start, a.right.shape[2], stop, b.right.shape[2]
                    lower[start:stop, :stop] += pairs.view(shape).sum((0, 2)).sum(2)
    return lower.tril_() + lower.tril(-1).T


def times(share: Share, vector: Tensor) -> Tensor:
    """Return each example's inner product with a flat `vector`."""
    if isinstance(share, Tensor):
        return share @ vector
    totals = []
    for term in share:
        left, right, height, flipped = _as_one(term)
        groups, width = right.shape[1], right.shape[3]
        matrix = vector.view(groups, width, -1).mT if flipped else vector.view(groups, height, -1)
        pairs = right * (matrix[0][left] if term.one_hot else left @ matrix)
        totals.append(pairs.sum((0, 1, 3)).view(len(term.right), term.right.shape[2]).sum(1))
    return sum(totals[1:], totals[0])


def weighted_sum(share: Share, weights: Tensor) -> Tensor:
    """Return the flat sum of the gradients, each times its example's weight."""
    if isinstance(share, Tensor):
        return weights.to(share) @ share
    factors = weights.to(share[0].right)[:, None, None, None]
    return dense([_as_one(term._replace(right=term.right * factors)) for term in share])[0]


def _products(a: Outer, b: Outer) -> Tensor:
    """Return the inner products of the positions of `a` with those of `b`, example by example."""
    if a.one_hot and b.one_hot:
        lefts = a.left[..., :, None] == b.left[..., None, :]
    elif a.one_hot:
        lefts = b.left.mT.take_along_dim(a.left[..., :, None], 2)
    elif b.one_hot:
        lefts = a.left.take_along_dim(b.left[..., None, :], 3)
    else:
        lefts = a.left @ b.left.mT
    return (a.right @ b.right.mT).mul_(lefts)


def _factored_norms(terms: list[Outer]) -> Tensor | None:
    """Return the squared norms from the sides alone, or None if that loses too many digits."""
    squares, apart = (terms[0].right.new_empty(examples(terms)) for _ in range(2))
    for chosen in _chunks(terms, _sizes(terms)[0] ** 2):
        some = _examples(terms, chosen)
        pairs = [(a is b, _products(a, b)) for a in some for b in some]
        own = [products.diagonal(dim1=2, dim2=3).sum((1, 2)) for same, products in pairs if same]
        squares[chosen] = torch.stack([products.sum((1, 2, 3)) for _, products in pairs]).sum(0)
        apart[chosen] = torch.stack(own).sum(0)
    floor = _MARGIN * torch.finfo(squares.dtype).eps * apart
    return None if (squares < floor).any() else squares


def _chunks(terms: list[Outer], size: int) -> Iterator[slice]:
    """Yield as many examples at a time as fit, if each takes `size` elements for each group.

    A result that is kept from each chunk splits the heap block that the next would reuse, and the
    process then grows by every chunk. So callers write into a tensor that they made beforehand.
    """
    step = max(1, _CHUNK_ELEMENTS // max(terms[0].right.shape[1] * size, 1))
    for start in range(0, examples(terms), step):
        yield slice(start, start + step)


def _sizes(terms: list[Outer]) -> tuple[int, int, int]:
    """Return the positions, the cost of a pair of them, and the elements of one group."""
    height, width = terms[0].height, terms[0].right.shape[3]
    sides = width + (1 if all(term.one_hot for term in terms) else height)
    return sum(term.right.shape[2] for term in terms), sides, height * width


def _examples(terms: list[Outer], chosen: slice) -> list[Outer]:
    return [term.map(lambda side: side[chosen]) for term in terms]


def _as_one(term: Outer) -> Outer:
    """Treat all examples as the positions of a single one."""
    return term.map(lambda side: side.transpose(0, 1).flatten(1, 2)[None])


def _joined(terms: Sequence[Outer], dim: int) -> Outer:
    if len(terms) == 1:
        return terms[0]
    lefts, rights, *_ = zip(*terms, strict=True)
    return terms[0]._replace(left=torch.cat(lefts, dim), right=torch.cat(rights, dim))


def _equally_long(terms: Sequence[Outer]) -> list[Outer]:
    length = max(term.right.shape[2] for term in terms)

    def padded(side: Tensor) -> Tensor:
        return F.pad(side, (*[0, 0] * (side.dim() - 3), 0, length - side.shape[2]))

    return [term.map(padded) for term in terms]


def flat(tensor: Tensor, keep: int = 0) -> Tensor:
    """Flatten all but the first `keep` dimensions. A complex number becomes two real ones."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.reshape(*real.shape[:keep], math.prod(real.shape[keep:]))


def shaped(values: Tensor, parameter: Tensor) -> Tensor:
    """Invert `flat`: give the last dimension the shape of `parameter`."""
    if parameter.is_complex():
        values = torch.complex(values[..., 0::2], values[..., 1::2])
    return values.reshape((*values.shape[:-1], *parameter.shape))
