"""What the tape's two back ends share: the engine's `Runtime`, and the `Fallback`.

A `Backend` lives as long as its tape or any of its graphs. A `Block` lasts for one `with`.
"""

import weakref
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from retape._core.tags import active
from retape._torch import function_calls, modes
from retape._torch.interrupts import Scope, Steps, finally_, scope
from retape._torch.storage import kind_of
from retape.saved.errors import WarnOnce
from retape.saved.info import Hooks, Inverse
from retape.saved.memory import checksum, meters, peak
from retape.saved.policies.offload import Offload
from retape.saved.report import Report
from retape.saved.report.tally import Tally
from retape.saved.rules import Matcher, Rule


class Settings(NamedTuple):
    rules: tuple[Rule, ...] = ()
    budget: int | None = None
    spill: Offload | None = None
    peak: meters.Peak | None = None
    may_move: bool = True

    @property
    def is_limited(self) -> bool:
        return self.budget is not None or self.peak is not None


class StepWatcher(Protocol):
    def before_step(self, optimizer: torch.optim.Optimizer) -> None: ...


class Backend(ABC):
    """The state of one tape, over all its live graphs."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.matcher = Matcher(settings.rules)
        self.warn_once = WarnOnce()
        self.step_watchers: weakref.WeakSet[StepWatcher] = weakref.WeakSet()
        self.tally = Tally()
        """What the latest block saved."""

    @abstractmethod
    def after_block(self) -> None:
        """Give the warnings for a block that has ended without an error."""

    @abstractmethod
    def held_bytes(self) -> int: ...

    @abstractmethod
    def report(self) -> Report: ...

    def overwritten_save(self) -> str | None:
        """Describe the first operator of the latest block that wrote over a saved tensor."""
        return None

    def follow_optimizers(self) -> None:
        """From now on, call `before_step` and `after_step` around each step of any optimizer."""
        _following.add(self)
        if not _hooks:
            _hooks.append(register_optimizer_step_pre_hook(_before_step))
            _hooks.append(register_optimizer_step_post_hook(_after_step))

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        for watcher in list(self.step_watchers):
            watcher.before_step(optimizer)

    def after_step(self) -> None:
        return None


class Block(function_calls.Handler, ABC):
    """One `with` block. While it runs, it receives this thread's tags and calls of Functions."""

    def __init__(self, backend: Backend, is_tape: bool) -> None:
        self.backend, self.is_tape = backend, is_tape
        self.outer = active.listener
        self._is_open = False

    @scope
    def running(self) -> Steps:
        self.backend.tally = Tally()
        self.backend.matcher.begin_block()
        with finally_(self._deactivate), function_calls.hooked(self.pack, self.unpack):
            active.listener, self._is_open = self, True
            function_calls.install(self)
            self._begin()
            yield
            self._end()

    def _deactivate(self) -> None:
        if not self._is_open:
            return
        self._close()
        function_calls.uninstall(self)
        if isinstance(self.outer, Block):
            function_calls.install(self.outer)
        active.listener, self.outer, self._is_open = self.outer, None, False

    def tag(self, tensor: torch.Tensor, name: str, fields: dict[str, Any], quiet: bool) -> None:
        if modes.backward_id() != -1:
            return
        if not quiet and torch.is_grad_enabled():
            self.backend.matcher.tags_set.add(name)
        if kind_of(tensor) is not None:
            self._tag(tensor, name, fields)

    @abstractmethod
    def _tag(self, tensor: torch.Tensor, name: str, fields: dict[str, Any]) -> None: ...

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _end(self) -> None:
        """Settle the saves of a block that has ended without an error."""

    @abstractmethod
    def _close(self) -> None:
        """Undo `_begin`, however far it got. After Ctrl-C this may be called twice."""

    @abstractmethod
    def hooked(self, hooks: Hooks, model: torch.nn.Module | None) -> Scope:
        """Give the saves of a part of the block to a user's hooks."""

    @abstractmethod
    def rebuild(self, tensor: torch.Tensor, inverse: Inverse) -> None: ...


_following: weakref.WeakSet[Backend] = weakref.WeakSet()
_hooks: list[object] = []


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():  # the version check and the checksum still stand
        meters.note_optimizer(optimizer)
        peak.warn_if_tape_is_gone(optimizer)
        for backend in list(_following):
            backend.before_step(optimizer)
        checksum.finish_all()


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        for backend in list(_following):
            backend.after_step()
