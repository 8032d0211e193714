"""Values that are computed from parameters alone, and then broadcast over the batch.

An example is `x + self.position[:, :length]`. The gradient of such a value has a row for each
example until autograd sums it, so it is read from the broadcast's own node.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from retape._core.pytree import flatten
from retape._torch import backward_nodes as nodes
from retape._torch.module_calls import tensor_hooks
from retape.layers.loss_graph import LossGraph
from retape.layers.pieces import LayerCall, ScaleShift
from retape.layers.recorder import EdgeKey, Output, Record, edge_key
from retape.layers.uses import Binding

# Nodes between a parameter and its broadcast. A longer path is taken to be part of the network.
_MAX_NODES = 32
# A gradient for each row may have this many times the elements of the broadcast's result, unless it
# is small anyway, or the rows are the examples.
_MAX_GROWTH = 4
_SMALL = 1 << 22

# Maps the gradient of a broadcast's result to that of its source, as (*rows, *shape of the source).
RowGradient = Callable[[Tensor], Tensor]


def output_at(node: Node, index: int = 0) -> Output:
    """Describe a result of the operation that `node` differentiates."""
    return Output(GradientEdge(node, index), *nodes.output_metadata(node, index))


def node_record(ends: Sequence[Node], *args: Tensor) -> Record:
    """Return a record of operations in the graph, whose output is their result or results."""
    structure = None if len(ends) == 1 else flatten([0] * len(ends))[1]
    return Record(args, outputs=[output_at(node) for node in ends], structure=structure)


def broadcast_parameter(graph: LossGraph, parameter: Tensor, lengths: set[int]) -> list[Binding]:
    """Return all uses of `parameter`, if each leads to a broadcast.

    Packed or routed rows can be any in number, so the `lengths` of the layers' rows are tried too.
    """

    def operands(gradient: RowGradient, call: LayerCall) -> tuple[Tensor, Tensor]:
        grad = gradient(call.grad_output)
        grad = grad.reshape(*grad.shape[: grad.dim() - parameter.dim()], parameter.numel())
        return grad[..., :0], grad

    source = edge_key(parameter)
    found = _broadcasts(graph, source, set()) or _broadcasts(graph, source, lengths)
    return [Binding(r, ScaleShift(None, parameter, partial(operands, g))) for r, g in found]


def broadcast_lookup(graph: LossGraph, binding: Binding) -> list[Binding]:
    """Restate a lookup that all examples share, as of positions, as one lookup for each."""
    record, piece = binding
    indices = LayerCall(record.args, record.kwargs, None).input

    def operands(gradient: RowGradient, call: LayerCall) -> tuple[Tensor, Tensor]:
        grad = gradient(call.grad_output)
        return indices.expand(grad.shape[:-1]), grad

    found = _broadcasts(graph, record.differentiable[0].key, set())
    return [Binding(r, replace(piece, operands=partial(operands, g))) for r, g in found]


def _broadcasts(
    graph: LossGraph, source: EdgeKey, lengths: set[int]
) -> list[tuple[Record, RowGradient]]:
    """Return the first broadcast on each path from `source` to the loss, if every path has one."""
    batch = len(graph.loss)
    ends: list[tuple[Node, int, list[int]]] = []
    passed, todo = {source[0]}, [source[0]]
    while todo:
        users = graph.consumers.get(todo.pop())
        if not users or len(passed) > _MAX_NODES or batch == 1:
            return []
        for node, slot in users:
            repeats = _repeats(node, slot).items()
            dims = [dim for dim, length in repeats if length % batch == 0 or length in lengths]
            if dims:
                ends.append((node, slot, dims))
            elif node not in passed:
                passed.add(node)
                todo.append(node)
    below = _ancestors(passed)
    found = []
    for node, slot, dims in ends:
        # A path through two of the broadcasts would be counted twice.
        if below is None or node in below:
            return []
        gradient = _row_gradient(source, node, slot, dims, batch)
        if gradient is None:
            return []
        found.append((replace(node_record([node]), needs_graph=True), gradient))
    return found


def _ancestors(top: set[Node]) -> set[Node] | None:
    """Return the nodes that `top` is computed by, if they are few, and start from parameters."""
    seen, todo = set(top), list(top)
    while todo:
        node = todo.pop()
        is_data = hasattr(node, "variable") and not nodes.is_parameter(node)
        if is_data or nodes.is_function(node) or len(seen) > 2 * _MAX_NODES:
            return None
        children = {child for child, _ in node.next_functions if child is not None} - seen
        seen.update(children)
        todo.extend(children)
    return seen


def _repeats(node: Node, slot: int) -> dict[int, int]:
    """Return the dimensions that an operand is repeated over, and their lengths."""
    if not nodes.broadcasts(node, slot) or output_at(node).dtype.is_complex:
        return {}
    full, own = output_at(node).shape, _operand(node, slot).shape
    sizes = [None] * (len(full) - len(own)) + list(own)
    if any(size not in (None, 1, n) or not n for size, n in zip(sizes, full, strict=True)):
        return {}
    return {dim: length for dim, length in enumerate(full) if sizes[dim] != length}


def _operand(node: Node, slot: int) -> Output:
    child, index = node.next_functions[slot]
    assert child is not None
    return output_at(child, index)


def _row_gradient(
    source: EdgeKey, node: Node, slot: int, dims: list[int], batch: int
) -> RowGradient | None:
    """Return the function for a broadcast whose `dims` are the rows, or None if it cannot run."""
    operand, origin = _operand(node, slot), output_at(*source)
    full = output_at(node).shape
    summed = _repeats(node, slot).keys() - dims
    kept = [1 if dim in summed else length for dim, length in enumerate(full)]
    rows = [full[dim] for dim in dims]

    @torch.vmap
    def to_source(grad: Tensor) -> Tensor:
        create_graph = torch.is_grad_enabled()
        return torch.autograd.grad([operand.edge], [origin.edge], [grad], True, create_graph)[0]

    def gradient(grad_output: Tensor) -> Tensor:
        grad = nodes.unreduced_gradient(node, slot, grad_output).sum_to_size(kept)
        grad = grad.movedim(dims, list(range(len(dims)))).reshape(math.prod(rows), *operand.shape)
        if operand.key != source:
            grad = to_source(grad.to(operand.dtype))
        return grad.reshape(*rows, *origin.shape)

    if operand.key == source:
        return gradient
    limit = max(_MAX_GROWTH * math.prod(full), _SMALL)
    if rows != [batch] and math.prod(rows) * math.prod(origin.shape) > limit:
        return None
    if hasattr(source[0], "variable") and tensor_hooks(source[0].variable):
        return None  # the hook would be handed vmap's tensors
    try:
        to_source(torch.zeros(1, *operand.shape, dtype=operand.dtype, device=operand.device))
    except RuntimeError:  # a backward that vmap cannot run
        return None
    return gradient
