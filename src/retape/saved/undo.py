"""Running a buffer's updates backwards: an old state is the next one, plus what was overwritten.

Only copies are involved, so the result is exact. The newest state is always a root, which is why
these recipes cannot form a cycle with the forward ones.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from retape._core.layout import Layout, flat, layout_of
from retape._torch.operators import Operator
from retape._torch.storage import kind_of
from retape.saved import costs, moves, roots
from retape.saved.calls import Call
from retape.saved.checksum import checksum
from retape.saved.ledger import Ledger
from retape.saved.policies.base import Undo
from retape.saved.rules import any_matches, first_match
from retape.saved.values import Lineage, Recipe, Value, View

Tensor = torch.Tensor
aten = torch.ops.aten
_BY_ROWS = frozenset({"index_copy", "index_add"})
_BY_ELEMENTS = frozenset({"scatter", "scatter_add", "scatter_reduce"})
_BY_INDEXING = frozenset({"index_put", "_index_put_impl"})
_BY_SLICE = frozenset({"slice_scatter", "select_scatter"})
UPDATES = _BY_ROWS | _BY_ELEMENTS | _BY_INDEXING | _BY_SLICE | {"cat"}
_CURSORS = 2


class _Patch:
    """Old elements, and where in the old storage they go."""

    def __init__(self, region: Layout, rows: View, base: str = "", dim: int = 0) -> None:
        self.region, self.rows, self.base, self.dim = region, rows, base, dim
        self.indices: list[View | None] = []

    def apply(self, storage: torch.UntypedStorage, read: Callable[[View], Tensor]) -> None:
        target, rows = self.region.on(storage), read(self.rows)
        indices = [index and read(index) for index in self.indices]
        if self.base in _BY_ROWS:
            aten.index_copy_(target, self.dim, indices[0], rows)
        elif self.base in _BY_ELEMENTS:
            aten.scatter_.src(target, self.dim, indices[0], rows)
        elif self.base in _BY_INDEXING:
            aten.index_put_(target, indices, rows)
        else:
            target.copy_(rows)


class _Reversal(Recipe):
    inverse = True
    action = "Undo"

    def __init__(self, step: "Step", new: Value, pieces: list[tuple[Layout, Layout]]) -> None:
        stored = [view for patch in step.patches for view in (patch.rows, *patch.indices) if view]
        super().__init__([new, *(view.value for view in stored)])
        self.new, self.pieces, self.patches = new, pieces, step.patches
        self.nbytes = step.old.nbytes
        if new.nbytes == self.nbytes and step.whole and all(a == b for a, b in pieces):
            self.overwrites = new

    def run(self, read: Callable[[View], Tensor]) -> Sequence[Tensor]:
        if self.overwrites is not None:
            result = read(View(self.new, flat(self.nbytes)))
        else:
            result = torch.empty(self.nbytes, dtype=torch.uint8, device=self.new.device)
            for old, new in self.pieces:
                old.on(result.untyped_storage()).copy_(read(View(self.new, new)))
        for patch in self.patches:
            patch.apply(result.untyped_storage(), read)
        return (result,)

    def cost(self) -> float:
        return costs.estimate(self.new.device, torch.uint8, 2 * self.nbytes, 0)


class Step:
    """One update of a buffer, from just before the operator runs until just after."""

    def __init__(self, old: Value, written: Value | None = None) -> None:
        self.old = old
        self.storage = None if written is None else written.live_storage()
        """The storage that is updated in place, if any."""
        self.patches: list[_Patch] = []
        self.pieces: list[tuple[Layout, int, int]] = []
        """Parts of the old storage, each with the dimension and start where it lands."""
        self.whole = True

    def detach(self, ledger: Ledger) -> None:
        """Keep the saves of the old state from following the storage through the write."""
        self.saves, self.old.saves = self.old.saved(), None

    def finish(self, ledger: Ledger, out: Any) -> None:
        old, saves = self.old, self.saves
        if saves is not None:
            saves.follow(old)
        if self.storage is not None:
            new, pieces = ledger.find(self.storage), []
            assert new is not None
            if saves is not None and old.link is None:
                saves.frozen = True
            ledger.hold(new, self.storage)
        else:
            new, kind = ledger.find(out.untyped_storage()), kind_of(out)
            if new is None or kind is None:
                return
            result = layout_of(out, kind)
            pieces = [(p, _narrow(result, dim, at, p.size[dim])) for p, dim, at in self.pieces]
            ledger.hold(new, out.untyped_storage())
        new.recipe = None
        new.lineage = old.lineage = old.lineage or Lineage(_CURSORS)
        old.watch = None
        _Reversal(self, new, pieces).makes(old)
        old.release()
        old.packed = None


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
                step = Step(old, view.value)
                single = op.writes == ("self",)
                step.patches = [_overwritten(ledger, old, view, op if single else None, args)]
                old.checksum = checksum(_data(view.value))
                steps.append(step)
    if not op.writes and op.base in UPDATES:
        inputs = args[0] if op.base == "cat" else args[:1]
        views = [_view(ledger, tensor) for tensor in inputs]
        claimed = (view for view in views if view and _is_claimed(ledger, view.value))
        if (buffer := max(claimed, key=lambda view: view.value.nbytes, default=None)) is not None:
            with moves.working(ledger):
                made = _concatenation if op.base == "cat" else _functional_update
                if (found := made(ledger, buffer, views, op, args)) is not None:
                    buffer.value.checksum = checksum(_data(buffer.value))
                    steps.append(found)
    return steps


def _is_claimed(ledger: Ledger, value: Value) -> bool:
    if value.parameter or value.undefined or (value.recipe is not None and value.recipe.inverse):
        return False
    saves = value.saved()
    if saves is None and not value.is_read():
        return False
    if value.lineage is not None or isinstance(value.policy, Undo):
        return True
    matches = (first_match(ledger, handle.info()) for handle in saves.waiting()) if saves else ()
    for match in matches:
        if match is not None and not match[2]:
            return isinstance(match[1].policy, Undo)
    tags = [name for _, name, _ in value.names.entries] if value.names else []
    rules = (rule for rule in ledger.rules if rule.tag and any_matches(rule.tag, tags))
    return isinstance(next((rule.policy for rule in rules), None), Undo)


def _cloned_buffer(ledger: Ledger, value: Value) -> Value | None:
    """Recognise `new = old.clone()` followed by a write to `new`."""
    recipe = value.recipe
    if not isinstance(recipe, Call) or recipe.op.base != "clone" or value.saved() is not None:
        return None
    source, layout = recipe.views[0]
    same = layout == value.layout and source.nbytes == value.nbytes
    return source if same and _is_claimed(ledger, source) else None


def _functional_update(
    ledger: Ledger, buffer: View, views: list[View | None], op: Operator, args: Any
) -> Step | None:
    if not buffer.layout.covers(buffer.value.nbytes) or not buffer.layout.size:
        return None
    step = Step(buffer.value)
    step.pieces = [(buffer.layout, 0, 0)]
    if op.base in _BY_SLICE:
        select = aten.slice if op.base == "slice_scatter" else aten.select
        region = select(buffer.layout.on(_data(buffer.value)), *args[2:])
        buffer = View(buffer.value, _layout(region))
    step.patches = [_overwritten(ledger, buffer.value, buffer, op, args)]
    return step


def _concatenation(
    ledger: Ledger, buffer: View, views: list[View | None], op: Operator, args: Any
) -> Step | None:
    """Find the slices of the old storage among the inputs, and store the gaps between them."""
    old, full = buffer.value, buffer.value.layout
    if not full.covers(old.nbytes) or len(full.size) != len(buffer.layout.size):
        return None
    if any(tensor.dtype != full.dtype for tensor in args[0]):
        return None
    dim = (args[1] if len(args) > 1 else 0) % len(full.size)
    step, position, spans = Step(old), 0, []
    step.whole = False
    for tensor, view in zip(args[0], views, strict=True):
        if tensor.dim() != len(full.size):
            continue  # cat skips legacy empty tensors
        length = tensor.shape[dim]
        if view is not None and view.value is old:
            start = view.layout.offset // max(full.stride[dim], 1)
            if start + length <= full.size[dim] and view.layout == _narrow(
                full, dim, start, length
            ):
                step.pieces.append((view.layout, dim, position))
                spans.append((start, start + length))
        position += length
    if not spans:
        return None
    covered = 0
    for start, end in [*sorted(spans), (full.size[dim], full.size[dim])]:
        if start > covered:
            gap = View(old, _narrow(full, dim, covered, start - covered))
            step.patches.append(_overwritten(ledger, old, gap, None, ()))
        covered = max(covered, end)
    return step


def _overwritten(ledger: Ledger, old: Value, view: View, op: Operator | None, args: Any) -> _Patch:
    base = "" if op is None else op.base
    region = view.layout if base in UPDATES else view.layout.unexpanded()
    target = region.on(_data(view.value))
    dim, indices = 0, []
    if base in _BY_ROWS:
        dim, indices = args[1], [args[2].long()]
        rows = target.index_select(dim, args[2].reshape(-1))
    elif base in _BY_ELEMENTS:
        dim, indices = args[1], [args[2]]
        rows = target.gather(dim, args[2])
    elif base in _BY_INDEXING:
        indices = list(args[1])
        rows = aten.index(target, indices)
    else:
        rows = target.clone()
    patch = _Patch(region, roots.own(ledger, rows, old), base, dim)
    for index in indices:
        patch.indices.append(None if index is None else _own_copy(ledger, old, index))
    return patch


def _own_copy(ledger: Ledger, old: Value, index: Tensor) -> View:
    """Copy an index, which may have been computed from the buffer, without expanding it."""
    compact = _layout(index).unexpanded().on(index.untyped_storage()).detach().clone()
    return View(roots.own(ledger, compact, old).value, _layout(compact.expand(index.shape)))


def _narrow(layout: Layout, dim: int, start: int, length: int) -> Layout:
    size = (*layout.size[:dim], length, *layout.size[dim + 1 :])
    return layout._replace(size=size, offset=layout.offset + start * layout.stride[dim])


def _layout(tensor: Tensor) -> Layout:
    kind = kind_of(tensor)
    assert kind is not None
    return layout_of(tensor, kind)


def _view(ledger: Ledger, tensor: Tensor) -> View | None:
    kind = kind_of(tensor)
    return None if kind is None else View(ledger.identify(tensor, kind), layout_of(tensor, kind))


def _data(value: Value) -> torch.UntypedStorage:
    storage = value.live_storage()
    assert storage is not None
    return storage
