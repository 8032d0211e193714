"""The inverses that a user declares with `rebuild`."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from retape._core import pytree
from retape._core.errors import RetapeError
from retape._core.layout import Layout, flat
from retape._torch.storage import version
from retape.saved.backend import Inverse
from retape.saved.errors import RestoreError
from retape.saved.info import tags_on
from retape.saved.inverse.reversal import own, view_of
from retape.saved.memory.checksum import is_same
from retape.saved.policies.calling import as_storage
from retape.saved.runtime import Runtime
from retape.saved.store import Action, Origin, Read, Store, Value, View


class _Function:
    """The user's function, with its tensor arguments taken out."""

    def __init__(
        self, fn: Callable[..., torch.Tensor], args: Any, autocast: dict[str, Any]
    ) -> None:
        self.fn, self.autocast = fn, autocast
        self.leaves, self.spec = pytree.flatten(args)

    def __call__(self, read: Read) -> Any:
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


class _Inverse(Action):
    name = "Rebuild"

    def __init__(
        self, store: Store, target: View, function: _Function, rest: View | None, exact: bool
    ) -> None:
        self.views = [leaf for leaf in (*function.leaves, rest) if isinstance(leaf, View)]
        self.store = weakref.proxy(store)
        self.work = 0, 3 * target.value.nbytes, target.value.nbytes
        self.function, self.rest, self.exact = function, rest, exact
        self.layout, value = target.layout, target.value
        self.nbytes, self.device, self.checksum = value.nbytes, value.device, value.checksum

    def run(self, read: Read) -> Sequence[torch.Tensor]:
        if self.exact:
            result = self._arrange(self.function(read), read)
            # The replay checks no value downstream of one that may drift.
            drifts = any(view.value.drifts for view in self.views)
            if drifts and not self._is_original(result):
                raise RestoreError(
                    "It is to be rebuilt exactly, from a tensor that drifted under "
                    "rebuild(..., exact=False). Pass exact=False here too."
                )
            return (result,)
        before = _random_state(self.device)
        found = self.function(read)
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


def declare(runtime: Runtime, t: torch.Tensor, inverse: Inverse) -> None:
    function = _Function(inverse.fn, inverse.args, _autocast_state(t.device.type))
    with runtime.store.working():
        _declare(runtime, t, function, inverse.exact, inverse.keep_every)


def _declare(
    runtime: Runtime, t: torch.Tensor, function: _Function, exact: bool, keep_every: int | None
) -> None:
    store = runtime.store
    target = view_of(store, t)
    value = target.value
    if value.origin is Origin.PARAMETER:
        return  # its model keeps it
    tensors = [leaf for leaf in function.leaves if isinstance(leaf, torch.Tensor)]
    function.leaves = [view_of(store, x) if torch.is_tensor(x) else x for x in function.leaves]
    parents = [leaf.value for leaf in function.leaves if isinstance(leaf, View)]
    tags = tags_on(value.names, target.layout)
    runtime.matcher.tags_used.update(tags)
    if _leads_to(parents, value):
        name = f"the tensor tagged {next(reversed(tags))!r}" if tags else "this tensor"
        raise RetapeError(
            f"rebuild() would make a cycle: {name} is needed to rebuild its own arguments. A chain "
            "has to end in a tensor that is kept. For a buffer updated in place, use Undo()."
        )
    is_kept = keep_every is not None and value.chain_length + 1 >= keep_every
    if value.is_inverted or not t.numel() or is_kept:
        return  # the first way back stands
    for tensor in tensors:
        store.keep_as_root(tensor)  # its forward recipe may well lead through `t`
    storage, rest = t.untyped_storage(), None
    if not target.layout.covers(value.nbytes):
        everything = flat(value.nbytes).on(storage)
        rest = own(store, everything[_outside(target.layout, everything)], value)
    store.seal(value, storage)
    store.join_chain(value, parents)
    store.invert(value, _Inverse(store, target, function, rest, exact))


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


def _autocast_state(device_type: str) -> dict[str, Any]:
    enabled, dtype = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    return {"device_type": device_type, "enabled": enabled, "dtype": dtype, "cache_enabled": False}
