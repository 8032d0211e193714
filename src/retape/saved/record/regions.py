"""One call of a custom Function or of a compiled block: a region.

Its kernels may write through pointers, so nothing inside it is replayed by itself. The whole call
is one recipe if it is known or declared to be repeatable, and else its results are opaque.

1. An argument that the call overwrites becomes one of its results, and a replay works on a copy.
   Writes by operators are seen, and those through a pointer are declared.
2. A call that is seen to write other memory from outside, change a `.grad`, run a collective or
   draw from a generator of its own gets no recipe, whatever was declared.
3. Its backward may overwrite what it is handed, so recipes that need such a tensor get a copy.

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
from retape.saved.record import declarations, losses
from retape.saved.record.reruns import Argument, Rerun, results_of, with_tensors
from retape.saved.report.tally import Tally
from retape.saved.runtime import Runtime
from retape.saved.store import Ambient, Handle, Limiter, Store, Value, View

Tensor = torch.Tensor

_recorded: weakref.WeakSet[Any] = weakref.WeakSet()
"""Compiled blocks that got a recipe. Their operators never change, and need no more watching."""


@dataclass
class Region:
    function: Any
    name: str
    compiled: bool
    first_id: int = 0
    tensors: list[Tensor] = field(default_factory=list)
    views: list[View] = field(default_factory=list)
    template: Any = None
    """Its arguments, with the tensors taken out."""
    overwrites: list[int] | None = None
    """Places among `tensors`: those that it declares, and after the call those that it wrote."""
    ambient: Ambient | None = None
    obstacle: str | None = None
    """Why it cannot run again."""
    gradients: list[tuple[Tensor, Tensor | None]] = field(default_factory=list)
    """The weights among its arguments, each with the `.grad` that it had."""
    limiters: list[Limiter] = field(default_factory=list)
    wraps_operator: bool = False
    """It gives the gradient of a custom operator, which is a recipe itself."""


class Regions:
    def __init__(self, runtime: Runtime, pack: object, tally: Tally) -> None:
        self._runtime, self._store, self._pack, self._tally = runtime, runtime.store, pack, tally
        self._running: Region | None = None

    def owns_hooks(self) -> bool:
        return modes.top_pack_hook() is self._pack

    @compile_callees_only
    def apply(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        region, out = self._describe(function, args, kwargs), None
        if region is None:
            return function_calls.real_apply(function, args, kwargs)
        try:
            self._enter(region)
            with function_calls.unhooked(hidden=function in _recorded):
                out = function_calls.real_apply(function, args, kwargs)
        finally:
            self._leave(region, out)
        self._finish(region, out)
        return out

    @modes.never_compile
    def cross_entropy(self, *args: Any, **kwargs: Any) -> Tensor:
        peak = self._runtime.peak
        if peak is not None and not kwargs and (self._is_managed() or self._is_evaluating()):
            loss = losses.in_slices(peak.is_ample, *args)
            if loss is not None:
                return loss
        return function_calls.stock_cross_entropy(*args, **kwargs)

    def before_accumulating(self) -> None:
        if self._running is not None:
            self._running.obstacle = "calls backward()"

    def _is_evaluating(self) -> bool:
        """Whether the block's own code is running without gradients."""
        store = self._store
        if not store.is_open or store.is_busy or store.in_plain_backward or self._running:
            return False
        return not torch.is_grad_enabled() and not function_calls.transforms_active()

    def _is_managed(self) -> bool:
        store = self._store
        if not store.is_open or store.is_busy or store.in_plain_backward:
            return False
        outermost = modes.forward_grad_enabled() and not function_calls.transforms_active()
        return outermost and torch.is_grad_enabled() and self.owns_hooks()

    def _is_recording(self) -> bool:
        return self._runtime.block is not None and self._runtime.block.is_recording()

    @modes.never_compile
    def _describe(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Region | None:
        if not self._is_managed():
            return None
        compiled = function_calls.is_compiled(function)
        region = Region(function, "compiled block" if compiled else function.__name__, compiled)
        self._tally.checkpoints += "Checkpoint" in region.name
        if self._store.in_operator or function_calls.wraps_operator(function):
            region.wraps_operator = True
            return region
        with self._store.locked():
            self._store.before_call()
            region.template = with_tensors((args, kwargs), functools.partial(self._take, region))
        written = _overwritten(function, args, kwargs) if self._is_recording() else None
        if written is None:
            region.obstacle = "has effects" if compiled else declarations.UNDECLARED
        elif compiled and function_calls.replays_cuda_graphs():
            region.obstacle = "may run as a CUDA graph"
        elif self._runtime.is_excluded(region.name):
            region.obstacle = "is excluded by a rule"
        if written is not None:
            identities = {id(tensor) for tensor in pytree.tensors(written)}
            region.overwrites = [i for i, t in enumerate(region.tensors) if id(t) in identities]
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
            return item
        kind = kind_of(item)
        if kind is None:
            if not item.is_leaf:
                region.obstacle = "takes a tensor that is not plain"
            return item
        view = View(self._store.identify(item), layout_of(item, kind))
        if not view.value.is_defined:
            region.obstacle = "takes uninitialised memory"
        region.tensors.append(item)
        region.views.append(view)
        return Argument.of(item, view)

    @modes.never_compile
    def _enter(self, region: Region) -> None:
        store, peak = self._store, self._runtime.peak
        self._running = region
        region.limiters = [] if peak is None else peak.limiters_for(region.tensors)
        _begin_calls(store, region.limiters, region.name, region.tensors, region.compiled)
        with store.locked():
            region.ambient = store.enter_region(region.tensors, region.overwrites)
            region.first_id = store.next_id

    @modes.never_compile
    def _leave(self, region: Region, out: Any) -> None:
        self._running = None
        with self._store.locked():
            obstacle, region.overwrites = self._store.leave_region(region.name, region.compiled)
        _end_calls(self._store, region.limiters, out)
        if region.ambient is not None:
            changed = any(weight.grad is not grad for weight, grad in region.gradients)
            region.obstacle = "sets a .grad" if changed else obstacle or region.obstacle

    @modes.never_compile
    def _finish(self, region: Region, out: Any) -> None:
        store, outputs = self._store, out if isinstance(out, tuple) else (out,)
        node = function_calls.node_among(region.function, outputs)
        slots = function_calls.saved_by(node)
        saved = [slot.data for slot in slots]
        with store.locked():
            if self._is_recording() and not region.wraps_operator:
                dirty = [region.tensors[index] for index in region.overwrites or ()]
                with store.working():
                    self._enter_results(region, results_of(outputs, saved, dirty))
            if slots and region.compiled:
                self._limit_backward(region, node, saved)
            elif slots:
                function_calls.give_back_originals(node)
            for slot, tensor in zip(slots, saved, strict=True):
                self._manage(region, slot, tensor)
            tensors = [item for item in outputs if isinstance(item, Tensor)]
            if node is None and any(tensor.grad_fn for tensor in tensors):
                self._tally.unmanaged[f"calls of {region.name} that write to a view"] += 1
            if not store.in_operator:
                self._runtime.node_made(tensors)

    def _enter_results(self, region: Region, results: list[Any]) -> None:
        made = self._claim(region, results)
        if region.ambient is None or region.obstacle is not None or not made:
            return
        changed = region.overwrites or []
        sizes = {position: value.nbytes for value, position in made.items()}
        rerun = Rerun(region.function, region.name, region.template, region.views, changed, sizes)
        pairs = enumerate(zip(region.views, region.tensors, strict=True))
        unchanged = [(view.value, tensor) for i, (view, tensor) in pairs if i not in changed]
        if not self._store.record_region(rerun, region.ambient, unchanged, list(made.items())):
            region.obstacle = "draws random numbers while other threads are alive"
            self._claim(region, results)
        elif region.compiled:
            _recorded.add(region.function)

    def _claim(self, region: Region, results: list[Any]) -> dict[Value, int]:
        """Return the values that the call made, each with its first place among the results."""
        cause = region.name + (f", which {region.obstacle}" if region.obstacle else "")
        made: dict[Value, int] = {}
        for position, tensor in enumerate(results):
            if isinstance(tensor, Tensor) and kind_of(tensor) is not None:
                value = self._store.claim_result(tensor, region.first_id, region.name, cause)
                if value is not None:
                    made.setdefault(value, position)
        return made

    def _limit_backward(self, region: Region, node: Any, saved: list[Tensor]) -> None:
        """Compiled code reads its weights, and allocates, where no operator is seen."""
        store, limiters, name = self._store, region.limiters, f"{region.name}'s backward"
        if limiters:
            weights = [tensor for tensor in saved if parameter_of(tensor) is not None]
            node.register_prehook(
                lambda grads: _begin_calls(store, limiters, name, [weights, grads])
            )
            node.register_hook(lambda results, _: _end_calls(store, limiters, results))

    def _manage(self, region: Region, slot: Any, tensor: Tensor) -> None:
        """Take over one save, unless its object has to stay as it is."""
        block = self._runtime.block
        is_weight = parameter_of(tensor) is not None or trainable_leaf(tensor) is not None
        if function_calls.has_attributes(tensor):
            if not is_weight:
                self._tally.unmanaged[f"saves of {region.name} that have attributes"] += 1
        elif not is_weight or (block is not None and block.wants_weights()):
            # The hook is handed a detached copy, and lives as long as the save does.
            pack = functools.partial(_pack, self._store.pack, [tensor])
            slot.register_hooks(pack, functools.partial(_unpack, self._runtime))


def _overwritten(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    if not function_calls.is_compiled(function):
        return declarations.overwritten_by(function, args, kwargs)
    places = function_calls.overwritten_by_compiled(function)
    return None if places is None else [args[place] for place in places]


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
def _unpack(runtime: Runtime, handle: Handle) -> Tensor:
    """Unpack for a Function's backward, which may use the tensor as its scratch space."""
    with runtime.store.locked():
        tensor = runtime.store.unpack(handle)
        if not function_calls.keeps_graph():
            runtime.store.protect_from_backward(handle)
    return tensor
