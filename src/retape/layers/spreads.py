"""Values that are computed from parameters alone, and then broadcast over the batch.

An example is `x + self.position[:, :length]`. The gradient of such a value has a row for each
example until autograd sums it, so it is read from the broadcast's own node.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node

from retape._core.pytree import flatten
from retape._torch import module_calls as nodes
from retape.layers.audit import Audit
from retape.layers.pieces import LayerCall, ScaleShift
from retape.layers.record import EdgeKey, Output, Record, edge_key
from retape.layers.uses import Binding

# Nodes between a parameter and its broadcast. A longer way is taken to be part of the network.
_REACH = 32
# Rows times parameters may exceed the size of the broadcast's result by this much, unless they are
# few, or are the per-example gradients themselves.
_SWELLING, _FEW = 4, 1 << 22


def output_at(node: Node, index: int = 0) -> Output:
    """Describe a result of the operation that `node` differentiates."""
    return Output(GradientEdge(node, index), (node, index), *nodes.output_metadata(node, index))


def node_record(ends: Sequence[Node], args: tuple[Tensor, ...]) -> Record:
    """Return a record of operations in the graph, whose output is their result or results."""
    record = Record("", None, args, {}, [], (), {}, listed=False, stock=True)
    record.outputs = [output_at(node) for node in ends]
    record.structure = None if len(ends) == 1 else flatten([0] * len(ends))[1]
    return record


def is_parameter(node: Node | None) -> bool:
    """Whether `node` is of a parameter, or of a transpose or copy of one."""
    while node is not None and nodes.permutation(node) is not None:
        node = node.next_functions[0][0]
    return isinstance(getattr(node, "variable", None), nn.Parameter)


class _Spread(NamedTuple):
    """A broadcast, and a function from its output's gradient to (*rows, *shape of the source)."""

    record: Record
    rank: int  # of the rows
    gradient: Callable[[Tensor], Tensor]

    def as_shift(self, call: LayerCall) -> tuple[Tensor, Tensor]:
        grad = self.gradient(call.grad_output)
        grad = grad.reshape(*grad.shape[: self.rank], math.prod(grad.shape[self.rank :]))
        return grad[..., :0], grad

    def as_lookup(self, indices: Tensor, call: LayerCall) -> tuple[Tensor, Tensor]:
        grad = self.gradient(call.grad_output)
        return indices.expand(grad.shape[:-1]), grad


def spread_parameter(graph: Audit, parameter: Tensor, lengths: set[int]) -> list[Binding]:
    """Return all uses of `parameter`, if each leads to a broadcast.

    Packed or routed rows can be any in number, so the `lengths` of the layers' rows are tried too.
    """
    source = edge_key(parameter)
    spreads = _spreads(graph, source, set()) or _spreads(graph, source, lengths)
    return [Binding(s.record, ScaleShift(None, parameter, s.as_shift)) for s in spreads]


def spread_lookup(graph: Audit, binding: Binding) -> list[Binding]:
    """Restate a lookup that all examples share, as of positions, as one lookup for each."""
    indices = LayerCall(binding.record.args, binding.record.kwargs, None).input
    return [
        Binding(s.record, replace(binding.piece, operands=partial(s.as_lookup, indices)))
        for s in _spreads(graph, binding.record.differentiable[0].key, set())
    ]


def _spreads(graph: Audit, source: EdgeKey, lengths: set[int]) -> list[_Spread]:
    """Return the first broadcast on each way from `source` to the loss, or none if one has none."""
    batch = len(graph.loss)
    ends: list[tuple[Node, int, list[int]]] = []
    passed, todo = {source[0]}, [source[0]]
    while todo:
        users = graph.consumers.get(todo.pop())
        if not users or len(passed) > _REACH or batch == 1:
            return []
        for node, slot in users:
            repeats = _repeats(node, slot).items()
            dims = [dim for dim, length in repeats if length % batch == 0 or length in lengths]
            if dims:
                ends.append((node, slot, dims))
            elif node not in passed:
                passed.add(node)
                todo.append(node)
    # A way that passes two of the broadcasts would be counted twice.
    below, broadcasts = _below(passed), {node for node, _, _ in ends}
    if below is None or not broadcasts.isdisjoint(below):
        return []
    spreads = [_spread(source, *end, batch) for end in ends]
    return [] if None in spreads else [spread for spread in spreads if spread]


def _below(top: set[Node]) -> set[Node] | None:
    """Return the nodes that `top` is computed by, if they are few, and start from parameters."""
    seen, todo = set(top), list(top)
    while todo:
        node = todo.pop()
        foreign = hasattr(node, "variable") and not is_parameter(node)
        if foreign or nodes.is_function_node(node) or len(seen) > 2 * _REACH:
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


def _spread(source: EdgeKey, node: Node, slot: int, dims: list[int], batch: int) -> _Spread | None:
    operand, origin, full = _operand(node, slot), output_at(*source), output_at(node).shape
    summed = _repeats(node, slot).keys() - dims
    kept = [1 if dim in summed else length for dim, length in enumerate(full)]
    rows = [full[dim] for dim in dims]

    def pulled_back(grads: Tensor) -> Tensor:
        def one(grad: Tensor) -> Tensor:
            graph = torch.is_grad_enabled()
            return torch.autograd.grad([operand.edge], [origin.edge], [grad], True, graph)[0]

        return torch.vmap(one)(grads.to(operand.dtype))

    def gradient(grad_output: Tensor) -> Tensor:
        grad = nodes.unreduced_gradient(node, slot, grad_output).sum_to_size(kept)
        grad = grad.movedim(dims, list(range(len(dims)))).reshape(math.prod(rows), *operand.shape)
        grad = grad if operand.key == source else pulled_back(grad)
        return grad.reshape(*rows, *origin.shape)

    if operand.key != source:
        swollen = math.prod(rows) * math.prod(origin.shape) > max(_SWELLING * math.prod(full), _FEW)
        leaf = getattr(source[0], "variable", None)
        # A hook on the parameter would be handed vmap's tensors.
        if (swollen and rows != [batch]) or (leaf is not None and nodes.has_gradient_hooks(leaf)):
            return None
        try:
            pulled_back(torch.zeros(1, *operand.shape, device=operand.device))
        except RuntimeError:  # a backward that vmap cannot run
            return None
    return _Spread(replace(node_record([node], ()), needs_graph=True), len(dims), gradient)
