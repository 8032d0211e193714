"""`rebuild`: the user's own way back from later tensors to an earlier one."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from retape._core import pytree
from retape._core.errors import RetapeError, UsageError
from retape._core.layout import Layout, flat, layout_of
from retape._core.tags import active
from retape._torch.storage import kind_of, version
from retape.saved.errors import RestoreError
from retape.saved.info import tags_on
from retape.saved.inverse.lineage import Lineage
from retape.saved.runtime import packing, roots
from retape.saved.runtime.actions import Action, Read
from retape.saved.runtime.checksum import is_same
from retape.saved.runtime.draws import state_of
from retape.saved.runtime.engine import Store, Value, View
from retape.saved.runtime.owner import Runtime

T = TypeVar("T", bound=torch.Tensor)


def rebuild(
    t: T,
    fn: Callable[..., torch.Tensor],
    *args: Any,
    exact: bool = True,
    keep_every: int | None = None,
) -> T:
    """Declare that `t` equals `fn(*args)`, so that the tape may drop `t`. Returns `t`.

    Outside a `Tape` this does nothing.

    Args:
        t: A plain dense tensor.
        fn: Runs during backward, without gradients and under the autocast state of this call. Its
            side effects happen again, and tensors that it closes over are not watched.
        *args: Any values. Tensors may be nested in lists, tuples and dicts, and are kept unless
            they are rebuilt in their turn. A cycle is an error.
        exact: If True, a result that differs from `t` in any bit is an error. If False it may
            drift, the report marks it as lossy, and drawing random numbers is an error.
        keep_every: Keeps every n-th value of a chain, so that drift builds up over fewer steps.

    Example:
        ```python
        x = torch.randn(100, requires_grad=True)
        with retape.Tape():
            old = x * 2
            loss, new = old.sin().sum(), old.roll(1)
            retape.rebuild(old, torch.roll, new, -1)
        loss.backward()
        ```
    """
    if not isinstance(t, torch.Tensor) or not callable(fn):
        raise UsageError("rebuild(t, fn, *args) takes a tensor, then a function that returns it.")
    if keep_every is not None and (type(keep_every) is not int or keep_every < 1):
        raise UsageError(f"keep_every must be a positive integer or None, not {keep_every!r}.")
    session: Any = active.listener
    if getattr(session, "is_tape", False) and torch.is_grad_enabled():
        autocast = _autocast_state(t.device.type)
        with session.runtime.working():
            _declare(session.runtime, t, _Function(fn, args, autocast), exact, keep_every)
    return t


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
    inverse = True
    name = "Rebuild"

    def __init__(
        self, store: Store, target: View, function: _Function, rest: View | None, exact: bool
    ) -> None:
        self.views = [leaf for leaf in (*function.leaves, rest) if isinstance(leaf, View)]
        self.store, self.work = (
            weakref.proxy(store),
            (0, 3 * target.value.nbytes, target.value.nbytes),
        )
        self.function, self.rest, self.exact = function, rest, exact
        self.layout, value = target.layout, target.value
        self.nbytes, self.device, self.checksum = value.nbytes, value.device, value.checksum

    def run(self, read: Read) -> Sequence[torch.Tensor]:
        if self.exact:
            result = self._arrange(self.function(read), read)
            # The replay checks no value downstream of one that may drift.
            drifts = any(view.value.inexact for view in self.views)
            if drifts and not is_same(self.store.checksum(result.untyped_storage()), self.checksum):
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

    def _arrange(self, found: Any, read: Read) -> torch.Tensor:
        """Lay out what the function returned as the original's storage was."""
        dtype, size = self.layout[:2]
        if not isinstance(found, torch.Tensor) or (found.dtype, found.shape) != (dtype, size):
            what = f"{found.dtype} {tuple(found.shape)}" if torch.is_tensor(found) else repr(found)
            raise RestoreError(
                f"The function given to rebuild() returned {what}, not {dtype} {tuple(size)}."
            )
        if self.rest is None:
            return flat(self.nbytes).on(packing.as_storage(found, self.layout, self.device))
        result = torch.empty(self.nbytes, dtype=torch.uint8, device=self.device)
        result.masked_scatter_(_outside(self.layout, result), read(self.rest))
        compact = self.layout.unexpanded()
        compact.on(result.untyped_storage()).copy_(found[tuple(map(slice, compact.size))])
        return result


