"""Uses of parameters that no layer rule describes, read from the graph itself.

These are recognized, whichever module made them, or none:

- A matrix product, convolution or lookup with the parameter or its transpose: a recurrent cell's
  gates, a head that borrows an embedding's weight, or the derivative of a layer in the residual of
  a differential equation. The node has saved the other operand.
- Products with the matrices of a stack, as fused experts take them: one by one, gathered for a
  `bmm`, or in a `grouped_mm`.
- A broadcast over the batch: see `spreads`.

A parameter is traced only if all its uses are of one kind.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from retape._core.pytree import tensors
from retape._torch import module_calls as nodes
from retape.layers.audit import Audit
from retape.layers.builtin_rules import patches
from retape.layers.pieces import Affine, ColumnLookup, LayerCall, Lookup, Routed
from retape.layers.record import edge_key
from retape.layers.spreads import is_parameter, node_record, output_at, spread_parameter
from retape.layers.uses import Binding


class _Way(NamedTuple):
    """An operation that takes a parameter, and the form in which it gets it."""

    node: Node
    slot: int
    shape: torch.Size
    flipped: bool = False  # the last two dimensions are exchanged
    reshaped: bool = False
    experts: Tensor | None = None  # the matrices that were picked from a stack


def trace(graph: Audit, parameters: Sequence[Tensor]) -> list[Binding]:
    """Return all uses of as many of `parameters` as can be traced."""
    ways = {p: _ways(graph, p) for p in parameters if not p.is_complex()}
    products = {p: _stacked(p, own) or _single(p, own) for p, own in ways.items()}
    bindings = [binding for own in products.values() for binding in own]
    # Products whose columns are the outputs, so that a term added to each row is a bias.
    hosts: dict[Node | None, int] = {
        record.differentiable[0].key[0]: index
        for index, (record, piece) in enumerate(bindings)
        if type(piece) is Affine and piece.operands is not _by_columns
    }
    records = graph.records + [binding.record for binding in bindings]
    lengths = {n for record in records for out in record.differentiable for n in out.shape[:-1]}
    for p, own in ways.items():
        biased = [_biased(p, way) for way in own]
        if own and all(node in hosts for node in biased):
            for index in (hosts[node] for node in biased):
                record, piece = bindings[index]
                bindings[index] = Binding(record, replace(piece, bias=p))  # type: ignore[arg-type]
        elif not products[p]:
            bindings += spread_parameter(graph, p, lengths)
    return bindings


def _ways(graph: Audit, parameter: Tensor) -> list[_Way]:
    """Follow a parameter through its views and copies, to the operations that compute with it."""
    found, todo = [], [_Way(edge_key(parameter)[0], 0, parameter.shape)]
    while todo:
        source = todo.pop()
        if source.node not in graph.consumers:  # it is the loss itself
            return []
        for node, slot in graph.consumers[source.node]:
            result, way = output_at(node), source._replace(node=node, slot=slot)
            if result.dtype.is_complex or result.device != parameter.device:
                return []
            onward = _through_view(parameter, way)
            if onward is None:
                found.append(way)
            else:
                todo.append(onward._replace(shape=result.shape))
    return found


def _through_view(parameter: Tensor, way: _Way) -> _Way | None:
    """Return the form of the parameter after `way.node`, or None if that computes something."""
    order, same = nodes.permutation(way.node), list(range(len(way.shape)))
    if order == same:
        return way
    if nodes.reshapes(way.node):
        return way._replace(reshaped=way.reshaped or output_at(way.node).shape != way.shape)
    if way.reshaped:
        return None
    if order == same[:-2] + same[-2:][::-1]:
        return way._replace(flipped=not way.flipped)
    if parameter.dim() == 3 and way.experts is None:
        experts = nodes.picked(way.node)
        return None if experts is None else way._replace(experts=experts)
    return None


def _other_factor(way: _Way) -> Tensor | None:
    """Return a copy of what a product multiplies the parameter by. Its owner may overwrite it."""
    slots = nodes.factor_slots(way.node)
    if way.slot not in slots:
        return None
    other = sum(slots) - way.slot
    if is_parameter(way.node.next_functions[other][0]):
        return None  # a product of two weights has no rows of data
    return nodes.saved_factor(way.node, other).clone()


def _is_left(way: _Way) -> bool:
    """Whether the parameter is the left factor, so that the rows of data are columns."""
    return way.slot == nodes.factor_slots(way.node)[0]


def _single(weight: Tensor, ways: list[_Way]) -> list[Binding]:
    """Return a binding for each way, if all of them use `weight` as one layer's could."""
    bindings = []
    for way in ways:
        found = _lookup(weight, way) or _convolution(weight, way) or _product(weight, way)
        if found is None:
            return []
        bindings.append(Binding(node_record([way.node], (found[0],)), found[1]))
    groups = {getattr(binding.piece, "groups", 1) for binding in bindings}
    return bindings if len(groups) == 1 else []


