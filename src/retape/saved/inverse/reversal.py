"""Recipes that remake one state of a buffer from another, plus the elements that it lacks.

Only copies are involved, so the result is exact.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from retape._core.layout import Layout, flat, plain_layout
from retape.saved.store import Action, Read, Store, Value, View

Tensor = torch.Tensor
Addressing = Literal["region", "rows", "elements", "other elements", "indexing"]
aten = torch.ops.aten


class Patch(NamedTuple):
    """Copies `rows` into the part of `region` that `indices` address.

    "other elements" are those along `dim` that the index leaves out, in ascending order.
    """

    region: Layout
    rows: View
    addressing: Addressing = "region"
    dim: int = 0
    indices: tuple[View | None, ...] = ()

    def apply(self, storage: torch.UntypedStorage, read: Read) -> None:
        target, rows, dim = self.region.on(storage), read(self.rows), self.dim
        indices: Any = [index and read(index) for index in self.indices]
        if self.addressing == "rows":
            target.index_copy_(dim, indices[0].long(), rows)
        elif self.addressing == "elements":
            target.scatter_(dim, indices[0], rows)
        elif self.addressing == "other elements":
            slots = complement(unexpanded(indices[0]), dim, target.shape[dim])
            target.scatter_(dim, slots.expand_as(rows), rows)
        elif self.addressing == "indexing":
            aten.index_put_(target, indices, rows)
        else:
            target.copy_(rows)


class Reversal(Action):
    """`shared` copies from the state `source`, and `stored` from elements that were put aside.

    Without `shared`, the source has the same bytes everywhere but under the stored patches.
    """

    name = "Undo"

    def __init__(
        self, nbytes: int, source: Value, shared: Sequence[Patch], stored: Sequence[Patch]
    ) -> None:
        self.nbytes, self.source, self.shared, self.stored = nbytes, source, shared, stored
        others = [view for patch in stored for view in (patch.rows, *patch.indices)]
        others += [view for patch in shared for view in patch.indices]
        self.views = [View(source, flat(source.nbytes)), *filter(None, others)]
        self.work = 0, nbytes, nbytes
        unmoved = all(not p.indices and p.region == p.rows.layout for p in shared)
        if unmoved and source.nbytes == nbytes:
            self.overwrites = source

    def run(self, read: Read) -> Sequence[Tensor]:
        if self.overwrites is not None:
            result, patches = read(self.views[0]), self.stored
        else:
            result = torch.empty(self.nbytes, dtype=torch.uint8, device=self.source.device)
            patches = [*self.shared, *self.stored]
        for patch in patches:
            patch.apply(result.untyped_storage(), read)
        return (result,)


def unexpanded(tensor: Tensor) -> Tensor:
    return plain_layout(tensor).unexpanded().on(tensor.untyped_storage())


def complement(slots: Tensor, dim: int, size: int) -> Tensor:
    """Return, ascending along `dim`, the slots below `size` that the distinct `slots` leave out."""
    shape = list(slots.shape)
    count, shape[dim] = shape[dim], size
    taken = slots.new_zeros(shape, dtype=torch.uint8).scatter_(dim, slots.long(), 1)
    return taken.argsort(dim=dim, stable=True).narrow(dim, 0, size - count)


def copy_out(
    store: Store,
    state: Value,
    view: View,
    addressing: Addressing = "region",
    dim: int = 0,
    indices: Sequence[Tensor | None] = (),
) -> Patch:
    """Store the addressed elements of `view`, on the account of `state`."""
    region = view.layout.unexpanded() if addressing == "region" else view.layout
    target, first = region.on(data(view.value)), indices[0] if indices else None
    if addressing == "indexing":
        rows = aten.index(target, list(indices))
    elif first is None:
        rows = target.clone()
    elif addressing == "rows":
        rows = target.index_select(dim, first.reshape(-1))
    else:
        rows = target.gather(dim, first)
    stored = tuple(None if index is None else own_index(store, state, index) for index in indices)
    return Patch(region, own(store, rows, state), addressing, dim, stored)


def copy_gaps(
    store: Store, state: Value, full: Layout, dim: int, parts: Sequence[Layout]
) -> list[Patch]:
    """Store whatever of `full` lies between `parts`, which are slices of it along `dim`."""
    spans = sorted((start_of(part, dim), part.size[dim]) for part in parts)
    patches, covered = [], 0
    for start, length in [*spans, (full.size[dim], 0)]:
        if start > covered:
            gap = View(state, narrow(full, dim, covered, start - covered))
            patches.append(copy_out(store, state, gap))
        covered = max(covered, start + length)
    return patches


def own(store: Store, tensor: Tensor, part_of: Value) -> View:
    """Store elements that were copied out of `part_of` in order to rebuild it."""
    return View(store.own(tensor, part_of), plain_layout(tensor))


def view_of(store: Store, tensor: Tensor) -> View:
    return View(store.identify(tensor), plain_layout(tensor))


def own_index(store: Store, state: Value, index: Tensor) -> View:
    """Copy an index, which may have been computed from the buffer, without expanding it."""
    compact = unexpanded(index).clone()
    return View(own(store, compact, state).value, plain_layout(compact.expand(index.shape)))


def narrow(full: Layout, dim: int, start: int, length: int) -> Layout:
    size = (*full.size[:dim], length, *full.size[dim + 1 :])
    return full._replace(size=size, offset=full.offset + start * full.stride[dim])


def start_of(part: Layout, dim: int) -> int:
    return part.offset // max(part.stride[dim], 1)


def data(value: Value) -> torch.UntypedStorage:
    storage = value.storage
    assert storage is not None
    return storage
