"""What layer capture has to know about modules, hooks and the state of autograd."""

import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from retape._torch.modes import backward_id, forward_grad_enabled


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


def is_parametrized(module: nn.Module) -> bool:
    """Like `parametrize.is_parametrized`, without the cost of a failing attribute lookup."""
    return isinstance(module._modules.get("parametrizations"), nn.ModuleDict)


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters, with those in containers that its `forward` reads directly."""
    owned: dict[str, Tensor] = {name: p for name, p in module._parameters.items() if p is not None}
    for name, child in module._modules.items():
        is_parametrization = name == "parametrizations" and is_parametrized(module)
        is_container = is_parametrization or isinstance(child, nn.ParameterList | nn.ParameterDict)
        if is_container and child is not None:
            owned.update(child.named_parameters(name))
    return owned


def is_scripted(module: nn.Module) -> bool:
    """Whether `module` is TorchScript, which torch is removing."""
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def is_sharded(parameter: Tensor) -> bool:
    """Whether `parameter` is a `DTensor`, or is managed by the first FSDP."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    marks = vars(parameter)
    return isinstance(parameter, kind) or "_is_flat_param" in marks or "_fsdp_flattened" in marks


def active_autocast(tensors: Iterable[Tensor]) -> dict[str, torch.dtype]:
    """Return the autocast dtype of each device type that holds one of `tensors`, if enabled."""
    return {
        device: torch.get_autocast_dtype(device)
        for device in {"cpu" if tensor.is_cpu else tensor.device.type for tensor in tensors}
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    }


def root_of(tensor: Tensor) -> Tensor:
    """Return the tensor that `tensor` is a view of, or `tensor` itself."""
    return tensor if tensor._base is None else tensor._base


def tensor_hooks(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    """Return the hooks that `tensor.register_hook` has added."""
    return list((tensor._backward_hooks or {}).values())


_own_hooks = 0


def add_own_hook(register: Callable[[Any], Any], hook: Callable[..., Any]) -> Any:
    """Call a node's `register_hook` or `register_prehook`, unnoticed by `foreign_hooks`."""
    global _own_hooks
    handle = register(hook)
    _own_hooks += 1
    return handle


def foreign_hooks() -> int:
    """Count the hooks of any kind that others have ever added, since a graph does not list them."""
    return RemovableHandle.next_id - _own_hooks


def node_hooks(register: Callable[[Any], Any]) -> list[Callable[..., Any]]:
    """Return the hooks that a node's `register` has added. They are found through a new handle."""
    with add_own_hook(register, lambda *gradients: None) as handle:
        return [hook for key, hook in (handle.hooks_dict_ref() or {}).items() if key != handle.id]


@functools.cache
def attention_body() -> Callable[..., Any]:
    """Return `F.multi_head_attention_forward` without its dispatch to function modes.

    A mode sees that function as one call. Running this copy under the mode shows the calls inside.
    """
    function = F.multi_head_attention_forward
    scope = {**function.__globals__, "has_torch_function": lambda tensors: False}
    body = types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body
