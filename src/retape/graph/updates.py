"""Tells every live history about every optimizer step in the process.

torch runs its table of optimizer hooks with no lock, so a change to it can break a step in another
thread. One pair of hooks is therefore registered once, and stays.
"""

import threading
import weakref
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


class Listener(Protocol):
    def before_update(self, optimizer: Optimizer) -> None: ...
    def after_update(self, optimizer: Optimizer) -> None: ...


_listeners: list[weakref.ref[Listener]] = []
_handles: list[object] = []
_lock = threading.Lock()


def listen(listener: Listener) -> None:
    """Call `listener` around each optimizer step, from that step's thread, while it lives."""
    with _lock:
        if not _handles:
            _handles.append(register_optimizer_step_pre_hook(_before))
            _handles.append(register_optimizer_step_post_hook(_after))
    _listeners.append(weakref.ref(listener, _listeners.remove))


def _before(optimizer: Optimizer, *_: Any) -> None:
    if _listeners:
        _tell(optimizer, True)


def _after(optimizer: Optimizer, *_: Any) -> None:
    if _listeners:
        _tell(optimizer, False)


def _tell(optimizer: Optimizer, before: bool) -> None:
    if torch.compiler.is_compiling():
        torch.compiler.disable(_tell)(optimizer, before)
        return
    for ref in _listeners.copy():
        if (listener := ref()) is not None:
            (listener.before_update if before else listener.after_update)(optimizer)
