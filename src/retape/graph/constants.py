"""Lets a checkpointed step run again with the buffers and attributes that it ran with.

They are in no graph, so they are found by watching the calls of modules. A *span* is the time from
one push or backward pass to the next. For each span, this keeps the state of

- each module that was called under a checkpoint, as it was at the call, and
- each other module that was called, as it was at the end. The checkpointed function may be a
  method of one, and then no call of it is seen in backward.

Numbers and small tensors are put back for backward. Frozen parameters and large tensors may be
nearly all of a model and seldom change, so they are not copied, and a change to one is an error.
"""

import threading
import weakref
from collections import deque
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from retape._core.errors import RetapeError
from retape._torch import aliases, edges, modes, module_watch
from retape._torch.storage import version
from retape.graph.weights import Weights, copying

_LARGEST_COPY = 2**16
_SIMPLE = (type(None), bool, int, float, str, FunctionType, BuiltinFunctionType)
_ABSENT = object()


@dataclass(frozen=True, eq=False)
class _Large:
    """A tensor that is not copied."""

    tensor: torch.Tensor
    version: int
    checksum: torch.Tensor | None  # A write through `.data` leaves the version alone.

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Large":
        if aliases.memory_key(tensor) is None or tensor.is_meta:
            return cls(tensor, version(tensor), None)
        memory = aliases.all_bytes(tensor)
        words = memory.view(torch.uint8 if len(memory) % 8 else torch.int64)
        return cls(tensor, version(tensor), words.sum())

    def is_intact(self) -> bool:
        now = _Large.of(self.tensor)
        if self.checksum is None or now.checksum is None:
            return now.version == self.version
        return now.version == self.version and torch.equal(now.checksum, self.checksum)


@dataclass(frozen=True, eq=False)
class _Computed:
    """A tensor with history. Holding it would tie the graph in a cycle that is never freed."""

    original: weakref.ref[torch.Tensor]
    value: torch.Tensor


State = dict[str, Any]


@dataclass(eq=False)
class Span:
    """The states of the modules that ran while the nodes from `start` up to `stop` were made."""

    start: int
    stop: int = 0
    step: int = 0  # The steps that had been taken before it.
    at_call: Any = field(default_factory=WeakIdKeyDictionary)
    at_end: Any = field(default_factory=WeakIdKeyDictionary)
    unsteady: Any = field(default_factory=WeakIdKeyDictionary)  # A name that differed by call.


