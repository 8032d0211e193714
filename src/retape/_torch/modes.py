"""Watching operators, and the thread-local state of the dispatcher and the autograd engine."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C
_Key = _C.DispatchKey
F = TypeVar("F", bound=Callable[..., Any])

sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
"""Grows by one with each autograd node that this thread creates."""

backward_id: Callable[[], int] = _C._current_graph_task_id
"""Identifies the running backward pass; -1 outside one."""

forward_grad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
"""False inside `Function.forward`, and so inside compiled regions."""

unobserved: Callable[[], Any] = _C._DisableTorchDispatch
"""A context in which no dispatch mode sees anything."""

_top_hooks = _C._autograd._top_saved_tensors_default_hooks


def never_compile(fn: F) -> F:
    """Keep torch.compile out of `fn` and its callees, at no cost per call and with no import."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    return fn


class Observer(TorchDispatchMode):
    """A dispatch mode that leaves compiled code compiled.

    It goes on the stack directly, because the base class's `__enter__` also sets process-wide
    flags, which two threads would restore in the wrong order.
    """

    supports_higher_order_operators = True

    def __init__(self, run: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.run = run

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # never_compile does this without the wrapper

    @never_compile
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func, args, kwargs or {})

    def start(self) -> None:
        _C._push_on_torch_dispatch_stack(self)

    def stop(self) -> None:
        """Leave this thread's stack, from wherever in it. Harmless if not on it.

        Inside a backward node this lasts until the node ends: the engine restores the stack.
        """
        stack = [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())]
        if self in stack:
            removed = [_C._pop_torch_dispatch_stack(None) for _ in stack[stack.index(self) :]]
            for mode in reversed(removed[:-1]):
                _C._push_on_torch_dispatch_stack(mode)


@functools.cache
def _keys(*names: str) -> Any:
    keys = _C.DispatchKeySet(_Key.Undefined)
    for name in names:
        keys = keys.add(_C._parse_dispatch_key(name))
    return keys


_AUTOCAST = _keys(*(name for name in _Key.__members__ if name.startswith("Autocast")))
WATCH_KEY = _C._parse_dispatch_key("DeferredInit")
"""The native recorder's."""
_NEUTRAL = _AUTOCAST.add(WATCH_KEY)
_TRANSFORMS = _keys(
    "VmapMode",
    "FuncTorchVmapMode",
    "FuncTorchDynamicLayerFrontMode",
    "FuncTorchDynamicLayerBackMode",
)
_LAZY_BITS = _keys("Conjugate", "Negative", "ZeroTensor")


def neutral_dispatch() -> Any:
    """A context that dispatches as the top level of a script does: no autocast, vmap or tape."""
    included = _C._dispatch_tls_local_include_set() - _TRANSFORMS
    return _C._ForceDispatchKeyGuard(included, _NEUTRAL)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def current_stream() -> tuple[object, int]:
    """Identify the streams that operators go to now, without starting an accelerator."""
    started = _accelerator is not None and _accelerator.is_initialized()
    return (
        torch.cpu.current_stream(),
        torch.accelerator.current_stream().stream_id if started else 0,
    )


_accelerator: Any = next((m for m in (torch.cuda, torch.xpu) if m._is_compiled()), None)


def as_outside(versions: bool, autocast: tuple[str, ...]) -> Any:
    """A context for running an operator inside a mode as it would run outside.

    A mode's handler has much of the dispatcher off, and so have the operators that a kernel calls
    in turn. Conjugate views would be ignored there, writes not counted, and autocast not applied.
    """
    excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_BITS
    if versions:
        excluded = excluded.remove(_Key.ADInplaceOrView)
    if autocast:
        with _C._RestorePythonTLSSnapshot():
            excluded = excluded - (_keys(*autocast) - _C._dispatch_tls_local_exclude_set())
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


def was_autocasting() -> bool:
    """Whether autocast was on for the call that a dispatch mode is handling."""
    with _C._RestorePythonTLSSnapshot():
        return bool(_C._is_any_autocast_enabled())


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends; its error is the pass's error."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def top_pack_hook() -> Any:
    """Return the pack hook that autograd would call now, or None."""
    hooks = _top_hooks(True)
    return hooks and hooks[0]
