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
ExampleGrads = Tensor | list[Outer]


def combined(parts: Sequence[Tensor | Outer]) -> ExampleGrads:
    """Add up the uses of one parameter, into at most one one-hot term and one other."""
    terms = [part for part in parts if isinstance(part, Outer)]
    if len(terms) < len(parts) or len({term.shape for term in terms}) > 1:
        rows = [dense([part]) if isinstance(part, Outer) else part for part in parts]
        return sum(rows[1:], rows[0])
    kinds = [[term for term in terms if term.one_hot == kind] for kind in (True, False)]
    return [_joined(kind, 2) for kind in kinds if kind]


def stacked(batches: Sequence[ExampleGrads]) -> ExampleGrads:
    """Put the examples of several batches one after another."""
    if len(batches) == 1:
        return batches[0]
    factored = [grads for grads in batches if isinstance(grads, list)]
    kinds = {tuple((t.one_hot, t.shape) for t in grads) for grads in factored}
    if len(factored) < len(batches) or len(kinds) > 1:
        return torch.cat([dense(grads) for grads in batches])
    return [_joined(_equally_long(terms), 0) for terms in zip(*factored, strict=True)]


def batch_size(grads: ExampleGrads) -> int:
    """Return the number of examples."""
    return len(grads if isinstance(grads, Tensor) else grads[0].right)


def to_double(grads: ExampleGrads) -> ExampleGrads:
    """Return the gradients in double precision."""
    if isinstance(grads, Tensor):
        return grads.double()
    return [t.map(lambda side: side.double() if side.is_floating_point() else side) for t in grads]


def dense(grads: ExampleGrads) -> Tensor:
    """Return the gradients themselves, (examples, elements)."""
    if isinstance(grads, Tensor):
        return grads
    rows = []
    for term in grads:
        left, right, height, flipped = term
        if term.one_hot:
            zeros = right.new_zeros(len(right), 1, height, right.shape[3])
            matrix = zeros.scatter_add_(2, left[..., None].expand_as(right), right)
        else:
            matrix = left.mT @ right
        rows.append((matrix.mT if flipped else matrix).flatten(1))
    return sum(rows[1:], rows[0])


def for_gram(grads: ExampleGrads) -> ExampleGrads:
    """Return the form in which the inner products of all pairs of examples cost least."""
    if isinstance(grads, Tensor):
        return grads
    positions, sides, elements = _sizes(grads)
    return grads if positions**2 * sides < elements else dense(grads)


def squared_norms(grads: ExampleGrads) -> Tensor:
    """Return each example's squared norm."""
    if isinstance(grads, Tensor):
        return torch.square(torch.linalg.vector_norm(grads, dim=1))
    positions, sides, elements = _sizes(grads)
    first = grads[0]
    if positions == 1 == len(grads) and not first.one_hot:
        left, right = (torch.linalg.vector_norm(side, dim=(2, 3)) for side in first[:2])
        return torch.square(left * right).sum(1)
    products = elements * (1 + sum(t.right.shape[2] for t in grads if not t.one_hot))
    norms = _factored_norms(grads) if positions**2 * sides < products else None
    if norms is not None:
        return norms
    norms = first.right.new_empty(batch_size(grads))
    for chosen in _chunks(grads, elements):
        norms[chosen] = squared_norms(dense(_select(grads, chosen)))
    return norms


def sum_of_squares(grads: ExampleGrads) -> Tensor:
    """Return the flat sum of the examples' gradients, each squared element by element."""
    if isinstance(grads, Tensor):
        return grads.square().sum(0)
    (positions, _, elements), first = _sizes(grads), grads[0]
    if positions == 1 == len(grads):
        left = first.left if first.one_hot else first.left.square()
        return dense([_as_one(first._replace(left=left, right=first.right.square()))])[0]
    sums = (sum_of_squares(dense(_select(grads, some))) for some in _chunks(grads, elements))
    return functools.reduce(torch.add, sums)