class Constants:
    """Keeps a span for as long as its step is open, or a node holds it."""

    def __init__(self, weights: Weights) -> None:
        self.expects_checkpoints = True
        """Whether the modules that are called outside checkpoints are worth recording."""
        self.has_seen_checkpoint = False
        self._weights = weights
        self._thread = 0
        self._spans: deque[Span] = deque()
        self._start = 0  # Of the present span.
        self._present: Span | None = None  # Made when there is something to put in it.
        self._called: dict[int, nn.Module] = {}  # In the present span, outside checkpoints.
        self._entered: tuple[Span, int] | None = None  # With the thread that runs backward.
        self._displaced: list[tuple[dict[str, Any], str, Any]] = []

    def watching(self) -> AbstractContextManager[None]:
        """Return a context in which the steps of this thread are recorded."""
        if self._thread != threading.get_ident():  # Each thread numbers its nodes by itself.
            self._thread = threading.get_ident()
            self._spans.clear()
        self._start = modes.sequence_number()
        return module_watch.watching(self._on_call)

    def end_span(self, step: int) -> None:
        """Finish the record of what has run since the last call."""
        if self._entered is not None and not edges.in_backward():  # A backward pass has failed.
            self.restore()
        now = modes.sequence_number()
        if self._present is not None or self._called:
            span = self._present or Span(self._start)
            span.stop, span.step = now, step
            for module in self._called.values():
                span.at_end[module] = _state_of(module, with_large=False)
            self._spans.append(span)
            self._present, self._called = None, {}
        self._start = now

    def span_of(self, number: int) -> Span | None:
        """Return the span in which the node `number` was made, if a module ran in it."""
        return next((s for s in reversed(self._spans) if s.start <= number < s.stop), None)

    def drop_before(self, step: int) -> None:
        while self._spans and self._spans[0].step < step:
            self._spans.popleft()

    def enter(self, span: Span | None) -> None:
        """Make the modules as they were in `span`, until the running backward pass leaves it."""
        if self._entered is not None and self._entered[0] is span:
            return
        self.restore()
        if span is not None:
            self._entered = span, threading.get_ident()
            modes.after_backward(self.restore)
            for module, state in span.at_end.items():
                self._put(module, state)

    def restore(self) -> None:
        """Give the modules their present state back."""
        self._entered = None
        while self._displaced:
            table, name, value = self._displaced.pop()
            if value is _ABSENT:
                table.pop(name, None)
            else:
                table[name] = value

    def _on_call(self, module: nn.Module) -> None:
        thread = threading.get_ident()
        if edges.in_backward():
            if self._entered is not None and self._entered[1] == thread:
                self._call_again(module, self._entered[0])
        elif thread == self._thread:
            if edges.in_checkpoint():
                self._record_call(module)
            elif self.expects_checkpoints:
                self._called[id(module)] = module

    def _record_call(self, module: nn.Module) -> None:
        self.has_seen_checkpoint = True
        span = self._present = self._present or Span(self._start)
        # A weight that is used under no_grad is in no graph either.
        own = module.parameters(recurse=False)
        self._weights.add(weight for weight in own if weight.requires_grad and weight.is_leaf)
        state = _state_of(module, with_large=True)
        earlier = span.at_call.setdefault(module, state)
        if earlier is state:
            return
        # A norm layer that is training writes its statistics, and does not read them.
        is_tracking = module.training and getattr(module, "track_running_stats", False)
        unread = dict(module.named_buffers(recurse=False)) if is_tracking else {}
        for name in state.keys() & earlier.keys() - unread.keys():
            if not _same(state[name], earlier[name]):
                span.unsteady[module] = name

    def _call_again(self, module: nn.Module, span: Span) -> None:
        if module in span.unsteady:
            raise RetapeError(
                f"Backward would run a checkpointed step again, but {type(module).__name__}."
                f"{span.unsteady[module]} differed between the calls of that module within the "
                "step, and only one value can be put back. Pass it as an argument instead."
            )
        self._put(module, span.at_call.get(module, {}))

    def _put(self, module: nn.Module, state: State) -> None:
        for name, kept in state.items():
            table = module_watch.table_of(module, name)
            self._displaced.append((table, name, table.get(name, _ABSENT)))
            table[name] = _value_of(kept, f"{type(module).__name__}.{name}")


def _state_of(module: nn.Module, with_large: bool) -> State:
    state: State = {}
    with copying():
        for _, name, value in module_watch.entries(module):
            if not isinstance(value, torch.Tensor):
                if _is_simple(value) and name != "forward":  # Wrappers come and go there.
                    state[name] = value
            elif value.is_inference() or nn.parameter.is_lazy(value):
                continue
            elif value.requires_grad:
                if not value.is_leaf:  # A leaf is a weight, which rewind.py looks after.
                    state[name] = _Computed(weakref.ref(value), value.detach())
            elif type(value) is torch.Tensor and value.numel() <= _LARGEST_COPY:
                state[name] = value.clone()
            elif with_large:
                state[name] = _Large.of(value)
    return state


def _is_simple(value: object) -> bool:
    return all(map(_is_simple, value)) if type(value) is tuple else isinstance(value, _SIMPLE)


def _same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, _Large):
        return first.tensor is second.tensor and first.version == second.version
    if isinstance(first, _Computed):
        first, second = first.value, second.value
    if isinstance(first, torch.Tensor):
        if not aliases.is_plain(first) or first.is_meta:
            return True
        return aliases.has_bytes(first.contiguous(), aliases.all_bytes(second.contiguous()))
    return first is second or bool(first == second)


def _value_of(kept: Any, name: str) -> Any:
    """Return what stands in a module for something that `_state_of` has kept."""
    with copying():
        if isinstance(kept, torch.Tensor):
            return kept.clone()  # The step may write to it, and may run once more.
        if isinstance(kept, _Large):
            if kept.is_intact():
                return kept.tensor
            raise RetapeError(
                f"Backward would run a checkpointed step again, but {name} has changed since that "
                "step. It is frozen or large, so its old value was not kept. Use it outside the "
                "checkpoint, or pass a clone of it as an argument."
            )
    if not isinstance(kept, _Computed):
        return kept
    original = kept.original()
    if original is not None:
        return original

    def refuse(grad: torch.Tensor) -> None:
        raise RetapeError(
            f"A reentrant checkpoint read {name}, which has since been replaced, so its history "
            "is gone. Pass it as an argument of the checkpoint."
        )

    stand_in = kept.value.detach().requires_grad_()
    stand_in.register_hook(refuse)
    return stand_in
