"""What layer capture has to know about modules, tensors and the state of autograd."""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from retape._torch.modes import backward_id, forward_grad_enabled

_SCRIPT_MODULE: Any = getattr(torch.jit, "ScriptModule", ())


def is_in_compiled_function() -> bool:
    """Whether a `torch.compile`d function is running, even in a part that it left uncompiled."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() not in (None, False)


def leave_mode(mode: TorchFunctionMode) -> None:
    """Exit `mode` if it is the innermost one. Harmless if it was not entered, or has been left."""
    if torch.overrides._get_current_function_mode() is mode:
        mode.__exit__(None, None, None)


def is_side_computation() -> bool:
    """Whether this runs under a `torch.func` transform or in backward, as recomputation does."""
    return torch._C._are_functorch_transforms_active() or backward_id() != -1


def is_in_function_forward() -> bool:
    """Whether this runs in the forward of an `autograd.Function`, and not just under no_grad."""
    return not forward_grad_enabled() and not torch.is_inference_mode_enabled()


def is_function_node(node: object) -> bool:
    """Whether `node` is the backward of an `autograd.Function`."""
    return isinstance(node, BackwardCFunction)


def direct_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return `named_parameters(recurse=False)`, several times faster."""
    return {name: value for name, value in module._parameters.items() if value is not None}


def direct_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the module's own table of children, to read."""
    return module._modules


def is_scripted(module: nn.Module) -> bool:
    """Whether `module` is TorchScript, which torch is removing."""
    return isinstance(module, _SCRIPT_MODULE)


def is_parametrized(module: nn.Module) -> bool:
    """Like `parametrize.is_parametrized`, without the cost of a failing attribute lookup."""
    return isinstance(module._modules.get("parametrizations"), nn.ModuleDict)


def active_autocast(tensors: Iterable[Tensor]) -> dict[str, torch.dtype]:
    """Return the autocast dtype for each type of device that holds one of `tensors` and has one."""
    devices = {"cpu" if tensor.is_cpu else tensor.device.type for tensor in tensors}
    return {
        device: torch.get_autocast_dtype(device)
        for device in devices
        if (device == "cpu" or torch.amp.is_autocast_available(device))
        and torch.is_autocast_enabled(device)
    }


def root_of(tensor: Tensor) -> Tensor:
    """Return the tensor that `tensor` is a view of, or `tensor` itself."""
    return tensor if tensor._base is None else tensor._base


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether `register_hook` may have changed the gradient that autograd reports."""
    return bool(tensor._backward_hooks)


@functools.cache
def attention_body() -> Callable[..., Any]:
    """Return `F.multi_head_attention_forward` without its opening hand-over to function modes.

    A mode sees that function as one call. Running this copy under the mode shows the calls inside.
    """
    function = F.multi_head_attention_forward
    scope = {**function.__globals__, "has_torch_function": lambda tensors: False}
    body = types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body
