"""What layer capture has to know about modules, tensors and the state of autograd."""

import functools
import sys
import types
from collections.abc import Callable, Iterable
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


def node_hooks(register: Callable[[Any], Any]) -> list[Callable[..., Any]]:
    """Return the hooks that a node's `register` has added. Only a new handle leads to them."""
    with add_own_hook(register, lambda *gradients: None) as handle:
        return [hook for key, hook in (handle.hooks_dict_ref() or {}).items() if key != handle.id]


def has_node_hooks(node: Node) -> bool:
    """Whether `node` has hooks of its own."""
    return bool(node_hooks(node.register_prehook) or node_hooks(node.register_hook))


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


def _signed(saved: int) -> int:
    """A negative integer that a node saved comes back unsigned."""
    return saved - 2**64 if saved >= 2**63 else saved


def _rank(node: Any) -> int:
    return len(output_metadata(node, 0)[0])


def permutation(node: Any) -> list[int] | None:
    """Return the operand's dimension for each of the result's, if `node` only reorders them."""
    name, order = node.name(), list(range(_rank(node)))
    if name == "TransposeBackward0" and order:
        first, second = _signed(node._saved_dim0), _signed(node._saved_dim1)
        order[first], order[second] = order[second], order[first]
        return order
    if name == "PermuteBackward0":
        return [order[_signed(dim)] for dim in node._saved_dims]
    if name in ("AliasBackward0", "CloneBackward0", "ToCopyBackward0"):
        return order
    return order[::-1] if name == "TBackward0" else None


def reshapes(node: Any) -> bool:
    """Whether the operation of `node` keeps all elements in their order."""
    kinds = ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze")
    if node.name() == "ExpandBackward0":
        return bool(node._saved_self_sym_sizes == output_metadata(node, 0)[0])
    return node.name().partition("Backward")[0] in kinds


def picked(node: Any) -> Tensor | None:
    """Return the integers `i`, if `node` is of `operand[i]`."""
    if node.name() == "SelectBackward0" and node._saved_dim == 0:
        indices = [torch.tensor(_signed(node._saved_index), device=output_metadata(node, 0)[2])]
    elif node.name() == "IndexBackward0":
        indices = list(node._saved_indices)
    else:
        return None
    if len(indices) != 1 or indices[0].dtype not in (torch.int32, torch.int64):
        return None
    device = output_metadata(node, 0)[2]
    return indices[0].to(device, torch.int64) % node._saved_self_sym_sizes[0]  # type: ignore[no-any-return]


# The names under which a product saves its operands, by slot.
_FACTORS = {
    "MmBackward0": {0: "self", 1: "mat2"},
    "AddmmBackward0": {1: "mat1", 2: "mat2"},
    "BmmBackward0": {0: "self", 1: "mat2"},
    "GroupedMmBackward0": {0: "self", 1: "mat2"},
    "ConvolutionBackward0": {0: "input", 1: "weight"},
}


def factor_slots(node: Any) -> tuple[int, ...]:
    """Return where the two factors enter, if `node` is of a matrix product or a convolution."""
    if node.name() == "AddmmBackward0" and not node._saved_alpha == 1 == node._saved_beta:
        return ()
    if node.name() == "ConvolutionBackward0" and node._saved_transposed:
        return ()
    return tuple(_FACTORS.get(node.name(), ()))


def biased_product(node: Any, slot: int) -> Any:
    """Return the node of the product to whose rows `node` adds its operand `slot`, or None."""
    if node.name() in ("ThnnFusedLstmCellBackward0", "ThnnFusedGruCellBackward0") and slot >= 3:
        return node.next_functions[slot - 3][0]  # it takes two products, a state, and two biases
    return (
        node if slot == {"AddmmBackward0": 0, "ConvolutionBackward0": 2}.get(node.name()) else None
    )


def saved_factor(node: Any, slot: int) -> Tensor:
    """Return one factor of a product. It was saved if the other one requires a gradient."""
    return getattr(node, f"_saved_{_FACTORS[node.name()][slot]}")  # type: ignore[no-any-return]


def saved_group_ends(node: Any) -> Tensor | None:
    """Return the row at which each group ends, if `node` is of a `grouped_mm` with offsets."""
    return node._saved_offs if node.name() == "GroupedMmBackward0" else None


def saved_convolution(node: Any) -> dict[str, Any] | None:
    """Return the stride, padding, dilation and groups, if `node` is of a convolution."""
    if node.name() != "ConvolutionBackward0":
        return None
    names = ("stride", "padding", "dilation", "groups")
    return {name: getattr(node, f"_saved_{name}") for name in names}


def last_dimension_has_moved(tensor: Tensor) -> bool:
    """Whether the graph shows that the last layer put its outputs in another dimension."""
    node: Any = tensor.grad_fn
    dim, shape = -1, tensor.shape
    while node is not None and not factor_slots(node) and node.name() != "ConvolutionBackward0":
        if node.name() == "StackBackward0" and _signed(node._saved_dim) in (dim, dim + len(shape)):
            return True
        operands = [(n, output_metadata(n, i)[0]) for n, i in node.next_functions if n]
        dims = [_operand_dimension(node, dim, shape, own) for _, own in operands]
        onward = ((*pair, d) for pair, d in zip(operands, dims, strict=True) if d is not None)
        node, shape, dim = next(onward, (None, shape, dim))
    if node is None:
        return dim != -1
    if node.name() == "ConvolutionBackward0":
        return dim != 1 - len(shape)
    left, right = (_is_weight(node.next_functions[slot][0]) for slot in factor_slots(node))
    return dim != (-2 if left and not right else -1)


def _is_weight(node: Any) -> bool:
    """Whether `node` is of a parameter, in any arrangement."""
    while node is not None and (reshapes(node) or permutation(node)):
        node = node.next_functions[0][0]
    return isinstance(getattr(node, "variable", None), nn.Parameter)


_CHANGING_RANK = ("Stack", "Select", "Unbind", "Mean", "Sum", "Max", "Amax")


def _operand_dimension(node: Any, dim: int, shape: torch.Size, operand: torch.Size) -> int | None:
    """Return which of an operand's dimensions became `dim` of the result. Both are negative."""
    if order := permutation(node):
        return order[dim] - len(shape)
    if reshapes(node):
        for own in range(-1, -len(operand) - 1, -1):
            if operand[own] == shape[dim] and operand[own:].numel() == shape[dim:].numel():
                return own
    if len(operand) == len(shape):
        return dim
    keeps_last = reshapes(node) or node.name().partition("Backward")[0] in _CHANGING_RANK
    return dim if dim == -1 and operand and keeps_last else None


def is_plain_lookup(node: Any) -> bool:
    """Whether `node` is of an `F.embedding` whose gradient is the true one."""
    return node.name() == "EmbeddingBackward0" and not node._saved_scale_grad_by_freq


def saved_lookup(node: Any) -> tuple[Tensor, int | None]:
    """Return the indices and the padding index of an `F.embedding`."""
    padding = _signed(node._saved_padding_idx)
    return node._saved_indices, padding if padding >= 0 else None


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