def _lookup(weight: Tensor, way: _Way) -> tuple[Tensor, Lookup] | None:
    if weight.dim() != 2 or way.reshaped:
        return None
    kind = ColumnLookup if way.flipped else Lookup
    if nodes.is_plain_lookup(way.node):
        indices, padding = nodes.saved_lookup(way.node)
        return indices.clone(), kind(weight, padding_idx=padding)
    picked = nodes.picked(way.node)
    # A single entry is not data, but a part of the parameter, which may go on to a broadcast.
    return None if picked is None or not picked.dim() else (picked, kind(weight))


def _convolution(weight: Tensor, way: _Way) -> tuple[Tensor, Affine] | None:
    options = nodes.saved_convolution(way.node)
    if options is None or way.slot != 1 or way.flipped or way.experts is not None:
        return None
    x = _other_factor(way) if weight.shape[:1] == way.shape[:1] else None
    if x is None:
        return None
    groups, kernel = options.pop("groups"), way.shape[2:]
    # One number may stand for all dimensions.
    options = {name: sizes * (len(kernel) // len(sizes)) for name, sizes in options.items()}
    return x, Affine(weight, None, patches(kernel, **options), groups=groups)


def _product(weight: Tensor, way: _Way) -> tuple[Tensor, Affine] | None:
    x = _other_factor(way) if weight.dim() == 2 and not way.reshaped else None
    if x is None or nodes.saved_group_ends(way.node) is not None or x.dim() != 2:
        return None
    if _is_left(way):
        return x, Affine(weight, None, _by_columns, transposed=way.flipped)
    return x, Affine(weight, transposed=not way.flipped)


def _by_columns(call: LayerCall) -> tuple[Tensor, Tensor]:
    return call.input.T, call.grad_output.T


def _biased(parameter: Tensor, way: _Way) -> Node | None:
    """Return the product that has the parameter as its bias."""
    product: Node | None = nodes.biased_product(way.node, way.slot)
    fits = product is not None and parameter.shape == way.shape == output_at(product).shape[1:2]
    return product if fits else None


def _stacked(weight: Tensor, ways: list[_Way]) -> list[Binding]:
    """Return one binding for all products with the matrices of a stack, or none."""
    if weight.dim() != 3 or not ways:
        return []
    inputs, experts = [], []
    for way in ways:
        plain = not way.reshaped and nodes.saved_convolution(way.node) is None
        x = _other_factor(way) if plain else None
        if x is None:
            return []
        x = x.mT if _is_left(way) else x
        chosen = torch.arange(len(weight), device=x.device) if way.experts is None else way.experts
        ends = nodes.saved_group_ends(way.node)
        if ends is None:
            chosen = chosen[..., None].expand(x.shape[:-1])
        else:
            x = x[: int(ends[-1])]  # rows after the last group are not computed
            chosen = chosen.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)))
        inputs.append(x.flatten(0, -2))
        experts.append(chosen.flatten())
    sides = {_is_left(way) == way.flipped for way in ways}
    if len(sides) > 1:
        return []

    def operands(call: LayerCall) -> tuple[Tensor, Tensor]:
        results = zip(tensors(call.grad_output), ways, counts, strict=True)
        grads = [(g.mT if _is_left(way) else g).flatten(0, -2)[:n] for g, way, n in results]
        return call.input, torch.cat(grads)

    counts = [len(x) for x in inputs]
    piece = Routed(weight, None, operands, transposed=sides.pop(), experts=torch.cat(experts))
    return [Binding(node_record([way.node for way in ways], (torch.cat(inputs),)), piece)]
