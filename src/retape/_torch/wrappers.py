"""What a function needs to know when it stands in for a module's call."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])
_ENTRY = torch.nn.Module._wrapped_call_impl.__code__


def compile_callees_only(fn: F) -> F:
    """Have torch.compile run `fn` as plain Python, and compile what it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    strategy = frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    frames.set_code_exec_strategy(fn.__code__, strategy)
    return fn


@compile_callees_only
def called_module() -> torch.nn.Module | None:
    """Return the module whose call led here most recently.

    An override is not told: shallow copies and DataParallel's replicas share the original's.
    """
    frame = sys._getframe(1).f_back
    while frame is not None and frame.f_code is not _ENTRY:
        frame = frame.f_back
    module: torch.nn.Module | None = None if frame is None else frame.f_locals["self"]
    return module


def is_compiled(function: object) -> bool:
    """Whether `torch.compile` returned it. `torch.compiler.disable` sets the first name too."""
    disabled = getattr(function, "_torchdynamo_disable", False)
    return hasattr(function, "_torchdynamo_orig_callable") and not disabled


def is_jit_tracing() -> bool:
    return torch._C._get_tracing_state() is not None


def is_replica(module: torch.nn.Module) -> bool:
    return bool(getattr(module, "_is_replica", False))
