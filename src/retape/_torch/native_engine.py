"""Loads the tape's C++ engine, and lets higher-order operators pass its dispatch key."""

import threading
from types import ModuleType

import torch

from retape._torch import extension, modes
from retape._torch.call_stack import MODULE_CALL, is_checkpoint_saving
from retape._torch.function_calls import is_marked
from retape._torch.operators import describe

_THREADS_WITHOUT_RNG = (
    *("tqdm.", "multiprocessing.", "ipykernel.", "IPython.", "retape-"),
    *("torch._inductor.", "torch.utils.data._utils.pin_memory"),
)


def _may_draw(thread: threading.Thread) -> bool:
    """Whether `thread` may draw random numbers. Autograd's own threads appear as dummies."""
    code = getattr(thread, "_target", None) or type(thread)
    names = thread.name, getattr(code, "__module__", None) or ""
    is_idle = any(name.startswith(_THREADS_WITHOUT_RNG) for name in names)
    return not is_idle and type(thread).__name__ != "_DummyThread"


def _thread_count() -> int:
    return sum(map(_may_draw, threading.enumerate()))


def load(**types: type) -> ModuleType:
    """`types` are the named tuples and enums that the engine hands out."""
    module = extension.load("engine")
    try:
        module.configure(
            **types,
            describe=describe,
            parameter=torch.nn.Parameter,
            tensor=torch.Tensor,
            module_call=MODULE_CALL,
            is_marked=is_marked,
            thread_count=_thread_count,
            version=torch.version,
            out_of_memory=torch.OutOfMemoryError,
            is_checkpoint=is_checkpoint_saving,
        )
    except RuntimeError as error:
        raise extension.Unavailable(f"{error}. Import that library in another process.") from error
    # Higher-order operators dispatch in Python, which knows of no fallback.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(modes.WATCH_KEY)
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(modes.WATCH_KEY)
    return module
