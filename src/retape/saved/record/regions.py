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
from dataclasses import dataclass, field
from typing import Any

import torch

from retape._core import pytree
from retape._core.layout import layout_of
from retape._torch import function_calls, modes
from retape._torch.aliases import trainable_leaf
from retape._torch.storage import kind_of, parameter_of
from retape._torch.wrappers import compile_callees_only
from retape.saved.memory.checksum import is_same
from retape.saved.memory.packing import copy_of
from retape.saved.record import losses
from retape.saved.record.reruns import Argument, Rerun, results_of, with_tensors
from retape.saved.report.tally import Tally
from retape.saved.runtime import Runtime
from retape.saved.store import (
    Ambient,
    Checksum,
    Handle,
    Limiter,
    Options,
    Origin,
    Storage,
    Store,
    Value,
    View,
)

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
    template: Any = None
    """Its arguments, with the tensors taken out."""
    ambient: Ambient | None = None
    signature: list[object] = field(default_factory=list)
    habit: Habit = field(default_factory=Habit)
    before: dict[int, tuple[Checksum, Storage | None]] | None = None
    """On a checked call, the checksum of each argument, and a copy if recipes depend on it."""
    obstacle: str | None = None
    """Why it cannot run again."""
    hidden: bool = False
    gradients: list[tuple[Tensor, Tensor | None]] = field(default_factory=list)
    """The weights among its arguments, each with the `.grad` that it had."""
    wraps_operator: bool = False
    """It gives the gradient of a custom operator, which is a recipe itself."""


