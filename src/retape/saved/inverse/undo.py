"""Recognising a buffer's updates, so that an old state can be dropped and rebuilt from the next.

The newest state is always a root, which is why these recipes cannot form a cycle with the forward
ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from retape._core.layout import Layout, plain_layout
from retape._torch import modes
from retape._torch.operators import Operator
from retape._torch.storage import kind_of
from retape.saved.info import SavedInfo
from retape.saved.inverse import reversal
from retape.saved.inverse.reversal import Patch, Reversal, data, narrow
from retape.saved.memory.placement import Placement
from retape.saved.policies.base import Undo
from retape.saved.store import Origin, Store, Value, View

Tensor = torch.Tensor
aten = torch.ops.aten
_ADDRESSING: dict[str, reversal.Addressing] = {
    "index_copy": "rows",
    "index_add": "rows",
    "scatter": "elements",
    "scatter_add": "elements",
    "scatter_reduce": "elements",
    "index_put": "indexing",
    "_index_put_impl": "indexing",
}
_SLICES = {"slice_scatter": aten.slice, "select_scatter": aten.select}
_SELECTIONS = frozenset({"gather", "index_select"})


class _Provisional(Reversal):
    """The operator may have only read the buffer. If so, the real update replaces this recipe."""

    joined: tuple[Layout, int] | None = None
    """For a concatenation, its result and dimension."""


@dataclass
class _Update:
    """One update of a buffer, from just before the operator runs until just after."""

    old: Value
    reverse: Callable[[Value, Tensor], Reversal]
    """Given the new state and the operator's result, returns the recipe for the old state."""
    storage: torch.UntypedStorage | None = None
    """The storage that is updated in place, if any."""


def _provisional(state: Value) -> _Provisional | None:
    action = state.recipe and state.recipe.action
    return action if isinstance(action, _Provisional) else None


class Buffers:
    """Finds the updates of the buffers that an Undo rule claims."""

    def __init__(self, store: Store, placement: Placement) -> None:
        self.store, self.placement = store, placement
        self._updates: list[_Update] = []

    @modes.never_compile
    def prepare_update(
        self, op: Operator, args: Any, written: list[tuple[Value, Layout]]
    ) -> list[Value]:
        """Store what an operator overwrites or leaves out. Return the states that are to go."""
        if op.base.startswith("resize"):
            return []
        with self.store.working():
            updates = [self._in_place(op, args, View(*view)) for view in written]
            if not op.writes and op.updates:
                updates.append(self._copying(op, args))
            self._updates = [update for update in updates if update is not None]
        return [update.old for update in self._updates]

    @modes.never_compile
    def finish_update(self, out: Any) -> None:
        updates, self._updates = self._updates, []
        with self.store.working():
            for update in updates:
                if update.storage is None and kind_of(out) is None:
                    continue
                previous = _provisional(update.old)
                storage = out.untyped_storage() if update.storage is None else update.storage
                new = self.store.follow_state(update.old, storage)
                if new is None:
                    continue
                self.store.invert(update.old, update.reverse(new, out))
                if previous is not None:
                    self._rebuild_from_state(update.old, previous)

    def _rebuild_from_state(self, state: Value, read: _Provisional) -> None:
        """`cat([state, rows])` was not the next state after all, so rebuild it from `state`."""
        result, storage = read.source, read.source.storage
        if read.joined is None or storage is None or result.recipe is not None:
            return
        if not result.save_count and all(reader.action is read for reader in result.readers):
            return
        shared = [Patch(part.rows.layout, View(state, part.region)) for part in read.shared]
        stored = reversal.copy_gaps(self.store, result, *read.joined, [p.region for p in shared])
        self._seal(result, storage)
        self.store.invert(result, Reversal(result.nbytes, state, shared, stored))

    def _seal(self, state: Value, storage: torch.UntypedStorage) -> None:
        """Do all that needs the data of `state`, which is about to go."""
        self.store.seal(state, storage)
        if state.policy is None:
            self.placement.assign(state, Undo())
        if state.storage is not None:
            self.placement.resolve(state)

    def _in_place(self, op: Operator, args: Any, view: View) -> _Update | None:
        old = view.value if self._is_claimed(view.value) else self._cloned_buffer(view.value)
        if old is None:
            return None
        base = op.base if op.writes == (0,) else ""
        patch = _overwritten(self.store, old, view, base, args)
        storage = data(view.value)
        self._seal(old, storage)
        return _Update(old, lambda new, _: Reversal(old.nbytes, new, (), [patch]), storage)

    def _copying(self, op: Operator, args: Any) -> _Update | None:
        store = self.store
        views = [
            reversal.view_of(store, tensor) if kind_of(tensor) else None
            for tensor in (args[0] if op.base == "cat" else args[:1])
        ]
        claimed = [view for view in views if view and self._is_claimed(view.value)]
        if not claimed:
            return None
        buffer = max(claimed, key=lambda view: (not view.value.is_inverted, view.layout.nbytes))
        if op.base == "cat":
            update = _concatenation(store, buffer, views, args)
        else:
            update = _out_of_place(store, buffer, op.base, args)
        if update is not None:
            self._seal(buffer.value, data(buffer.value))
        return update

    def _is_claimed(self, value: Value) -> bool:
        if value.origin is Origin.PARAMETER or not value.nbytes:
            return False
        if value.is_inverted:
            action = _provisional(value)
            return action is not None and not action.source.is_inverted
        if not (value.save_count or value.readers or torch.is_grad_enabled()):
            return False
        if value.policy is not None:
            return isinstance(value.policy, Undo)
        for handle in self.placement.waiting(value):
            match = self.placement.matcher.first(self.placement.describe(handle))
            if match is not None and not match.as_copy:
                return isinstance(match.policy, Undo)
        return self._is_tagged(value) or value.is_buffer_state

    def _is_tagged(self, value: Value) -> bool:
        """Whether Undo is the first rule for a tag on `value`. Only its copies may be saved."""
        tags = {name: fields for _, name, fields in value.names.entries}
        if not tags:
            return False
        dtype, shape = value.layout[:2]
        info = SavedInfo(
            tags=tags,
            module=self.store.latest_module,
            producer=value.producer,
            shape=tuple(shape),
            dtype=dtype,
            device=value.device,
            nbytes=value.nbytes,
        )
        match = self.placement.matcher.first(info)
        if match is None or not isinstance(match.policy, Undo):
            return False
        self.placement.matcher.tags_used.update(tags)
        return True

    def _cloned_buffer(self, value: Value) -> Value | None:
        """Recognise `new = old.clone()` followed by a write to `new`."""
        recipe = value.recipe
        if recipe is None or recipe.name != "aten.clone" or value.save_count:
            return None
        source, layout = recipe.parents[0], recipe.first_layout
        same = layout == value.layout and source.nbytes == value.nbytes
        return source if same and self._is_claimed(source) else None


