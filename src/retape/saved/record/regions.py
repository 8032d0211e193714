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
from typing import Any

import torch

from retape._core import pytree
from retape._core.layout import layout_of
from retape._torch import function_calls, modes
from retape._torch.storage import kind_of, parameter_of
from retape.saved.record import declarations
from retape.saved.record.reruns import Argument, Rerun, with_tensors
from retape.saved.report.tally import UNDECLARED
from retape.saved.runtime import Runtime
from retape.saved.store import Ambient, Handle, Limiter, Options, Store, Value, View

Tensor = torch.Tensor

_recorded: weakref.WeakSet[Any] = weakref.WeakSet()
"""Compiled blocks that got a recipe. Their operators never change, and need no more watching."""


class Region:
    """Call `enter` before the Function's forward, `leave` after it, and `finish` if it returned."""

    def __init__(
        self, runtime: Runtime, options: Options, function: Any, args: Any, kwargs: dict[str, Any]
    ) -> None:
        self._runtime, self._store, self._function = runtime, runtime.store, function
        self._compiled = function_calls.is_compiled(function)
        self._name: str = "compiled block" if self._compiled else function.__name__
        self._finds_consumers = options.finds_consumers
        self._records = options.records or bool(options.records_beyond)
        self._tensors: list[Tensor] = []
        self._views: list[View] = []
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        """The weights among its arguments, each with the `.grad` that it had."""
        self._overwrites: list[int] | None = None
        """Places among `_tensors`: those that it declares, and after the call those it wrote."""
        self._limiters: list[Limiter] = []
        self._ambient: Ambient | None = None
        self.is_unwatched = function in _recorded
        self.obstacle: str | None = None
        """Why it cannot run again."""

        runtime.tally.checkpoints += "Checkpoint" in self._name
        if self._store.in_operator or function_calls.wraps_operator(function):
            self._records = False  # it gives the gradient of a custom operator, which has a recipe
            return
        with self._store.locked():
            self._store.before_call()
            self._template = with_tensors((args, kwargs), self._take)
        written = _overwritten(function, args, kwargs) if self._records else None
        if written is None:
            self.obstacle = "has effects" if self._compiled else UNDECLARED
            return
        if self._compiled and function_calls.replays_cuda_graphs():
            self.obstacle = "may run as a CUDA graph"
        elif runtime.is_excluded(self._name):
            self.obstacle = "is excluded by a rule"
        identities = {id(tensor) for tensor in pytree.tensors(written)}
        self._overwrites = [i for i, t in enumerate(self._tensors) if id(t) in identities]

    def _take(self, item: Any) -> Any:
        """Return what stands for one argument in a recipe."""
        if isinstance(item, torch.Generator):
            self.obstacle = "draws from a generator of its own"
        if isinstance(item, torch.nn.Parameter):
            self._gradients.append((item, item.grad))
        elif isinstance(item, torch.nn.Module):
            self._gradients += ((weight, weight.grad) for weight in item.parameters())
        if not isinstance(item, Tensor):
            return item
        kind = kind_of(item)
        if kind is None:
            if not item.is_leaf:
                self.obstacle = "takes a tensor that is not plain"
            return item
        view = View(self._store.identify(item), layout_of(item, kind))
        if not view.value.is_defined:
            self.obstacle = "takes uninitialised memory"
        self._tensors.append(item)
        self._views.append(view)
        return Argument.of(item, view)

    @modes.never_compile
    def enter(self) -> None:
        store, peak = self._store, self._runtime.peak
        if peak is not None:
            self._limiters = peak.limiters_for(self._tensors)
        _begin_calls(store, self._limiters, self._name, self._tensors, self._compiled)
        with store.locked():
            self._ambient = store.enter_region(self._tensors, self._overwrites)
            self._first_id = store.next_id

    @modes.never_compile
    def leave(self, out: Any) -> None:
        with self._store.locked():
            obstacle, self._overwrites = self._store.leave_region(self._name, self._compiled)
        _end_calls(self._store, self._limiters, out)
        if self._ambient is not None:
            changed = any(weight.grad is not grad for weight, grad in self._gradients)
            self.obstacle = "sets a .grad" if changed else obstacle or self.obstacle

    @modes.never_compile
    def finish(self, out: Any) -> None:
        """Record the call, and take over what it saved."""
        outputs, node, slots = function_calls.inspect_call(self._function, out)
        saved = [slot.data for slot in slots]
        with self._store.locked():
            if self._records:
                dirty = [self._tensors[index] for index in self._overwrites or ()]
                with self._store.working():
                    self._record([*outputs, *dirty, *saved])
            if slots and self._compiled:
                self._limit_backward(node, saved)
            elif slots:
                function_calls.give_back_originals(node)
            for slot, tensor in zip(slots, saved, strict=True):
                self._take_save(slot, tensor)
            tensors = [item for item in outputs if isinstance(item, Tensor)]
            if node is None and any(tensor.grad_fn for tensor in tensors):
                self._runtime.tally.unmanaged[f"calls of {self._name} that write to a view"] += 1
            if self._finds_consumers and not self._store.in_operator:
                self._runtime.node_made(tensors)

    def _record(self, results: list[Any]) -> None:
        made = self._claim(results)
        if self._ambient is None or self.obstacle is not None or not made:
            return
        changed = self._overwrites or []
        sizes = {position: value.nbytes for value, position in made.items()}
        rerun = Rerun(self._function, self._name, self._template, self._views, changed, sizes)
        pairs = enumerate(zip(self._views, self._tensors, strict=True))
        unchanged = [(view.value, tensor) for i, (view, tensor) in pairs if i not in changed]
        if not self._store.record_region(rerun, self._ambient, unchanged, list(made.items())):
            self.obstacle = "draws random numbers while other threads are alive"
            self._claim(results)
        elif self._compiled:
            _recorded.add(self._function)

    def _claim(self, results: list[Any]) -> dict[Value, int]:
        """Return the values that the call made, each with its first place among the results."""
        cause = self._name + (f", which {self.obstacle}" if self.obstacle else "")
        made: dict[Value, int] = {}
        for position, tensor in enumerate(results):
            if isinstance(tensor, Tensor) and kind_of(tensor) is not None:
                value = self._store.claim_result(tensor, self._first_id, self._name, cause)
                if value is not None:
                    made.setdefault(value, position)
        return made

    def _limit_backward(self, node: Any, saved: list[Tensor]) -> None:
        """Compiled code reads its weights, and allocates, where no operator is seen."""
        store, limiters, name = self._store, self._limiters, f"{self._name}'s backward"
        if not limiters:
            return
        weights = [tensor for tensor in saved if parameter_of(tensor) is not None]
        node.register_prehook(lambda grads: _begin_calls(store, limiters, name, [weights, grads]))
        node.register_hook(lambda results, _: _end_calls(store, limiters, results))

    def _take_save(self, slot: Any, tensor: Tensor) -> None:
        """Take over one save, unless its object has to stay as it is."""
        runtime, is_weight = self._runtime, function_calls.is_weight(tensor)
        if function_calls.has_attributes(tensor):
            if not is_weight:
                runtime.tally.unmanaged[f"saves of {self._name} that have attributes"] += 1
        elif not is_weight or runtime.placement.wants_weights():
            function_calls.hook_slot(slot, self._store.pack, functools.partial(_unpack, runtime))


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
def _unpack(runtime: Runtime, handle: Handle) -> Tensor:
    """Unpack for a Function's backward, which may use the tensor as its scratch space."""
    with runtime.store.locked():
        tensor = runtime.store.unpack(handle)
        if not function_calls.keeps_graph():
            runtime.store.protect_from_backward(handle)
    return tensor
