"""Recipes that remake one state of a buffer from another, plus the elements that it lacks.

Only copies are involved, so the result is exact.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from retape._core.layout import Layout, flat, plain_layout
from retape.saved.store import Action, Read, Store, Value, View

Tensor = torch.Tensor
Addressing = Literal["region", "rows", "elements", "indexing"]
aten = torch.ops.aten


class Patch(NamedTuple):
    """Stored elements, and where in the rebuilt storage they go."""

    region: Layout
    rows: View
    addressing: Addressing = "region"
    dim: int = 0
    indices: tuple[View | None, ...] = ()

    def apply(self, storage: torch.UntypedStorage, read: Read) -> None:
        target, rows = self.region.on(storage), read(self.rows)
        indices: Any = [index and read(index) for index in self.indices]
        if self.addressing == "rows":
            target.index_copy_(self.dim, indices[0].long(), rows)
        elif self.addressing == "elements":
            target.scatter_(self.dim, indices[0], rows)
        elif self.addressing == "indexing":
            aten.index_put_(target, indices, rows)
        else:
            target.copy_(rows)


class Block(NamedTuple):
    """Elements that both states have, as each one views them."""

    target: Layout
    source: Layout


class Selection(NamedTuple):
    """The source is `target.gather(dim, slots)`."""

    target: Layout
    source: Layout
    dim: int
    missing: View
    """The slots that were left out, ascending."""
    slots: View | None
    """None if they were taken in ascending order, since they then follow from `missing`."""

    def apply(self, storage: torch.UntypedStorage, source: Tensor, read: Read) -> None:
        if self.slots is not None:
            slots = read(self.slots)
        else:
            missing = self.missing.layout.unexpanded()
            size = self.target.size[self.dim]
            slots = complement(read(View(self.missing.value, missing)), self.dim, size)
        self.target.on(storage).scatter_(self.dim, slots.expand_as(source), source)


class Reversal(Action):
    """Without `shared` parts, the source has the same bytes everywhere but under the patches."""

    name = "Undo"

    def __init__(
        self,
        nbytes: int,
        source: Value,
        shared: Sequence[Block | Selection],
        patches: Sequence[Patch],
    ) -> None:
        stored = [view for patch in patches for view in (patch.rows, *patch.indices)]
        for part in shared:
            if isinstance(part, Selection):
                stored += part.missing, part.slots
        self.views = [View(source, flat(source.nbytes)), *filter(None, stored)]
        self.work = 0, nbytes, nbytes
        self.nbytes, self.source, self.shared, self.patches = nbytes, source, shared, patches
        unmoved = all(isinstance(part, Block) and part.target == part.source for part in shared)
        if unmoved and source.nbytes == nbytes:
            self.overwrites = source

    def run(self, read: Read) -> Sequence[Tensor]:
        if self.overwrites is not None:
            result = read(View(self.source, flat(self.nbytes)))
        else:
            result = torch.empty(self.nbytes, dtype=torch.uint8, device=self.source.device)
            for part in self.shared:
                source = read(View(self.source, part.source))
                if isinstance(part, Selection):
                    part.apply(result.untyped_storage(), source, read)
                else:
                    part.target.on(result.untyped_storage()).copy_(source)
        for patch in self.patches:
            patch.apply(result.untyped_storage(), read)
        return (result,)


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
    compact = plain_layout(index).unexpanded().on(index.untyped_storage()).clone()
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
