"""Lets a checkpointed step run again with the buffers and attributes that it ran with.

They are in no graph, so they are found by watching the calls of modules. An *interval* is the time
from one push or backward pass to the next. For each interval, the log keeps the state of

- each module that was called under a checkpoint, as it was at the call, and
- each other module that was called, as it was at the end. The checkpointed function may be a
  method of one, and then no call of it is seen in backward.

Numbers and small tensors are put back for backward. Frozen parameters and large tensors may be
nearly all of a model and seldom change, so they are not copied, and a change to one is an error.
"""

import threading
import weakref
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from retape._core.errors import RetapeError
from retape._torch import aliases, edges, modes, module_watch
from retape._torch.storage import version
from retape.graph.isolation import Patch

_LARGEST_COPY = 2**16
_SIMPLE = (type(None), bool, int, float, str, FunctionType, BuiltinFunctionType)

State = dict[str, Any]


class _Large(NamedTuple):
    """A tensor that is not copied."""

    tensor: torch.Tensor
    version: int
    checksum: torch.Tensor | None  # A write through `.data` leaves the version alone.


class _Computed(NamedTuple):
    """A tensor with history. Holding it would tie the graph in a cycle that is never freed."""

    original: weakref.ref[torch.Tensor]
    value: torch.Tensor


@dataclass(eq=False)
class Interval:
    """The states of the modules that ran while the nodes from `start` up to `stop` were made."""

    start: int
    stop: int = 0
    step: int = 0  # The steps that had been taken before it.
    at_call: Any = field(default_factory=WeakIdKeyDictionary)
    at_end: Any = field(default_factory=WeakIdKeyDictionary)
    conflicts: Any = field(default_factory=WeakIdKeyDictionary)  # A name that differed by call.


class ModuleLog:
    """Keeps an interval for as long as its step is open, or a node holds it."""

    def __init__(self) -> None:
        self.expects_checkpoints = True  # If not, calls outside checkpoints are not recorded.
        self._intervals: deque[Interval] = deque()
        self._start = 0  # Of the present interval.
        self._present: Interval | None = None  # Made when there is something to put in it.
        self._called: dict[int, nn.Module] = {}  # In the present interval, outside checkpoints.
        self._entered: tuple[Interval, int] | None = None  # With the thread that runs backward.
        self._patches = ExitStack()

    def record_call(self, module: nn.Module, in_checkpoint: bool) -> None:
        if not in_checkpoint:
            if self.expects_checkpoints:
                self._called[id(module)] = module
            return
        self._present = self._present or Interval(self._start)
        state = _state_of(module, with_large=True)
        earlier = self._present.at_call.setdefault(module, state)
        if earlier is state:
            return
        # A norm layer that is training writes its statistics, and does not read them.
        is_tracking = module.training and getattr(module, "track_running_stats", False)
        unread = dict(module.named_buffers(recurse=False)) if is_tracking else {}
        for name in state.keys() & earlier.keys() - unread.keys():
            if not _same(state[name], earlier[name]):
                self._present.conflicts[module] = name

    def end_interval(self, step: int) -> None:
        """Finish the record of what has run since the last call."""
        if self._entered is not None and not edges.in_backward():  # A backward pass has failed.
            self.restore()
        now = modes.sequence_number()
        if self._present is not None or self._called:
            interval = self._present or Interval(self._start)
            interval.stop, interval.step = now, step
            for module in self._called.values():
                interval.at_end[module] = _state_of(module, with_large=False)
            self._intervals.append(interval)
            self._present, self._called = None, {}
        self._start = now

    def interval_of(self, number: int) -> Interval | None:
        """Return the interval in which the node `number` was made, if a module ran in it."""
        return next((i for i in reversed(self._intervals) if i.start <= number < i.stop), None)

    def drop_before(self, step: int) -> None:
        while self._intervals and self._intervals[0].step < step:
            self._intervals.popleft()

    def enter(self, interval: Interval | None) -> None:
        """Make the modules as they were in `interval`, until the running backward leaves it."""
        if self._entered is not None and self._entered[0] is interval:
            return
        self.restore()
        if interval is not None:
            self._entered = interval, threading.get_ident()
            modes.after_backward(self.restore)
            for module, state in interval.at_end.items():
                self._put(module, state)

    def replay_call(self, module: nn.Module) -> None:
        """Give `module`, which backward is about to call again, the state of its first call."""
        if self._entered is None or self._entered[1] != threading.get_ident():
            return
        interval = self._entered[0]
        if module in interval.conflicts:
            raise RetapeError(
                f"Backward would run a checkpointed step again, but {type(module).__name__}."
                f"{interval.conflicts[module]} differed between the calls of that module within "
                "the step, and only one value can be put back. Pass it as an argument instead."
            )
        self._put(module, interval.at_call.get(module, {}))

    def restore(self) -> None:
        """Give the modules their present state back."""
        self._entered = None
        self._patches.close()

    def _put(self, module: nn.Module, state: State) -> None:
        for name, kept in state.items():
            value = _value_of(kept, f"{type(module).__name__}.{name}")
            self._patches.enter_context(Patch(module_watch.table_of(module, name), name, value))


def _state_of(module: nn.Module, with_large: bool) -> State:
    state: State = {}
    with aliases.untracked():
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
                state[name] = _Large(value, version(value), aliases.checksum(value))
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
    if isinstance(kept, torch.Tensor):
        with aliases.untracked():
            return kept.clone()  # The step may write to it, and may run once more.
    if isinstance(kept, _Large):
        if version(kept.tensor) != kept.version or aliases.differs_from(kept.tensor, kept.checksum):
            raise RetapeError(
                f"Backward would run a checkpointed step again, but {name} has changed since that "
                "step. It is frozen or large, so its old value was not kept. Use it outside the "
                "checkpoint, or pass a clone of it as an argument."
            )
        return kept.tensor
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
