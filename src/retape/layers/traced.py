"""Uses of parameters that no layer rule describes, read from the graph itself.

These are recognized, whichever module made them, or none:

- A matrix product, convolution or lookup with the parameter or its transpose: a recurrent cell's
  gates, a head that borrows an embedding's weight, or the derivative of a layer in the residual of
  a differential equation. The node has saved the other operand.
- Products with the matrices of a stack, as fused experts take them: one by one, gathered for a
  `bmm`, or in a `grouped_mm`.
- A broadcast over the batch: see `broadcasts`.

A parameter is traced only if all its uses are of one kind.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from retape._core.pytree import tensors
from retape._torch import backward_nodes as nodes
from retape.layers.broadcasts import broadcast_parameter, node_record, output_at
from retape.layers.loss_graph import LossGraph
from retape.layers.pieces import Affine, ColumnLookup, LayerCall, Lookup, Routed
from retape.layers.recorder import edge_key
from retape.layers.rules import patches
from retape.layers.uses import Binding


class _Path(NamedTuple):
    """An operation that takes a parameter, and the form in which it gets it."""

    node: Node
    slot: int
    shape: torch.Size
    flipped: bool = False  # the last two dimensions are exchanged
    reshaped: bool = False
    experts: Tensor | None = None  # the matrices that were picked from a stack


def trace(graph: LossGraph, parameters: Sequence[Tensor]) -> list[Binding]:
    """Return all uses of as many of `parameters` as can be traced."""
    paths = {p: _paths(graph, p) for p in parameters if not p.is_complex()}
    products = {p: _as_experts(p, own) or _as_layer(p, own) for p, own in paths.items()}
    bindings = [binding for own in products.values() for binding in own]
    # The bindings of products whose columns are the outputs: a term added to each row is a bias.
    can_take_bias: dict[Node | None, int] = {
        record.differentiable[0].key[0]: index
        for index, (record, piece) in enumerate(bindings)
        if type(piece) is Affine and piece.operands is not _by_columns
    }
    records = graph.records + [binding.record for binding in bindings]
    lengths = {n for record in records for out in record.differentiable for n in out.shape[:-1]}
    for p, own in paths.items():
        biased = [_product_with_bias(p, path) for path in own]
        if own and all(node in can_take_bias for node in biased):
            for index in (can_take_bias[node] for node in biased):
                record, piece = bindings[index]
                bindings[index] = Binding(record, replace(piece, bias=p))  # type: ignore[arg-type]
        elif not products[p]:
            bindings += broadcast_parameter(graph, p, lengths)
    return bindings


def _paths(graph: LossGraph, parameter: Tensor) -> list[_Path]:
    """Follow a parameter through its views and copies, to the operations that compute with it."""
    found, todo = [], [_Path(edge_key(parameter)[0], 0, parameter.shape)]
    while todo:
        source = todo.pop()
        if source.node not in graph.consumers:  # it is the loss itself
            return []
        for node, slot in graph.consumers[source.node]:
            result, path = output_at(node), source._replace(node=node, slot=slot)
            if result.dtype.is_complex or result.device != parameter.device:
                return []
            onward = _through_view(parameter, path)
            if onward is None:
                found.append(path)
            else:
                todo.append(onward._replace(shape=result.shape))
    return found


def _through_view(parameter: Tensor, path: _Path) -> _Path | None:
    """Return the form of the parameter after `path.node`, or None if that computes something."""
    order, same = nodes.permutation(path.node), list(range(len(path.shape)))
    if order == same:
        return path
    if nodes.reshapes(path.node):
        return path._replace(reshaped=path.reshaped or output_at(path.node).shape != path.shape)
    if path.reshaped:
        return None
    if order == same[:-2] + same[-2:][::-1]:
        return path._replace(flipped=not path.flipped)
    if parameter.dim() == 3 and path.experts is None:
        experts = nodes.saved_index(path.node)
        return None if experts is None else path._replace(experts=experts)
    return None


def _other_factor(path: _Path) -> Tensor | None:
    """Return what a product multiplies the parameter by, copied in case it is overwritten."""
    slots = nodes.factor_slots(path.node)
    if path.slot not in slots:
        return None
    other = sum(slots) - path.slot
    if nodes.is_parameter(path.node.next_functions[other][0]):
        return None  # a product of two weights has no rows of data
    return nodes.saved_factor(path.node, other).clone()


def _is_left(path: _Path) -> bool:
    """Whether the parameter is the left factor, so that the rows of data are columns."""
    return path.slot == nodes.factor_slots(path.node)[0]


def _as_layer(weight: Tensor, paths: list[_Path]) -> list[Binding]:
    """Return a binding for each path, if all of them use `weight` as one layer's could."""
    bindings = []
    for path in paths:
        found = _lookup(weight, path) or _convolution(weight, path) or _product(weight, path)
        if found is None:
            return []
        bindings.append(Binding(node_record([path.node], found[0]), found[1]))
    groups = {getattr(binding.piece, "groups", 1) for binding in bindings}
    return bindings if len(groups) == 1 else []


