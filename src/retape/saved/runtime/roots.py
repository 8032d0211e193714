"""Roots that only recipes need: keeping them safe from writes, and not keeping them needlessly."""

import math
from collections.abc import Iterable, Sequence

import torch

from retape._core.layout import Layout
from retape.saved.runtime.engine import Recipe, Storage, Store, Value, View
from retape.saved.runtime.packing import copy_of


def list_extra(store: Store, value: Value, reason: str, named_as: Value | None = None) -> None:
    """Put a value in the report that is held although autograd did not save it."""
    if value.record is None:
        record = store.open_record(value, store.module)
        record.reason = reason
        if (names := (named_as or value).names) is not None and names.entries:
            record.add_view(names, names.entries[-1][0])


def own(store: Store, tensor: torch.Tensor, part_of: Value) -> View:
    """Make a root of elements that were copied out of `part_of` in order to rebuild it."""
    storage, layout = tensor.untyped_storage(), Layout(tensor.dtype, tensor.shape, tensor.stride())
    value = store.begin(storage, layout)
    value.unlink()
    value.keep(storage)
    value.producer = part_of.producer
    value.charge()
    list_extra(store, value, "needed to rebuild it", part_of)
    return View(value, layout)


def is_needed_as_it_is(value: Value) -> bool:
    """Whether recipes read this very storage, and could not make its contents again."""
    unheld = value.latent is not None and value.storage is None
    return value.recipe is None and not unheld and value.is_read()


class Roots:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._spare: set[int] = set()
        """Roots that no save accounts for, and that could be given up."""

    def note_spare(self, root: Value) -> None:
        self._spare.add(root.id)
        if len(self._spare) > 2 * len(self._store):
            self.spare()

    def spare(self) -> list[Value]:
        found = list(filter(None, map(self._store.value, sorted(self._spare))))
        self._spare = {root.id for root in found}
        return [root for root in found if root.charged and root.saved() is None]

    def before_write(self, root: Value) -> None:
        """See to it that the recipes which read `root` do not read what is about to be written."""
        unproven = all(reader.is_latent for reader in root.dependents())
        if not (unproven and self.release([root]) and not root.is_read()):
            self.preserve(root)

    def preserve(self, root: Value) -> None:
        """Give `root` its own copy of a storage that is about to be written."""
        storage = root.live_storage()
        if root.packed is not None:
            root.release()  # its packed form is such a copy
            root.unwatch()
        elif storage is not None:
            self.replace(root, copy_of(storage))

    def replace(self, root: Value, copy: Storage) -> None:
        root.keep(copy)
        root.parameter = False
        root.unwatch()
        root.charge()
        list_extra(self._store, root, "overwritten input of a recipe")
        self.note_spare(root)

    def release(self, roots: Sequence[Value], limit: float = math.inf) -> bool:
        """Hold what is made from `roots` in their place, if that takes no more memory.

        Without this, a large opaque tensor would stay alive in order to recompute a small one. With
        a `limit` on the search this is a matter of choice, and the price includes tensors that the
        forward code has not saved yet, as they could no longer be evicted.
        """
        store = self._store
        # If the roots have latent recipes, all that they lead to can stay latent too.
        latent = all(root.latent is not None for root in roots)
        frontier = _frontier(roots, limit, latent)
        if frontier is None:
            return False
        counted = (v for v in frontier if v.recipe and (limit < math.inf or v.saved() is not None))
        if _size(counted) > _size(roots):
            return False
        if store.sharded and any(v.live_storage() is None and not v.packed for v in frontier):
            return False  # a replay now might find its weights gone
        for value in frontier:
            if value.packed is None and value.storage is None:
                storage = store.fetch(value)
                if value.storage is None:
                    store.hold(value, storage)
            value.demote() if latent else value.sever()
            value.opaque, value.cause = True, value.cause or roots[0].cause or roots[0].producer
        for root in roots:
            self._spare.discard(root.id)
            if (latent or not root.is_read()) and root.saved() is None:
                root.release()
                root.set_packed(None)
        return True


def _size(values: Iterable[Value]) -> int:
    return sum(v.nbytes // (8 * v.layout.dtype.itemsize) if v.mask else v.nbytes for v in values)


def _frontier(roots: Sequence[Value], limit: float, latent: bool) -> list[Value] | None:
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
                    if value.latent is not None and latent:
                        continue
                    held = value.packed or (value.latent and value.storage is not None)
                    if held or value.saved() is not None or value.is_linked():
                        found[value] = recipe.id
                    else:
                        stack.append(value)
    return sorted(found, key=found.__getitem__)
