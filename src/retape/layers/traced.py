"""Uses of parameters that no layer rule describes, read from the graph itself.

Two kinds are recognized, whichever module made them, or none:

- A matrix product with the parameter or its transpose. That is a `Linear` by another name: a
  recurrent cell's gates, a head that borrows an embedding's weight, or the derivative of a layer
  in the residual of a differential equation. The node has saved the other operand.
- A value that is computed from parameters alone, and then broadcast over the batch, such as
  `x + self.position[:, :length]`. Its gradient is per example until autograd sums it.

A parameter is traced only if all its uses are of one kind. As with any rule, `probe` then finds
the batch among the rows, and compares the result with autograd's.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node

from retape._torch import module_calls as nodes
from retape.layers.call import LayerCall
from retape.layers.pieces import Affine, Lookup, Operands, Piece, ScaleShift
from retape.layers.record import EdgeKey, Output, Record, edge_key
from retape.layers.uses import Binding, binding_key

# Nodes between a parameter and its broadcast. A longer way is taken to be part of the network.
_REACH = 32
# Rows times parameters may exceed the size of the broadcast's result by this much, unless they are
# few, or are the per-example gradients themselves.
_SWELLING, _FEW = 4, 1 << 22

Consumers = dict[Node, list[tuple[int, Node, int]]]  # output, the node that takes it, and where


def consumers_in(loss: Tensor) -> Consumers:
    """Reverse the graph of `loss`."""
    root = edge_key(loss)[0]
    consumers: Consumers = {root: []}
    todo = [root]
    while todo:
        node = todo.pop()
        for slot, (child, output) in enumerate(node.next_functions):
            if child is not None:
                if child not in consumers:
                    consumers[child] = []
                    todo.append(child)
                consumers[child].append((output, node, slot))
    return consumers


def trace(consumers: Consumers, parameters: dict[str, Tensor], batch: int) -> list[Binding]:
    """Return all uses of as many of `parameters` as can be traced."""
    parameters = {name: p for name, p in parameters.items() if not p.is_complex()}
    found = {name: _products(consumers, p) for name, p in parameters.items()}
    products = {use.node for uses in found.values() for use in uses if use.slot == 2}
    biases: dict[Node, Tensor] = {}
    pieces: dict[str, list[tuple[Record, Piece]]] = defaultdict(list)
    for name, p in parameters.items():
        users = consumers[edge_key(p)[0]]
        if all(n in products and s == 0 and p.shape == _at(n).shape[1:] for _, n, s in users):
            biases.update((node, p) for _, node, _ in users)
        elif not found[name]:
            for spread in _spreads(consumers, edge_key(p), batch):
                piece = ScaleShift(None, p, _flattened(spread))
                pieces[name].append((_spread_record(name, spread), piece))
    for name, uses in found.items():
        for use in uses:
            bias = biases.get(use.node) if use.slot == 2 else None
            operand, product = _as_piece(use, parameters[name], bias)
            rank = len(_at(use.node).shape)
            rows = [1] if product.operands is _by_columns else range(rank - 1)
            pieces[name].append((_record(name, use.node, (operand,), rows), product))
    return [
        Binding(record, piece, binding_key(record, count, batch))
        for uses in pieces.values()
        for count, (record, piece) in enumerate(uses, 1)
    ]


def spread_lookup(consumers: Consumers, binding: Binding, batch: int) -> list[Binding]:
    """Restate a lookup that all examples share, as of positions, as one lookup for each."""
    indices = binding.record.as_call({}).input
    bindings = []
    for count, spread in enumerate(
        _spreads(consumers, binding.record.differentiable[0].key, batch)
    ):

        def operands(call: LayerCall, spread: _Spread = spread) -> tuple[Tensor, Tensor]:
            grad = spread.gradient(call.grad_output)
            return indices.expand(grad.shape[:-1]), grad

        record = _spread_record(binding.record.name, spread)
        piece = dataclasses.replace(binding.piece, operands=operands)
        bindings.append(Binding(record, piece, f"{binding.key}/{count}"))
    return bindings


def _at(node: Node, index: int = 0) -> Output:
    return Output(GradientEdge(node, index), (node, index), *nodes.output_metadata(node, index))


def _record(name: str, node: Node, args: tuple[Tensor, ...], rows: Sequence[int]) -> Record:
    record = Record(name, None, args, {}, [], (), {}, listed=False, stock=True, row_dims=rows)
    record.outputs, record.differentiable = [_at(node)], [_at(node)]
    return record


def _spread_record(name: str, spread: "_Spread") -> Record:
    return dataclasses.replace(_record(name, spread.node, (), spread.dims), needs_graph=True)


class _Product(NamedTuple):
    node: Node
    slot: int
    flipped: bool  # whether the operand is the parameter's transpose


def _products(consumers: Consumers, parameter: Tensor) -> list[_Product]:
    """Return the products and lookups that take `parameter`, or none if anything else does."""
    uses: list[_Product] = []
    todo = [(edge_key(parameter)[0], False)] if parameter.dim() == 2 else []
    while todo:
        source, flipped = todo.pop()
        for _, node, slot in consumers[source]:
            if _at(node).dtype.is_complex or _at(node).device != parameter.device:
                return []
            if (flips := nodes.transposes(node)) is not None:
                todo.append((node, flipped != flips))
            elif slot in (slots := nodes.factor_slots(node)):
                if _is_parameter(node.next_functions[sum(slots) - slot][0]):
                    return []  # a product of two weights has no rows of data
                uses.append(_Product(node, slot, flipped))
            elif nodes.is_plain_lookup(node) and not flipped:
                uses.append(_Product(node, slot, flipped))
            else:
                return []
    return uses


def _is_parameter(node: Node | None) -> bool:
    while node is not None and nodes.transposes(node) is not None:
        node = node.next_functions[0][0]
    return isinstance(getattr(node, "variable", None), nn.Parameter)


def _as_piece(use: _Product, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Piece]:
    """Return a copy of the other operand, which its owner may overwrite, and the piece."""
    if not (slots := nodes.factor_slots(use.node)):
        indices, padding = nodes.saved_lookup(use.node)
        return indices.clone(), Lookup(weight, padding_idx=padding)
    operand = nodes.saved_factor(use.node, sum(slots) - use.slot).detach().clone()
    if use.slot == slots[1]:
        return operand, Affine(weight, bias, transposed=not use.flipped)
    return operand, Affine(weight, None, _by_columns, transposed=use.flipped)


def _by_columns(call: LayerCall) -> tuple[Tensor, Tensor]:
    return call.input.T, call.grad_output.T


class _Spread(NamedTuple):
    """A broadcast, and a function from its output's gradient to (*rows, *shape of the source)."""

    node: Node
    dims: list[int]  # of the output, that become the rows
    gradient: Callable[[Tensor], Tensor]


