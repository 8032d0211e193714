"""What layer capture has to know about modules, tensors and the state of autograd."""

import functools
import re
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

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


def run_gradient_hooks(tensor: Tensor, gradient: Tensor) -> Tensor:
    """Return what the hooks from `tensor.register_hook` make of `gradient`."""
    for hook in list((tensor._backward_hooks or {}).values()):
        if (result := hook(gradient)) is not None:
            gradient = result
    return gradient


_own_hooks = 0


def add_own_hook(register: Callable[[Any], Any], hook: Callable[..., Any]) -> Any:
    """Call a node's `register_hook` or `register_prehook`, unnoticed by `foreign_hooks`."""
    global _own_hooks
    handle = register(hook)
    _own_hooks += 1
    return handle


def foreign_hooks() -> int:
    """Count the hooks of any kind that others have ever added. A graph does not show its hooks."""
    return RemovableHandle.next_id - _own_hooks


def has_node_hooks(node: Node) -> bool:
    """Whether `node` has hooks of its own. Only a new hook's handle leads to their table."""
    found = False
    for register in (node.register_prehook, node.register_hook):
        with add_own_hook(register, lambda *gradients: None) as handle:
            found |= len(handle.hooks_dict_ref() or ()) > 1
    return found


def is_sharded(parameter: Tensor) -> bool:
    """Whether `parameter` is a `DTensor`, or is managed by the first FSDP."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    marks = vars(parameter)
    return isinstance(parameter, kind) or "_is_flat_param" in marks or "_fsdp_flattened" in marks


def output_metadata(node: Any, index: int) -> tuple[torch.Size, torch.dtype, torch.device]:
    """Describe a result of the operation that `node` differentiates. A nested one has no shape."""
    metadata = node._input_metadata[index]
    return (
        torch.Size(() if metadata.is_nested_tensor else metadata.shape),
        metadata.dtype,
        metadata.device,
    )


def output_dtypes(nodes: Iterable[Any]) -> set[torch.dtype]:
    """Return the dtypes of the gradients that arrive at `nodes`."""
    dtypes = {metadata.dtype for node in nodes for metadata in node._input_metadata}
    return {dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex}


def transposes(node: Any) -> bool | None:
    """Whether `node` transposes a matrix or hands it on, or None if it does anything else."""
    name = node.name()
    if name == "TransposeBackward0":
        return bool((node._saved_dim0 - node._saved_dim1) % 2)
    if name == "PermuteBackward0":
        return bool(node._saved_dims[0] % 2)
    if name in ("AliasBackward0", "CloneBackward0", "ToCopyBackward0"):
        return False
    return True if name == "TBackward0" else None


def factor_slots(node: Any) -> tuple[int, ...]:
    """Return where the left and right factor enter, if `node` is of `a @ b` or `c + a @ b`."""
    if node.name() == "AddmmBackward0" and node._saved_alpha == 1 == node._saved_beta:
        return 1, 2
    return (0, 1) if node.name() == "MmBackward0" else ()


def saved_factor(node: Any, slot: int) -> Tensor:
    """Return one factor of a product. It was saved if the other one requires a gradient."""
    names = ("self", "mat2") if node.name() == "MmBackward0" else ("", "mat1", "mat2")
    return getattr(node, f"_saved_{names[slot]}")  # type: ignore[no-any-return]


def is_plain_lookup(node: Any) -> bool:
    """Whether `node` is of an `F.embedding` whose gradient is the true one."""
    return node.name() == "EmbeddingBackward0" and not node._saved_scale_grad_by_freq


def saved_lookup(node: Any) -> tuple[Tensor, int | None]:
    """Return the indices and the padding index of an `F.embedding`."""
    padding = node._saved_padding_idx  # -1 for none, which comes back unsigned
    return node._saved_indices, padding if 0 <= padding < 2**63 else None


_REPEATING = ("ExpandBackward0", "RepeatBackward0", "AddmmBackward0")
_ELEMENTWISE = (
    *(f"{name}Backward0" for name in ("Add", "Sub", "Mul", "Div", "Addcmul", "Where")),
    *("MaximumBackward0", "MinimumBackward0", "LerpBackward1", "PowBackward1"),
)


def broadcasts(node: Any, slot: int) -> bool:
    """Whether `node` may repeat its operand `slot`, and otherwise uses it element by element."""
    if node.name() == "AddmmBackward0":
        return slot == 0 and node._saved_beta == 1
    return node.name() in _REPEATING or node.name() in _ELEMENTWISE


def unreduced_gradient(node: Any, slot: int, gradient: Tensor) -> Tensor:
    """Return a broadcast operand's gradient in the result's shape: it is the engine that sums."""
    return gradient if node.name() in _REPEATING else node(gradient)[slot]


_RESHAPES = ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze")
_UNTAGGED_POINTWISE = (
    *("Alias", "Clone", "Expand", "ToCopy", "Where", "NativeDropout", "Gelu", "Silu", "Relu"),
    *("MseLoss", "BinaryCrossEntropyWithLogits"),  # if reduced, they have no dimension left
)
_ALONG = (
    "Softmax",
    "LogSoftmax",
    "SafeSoftmax",
    "Slice",
    "Cat",
    "Split",
    "SplitWithSizes",
    "Gather",
)
_REDUCTIONS = ("Sum", "Mean", "Amax", "Amin", "Logsumexp", "LinalgVectorNorm")
_BATCH_FIRST = (
    *("Convolution", "NativeGroupNorm", "NllLoss", "NllLoss2D"),
    *("MaxPool2DWithIndices", "AvgPool2D", "AdaptiveAvgPool2D"),
)


@functools.cache
def _operation(name: str) -> str:
    """Return the operation that a built-in node differentiates, or "pointwise" for any such."""
    if (match := re.fullmatch(r"(\w+)Backward\d", name)) is None:
        return ""
    packet = getattr(torch.ops.aten, re.sub(r"(?<!^)(?=[A-Z])", "_", match[1]).lower(), None)
    overloads = [getattr(packet, kind, None) for kind in ("default", "Tensor", "Tensor_Tensor")]
    tagged = any(op is not None and torch.Tag.pointwise in op.tags for op in overloads)
    return "pointwise" if tagged or match[1] in _UNTAGGED_POINTWISE else match[1]


def reshapes(node: Node) -> bool:
    """Whether the operation of `node` keeps all elements in their order."""
    return _operation(node.name()) in _RESHAPES


def operand_dim(
    node: Any, slot: int, dim: int, result: Sequence[int], operand: Sequence[int]
) -> int | None:
    """Return the dimension of an operand whose index i alone feeds index i of the result's `dim`.

    That holds only if it exists and is equally long. None means that no such dimension is known.
    """
    name, rank = _operation(node.name()), len(operand)

    def wrapped(saved: int, size: int = rank) -> int:  # a negative one comes back unsigned
        return (saved - 2**64 if saved >= 2**63 else saved) % size

    if not rank:
        return None
    if name == "pointwise" or (name == "Addmm" and slot == 0):
        return dim + rank - len(result)
    if name in ("Mm", "Addmm", "Bmm"):
        contracted = rank - 1 if slot == (name == "Addmm") else rank - 2
        return None if dim == contracted else dim
    if name == "T":
        return rank - 1 - dim
    if name == "Transpose":
        first, second = wrapped(node._saved_dim0), wrapped(node._saved_dim1)
        return {first: second, second: first}.get(dim, dim)
    if name == "Permute":
        return wrapped(node._saved_dims[dim])
    if name in _ALONG:
        whole = name == "Slice" and operand == result
        return dim if whole or (rank == len(result) and dim != wrapped(node._saved_dim)) else None
    if name in ("Select", "Unbind"):
        return dim + (dim >= wrapped(node._saved_dim))
    if name == "Stack":
        added = wrapped(node._saved_dim, rank + 1)
        return None if dim == added else dim - (dim > added)
    if name in _REDUCTIONS and (reduced := getattr(node, "_saved_dim", None)):
        kept = [d for d in range(rank) if d not in map(wrapped, reduced)]
        return kept[dim] if len(result) < rank else dim if dim in kept else None
    if name in ("NativeLayerNorm", "FusedRmsNorm") and slot == 0:
        return dim if dim < rank - len(node._saved_normalized_shape) else None
    if name == "NativeBatchNorm" and slot == 0:
        return None if node._saved_training else dim
    attention = name.startswith("ScaledDotProduct") and slot < 3
    return 0 if dim == 0 and (attention or (name in _BATCH_FIRST and slot == 0)) else None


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
