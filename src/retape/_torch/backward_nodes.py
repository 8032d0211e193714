"""What a node of the autograd graph shows about the operation that it differentiates."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

# The names under which a product saves its two factors, by their slot in `next_functions`.
_FACTORS = {
    "MmBackward0": {0: "self", 1: "mat2"},
    "AddmmBackward0": {1: "mat1", 2: "mat2"},
    "BmmBackward0": {0: "self", 1: "mat2"},
    "GroupedMmBackward0": {0: "self", 1: "mat2"},
    "ConvolutionBackward0": {0: "input", 1: "weight"},
}
_RESHAPING = ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze")
_CHANGING_RANK = ("Stack", "Select", "Unbind", "Mean", "Sum", "Max", "Amax")
_REPEATING = ("ExpandBackward0", "RepeatBackward0", "AddmmBackward0")
_ELEMENTWISE = (
    *(f"{name}Backward0" for name in ("Add", "Sub", "Mul", "Div", "Addcmul", "Where")),
    *("MaximumBackward0", "MinimumBackward0", "LerpBackward1", "PowBackward1"),
)


def is_function(node: object) -> bool:
    """Whether `node` is the backward of an `autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def output_metadata(node: Any, index: int = 0) -> tuple[torch.Size, torch.dtype, torch.device]:
    """Describe a result of the operation. A nested tensor has the empty shape."""
    metadata = node._input_metadata[index]
    shape = torch.Size(() if metadata.is_nested_tensor else metadata.shape)
    return shape, metadata.dtype, metadata.device


def output_dtypes(nodes: Iterable[Any]) -> set[torch.dtype]:
    """Return the dtypes of the gradients that arrive at `nodes`."""
    dtypes = {metadata.dtype for node in nodes for metadata in node._input_metadata}
    return {dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex}


def _signed(saved: int) -> int:
    """A negative integer that a node saved comes back unsigned."""
    return saved - 2**64 if saved >= 2**63 else saved


def permutation(node: Any) -> list[int] | None:
    """Return the operand's dimension for each of the result's, if `node` only reorders them."""
    name = node.name()
    order = list(range(len(output_metadata(node)[0])))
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
    """Whether the operation keeps all elements in their order."""
    if node.name() == "ExpandBackward0":
        return bool(node._saved_self_sym_sizes == output_metadata(node)[0])
    return node.name().partition("Backward")[0] in _RESHAPING


def is_parameter(node: Any, or_reshaped: bool = False) -> bool:
    """Whether `node` stands for a parameter, or for a transpose or copy of one."""
    while node is not None and (permutation(node) is not None or (or_reshaped and reshapes(node))):
        node = node.next_functions[0][0]
    return isinstance(getattr(node, "variable", None), nn.Parameter)


def saved_index(node: Any) -> Tensor | None:
    """Return the integers `i`, if the operation is `operand[i]`."""
    device = output_metadata(node)[2]
    if node.name() == "SelectBackward0" and node._saved_dim == 0:
        indices = [torch.tensor(_signed(node._saved_index), device=device)]
    elif node.name() == "IndexBackward0":
        indices = list(node._saved_indices)
    else:
        return None
    if len(indices) != 1 or indices[0].dtype not in (torch.int32, torch.int64):
        return None
    return indices[0].to(device, torch.int64) % int(node._saved_self_sym_sizes[0])


def saved_lookup(node: Any) -> tuple[Tensor, int | None] | None:
    """Return the indices and padding index, if this is an `F.embedding` with the true gradient."""
    if node.name() != "EmbeddingBackward0" or node._saved_scale_grad_by_freq:
        return None
    padding = _signed(node._saved_padding_idx)
    return node._saved_indices, padding if padding >= 0 else None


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
    is_bias = (node.name(), slot) in (("AddmmBackward0", 0), ("ConvolutionBackward0", 2))
    return node if is_bias else None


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


def broadcasts(node: Any, slot: int) -> bool:
    """Whether `node` may repeat its operand `slot`, and otherwise uses it element by element."""
    if node.name() == "AddmmBackward0":
        return slot == 0 and node._saved_beta == 1
    return node.name() in _REPEATING or node.name() in _ELEMENTWISE


def unreduced_gradient(node: Any, slot: int, gradient: Tensor) -> Tensor:
    """Return a broadcast operand's gradient in the result's shape, before the engine sums it."""
    return gradient if node.name() in _REPEATING else node(gradient)[slot]


def features_are_last(tensor: Tensor) -> bool:
    """Whether the last dimension of `tensor` holds the outputs of the last product in its graph.

    That dimension is followed back, from each result to the first operand that has it.
    """
    node: Any = tensor.grad_fn
    dim, shape = -1, tensor.shape
    while node is not None:
        if node.name() == "ConvolutionBackward0":
            return dim == 1 - len(shape)
        if factor_slots(node):
            factors = [node.next_functions[slot][0] for slot in factor_slots(node)]
            left, right = (is_parameter(factor, or_reshaped=True) for factor in factors)
            return dim == (-2 if left and not right else -1)
        if node.name() == "StackBackward0" and _signed(node._saved_dim) in (dim, dim + len(shape)):
            return False
        for child, index in node.next_functions:
            operand = torch.Size() if child is None else output_metadata(child, index)[0]
            source = _source_dimension(node, dim, shape, operand)
            if source is not None:
                node, dim, shape = child, source, operand
                break
        else:
            was_split_or_joined = reshapes(node) and shape[dim] != 1
            return dim == -1 and not was_split_or_joined
    return True


def _source_dimension(node: Any, dim: int, shape: torch.Size, operand: torch.Size) -> int | None:
    """Return which of an operand's dimensions became `dim` of the result. Both are negative."""
    order = permutation(node)
    if order:
        return order[dim] - len(shape)
    if reshapes(node):
        for own in range(-1, -len(operand) - 1, -1):
            if operand[own] == shape[dim] and operand[own:].numel() == shape[dim:].numel():
                return own
        return None
    keeps_last = dim == -1 and node.name().partition("Backward")[0] in _CHANGING_RANK
    return dim if len(operand) == len(shape) or (operand and keeps_last) else None
