"""Tells every live history about every optimizer step in the process.

torch runs its table of optimizer hooks with no lock, so a change to it can break a step in another
thread. One pair of hooks is therefore registered once, and stays.
"""

import threading
import weakref
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

_listeners: list[weakref.ref[Any]] = []
_handles: list[object] = []
_lock = threading.Lock()


def listen(listener: Any) -> None:
    """Call `listener.before_update` and `after_update` around each step, while it lives."""
    with _lock:
        if not _handles:
            _handles.append(register_optimizer_step_pre_hook(partial(_notify, "before_update")))
            _handles.append(register_optimizer_step_post_hook(partial(_notify, "after_update")))
    _listeners.append(weakref.ref(listener, _listeners.remove))


def _notify(event: str, optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if _listeners and torch.compiler.is_compiling():
        torch.compiler.disable(_notify)(event, optimizer)
        return
    for ref in _listeners.copy():
        listener = ref()
        if listener is not None:
            getattr(listener, event)(optimizer)