def _overwritten(store: Store, old: Value, view: View, base: str, args: Any) -> Patch:
    addressing = _ADDRESSING.get(base)
    if addressing is None:
        return reversal.copy_out(store, old, view)
    if addressing == "indexing":
        return reversal.copy_out(store, old, view, addressing, 0, args[1])
    return reversal.copy_out(store, old, view, addressing, args[1], args[2:3])


def _out_of_place(store: Store, buffer: View, base: str, args: Any) -> _Update | None:
    old, full = buffer
    if not full.covers(old.nbytes) or not full.size:
        return None
    if base in _SELECTIONS:
        return _selection(store, buffer, base, args[1], args[2])
    if base in _SLICES:
        buffer = View(old, plain_layout(_SLICES[base](full.on(data(old)), *args[2:])))
    patch = _overwritten(store, old, buffer, base, args)

    def reverse(new: Value, out: Tensor) -> Reversal:
        return Reversal(old.nbytes, new, [Patch(full, View(new, plain_layout(out)))], [patch])

    return _Update(old, reverse)


def _selection(store: Store, buffer: View, base: str, dim: int, index: Tensor) -> _Update | None:
    """Store the rows that `index` leaves out, if it takes whole rows and none of them twice."""
    old, full = buffer
    rank = len(full.size)
    if kind_of(index) is None or not -rank <= dim < rank or not index.numel():
        return None
    dim %= rank
    if base == "index_select":
        slots = index.reshape([-1 if axis == dim else 1 for axis in range(rank)])
    elif index.dim() == rank and index.shape == narrow(full, dim, 0, index.shape[dim]).size:
        slots = reversal.unexpanded(index)
        if slots.shape[dim] != index.shape[dim]:
            return None
    else:
        return None
    size, count = full.size[dim], slots.shape[dim]
    if count > size or 2 * slots.nbytes > narrow(full, dim, 0, count).nbytes:
        return None  # the indices would cost about as much as the elements
    ordered = slots.sort(dim).values
    if ordered.min() < 0 or ordered.max() >= size or not ordered.diff(dim=dim).all():
        return None
    missing = reversal.complement(slots, dim, size).int()
    missing = missing.expand(narrow(full, dim, 0, size - count).size)
    patch = reversal.copy_out(store, old, buffer, "elements", dim, [missing])
    # Slots that were taken in ascending order follow from the missing ones.
    addressing: reversal.Addressing = "other elements"
    indices = patch.indices
    if not torch.equal(ordered, slots):
        taken = slots.int().expand(narrow(full, dim, 0, count).size)
        addressing, indices = "elements", (reversal.own_index(store, old, taken),)

    def reverse(new: Value, out: Tensor) -> Reversal:
        shared = Patch(full, View(new, plain_layout(out)), addressing, dim, indices)
        return _Provisional(old.nbytes, new, [shared], [patch])

    return _Update(old, reverse)


def _concatenation(
    store: Store, buffer: View, views: list[View | None], args: Any
) -> _Update | None:
    """Find the slices of the old storage among the inputs, and store the gaps between them."""
    old, part = buffer
    rank, dim = len(part.size), args[1] if len(args) > 1 else 0
    if not -rank <= dim < rank or any(tensor.dtype != part.dtype for tensor in args[0]):
        return None
    dim %= rank
    row = narrow(part, dim, 0, 1).nbytes
    full = narrow(part._replace(offset=0), dim, 0, old.nbytes // max(row, 1))
    if not full.covers(old.nbytes):
        return None
    pieces, position = [], 0
    for tensor, view in zip(args[0], views, strict=True):
        if tensor.dim() != rank:
            continue  # cat skips legacy empty tensors
        length = tensor.shape[dim]
        if length and view is not None and view.value is old:
            start = reversal.start_of(view.layout, dim)
            if view.layout == narrow(full, dim, start, length):
                pieces.append((view.layout, position))
        position += length
    if not pieces:
        return None
    patches = reversal.copy_gaps(store, old, full, dim, [piece for piece, _ in pieces])

    def reverse(new: Value, out: Tensor) -> Reversal:
        result = plain_layout(out)
        shared = [Patch(x, View(new, narrow(result, dim, at, x.size[dim]))) for x, at in pieces]
        action = _Provisional(old.nbytes, new, shared, patches)
        action.joined = result, dim
        return action

    return _Update(old, reverse)
