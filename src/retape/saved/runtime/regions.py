"""One call of a custom Function or of a compiled block, as one recipe.

Its kernels may write through pointers, so nothing inside it can be replayed by itself. The whole
call can, as under checkpointing. What makes that safe:

1. An argument that the call overwrites becomes one of its results. Writes by operators are seen.
   Those through a pointer are found by checksum, on the first calls with each signature.
2. A call that writes to any other memory from outside, changes a `.grad`, runs a collective or
   draws from a generator of its own gets no recipe.
3. Its backward may overwrite what it is handed, so recipes that need such a tensor get a copy.
4. Python side effects cannot be seen, so these recipes are latent: a last resort under a budget.

The call runs with the saved-tensor hooks off, and its saves are taken afterwards. That lets its
forward use `torch.func`, and gives its backward the very Parameter that was saved.
"""

import functools
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from retape._core.layout import layout_of
from retape._torch import function_calls, modes
from retape._torch.aliases import trainable_leaf
from retape._torch.edges import base_of
from retape._torch.operators import Operator
from retape._torch.storage import kind_of, parameter_of
from retape._torch.wrappers import compile_callees_only
from retape.saved.runtime import losses
from retape.saved.runtime.ambient import Ambient
from retape.saved.runtime.checksum import is_same
from retape.saved.runtime.draws import Draws
from retape.saved.runtime.engine import Handle, Storage, Value, View
from retape.saved.runtime.owner import Runtime
from retape.saved.runtime.packing import copy_of
from retape.saved.runtime.reruns import Argument, Rerun, results_of, with_tensors
from retape.saved.runtime.roots import is_needed_as_it_is

Tensor = torch.Tensor
_NEVER = ("Checkpoint", "RegisterPostBackward", "RegisterPreBackward", "BackwardHookFunction")
"""Functions whose whole purpose is a side effect."""

_OPTIONS = (bool, str, type(None), torch.dtype)


@dataclass
class Habit:
    """What calls of one Function with one signature have been seen to do."""

    calls: int = 0
    overwrites: frozenset[int] = frozenset()
    """The places of tensor arguments."""

    def is_checked(self) -> bool:
        """A first call may write what was there already, so look again at doubling intervals."""
        return self.calls & (self.calls - 1) == 0


_habits: weakref.WeakKeyDictionary[Any, dict[object, Habit]] = weakref.WeakKeyDictionary()
_pure: weakref.WeakSet[Any] = weakref.WeakSet()
"""Compiled blocks that were seen to have no side effect, and need no more watching."""


@dataclass
class Region:
    """A call that is running."""

    function: Any
    name: str
    first_id: int
    tensors: list[Tensor] = field(default_factory=list)
    views: list[View] = field(default_factory=list)
    rerun: Rerun | None = None
    signature: list[object] = field(default_factory=list)
    habit: Habit = field(default_factory=Habit)
    before: dict[int, Any] | None = None
    """On a checked call, the checksum of each argument, and a copy if recipes depend on it."""
    obstacle: str | None = None
    """Why it cannot run again."""
    hidden: bool = False
    foreign: list[weakref.ref[Storage]] = field(default_factory=list)
    """Memory that it wrote and was not seen to make. What is gone by its end was a temporary."""
    gradients: list[tuple[Tensor, Tensor | None]] = field(default_factory=list)
    """The weights among its arguments, each with the `.grad` that it had."""
    wraps_operator: bool = False
    """`torch.library` made this Function, around a custom operator that is a recipe itself."""

    def note(
        self, op: Operator, kwargs: dict[str, Any], written: list[tuple[Tensor, View]]
    ) -> None:
        """Look at an operator inside the call for side effects."""
        if op.communicates:
            self.obstacle = "runs a collective"
        elif kwargs.get("generator") is not None:
            self.obstacle = "draws from a generator of its own"
        for tensor, (value, _) in written:
            older = value.outside or value.id < self.first_id
            if older and not any(view.value is value for view in self.views):
                self.foreign.append(weakref.ref(tensor.untyped_storage()))


