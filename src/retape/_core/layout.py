"""How a tensor views its storage."""

import functools
import math
from typing import Any, NamedTuple

import torch

from retape._torch.storage import Kind, kind_of, set_lazy_bits


class Layout(NamedTuple):
    """Everything about a plain tensor except its storage."""

    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0
    conj: bool = False
    neg: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * self.dtype.itemsize

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """Return the tensor that views `storage` in this way."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.size, self.stride)
        if self.conj or self.neg:
            set_lazy_bits(tensor, self.conj, self.neg)
        return tensor

    def is_dense(self) -> bool:
        """Whether the elements fill one range of memory, each once."""
        return _runs(self) == [(1, self.nbytes)] or self.nbytes <= self.dtype.itemsize

    def covers(self, nbytes: int) -> bool:
        """Whether the elements are exactly a storage of `nbytes`."""
        return self.nbytes == nbytes and self.offset == 0 and self.is_dense()

    def unexpanded(self) -> "Layout":
        """Return the layout with each broadcast dimension shrunk to one element."""
        size = (
            min(n, 1) if step == 0 else n for n, step in zip(self.size, self.stride, strict=True)
        )
        return self._replace(size=tuple(size))

    def contains(self, other: "Layout") -> bool:
        """Whether each byte of `other` is a byte of this view of the same storage."""
        if self == other:
            return True
        if self.nbytes == 0 or other.nbytes == 0:
            return False
        outer, inner = _runs(self), _runs(other)
        shift = other.offset * other.dtype.itemsize - self.offset * self.dtype.itemsize
        if shift < 0 or shift + _extent(inner) > _extent(outer):
            return False
        if self.is_dense() or _fits(outer, inner, shift):
            return True
        if _nested(outer) and _coordinates(outer, shift) is None:
            return False
        marks = torch.zeros(_extent(outer), dtype=torch.bool, device="cpu")
        _select(marks, outer, 0).fill_(True)
        return bool(_select(marks, inner, shift).all())


def layout_of(tensor: torch.Tensor, kind: Kind) -> Layout:
    return _shared(tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), kind)


def plain_layout(tensor: torch.Tensor) -> Layout:
    """Return the layout of a tensor that is known to be plain."""
    kind = kind_of(tensor)
    assert kind is not None
    return layout_of(tensor, kind)


# A model has few distinct layouts. Sharing them spares the garbage collector most of its work.
@functools.lru_cache(maxsize=4096)
def _shared(dtype: torch.dtype, size: Any, stride: Any, offset: Any, kind: Kind) -> Layout:
    return Layout(dtype, size, stride, offset, kind.conj, kind.neg)


def flat(nbytes: int, dtype: torch.dtype = torch.uint8) -> Layout:
    """Return the one-dimensional layout over a storage of `nbytes`."""
    return Layout(dtype, (nbytes // dtype.itemsize,), (1,))


_Runs = list[tuple[int, int]]


def _runs(layout: Layout) -> _Runs:
    """Return (stride, count) in bytes, finest first, with adjoining dimensions merged."""
    item = layout.dtype.itemsize
    dims = [(step * item, n) for n, step in zip(layout.size, layout.stride, strict=True) if step]
    runs: _Runs = []
    for step, count in sorted(dim for dim in [(1, item), *dims] if dim[1] > 1):
        if runs and runs[-1][0] * runs[-1][1] == step:
            runs[-1] = runs[-1][0], runs[-1][1] * count
        else:
            runs.append((step, count))
    return runs


def _extent(runs: _Runs) -> int:
    return 1 + sum(step * (count - 1) for step, count in runs)


def _nested(runs: _Runs) -> bool:
    return all(step >= _extent(runs[:index]) for index, (step, _) in enumerate(runs))


def _coordinates(runs: _Runs, position: int) -> list[int] | None:
    found = []
    for step, count in reversed(runs):
        index, position = divmod(position, step)
        if index >= count:
            return None
        found.append(index)
    return None if position else found[::-1]


def _fits(outer: _Runs, inner: _Runs, shift: int) -> bool:
    """A sufficient test: no step along `inner` carries between the dimensions of `outer`."""
    last = _coordinates(outer, shift)
    for step, count in inner:
        move = _coordinates(outer, step)
        if last is None or move is None:
            return False
        last = [at + by * (count - 1) for at, by in zip(last, move, strict=True)]
    return last is not None and all(at < n for at, (_, n) in zip(last, outer, strict=True))


def _select(marks: torch.Tensor, runs: _Runs, offset: int) -> torch.Tensor:
    return marks.as_strided([count for _, count in runs], [step for step, _ in runs], offset)
