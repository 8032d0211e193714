"""Roots that only recipes need: keeping them safe from writes, and not keeping them needlessly."""

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from retape._core.layout import Layout
from retape._torch.storage import kind_of
from retape.saved import moves, planner, replay
from retape.saved.ledger import Ledger
from retape.saved.values import Recipe, Value, View

_ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()
_hook: Any = None


def adopt(ledger: Ledger, root: Value, reason: str, named_as: Value | None = None) -> None:
    """Start to pay for a root that no save accounts for."""
    root.pending = False
    ledger.charge(root)
    ledger.offer(root)
    ledger.tally.note_extra(root, reason, named_as)


def own(ledger: Ledger, tensor: torch.Tensor, part_of: Value) -> View:
    """Make a root of elements that were copied out of `part_of` in order to rebuild it."""
    storage, layout = tensor.untyped_storage(), Layout(tensor.dtype, tensor.shape, tensor.stride())
    value = Value(layout, storage.nbytes(), storage.device, ledger.epoch)
    value.storage, value.producer = storage, part_of.producer
    adopt(ledger, value, "needed to rebuild it", part_of)
    return View(value, layout)


def preserve(ledger: Ledger, root: Value) -> None:
    """Give `root` its own copy of a storage that is about to be written."""
    storage = root.live_storage()
    if root.packed is not None:
        root.release()  # its packed form is such a copy
        root.watch = None
    elif storage is not None:
        root.storage = moves.copy_of(storage)
        root.parameter, root.watch = False, None
        adopt(ledger, root, "overwritten input of a recipe")
        ledger.spare.add(root)


def release(ledger: Ledger, roots: Sequence[Value], limit: float = math.inf) -> bool:
    """Hold what is made from `roots` in their place, if that takes no more memory.

    Without this, a large opaque tensor would stay alive in order to recompute a small one. With a
    `limit` on the search this is a matter of choice, and the price includes tensors that the
    forward code has not saved yet, as they could no longer be evicted.
    """
    frontier = _frontier(roots, limit)
    if frontier is None:
        return False
    if _size(v for v in frontier if limit < math.inf or v.saved() is not None) > _size(roots):
        return False
    if ledger.sharded and any(v.live_storage() is None and not v.packed for v in frontier):
        return False  # a replay now might find its weights gone
    for value in frontier:
        if value.packed is None and value.storage is None:
            storage = replay.fetch(ledger, value)
            if value.storage is None:
                ledger.hold(value, storage)
        value.recipe, value.opaque = None, True
    for root in roots:
        ledger.spare.discard(root)
        if not root.is_read() and root.saved() is None:
            root.release()
            root.packed = None
    return True


def _size(values: Iterable[Value]) -> int:
    bits = (v.nbytes // (8 * v.layout.dtype.itemsize) if v.mask else v.nbytes for v in values)
    return sum(bits)


def _frontier(roots: Sequence[Value], limit: float) -> list[Value] | None:
    """Return the first values downstream that are saved or still in use, oldest first."""
    found: dict[Value, int] = {}
    seen: set[Recipe] = set()
    stack = list(roots)
    while stack:
        for recipe in stack.pop().dependents():
            if recipe.inverse or len(seen) > limit:
                return None
            if recipe not in seen:
                seen.add(recipe)
                for value in recipe.results():
                    if value.saved() is not None or value.link is not None or value.packed:
                        found[value] = recipe.index
                    else:
                        stack.append(value)
    return sorted(found, key=found.__getitem__)


def guard_parameters(ledger: Ledger) -> None:
    """From now on, end the recipes that read a parameter before an optimizer changes it."""
    global _hook
    _ledgers.add(ledger)
    if _hook is None:
        _hook = register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling():
        return  # the version check and the checksum still stand
    for ledger in list(_ledgers):
        # Inside a block the recorder sees the writes themselves.
        if ledger.links and ledger.observer is None:
            with moves.working(ledger):
                _end_recipes(ledger, optimizer)


def _end_recipes(ledger: Ledger, optimizer: torch.optim.Optimizer) -> None:
    stepped = (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
    found = (ledger.find(p.untyped_storage()) for p in stepped if kind_of(p) is not None)
    roots = [value for value in found if value is not None and value.is_read()]
    if roots and not release(ledger, roots):
        for root in roots:
            preserve(ledger, root)
            if root.link is not None:
                root.link.cut()
    planner.make_room(ledger)
    ledger.checker.finish()