class Regions:
    def __init__(self, runtime: Runtime, pack: object, unmanaged: Counter[str]) -> None:
        self._runtime, self._store, self._pack = runtime, runtime.store, pack
        self.draws, self._unmanaged = Draws(), unmanaged
        self.running: Region | None = None
        self._unused: weakref.WeakSet[Rerun] = weakref.WeakSet()
        self.checkpoints = 0
        """Calls of reentrant checkpointing."""

    @compile_callees_only
    def apply(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (region := self._begin(function, args, kwargs)) is None:
            return function_calls.real_apply(function, args, kwargs)
        try:
            self.running, self._store.function_depth = region, 1
            with function_calls.unhooked(region.hidden):
                out = function_calls.real_apply(function, args, kwargs)
        finally:
            self.running, self._store.function_depth = None, 0
        self._finish(region, out)
        return out

    def end_block(self) -> None:
        """An argument may lead to the graph. Where no replay is planned, risk no cycle for one."""
        unused, self._unused = self._unused, weakref.WeakSet()
        for rerun in () if self._store.eager else unused:
            rerun.loosen()

    @modes.never_compile
    def cross_entropy(self, *args: Any, **kwargs: Any) -> Tensor:
        sliced = self._runtime.gauge is not None and not kwargs and self._is_managed()
        if sliced and (loss := losses.in_slices(*args)) is not None:
            return loss
        return function_calls.stock_cross_entropy(*args, **kwargs)

    def before_accumulating(self) -> None:
        if self.running is not None:
            self.running.obstacle = "calls backward()"

    def _is_managed(self) -> bool:
        store = self._store
        if not store.open or store.busy or not torch.is_grad_enabled() or store.is_quiet():
            return False
        outermost = modes.forward_grad_enabled() and not function_calls.transforms_active()
        return outermost and modes.top_pack_hook() is self._pack

    @modes.never_compile
    def _begin(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Region | None:
        store = self._store
        if not self._is_managed():
            return None
        compiled = function_calls.is_compiled(function)
        name = "compiled block" if compiled else function.__name__
        self.checkpoints += "Checkpoint" in name
        if function_calls.wraps_operator(function):
            return Region(function, name, store.next_id, wraps_operator=True)
        with store.lock:
            store.tick()
            region = Region(function, name, store.next_id)
            template = with_tensors((args, kwargs), functools.partial(self._take, region))
            if self._runtime.gauge is not None:
                self._runtime.gauge.before_function(name, region.tensors)
            if not store.records:
                return region
            if any(word in name for word in _NEVER):
                region.obstacle = "has side effects"
            elif compiled and function_calls.replays_cuda_graphs():
                region.obstacle = "may run as a CUDA graph"
            elif self._runtime.matcher.excludes(name, store.module_names):
                region.obstacle = "is excluded by a rule"
            self._protect_arguments(region)
            if region.obstacle is None:
                devices = {torch.device("cpu"), *(view.value.device for view in region.views)}
                region.rerun = Rerun(function, name, template, Ambient(devices))
            region.hidden = compiled and function in _pure and region.before is None
            region.first_id = store.next_id
        return region

    def _take(self, region: Region, item: Any) -> Any:
        """Return what stands for one argument."""
        if isinstance(item, torch.Generator):
            region.obstacle = "draws from a generator of its own"
        if isinstance(item, torch.nn.Parameter):
            region.gradients.append((item, item.grad))
        elif isinstance(item, torch.nn.Module):
            region.gradients += ((weight, weight.grad) for weight in item.parameters())
        if not isinstance(item, Tensor):
            region.signature.append(item if type(item) in _OPTIONS else None)
            return item
        if (kind := kind_of(item)) is None:
            if not item.is_leaf:
                region.obstacle = "takes a tensor that is not plain"
            return item
        view = View(self._store.identify(item), layout_of(item, kind))
        if view.value.undefined:
            region.obstacle = "takes uninitialised memory"
        region.signature += item.dtype, item.dim(), item.requires_grad, item.is_contiguous()
        region.tensors.append(item)
        region.views.append(view)
        return Argument.of(item, view)

    def _protect_arguments(self, region: Region) -> None:
        """Make ready for the call to overwrite its arguments through a pointer."""
        habits = _habits.setdefault(region.function, {})
        habit = region.habit = habits.setdefault(tuple(region.signature), region.habit)
        habit.calls += 1
        region.before = {} if habit.is_checked() else None
        if region.before is None and not habit.overwrites:
            return
        with self._runtime.working():
            for index in habit.overwrites if region.before is None else range(len(region.views)):
                value, storage = region.views[index].value, region.tensors[index].untyped_storage()
                needed = is_needed_as_it_is(value)
                if region.before is not None:
                    backup = copy_of(storage) if needed and not value.parameter else None
                    region.before[index] = self._store.checksum(storage), backup
                elif needed:
                    self._runtime.roots.before_write(value)

    @modes.never_compile
    def _finish(self, region: Region, out: Any) -> None:
        store, outputs = self._store, out if isinstance(out, tuple) else (out,)
        slots = function_calls.saved_by(node := function_calls.node_among(region.function, outputs))
        with store.lock:
            saved = [slot.data for slot in slots]
            if function_calls.is_compiled(region.function):
                self._claim_allocations(region)
            elif any(reference() is not None for reference in region.foreign):
                region.obstacle = "writes to memory from outside"
            elif any(weight.grad is not grad for weight, grad in region.gradients):
                region.obstacle = "sets a .grad"
            if store.records and not region.wraps_operator:
                changed = self._find_writes(region)
                dirty = [region.tensors[index] for index in changed]
                with store.working():
                    self._enter_results(region, changed, results_of(outputs, saved, dirty))
            for slot, tensor in zip(slots, saved, strict=True):
                self._manage(region, slot, tensor)
            if node is None and any(getattr(item, "grad_fn", None) for item in outputs):
                self._unmanaged[f"calls of {region.name} that write to a view"] += 1
            if self._runtime.gauge is not None and not region.wraps_operator:
                self._runtime.gauge.after_function(region.name, region.tensors, [*outputs, *saved])

    def _manage(self, region: Region, slot: Any, tensor: Tensor) -> None:
        """Take over one save, unless backward may need the very object. Unpacking makes another."""
        block = self._runtime.block
        is_weight = parameter_of(tensor) is not None or trainable_leaf(tensor) is not None
        if _is_marked(tensor) or _is_marked(base_of(tensor)):
            if not is_weight:
                self._unmanaged[f"saves of {region.name} that have attributes"] += 1
        elif not is_weight or (block is not None and block.wants_weights()):
            # The hook is handed a detached copy, and lives as long as the save does.
            pack = functools.partial(_pack, self._store.pack, [tensor])
            slot.register_hooks(pack, functools.partial(_unpack, region.name, weakref.ref(tensor)))

    def _claim_allocations(self, region: Region) -> None:
        """Inductor allocates unseen. All that compiled code can reach besides is its arguments."""
        arguments = {id(tensor.untyped_storage()) for tensor in region.tensors}
        for reference in region.foreign:
            storage = reference()
            if storage is None or id(storage) in arguments:
                continue
            if (value := self._store.find(storage)) is not None:
                value.outside = False

    def _find_writes(self, region: Region) -> list[int]:
        """Give each overwritten argument a new value, and return their places."""
        store, habit = self._store, region.habit
        pairs = list(enumerate(zip(region.tensors, region.views, strict=True)))
        seen = {i for i, (tensor, view) in pairs if store.identify(tensor) is not view.value}
        if region.before is not None:
            with self._runtime.working():
                habit.overwrites |= frozenset(
                    index
                    for index, (checksum, _) in region.before.items()
                    if not is_same(
                        store.checksum(region.tensors[index].untyped_storage()), checksum
                    )
                )
        unseen = habit.overwrites - seen
        for index in sorted(unseen):
            old, storage = region.views[index].value, region.tensors[index].untyped_storage()
            if store.find(storage) is old:
                if region.before is not None and (backup := region.before[index][1]) is not None:
                    self._runtime.roots.replace(old, backup)
                new = store.succeed(old, storage, old.layout)
                new.producer, new.opaque = region.name, True
        for index in seen | unseen:
            old, storage = region.views[index].value, region.tensors[index].untyped_storage()
            lost = old.recipe is None and old.latent is None and old.storage in (None, storage)
            if lost or old.outside or old.parameter:
                region.obstacle = "overwrites an argument that cannot be recomputed"
        return sorted(seen | unseen)

    def _enter_results(self, region: Region, changed: list[int], results: list[Any]) -> None:
        store, rerun = self._store, region.rerun
        made: dict[Value, int] = {}
        for position, tensor in enumerate(results):
            if not isinstance(tensor, Tensor) or (kind := kind_of(tensor)) is None:
                continue
            storage = tensor.untyped_storage()
            if (value := store.find(storage)) is None:
                if isinstance(tensor, torch.nn.Parameter):
                    continue
                value = store.begin(storage, layout_of(tensor, kind))
                value.producer, value.opaque = region.name, True
            elif value.id < region.first_id or value.outside or value.parameter:
                continue
            value = store.identify(tensor)
            # Bytes that no element covers are not defined, and NumPy may write at any time.
            if layout_of(tensor, kind).nbytes == value.nbytes > 0 or value.layout.covers(
                value.nbytes
            ):
                made.setdefault(value, position)
            value.cause = region.name + (f", which {region.obstacle}" if region.obstacle else "")
        if rerun is None or region.obstacle is not None or not made:
            return
        if function_calls.is_compiled(region.function):
            _pure.add(region.function)
        for index, (tensor, (value, _)) in enumerate(
            zip(region.tensors, region.views, strict=True)
        ):
            if value.recipe is None and value.latent is None and index not in changed:
                store.depend_on(value, tensor)
        rerun.finish(region.views, changed, {at: v.nbytes for v, at in made.items()}, self.draws)
        recipe = store.recipe(rerun)
        recipe.quiet_depth = 0
        if not store.eager:
            self._unused.add(rerun)
        for value, position in made.items():
            recipe.makes(value, position)


def _is_marked(tensor: Tensor | None) -> bool:
    """Whether `tensor` has attributes, or a class that may give it some."""
    if tensor is None:
        return False
    is_ordinary = type(tensor) in (Tensor, torch.nn.Parameter) or kind_of(tensor) is None
    return bool(vars(tensor)) or not is_ordinary


@modes.never_compile
def _pack(pack: Any, box: list[Tensor], _: Tensor) -> Any:
    return pack(box.pop())


@modes.never_compile
def _unpack(name: str, original: weakref.ref[Tensor], handle: Handle) -> Tensor:
    """Unpack for a Function's backward, which may use the tensor as its scratch space."""
    runtime: Runtime = handle.owner
    if _is_marked(original()):
        runtime.warn_once(
            f"A tensor was given attributes after {name} had saved it. Under a tape, backward gets "
            "it without them. Set them before the call, or on ctx."
        )
    tensor = runtime.engine.unpack(handle)
    if (saves := handle.saves) is not None and saves.is_spent(runtime.store.backward):
        value = saves.value
        needed = value.storage is not None and value.is_read()
        if needed and not function_calls.keeps_graph():
            readers = (made for reader in value.dependents() for made in reader.results())
            if any(_outlives(made, handle.position) for made in readers):
                with runtime.working():
                    value.keep(copy_of(tensor.untyped_storage()))
    return tensor


def _outlives(value: Value, position: int) -> bool:
    """Whether backward may want `value` after the node at `position`."""
    saves = value.saved()
    return value.is_read() or (
        saves is not None and (saves.position != position or saves.count > 1)
    )
