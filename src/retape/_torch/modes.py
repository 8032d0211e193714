"""The thread-local state of the dispatcher and the autograd engine."""

import atexit
import functools
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_C: Any = torch._C
F = TypeVar("F", bound=Callable[..., Any])

sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
"""Grows by one with each autograd node that this thread creates."""

backward_id: Callable[[], int] = _C._current_graph_task_id
"""Identifies the running backward pass; -1 outside one."""

forward_grad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
"""False inside `Function.forward`, and so inside compiled regions."""

inference_mode: Callable[[bool], Any] = _C._InferenceMode
"""The public one leaves by way of Python, where Ctrl-C can keep it from restoring the thread."""

assert_async: Callable[[torch.Tensor, str], None] = torch._assert_async
"""Checks a flag on its device. A failure there prints the message, and ends all later work."""

_top_hooks = _C._autograd._top_saved_tensors_default_hooks


def never_compile(fn: F) -> F:
    """Keep torch.compile out of `fn` and its callees, at no cost per call and with no import."""
    return _skip_frames(fn, callees="SKIP")


def compile_callees_only(fn: F) -> F:
    """Have torch.compile run `fn` as plain Python, and compile what it calls."""
    return _skip_frames(fn, callees="DEFAULT")


def _skip_frames(fn: F, callees: str) -> F:
    frames = _C._dynamo.eval_frame
    actions = frames._FrameAction.SKIP, getattr(frames._FrameAction, callees)
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(*actions))
    return fn


WATCH_KEY = _C._parse_dispatch_key("DeferredInit")
"""The dispatch key of the tape's recorder."""


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def started_accelerator() -> torch.device | None:
    """Return the current accelerator, unless nothing has used it yet. This does not start it."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return None
    is_initialized = getattr(torch.get_device_module(accelerator), "is_initialized", None)
    if not (is_initialized or torch.accelerator.is_available)():
        return None
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends; its error is the pass's error."""
    engine: Any = torch.autograd.Variable._execution_engine
    queued = functools.partial(callback)
    _queued.add(queued)
    engine.queue_callback(queued)


_queued: weakref.WeakSet[Callable[[], None]] = weakref.WeakSet()


@atexit.register
def _let_threads_finish() -> None:
    """A device's thread frees a callback late, and aborts if Python is shutting down by then."""
    for _ in range(20):
        if _queued:
            time.sleep(0.01)


def top_pack_hook() -> Any:
    """Return the pack hook that autograd would call now, or None."""
    hooks = _top_hooks(True)
    return hooks and hooks[0]