def gram(grads: ExampleGrads) -> Tensor:
    """Return the inner products of all pairs of examples. Only half of them are computed."""
    grads = for_gram(grads)
    if isinstance(grads, list) and _sizes(grads)[0] > 1 and _factored_norms(grads) is None:
        grads = dense(grads)
    like = grads if isinstance(grads, Tensor) else grads[0].right
    batch = len(like)
    lower = like.new_zeros(batch, batch)
    if isinstance(grads, Tensor):
        for start in range(0, batch, _BAND):
            stop = start + _BAND
            lower[start:stop, :stop] = grads[start:stop] @ grads[:stop].T
    else:
        size = like.shape[1] * batch * _sizes(grads)[0] ** 2
        step = min(max(1, _CHUNK_ELEMENTS // max(size, 1)), _BAND)
        for start in range(0, batch, step):
            stop = min(start + step, batch)
            for a in _select(grads, slice(start, stop)):
                for b in _select(grads, slice(stop)):
                    pairs = _products(_as_one(a), _as_one(b))
                    shape = like.shape[1], stop - start, a.right.shape[2], stop, b.right.shape[2]
                    lower[start:stop, :stop] += pairs.view(shape).sum((0, 2)).sum(2)
    return lower.tril_() + lower.tril(-1).T


def dot(grads: ExampleGrads, vector: Tensor) -> Tensor:
    """Return each example's inner product with a flat `vector`."""
    if isinstance(grads, Tensor):
        return grads @ vector
    totals = []
    for term in grads:
        left, right, height, flipped = _as_one(term)
        groups, width = right.shape[1], right.shape[3]
        matrix = vector.view(groups, width, -1).mT if flipped else vector.view(groups, height, -1)
        pairs = right * (matrix[0][left] if term.one_hot else left @ matrix)
        totals.append(pairs.sum((0, 1, 3)).view(len(term.right), term.right.shape[2]).sum(1))
    return sum(totals[1:], totals[0])


def weighted_sum(grads: ExampleGrads, weights: Tensor) -> Tensor:
    """Return the flat sum of the gradients, each times its example's weight."""
    if isinstance(grads, Tensor):
        return weights.to(grads) @ grads
    factors = weights.to(grads[0].right)[:, None, None, None]
    return dense([_as_one(term._replace(right=term.right * factors)) for term in grads])[0]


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
    squares, uncancelled = (terms[0].right.new_empty(batch_size(terms)) for _ in range(2))
    for chosen in _chunks(terms, _sizes(terms)[0] ** 2):
        some = _select(terms, chosen)
        pairs = [(a is b, _products(a, b)) for a in some for b in some]
        own = [products.diagonal(dim1=2, dim2=3).sum((1, 2)) for same, products in pairs if same]
        squares[chosen] = torch.stack([products.sum((1, 2, 3)) for _, products in pairs]).sum(0)
        uncancelled[chosen] = torch.stack(own).sum(0)
    floor = _MARGIN * torch.finfo(squares.dtype).eps * uncancelled
    return None if (squares < floor).any() else squares


def _chunks(terms: list[Outer], size: int) -> Iterator[slice]:
    """Yield as many examples at a time as fit, if each takes `size` elements for each group.

    Callers write into a tensor that they made beforehand. A small result that was allocated between
    two chunks would fragment the heap, and the process would then grow with every chunk.
    """
    step = max(1, _CHUNK_ELEMENTS // max(terms[0].right.shape[1] * size, 1))
    for start in range(0, batch_size(terms), step):
        yield slice(start, start + step)


def _sizes(terms: list[Outer]) -> tuple[int, int, int]:
    """Return the positions, the cost of a pair of them, and the elements of one group."""
    height, width = terms[0].height, terms[0].right.shape[3]
    sides = width + (1 if all(term.one_hot for term in terms) else height)
    return sum(term.right.shape[2] for term in terms), sides, height * width


def _select(terms: list[Outer], chosen: slice) -> list[Outer]:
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


def unflat(values: Tensor, parameter: Tensor) -> Tensor:
    """Invert `flat`: give the last dimension the shape of `parameter`."""
    if parameter.is_complex():
        values = torch.complex(values[..., 0::2], values[..., 1::2])
    return values.reshape((*values.shape[:-1], *parameter.shape))


def widened(tensor: Tensor) -> Tensor:
    """Return `tensor` in at least single precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def norm(tensor: Tensor) -> float:
    """Return the norm over all elements."""
    return float(torch.linalg.vector_norm(tensor.detach()))


def row_norms(grad: Tensor) -> Tensor:
    """Return norms over the last dimension. `vector_norm` is slow where that has a stride."""
    if grad.stride(-1) == 1:
        return torch.linalg.vector_norm(grad, dim=-1)  # type: ignore[no-any-return]
    return grad.square().sum(-1).sqrt()
