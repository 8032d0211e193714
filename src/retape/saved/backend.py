"""What a tape asks of its back end: the engine or, without a compiler, the fallback."""

from __future__ import annotations

import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from retape._core.errors import RetapeWarning
from retape._core.tags import active
from retape._torch import function_calls
from retape._torch.interrupts import Scope
from retape.saved.info import Hooks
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
        self.step_watchers: weakref.WeakSet[StepWatcher] = weakref.WeakSet()
        self._warned: set[str] = set()

    @abstractmethod
    def new_block(self, model: torch.nn.Module | None, is_tape: bool) -> Block: ...

    @abstractmethod
    def after_block(self, tally: Tally) -> None:
        """Give the warnings for a block that has ended without an error."""

    @abstractmethod
    def held_bytes(self) -> int: ...

    @abstractmethod
    def report(self, tally: Tally) -> Report: ...

    def overwritten_save(self) -> str | None:
        """Describe the first operator of the latest block that wrote over a saved tensor."""
        return None

    def warn_once(self, message: str, topic: str | None = None) -> None:
        topic = topic or message
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, RetapeWarning, stacklevel=2)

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


class Block(ABC):
    """One `with` block. While it runs, it is the thread's listener for tags."""

    pack: Callable[[torch.Tensor], object]
    unpack: Callable[[Any], torch.Tensor]

    def __init__(self, backend: Backend, is_tape: bool) -> None:
        self.backend, self.is_tape = backend, is_tape
        self.outer = active.listener
        self.tally = Tally()

    def autograd_hooks(self) -> Scope:
        return function_calls.hooked(self.pack, self.unpack)

    @abstractmethod
    def running(self) -> Scope: ...

    @abstractmethod
    def hooked(self, hooks: Hooks, model: torch.nn.Module | None) -> Scope:
        """Give the saves of a part of the block to a user's hooks."""

    @abstractmethod
    def patch_functions(self) -> None:
        """Take the calls of custom Functions on this thread, also back from an inner block."""

    @abstractmethod
    def tag(self, tensor: torch.Tensor, name: str, fields: dict[str, Any], quiet: bool) -> None: ...

    @abstractmethod
    def rebuild(self, tensor: torch.Tensor, inverse: Inverse) -> None: ...


class Inverse(NamedTuple):
    """The arguments of `retape.rebuild`, after the tensor."""

    fn: Callable[..., torch.Tensor]
    args: tuple[Any, ...]
    exact: bool
    keep_every: int | None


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