def _lookup(weight: Tensor, path: _Path) -> tuple[Tensor, Lookup] | None:
    if weight.dim() != 2 or path.reshaped:
        return None
    kind = ColumnLookup if path.flipped else Lookup
    saved = nodes.saved_lookup(path.node)
    if saved is not None:
        return saved[0].clone(), kind(weight, padding_idx=saved[1])
    indices = nodes.saved_index(path.node)
    # A single entry is not data, but a part of the parameter, which may go on to a broadcast.
    return None if indices is None or not indices.dim() else (indices, kind(weight))


def _convolution(weight: Tensor, path: _Path) -> tuple[Tensor, Affine] | None:
    options = nodes.saved_convolution(path.node)
    if options is None or path.slot != 1 or path.flipped or path.experts is not None:
        return None
    x = _other_factor(path) if weight.shape[:1] == path.shape[:1] else None
    if x is None:
        return None
    groups, kernel = options.pop("groups"), path.shape[2:]
    # One number may stand for all dimensions.
    options = {name: sizes * (len(kernel) // len(sizes)) for name, sizes in options.items()}
    return x, Affine(weight, None, patches(kernel, **options), groups=groups)


def _product(weight: Tensor, path: _Path) -> tuple[Tensor, Affine] | None:
    x = _other_factor(path) if weight.dim() == 2 and not path.reshaped else None
    if x is None or nodes.saved_group_ends(path.node) is not None or x.dim() != 2:
        return None
    if _is_left(path):
        return x, Affine(weight, None, _by_columns, transposed=path.flipped)
    return x, Affine(weight, transposed=not path.flipped)


def _by_columns(call: LayerCall) -> tuple[Tensor, Tensor]:
    return call.input.T, call.grad_output.T


def _product_with_bias(parameter: Tensor, path: _Path) -> Node | None:
    """Return the product that has the parameter as its bias."""
    product: Node | None = nodes.biased_product(path.node, path.slot)
    fits = product is not None and parameter.shape == path.shape == output_at(product).shape[1:2]
    return product if fits else None


def _as_experts(weight: Tensor, paths: list[_Path]) -> list[Binding]:
    """Return one binding for all products with the matrices of a stack, or none."""
    if weight.dim() != 3 or not paths:
        return []
    inputs, experts = [], []
    for path in paths:
        plain = not path.reshaped and nodes.saved_convolution(path.node) is None
        x = _other_factor(path) if plain else None
        if x is None:
            return []
        x = x.mT if _is_left(path) else x
        chosen = (
            torch.arange(len(weight), device=x.device) if path.experts is None else path.experts
        )
        ends = nodes.saved_group_ends(path.node)
        if ends is None:
            chosen = chosen[..., None].expand(x.shape[:-1])
        else:
            x = x[: int(ends[-1])]  # rows after the last group are not computed
            chosen = chosen.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)))
        inputs.append(x.flatten(0, -2))
        experts.append(chosen.flatten())
    sides = {_is_left(path) == path.flipped for path in paths}
    if len(sides) > 1:
        return []

    counts = [len(x) for x in inputs]

    def operands(call: LayerCall) -> tuple[Tensor, Tensor]:
        results = zip(tensors(call.grad_output), paths, counts, strict=True)
        grads = [(g.mT if _is_left(path) else g).flatten(0, -2)[:n] for g, path, n in results]
        return call.input, torch.cat(grads)

    piece = Routed(weight, None, operands, transposed=sides.pop(), experts=torch.cat(experts))
    return [Binding(node_record([path.node for path in paths], torch.cat(inputs)), piece)]