def _flattened(spread: _Spread) -> Operands:
    def operands(call: LayerCall) -> tuple[Tensor, Tensor]:
        grad = spread.gradient(call.grad_output)
        rank = len(spread.dims)
        grad = grad.reshape(*grad.shape[:rank], math.prod(grad.shape[rank:]))
        return grad[..., :0], grad

    return operands


def _spreads(consumers: Consumers, source: EdgeKey, batch: int) -> list[_Spread]:
    """Return the first broadcast on each way from `source` to the loss, or none if one has none."""
    ends: list[tuple[Node, int, list[int]]] = []
    passed, todo = {source[0]}, [source[0]]
    while todo:
        if not (users := consumers[todo.pop()]) or len(passed) > _REACH or batch == 1:
            return []
        for _, node, slot in users:
            if dims := _broadcast_dims(node, slot, batch):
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
        foreign = hasattr(node, "variable") and not _is_parameter(node)
        if foreign or nodes.is_function_node(node) or len(seen) > 2 * _REACH:
            return None
        children = {child for child, _ in node.next_functions if child is not None} - seen
        seen.update(children)
        todo.extend(children)
    return seen


def _broadcast_dims(node: Node, slot: int, batch: int) -> list[int]:
    """Return the dimensions that could hold the batch, among those an operand is repeated over."""
    if not nodes.broadcasts(node, slot) or _at(node).dtype.is_complex:
        return []
    pairs = list(zip(_operand_sizes(node, slot), _at(node).shape, strict=True))
    if any(size not in (1, full) or not full for size, full in pairs):
        return []
    return [dim for dim, (size, full) in enumerate(pairs) if size == 1 and full % batch == 0]


def _operand(node: Node, slot: int) -> Output:
    child, index = node.next_functions[slot]
    assert child is not None
    return _at(child, index)


def _operand_sizes(node: Node, slot: int) -> Sequence[int]:
    shape = _operand(node, slot).shape
    return (*[1] * (len(_at(node).shape) - len(shape)), *shape)


def _spread(source: EdgeKey, node: Node, slot: int, dims: list[int], batch: int) -> _Spread | None:
    operand, origin, full = _operand(node, slot), _at(*source), _at(node).shape
    kept = [full[d] if d in dims else size for d, size in enumerate(_operand_sizes(node, slot))]
    rows = [full[dim] for dim in dims]

    def pulled_back(grads: Tensor) -> Tensor:
        def one(grad: Tensor) -> Tensor:
            return torch.autograd.grad([operand.edge], [origin.edge], [grad], retain_graph=True)[0]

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
    return _Spread(node, dims, gradient)
