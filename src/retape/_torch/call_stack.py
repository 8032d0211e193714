"""Following and wrapping module calls without putting hooks on a model.

Hooks would be copied and pickled with the model, traced by torch.compile, and skipped on Ctrl-C.
"""

import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch

from retape._torch.modes import compile_callees_only

MODULE_CALL = torch.nn.Module._call_impl.__code__
_ENTRY = torch.nn.Module._wrapped_call_impl.__code__
_DEEPEST_HOOK = 9


def current_module(names: Mapping[int, str]) -> str | None:
    """Return the name of the innermost running module among `names`, which is keyed by id."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if frame.f_code is MODULE_CALL:
            name = names.get(id(frame.f_locals["self"]))
            if name is not None:
                return name
        frame = frame.f_back
    return None


def is_checkpoint_saving() -> bool:
    """Whether the running pack hook has an input of `checkpoint`, which is saved with no node."""
    frame: FrameType | None = sys._getframe()  # on a device's thread, nothing has called it
    for _ in range(_DEEPEST_HOOK):
        if frame is None:
            break
        if frame.f_code.co_name == "save_inputs":
            return frame.f_globals.get("__name__") == "torch.utils.checkpoint"
        frame = frame.f_back
    return False


def call_override(module: torch.nn.Module) -> Callable[..., Any] | None:
    """Return what `module(...)` runs in place of hooks and `forward`. `Module.compile` sets it."""
    return module._compiled_call_impl


def set_call_override(module: torch.nn.Module, call: Callable[..., Any] | None) -> None:
    if call is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        module._compiled_call_impl = call


def ordinary_call(module: torch.nn.Module) -> Callable[..., Any]:
    return module._call_impl


@compile_callees_only
def called_module() -> torch.nn.Module | None:
    """Return the module whose call led here most recently.

    Shallow copies and DataParallel's replicas share the original's override, which gets no `self`.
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


def weights_of(model: torch.nn.Module) -> list[torch.Tensor]:
    """Return all parameters and buffers, some perhaps twice, in a tenth of the usual time."""
    found: list[Any] = []
    modules, seen = [model], {id(model)}
    for module in modules:
        found += module._parameters.values()
        found += module._buffers.values()
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return [tensor for tensor in found if tensor is not None]


def has_gradient_hooks(model: torch.nn.Module) -> bool:
    """Whether somebody's code is handed a gradient of `model` before backward has ended."""
    return any(w._post_accumulate_grad_hooks or w._backward_hooks for w in weights_of(model))


def convert_weights(
    model: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Replace the data of each parameter, gradient and buffer, as `model.to` does."""
    model._apply(convert)
