"""What a custom Function needs to know about the engine and `torch.func`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from retape._torch.tracing import traced_version

_functorch = torch._C._functorch

transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
set_grad_enabled: Callable[[bool], None] = torch._C._set_grad_enabled
set_forward_grad_enabled: Callable[[bool], None] = torch._C._set_fwd_grad_enabled
is_legacy_batched: Callable[[torch.Tensor], bool] = _functorch.is_legacy_batchedtensor
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
unwrap_if_dead: Callable[[torch.Tensor], torch.Tensor] = _functorch.unwrap_if_dead


@functools.lru_cache(maxsize=1024)
def unwrapped(function: type[torch.autograd.Function], name: str) -> Any:
    """Return an object whose `apply` is that of `function`, less the wrapper for `torch.func`.

    The graph's nodes are called `name`. The caller passes tensors through `unwrap_if_dead`, as the
    wrapper would, and looks `apply` up at each call, since a Tape may be watching it.
    """
    named: Any = type(name, (function,), {})
    named._backward_cls.apply = function.backward  # otherwise looked up again on every call
    return super(torch.autograd.Function, named)


def forward_mode_active() -> bool:
    """Return whether tensors may be carrying tangents."""
    return forward_ad._current_level >= 0


def forward_grad_on() -> Any:
    """Return a context that turns forward mode on, as it is outside any Function's forward."""
    return forward_ad._set_fwd_grad_enabled(True)


def forward_mode_depth() -> int:
    """Return the number of `torch.func.jvp` calls in progress."""
    return len(_jvp_levels())


def _jvp_levels() -> list[int]:
    stack = _functorch.get_interpreter_stack() or ()
    return [entry.level() for entry in stack if entry.key() == _functorch.TransformType.Jvp]


def _levels(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    yield tensor
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
        yield tensor


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Return the ordinary tensor inside all the wrappers of `torch.func`."""
    return list(_levels(tensor))[-1]


def requires_grad_at_any_level(tensor: torch.Tensor) -> bool:
    """Return whether autograd or any enclosing `torch.func.grad` is tracking `tensor`."""
    return any(level.requires_grad for level in _levels(tensor))


def carries_derivative(tensor: torch.Tensor, recording: bool) -> bool:
    """Return whether `tensor` may have a tangent or, if `recording`, a history."""
    if not transforms_active():
        return (recording and tensor.requires_grad) or (
            forward_mode_active() and forward_ad.unpack_dual(tensor).tangent is not None
        )
    if recording and requires_grad_at_any_level(tensor):
        return True
    # A tangent at an outer level cannot be read from here, but it needs that level's wrapper.
    jvp_levels = _jvp_levels()
    continuous = tensor.is_floating_point() or tensor.is_complex()
    return continuous and any(_functorch.maybe_get_level(t) in jvp_levels for t in _levels(tensor))


class memory_access_allowed(TorchFunctionMode):
    """Lets NumPy and kernels read a tensor that `torch.func` wraps but does not differentiate."""

    _READS = (
        torch.Tensor.numpy,
        torch.Tensor.__array__,
        torch.Tensor.data_ptr,
        torch.Tensor.tolist,
    )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._READS and not any(
            level.requires_grad or _functorch.is_batchedtensor(level) for level in _levels(args[0])
        ):
            with torch._C._DisableFuncTorch():
                return func(plain(args[0]), *args[1:], **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def version(tensor: torch.Tensor) -> int:
    """Return how often `tensor` has been written. Inference tensors do not count."""
    try:
        return (plain(tensor) if transforms_active() else tensor)._version
    except RuntimeError:
        return 0


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return the `version` of each of `tensors`, while compiling too."""
    if is_dynamo_compiling():
        return [traced_version(tensor) for tensor in tensors]
    if not transforms_active():
        try:
            found = []
            for tensor in tensors:  # over one or two items, a loop beats `map` and a comprehension
                found.append(tensor._version)
            return found
        except RuntimeError:
            pass
    return [version(tensor) for tensor in tensors]


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that is equal for tensors that share memory, and negative if unknown."""
    try:
        return torch._C._storage_id(tensor)  # type: ignore[attr-defined, no-any-return]
    except RuntimeError:
        tensor = plain(tensor)
    if tensor.is_mkldnn:
        return int(torch.ops.mkldnn.data_ptr(tensor))
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.layout == torch.sparse_coo else tensor.values()
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else -id(tensor)


def run_engine(
    results: Sequence[torch.Tensor], grads: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> tuple[torch.Tensor | None, ...]:
    """`autograd.grad` that keeps its graph, less the checks in Python that the engine repeats."""
    run: Any = torch.autograd.graph._engine_run_backward
    options = {"allow_unreachable": True, "accumulate_grad": False}
    return run(tuple(results), tuple(grads), True, False, tuple(inputs), **options)  # type: ignore[no-any-return]


def engine_wants(node: Any) -> bool:
    """Return whether the backward pass now running has any use for a gradient sent to `node`."""
    try:
        return node is not None and bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        # Raised for a leaf that `autograd.grad` was asked about, and outside the engine.
        return True
