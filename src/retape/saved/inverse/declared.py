"""The inverses that a user declares with `rebuild`."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from retape._core import pytree
from retape._core.errors import RetapeError
from retape._core.layout import Layout, flat
from retape._torch.storage import version
from retape.saved.errors import RestoreError
from retape.saved.info import Inverse, tags_on
from retape.saved.inverse.reversal import own, view_of
from retape.saved.memory.checksum import is_same
from retape.saved.policies.calling import as_storage
from retape.saved.rules import Matcher
from retape.saved.store import Action, Origin, Read, Store, Value, View


class _Rebuild(Action):
    """Calls the user's function under the autocast state of the call of `rebuild`."""

    name = "Rebuild"

    def __init__(
        self,
        store: Store,
        target: View,
        inverse: Inverse,
        rest: View | None,
        autocast: dict[str, Any],
    ) -> None:
        leaves, self.spec = pytree.flatten(inverse.args)
        self.leaves = [view_of(store, x) if torch.is_tensor(x) else x for x in leaves]
        self.views = [leaf for leaf in (*self.leaves, rest) if isinstance(leaf, View)]
        self.store = weakref.proxy(store)
        self.fn, self.exact, self.autocast = inverse.fn, inverse.exact, autocast
        self.rest = rest
        """The bytes of the storage that the target does not view."""
        value, self.layout = target
        self.work = 0, 3 * value.nbytes, value.nbytes
        self.nbytes, self.device, self.checksum = value.nbytes, value.device, value.checksum

    def _call(self, read: Read) -> Any:
        leaves = [read(leaf) if isinstance(leaf, View) else leaf for leaf in self.leaves]
        tensors = [(x, version(x)) for x in leaves if isinstance(x, torch.Tensor)]
        with torch.no_grad(), torch.autocast(**self.autocast):
            result = self.fn(*pytree.unflatten(leaves, self.spec))
        if any(version(tensor) != before for tensor, before in tensors):
            raise RestoreError(
                "The function given to rebuild() modified an argument in place, and other saves "
                "need that tensor. Work on a clone."
            )
        return result

    def run(self, read: Read) -> Sequence[torch.Tensor]:
        if self.exact:
            result = self._arrange(self._call(read), read)
            # The replay checks no value downstream of one that may drift.
            drifts = any(view.value.drifts for view in self.views)
            if drifts and not self._is_original(result):
                raise RestoreError(
                    "It is to be rebuilt exactly, from a tensor that drifted under "
                    "rebuild(..., exact=False). Pass exact=False here too."
                )
            return (result,)
        before = _random_state(self.device)
        found = self._call(read)
        if not torch.equal(before, _random_state(self.device)):
            raise RestoreError(
                "The function given to rebuild() drew random numbers, as dropout does, and they "
                "are not those of the forward pass. Pass the mask as an argument, or seed the "
                "function inside torch.random.fork_rng()."
            )
        return (self._arrange(found, read),)

    def _is_original(self, result: torch.Tensor) -> bool:
        assert self.checksum is not None
        return is_same(self.store.checksum(result.untyped_storage()), self.checksum)

    def _arrange(self, found: Any, read: Read) -> torch.Tensor:
        """Lay out what the function returned as the original's storage was."""
        dtype, size = self.layout[:2]
        if not isinstance(found, torch.Tensor) or (found.dtype, found.shape) != (dtype, size):
            what = f"{found.dtype} {tuple(found.shape)}" if torch.is_tensor(found) else repr(found)
            raise RestoreError(
                f"The function given to rebuild() returned {what}, not {dtype} {tuple(size)}."
            )
        if self.rest is None:
            return flat(self.nbytes).on(as_storage(found, self.layout, self.device))
        result = torch.empty(self.nbytes, dtype=torch.uint8, device=self.device)
        result.masked_scatter_(_outside(self.layout, result), read(self.rest))
        compact = self.layout.unexpanded()
        compact.on(result.untyped_storage()).copy_(found[tuple(map(slice, compact.size))])
        return result


def declare(store: Store, matcher: Matcher, t: torch.Tensor, inverse: Inverse) -> None:
    """Drop `t`, to be rebuilt by `inverse`, unless it has to stay."""
    autocast = {
        "device_type": t.device.type,
        "enabled": torch.is_autocast_enabled(t.device.type),
        "dtype": torch.get_autocast_dtype(t.device.type),
        "cache_enabled": False,
    }
    with store.working():
        target = view_of(store, t)
        value = target.value
        if value.origin is Origin.PARAMETER:
            return  # its model keeps it
        tensors = pytree.tensors(inverse.args)
        parents = [store.identify(tensor) for tensor in tensors]
        tags = tags_on(value.names, target.layout)
        matcher.tags_used.update(tags)
        if _leads_to(parents, value):
            name = f"the tensor tagged {next(reversed(tags))!r}" if tags else "this tensor"
            raise RetapeError(
                f"rebuild() would make a cycle: {name} is needed to rebuild its own arguments. A "
                "chain has to end in a tensor that is kept. For a buffer updated in place, use "
                "Undo()."
            )
        is_kept = inverse.keep_every is not None and value.chain_length + 1 >= inverse.keep_every
        if value.is_inverted or not t.numel() or is_kept:
            return  # of two inverses, the first is kept
        for tensor in tensors:
            store.keep_as_root(tensor)  # its forward recipe may well lead through `t`
        storage, rest = t.untyped_storage(), None
        if not target.layout.covers(value.nbytes):
            everything = flat(value.nbytes).on(storage)
            rest = own(store, everything[_outside(target.layout, everything)], value)
        store.seal(value, storage)
        store.join_chain(value, parents)
        store.invert(value, _Rebuild(store, target, inverse, rest, autocast))


def _random_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.cat([torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)])


def _leads_to(starts: list[Value], target: Value) -> bool:
    """Whether rebuilding any of `starts` needs `target`."""
    if not any(reader.inverse for reader in target.readers):
        return target in starts
    seen, stack = set(starts), list(starts)
    while stack:
        recipe = stack.pop().recipe
        if recipe is not None and recipe.inverse:
            stack += [parent for parent in recipe.parents if parent not in seen]
            seen.update(recipe.parents)
    return target in seen


def _outside(layout: Layout, everything: torch.Tensor) -> torch.Tensor:
    """Mark the bytes of a storage that `layout` does not view."""
    marks = torch.ones_like(everything, dtype=torch.bool)
    compact = layout.unexpanded()._replace(conj=False, neg=False)
    compact.on(marks.untyped_storage()).zero_()
    return marks