class Regions:
    def __init__(self, runtime: Runtime, pack: object, tally: Tally) -> None:
        self._runtime, self._store, self._pack, self._tally = runtime, runtime.store, pack, tally
        self._running: Region | None = None
        self._records = False
        self._unused: weakref.WeakSet[Rerun] = weakref.WeakSet()

    def begin_block(self, options: Options) -> None:
        self._records = options.records or bool(options.records_beyond)

    @compile_callees_only
    def apply(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        region = self._begin(function, args, kwargs)
        if region is None:
            return function_calls.real_apply(function, args, kwargs)
        peak, compiled = self._runtime.peak, function_calls.is_compiled(function)
        limiters = [] if peak is None else peak.limiters_for(region.tensors)
        out = None
        try:
            self._running = region
            _begin_calls(self._store, limiters, region.name, region.tensors, compiled)
            self._store.enter_region([view.value for view in region.views])
            with function_calls.unhooked(region.hidden):
                out = function_calls.real_apply(function, args, kwargs)
        finally:
            self._running = None
            obstacle = self._store.leave_region(compiled)
            _end_calls(self._store, limiters, out)
        region.obstacle = obstacle or region.obstacle
        self._finish(region, out)
        return out

    def end_block(self) -> None:
        """An argument may lead to the graph. Where no replay is planned, risk no cycle for one."""
        unused, self._unused = self._unused, weakref.WeakSet()
        for rerun in () if self._store.uses_latent else unused:
            rerun.loosen()

    @modes.never_compile
    def cross_entropy(self, *args: Any, **kwargs: Any) -> Tensor:
        peak = self._runtime.peak
        if peak is not None and not kwargs and self._is_managed():
            loss = losses.in_slices(peak.is_ample, *args)
            if loss is not None:
                return loss
        return function_calls.stock_cross_entropy(*args, **kwargs)

    def before_accumulating(self) -> None:
        if self._running is not None:
            self._running.obstacle = "calls backward()"

    def _is_managed(self) -> bool:
        store = self._store
        if not store.is_open or store.is_busy or store.in_plain_backward:
            return False
        outermost = modes.forward_grad_enabled() and not function_calls.transforms_active()
        return outermost and torch.is_grad_enabled() and modes.top_pack_hook() is self._pack

    @modes.never_compile
    def _begin(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Region | None:
        store = self._store
        if not self._is_managed():
            return None
        compiled = function_calls.is_compiled(function)
        name = "compiled block" if compiled else function.__name__
        self._tally.checkpoints += "Checkpoint" in name
        if store.in_operator or function_calls.wraps_operator(function):
            return Region(function, name, store.next_id, wraps_operator=True)
        with store.locked():
            store.before_call()
            region = Region(function, name, store.next_id)
            region.template = with_tensors((args, kwargs), functools.partial(self._take, region))
            if not self._records:
                return region
            if any(word in name for word in _NEVER):
                region.obstacle = "has side effects"
            elif compiled and function_calls.replays_cuda_graphs():
                region.obstacle = "may run as a CUDA graph"
            elif self._runtime.is_excluded(name):
                region.obstacle = "is excluded by a rule"
            self._protect_arguments(region)
            if region.obstacle is None:
                region.ambient = store.capture_ambient([view.value for view in region.views])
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
        kind = kind_of(item)
        if kind is None:
            if not item.is_leaf:
                region.obstacle = "takes a tensor that is not plain"
            return item
        view = View(self._store.identify(item), layout_of(item, kind))
        if not view.value.is_defined:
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
        with self._store.working():
            for index in habit.overwrites if region.before is None else range(len(region.views)):
                value, storage = region.views[index].value, region.tensors[index].untyped_storage()
                if region.before is None:
                    self._store.before_write(value)
                    continue
                copies = self._store.is_needed_as_it_is(value) and value.origin != Origin.PARAMETER
                backup = copy_of(storage) if copies else None
                region.before[index] = self._store.checksum(storage), backup

    @modes.never_compile
    def _finish(self, region: Region, out: Any) -> None:
        store, outputs = self._store, out if isinstance(out, tuple) else (out,)
        node = function_calls.node_among(region.function, outputs)
        slots = function_calls.saved_by(node)
        with store.locked():
            saved = [slot.data for slot in slots]
            if any(weight.grad is not grad for weight, grad in region.gradients):
                region.obstacle = "sets a .grad"
            if self._records and not region.wraps_operator:
                with store.working():
                    changed = self._find_writes(region)
                    dirty = [region.tensors[index] for index in changed]
                    self._enter_results(region, changed, results_of(outputs, saved, dirty))
            if slots and function_calls.is_compiled(region.function):
                self._limit_backward(region, node, saved)
            for slot, tensor in zip(slots, saved, strict=True):
                self._manage(region, slot, tensor)
            tensors = [item for item in outputs if isinstance(item, Tensor)]
            if node is None and any(tensor.grad_fn for tensor in tensors):
                self._tally.unmanaged[f"calls of {region.name} that write to a view"] += 1
            if not store.in_operator:
                self._runtime.node_made(tensors)

    def _limit_backward(self, region: Region, node: Any, saved: list[Tensor]) -> None:
        """Compiled code reads its weights, and allocates, where no operator is seen."""
        store, peak = self._store, self._runtime.peak
        limiters = [] if peak is None else peak.limiters_for(saved)
        if not limiters:
            return
        weights = [tensor for tensor in saved if parameter_of(tensor) is not None]
        name = f"{region.name}'s backward"
        node.register_prehook(lambda grads: _begin_calls(store, limiters, name, [*weights, *grads]))
        node.register_hook(lambda results, _: _end_calls(store, limiters, results))

    def _manage(self, region: Region, slot: Any, tensor: Tensor) -> None:
        """Take over one save, unless backward may need the very object. Unpacking makes another."""
        block = self._runtime.block
        is_weight = parameter_of(tensor) is not None or trainable_leaf(tensor) is not None
        if function_calls.has_attributes(tensor):
            if not is_weight:
                self._tally.unmanaged[f"saves of {region.name} that have attributes"] += 1
        elif not is_weight or (block is not None and block.wants_weights()):
            # The hook is handed a detached copy, and lives as long as the save does.
            pack = functools.partial(_pack, self._store.pack, [tensor])
            unpack = functools.partial(_unpack, self._runtime, region.name, weakref.ref(tensor))
            slot.register_hooks(pack, unpack)

    def _find_writes(self, region: Region) -> list[int]:
        """Give each overwritten argument a new value, and return their places."""
        store, habit, before = self._store, region.habit, region.before or {}
        pairs = enumerate(zip(region.tensors, region.views, strict=True))
        seen = {i for i, (tensor, view) in pairs if store.identify(tensor) is not view.value}
        for index, (checksum, _) in before.items():
            if not is_same(store.checksum(region.tensors[index].untyped_storage()), checksum):
                habit.overwrites |= {index}
        changed = sorted(seen | habit.overwrites)
        for index in changed:
            old, backup = region.views[index].value, before.get(index, (0, None))[1]
            if not store.note_write(old, region.tensors[index], region.name, backup):
                region.obstacle = "overwrites an argument that cannot be recomputed"
        return changed

    def _enter_results(self, region: Region, changed: list[int], results: list[Any]) -> None:
        store = self._store
        cause = region.name + (f", which {region.obstacle}" if region.obstacle else "")
        made: dict[Value, int] = {}
        for position, tensor in enumerate(results):
            if isinstance(tensor, Tensor) and kind_of(tensor) is not None:
                value = store.claim_result(tensor, region.first_id, region.name, cause)
                if value is not None:
                    made.setdefault(value, position)
        if region.ambient is None or region.obstacle is not None or not made:
            return
        if function_calls.is_compiled(region.function):
            _pure.add(region.function)
        sizes = {position: value.nbytes for value, position in made.items()}
        rerun = Rerun(region.function, region.name, region.template, region.views, changed, sizes)
        pairs = enumerate(zip(region.views, region.tensors, strict=True))
        unchanged = [(view.value, tensor) for i, (view, tensor) in pairs if i not in changed]
        store.record_region(rerun, region.ambient, unchanged, list(made.items()))
        if not store.uses_latent:
            self._unused.add(rerun)


@modes.never_compile
def _begin_calls(
    store: Store, limiters: list[Limiter], name: str, arguments: Any, compiled: bool = True
) -> None:
    for limiter in limiters:
        with store.working():
            limiter.begin_call(name, pytree.tensors(arguments), compiled)


@modes.never_compile
def _end_calls(store: Store, limiters: list[Limiter], results: object) -> None:
    for limiter in limiters:
        with store.locked():
            limiter.end_call(pytree.tensors(results))


@modes.never_compile
def _pack(pack: Any, box: list[Tensor], _: Tensor) -> Any:
    return pack(box.pop())


@modes.never_compile
def _unpack(runtime: Runtime, name: str, original: weakref.ref[Tensor], handle: Handle) -> Tensor:
    """Unpack for a Function's backward, which may use the tensor as its scratch space."""
    saved = original()
    if saved is not None and function_calls.has_attributes(saved):
        runtime.warn_once(
            f"A tensor was given attributes after {name} had saved it. Under a tape, backward gets "
            "it without them. Set them before the call, or on ctx."
        )
    with runtime.store.locked():
        tensor = runtime.store.unpack(handle)
        if not function_calls.keeps_graph():
            runtime.store.protect_from_backward(handle)
    return tensor
