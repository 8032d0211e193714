"""What layer capture has to know about hooks, tensors and the state of autograd."""

import contextlib
import functools
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

_private_hooks: set[int] = set()


@contextlib.contextmanager
def private_hooks(handles: Iterable[RemovableHandle]) -> Iterator[None]:
    """Remove these hooks at the end, and until then keep them out of copies and pickles."""
    handles = list(handles)
    references = [ref for h in handles for ref in (h.hooks_dict_ref, *h.extra_dict_ref)]
    tables = [table for ref in references if (table := ref()) is not None]
    ids = {handle.id for handle in handles}
    _private_hooks.update(ids)
    try:
        for table in tables:
            vars(table)["__reduce_ex__"] = functools.partial(_reduce_public, table)
        yield
    finally:
        for handle in handles:
            handle.remove()
        _private_hooks.difference_update(ids)
        for table in tables:
            if _private_hooks.isdisjoint(table):
                vars(table).pop("__reduce_ex__", None)


def _reduce_public(table: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    public = [item for item in table.items() if item[0] not in _private_hooks]
    return OrderedDict, (), None, None, iter(public)


def has_other_hooks(module: nn.Module) -> bool:
    """Whether calling `module` would run a forward hook that is not a capture's."""
    tables = [t for m in module.modules() for t in (m._forward_pre_hooks, m._forward_hooks)]
    return not all(_private_hooks.issuperset(table) for table in tables)


def run_eagerly() -> contextlib.AbstractContextManager[Any]:
    """Bypass compiled code, which does not notice hooks that were added after it was built."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    stance: contextlib.AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance


def is_side_computation() -> bool:
    """Whether this runs under a `torch.func` transform or in backward, as recomputation does."""
    return torch._C._are_functorch_transforms_active() or torch._C._current_graph_task_id() != -1


def is_in_function_forward() -> bool:
    """Whether this runs in the forward of an `autograd.Function`, and not just under no_grad."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_function_node(node: object) -> bool:
    """Whether `node` is the backward of an `autograd.Function`."""
    return isinstance(node, BackwardCFunction)


def direct_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return `named_parameters(recurse=False)`, several times faster."""
    return {name: value for name, value in module._parameters.items() if value is not None}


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


def write_count(tensor: Tensor) -> int:
    """Return a number that grows with each in-place write to `tensor` or its views."""
    return int(tensor._version)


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