def _declare(
    runtime: Runtime, t: torch.Tensor, function: _Function, exact: bool, keep_every: int | None
) -> None:
    store = runtime.store
    target = _view(store, t)
    value = target.value
    if value.parameter:
        raise UsageError("rebuild() was given a parameter. Its model keeps it, so drop this call.")
    tensors = [leaf for leaf in function.leaves if isinstance(leaf, torch.Tensor)]
    function.leaves = [_view(store, x) if torch.is_tensor(x) else x for x in function.leaves]
    parents = [leaf.value for leaf in function.leaves if isinstance(leaf, View)]
    tags = tags_on(value.names, target.layout)
    runtime.matcher.tags_used.update(tags)
    if _leads_to(parents, value):
        name = f"the tensor tagged {next(reversed(tags))!r}" if tags else "this tensor"
        raise RetapeError(
            f"rebuild() would make a cycle: {name} is needed to rebuild its own arguments. A chain "
            "has to end in a tensor that is kept. For a buffer updated in place, use Undo()."
        )
    steps = value.rebuilt_from_it + 1
    if value.is_inverted() or not t.numel() or (keep_every is not None and steps >= keep_every):
        return  # the first way back stands, or `t` is kept
    for parent, tensor in zip(parents, tensors, strict=True):
        if not parent.is_inverted():
            # Its forward recipe may well lead through `t`.
            parent.sever()
            store.depend_on(parent, tensor)
    storage, rest = t.untyped_storage(), None
    if not target.layout.covers(value.nbytes):
        everything = flat(value.nbytes).on(storage)
        rest = roots.own(store, everything[_outside(target.layout, everything)], value)
    value.checksum, value.inexact = store.checksum(storage), not exact
    value.unwatch()
    roots.list_extra(store, value, "rebuild()")
    store.recipe(_Inverse(store, target, function, rest, exact)).makes(value, 0)
    _chain(value, [parent for parent in parents if not parent.parameter], steps)
    store.hold(value, storage)
    runtime.placement.resolve(value)
    value.release()
    value.set_packed(None)


def _chain(value: Value, parents: list[Value], steps: int) -> None:
    """Give a chain one lineage. An argument that is only kept may be shared by several chains."""
    members = [value, *(parent for parent in parents if parent.is_inverted())]
    lineage = next((member.lineage for member in members if member.lineage), Lineage(0))
    lineage.capacity = max(lineage.capacity, 2 * len(parents), 2)
    value.lineage = lineage
    for parent in parents:
        parent.lineage = parent.lineage or lineage
        parent.rebuilt_from_it = max(parent.rebuilt_from_it, steps)


def _random_state(device: torch.device) -> torch.Tensor:
    return torch.cat([state_of(torch.device("cpu")), state_of(device)])


def _leads_to(starts: list[Value], target: Value) -> bool:
    """Whether rebuilding any of `starts` needs `target`."""
    if not any(reader.inverse for reader in target.dependents()):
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


def _view(store: Store, tensor: torch.Tensor) -> View:
    if (kind := kind_of(tensor)) is None:
        raise UsageError("rebuild() works on plain dense tensors, not on sparse or wrapped ones.")
    return View(store.identify(tensor), layout_of(tensor, kind))


def _autocast_state(device_type: str) -> dict[str, Any]:
    enabled, dtype = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    return {"device_type": device_type, "enabled": enabled, "dtype": dtype, "cache_enabled": False}
