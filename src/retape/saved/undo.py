"""Recognising a buffer's updates, so that an old state can be dropped and rebuilt from the next.

The newest state is always a root, which is why these recipes cannot form a cycle with the forward
ones.
"""

from typing import Any

import torch

from retape._core.layout import Layout, flat
from retape._torch.operators import Operator
from retape._torch.storage import kind_of
from retape.saved import moves, placement, reversal
from retape.saved.calls import Call
from retape.saved.checksum import checksum
from retape.saved.handles import Saves
from retape.saved.info import SavedInfo
from retape.saved.ledger import Ledger
from retape.saved.policies.base import Undo
from retape.saved.reversal import Addressing, Block, Patch, Reversal, Selection, data, narrow
from retape.saved.rules import first_match
from retape.saved.values import Lineage, Value, View

Tensor = torch.Tensor
aten = torch.ops.aten
_ADDRESSING: dict[str, Addressing] = {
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
UPDATES = frozenset({*_ADDRESSING, *_SLICES, *_SELECTIONS, "cat"})
_CURSORS = 2


class _States(Lineage):
    """The states of one buffer."""


class _Provisional(Reversal):
    """From an operator that may have only read the buffer. A later update takes its place."""

    joined: tuple[Layout, int] | None = None
    """For a concatenation, its result and dimension."""


class Step:
    """One update of a buffer, from just before the operator runs until just after."""

    saves: Saves | None = None
    joins: int | None = None
    """The dimension of a concatenation."""
    selection: Selection | None = None

    def __init__(self, old: Value, patches: list[Patch], written: Value | None = None) -> None:
        self.old, self.patches = old, patches
        self.storage = None if written is None else written.live_storage()
        """The storage that is updated in place, if any."""
        self.pieces: list[tuple[Layout, int]] = []
        """Parts of the old storage, each with the position where it lands."""

    def detach(self, ledger: Ledger) -> None:
        """Keep the saves of the old state from following the storage through the write."""
        self.saves, self.old.saves = self.old.saved(), None

    def finish(self, ledger: Ledger, out: Any) -> None:
        old, saves, storage = self.old, self.saves, self.storage
        if saves is not None:
            saves.follow(old)
            saves.frozen |= storage is not None and old.link is None
        if storage is None:
            if kind_of(out) is None:
                return
            storage = out.untyped_storage()
        if (new := ledger.find(storage)) is None:
            return
        previous = old.recipe
        new.recipe = None
        ledger.hold(new, storage)
        if not isinstance(old.lineage, _States):
            old.lineage = _States(_CURSORS)
        new.lineage = old.lineage
        _drop(old, self._reversal(new, out))
        if isinstance(previous, _Provisional):
            with moves.working(ledger):
                _turn_around(ledger, old, previous)

    def _reversal(self, new: Value, out: Any) -> Reversal:
        nbytes = self.old.nbytes
        if self.storage is not None:
            return Reversal(nbytes, new, (), self.patches)
        result, dim = reversal.layout(out), self.joins
        if self.selection is not None:
            return _Provisional(nbytes, new, [self.selection._replace(source=result)], self.patches)
        if dim is None:
            return Reversal(nbytes, new, [Block(self.pieces[0][0], result)], self.patches)
        blocks = [Block(part, narrow(result, dim, at, part.size[dim])) for part, at in self.pieces]
        recipe = _Provisional(nbytes, new, blocks, self.patches)
        recipe.joined = result, dim
        return recipe


def _drop(state: Value, recipe: Reversal) -> None:
    recipe.makes(state)
    state.release()
    state.watch = state.packed = None


def _turn_around(ledger: Ledger, state: Value, read: _Provisional) -> None:
    """`cat([state, rows])` was not the next state after all, so rebuild it from `state`."""
    result, storage = read.source, read.source.live_storage()
    if read.joined is None or storage is None or result.recipe is not None:
        return
    if result.saved() is None and all(reader is read for reader in result.dependents()):
        return
    blocks = [Block(part.source, part.target) for part in read.shared]
    patches = reversal.copy_gaps(ledger, result, *read.joined, [part.target for part in blocks])
    _seal(ledger, result, storage)
    _drop(result, Reversal(result.nbytes, state, blocks, patches))


def whole(value: Value) -> Layout:
    return flat(value.nbytes)


def prepare(
    ledger: Ledger, op: Operator, args: Any, kwargs: dict[str, Any], writes: list[View]
) -> list[Step]:
    """Store what the coming operator will overwrite in any buffer that an Undo rule claims."""
    if op.base.startswith("resize"):
        return []
    steps = []
    for view in writes:
        old = view.value if _is_claimed(ledger, view.value) else _cloned_buffer(ledger, view.value)
        if old is not None:
            with moves.working(ledger):
                base = op.base if op.writes == ("self",) else ""
                steps.append(Step(old, [_overwritten(ledger, old, view, base, args)], view.value))
                _seal(ledger, old, data(view.value))
    if not op.writes and op.base in UPDATES:
        views = [ledger.view(tensor) for tensor in (args[0] if op.base == "cat" else args[:1])]
        claimed = [view for view in views if view and _is_claimed(ledger, view.value)]
        if claimed:
            buffer = max(claimed, key=lambda v: (not v.value.is_inverted(), v.layout.nbytes))
            with moves.working(ledger):
                if op.base == "cat":
                    step = _concatenation(ledger, buffer, views, args)
                else:
                    step = _out_of_place(ledger, buffer, op.base, args)
                if step is not None:
                    _seal(ledger, buffer.value, data(buffer.value))
                    steps.append(step)
    return steps


def _seal(ledger: Ledger, state: Value, storage: torch.UntypedStorage) -> None:
    """Do all that needs the data of `state`, which is about to go."""
    state.checksum = checksum(storage)
    state.policy = state.policy or Undo()
    if state.live_storage() is not None:
        placement.resolve(ledger, state)


def _is_claimed(ledger: Ledger, value: Value) -> bool:
    if value.parameter or not value.nbytes:
        return False
    if value.is_inverted():
        return isinstance(value.recipe, _Provisional) and not value.recipe.source.is_inverted()
    saves = value.saved()
    if saves is None and not value.is_read() and not torch.is_grad_enabled():
        return False
    if value.policy is not None:
        return isinstance(value.policy, Undo)
    for handle in saves.waiting() if saves else ():
        match = first_match(ledger, handle.info())
        if match is not None and not match[2]:
            return isinstance(match[1].policy, Undo)
    return _is_tagged(ledger, value) or isinstance(value.lineage, _States)


def _is_tagged(ledger: Ledger, value: Value) -> bool:
    """Whether the first rule for a tag on `value`, of which only copies may be saved, is Undo."""
    tags = {name: fields for _, name, fields in value.names.entries} if value.names else {}
    if not tags:
        return False
    dtype, shape = value.layout[:2]
    info = SavedInfo(
        tags=tags,
        module=ledger.tally.module,
        producer=value.producer,
        shape=tuple(shape),
        dtype=dtype,
        device=value.device,
        nbytes=value.nbytes,
    )
    match = first_match(ledger, info)
    if match is None or not isinstance(match[1].policy, Undo):
        return False
    ledger.tally.tags_used.update(tags)
    return True


def _cloned_buffer(ledger: Ledger, value: Value) -> Value | None:
    """Recognise `new = old.clone()` followed by a write to `new`."""
    recipe = value.recipe
    if not isinstance(recipe, Call) or recipe.op.base != "clone" or value.saved() is not None:
        return None
    source, layout = recipe.views[0]
    same = layout == value.layout and source.nbytes == value.nbytes
    return source if same and _is_claimed(ledger, source) else None


def _overwritten(ledger: Ledger, old: Value, view: View, base: str, args: Any) -> Patch:
    addressing = _ADDRESSING.get(base)
    if addressing is None:
        return reversal.copy_out(ledger, old, view)
    if addressing == "indexing":
        return reversal.copy_out(ledger, old, view, addressing, 0, args[1])
    return reversal.copy_out(ledger, old, view, addressing, args[1], args[2:3])


def _out_of_place(ledger: Ledger, buffer: View, base: str, args: Any) -> Step | None:
    old, full = buffer
    if not full.covers(old.nbytes) or not full.size:
        return None
    if base in _SELECTIONS:
        return _selection(ledger, buffer, base, args[1], args[2])
    if base in _SLICES:
        buffer = View(old, reversal.layout(_SLICES[base](full.on(data(old)), *args[2:])))
    step = Step(old, [_overwritten(ledger, old, buffer, base, args)])
    step.pieces = [(full, 0)]
    return step


def _selection(ledger: Ledger, buffer: View, base: str, dim: int, index: Tensor) -> Step | None:
    """Store the rows that `index` leaves out, if it takes whole rows and none of them twice."""
    old, full = buffer
    rank = len(full.size)
    if kind_of(index) is None or not -rank <= dim < rank or not index.numel():
        return None
    dim %= rank
    if base == "index_select":
        slots = index.reshape([-1 if axis == dim else 1 for axis in range(rank)])
    elif index.dim() == rank and index.shape == narrow(full, dim, 0, index.shape[dim]).size:
        slots = reversal.layout(index).unexpanded().on(index.untyped_storage())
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
    patch = reversal.copy_out(ledger, old, buffer, "elements", dim, [missing])
    stored = None if torch.equal(ordered, slots) else reversal.own_index(ledger, old, slots.int())
    step = Step(old, [patch])
    assert patch.indices[0] is not None
    step.selection = Selection(full, full, dim, patch.indices[0], stored)
    return step


def _concatenation(
    ledger: Ledger, buffer: View, views: list[View | None], args: Any
) -> Step | None:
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
    step = Step(old, reversal.copy_gaps(ledger, old, full, dim, [piece for piece, _ in pieces]))
    step.pieces, step.joins = pieces, dim
    return step
