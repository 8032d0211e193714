"""Walk a loss's graph, to learn whether the layer rules account for every use of a parameter."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

from retape._core.errors import RetapeError, RetapeWarning
from retape._torch.module_calls import is_function_node
from retape._torch.storage import version
from retape.layers.pieces import parameters_of
from retape.layers.record import EdgeKey, Gradients, Record, edge_key, listening
from retape.layers.recorder import Copy, Recorder

Consumers = dict[Node, list[tuple[Node, int]]]  # the nodes that take a node's results, and where


@dataclass
class Audit:
    """What a loss depends on. Parameters are given by id()."""

    loss: Tensor
    records: list[Record] = field(default_factory=list)
    explained: set[tuple[Record, int]] = field(default_factory=set)
    unexplained: set[int] = field(default_factory=set)
    accumulators: dict[int, Node] = field(default_factory=dict)
    consumers: Consumers = field(default_factory=lambda: defaultdict(list))
    functions: set[str] = field(default_factory=set)  # the names of `autograd.Function`s' nodes
    wrappers: list[DistributedDataParallel] = field(default_factory=list)  # that watch backward


def audit(recorder: Recorder, loss: Tensor) -> Audit:
    """Follow every path from `loss` to a leaf, noting which ruled calls the path is inside."""
    entries: dict[EdgeKey, list[Record]] = defaultdict(list)
    exits: dict[EdgeKey, list[Record]] = defaultdict(list)
    claims: dict[Record, set[int]] = {}
    for record in recorder.records:
        claims[record] = {id(p) for piece in record.pieces for p in parameters_of(piece)}
        rerouted = record.passed if record.passed and is_overwritten(record) else ()
        for output in (*record.differentiable, *filter(None, rerouted)):
            entries[output.key].append(record)
        for source in record.sources:
            exits[source].append(record)

    for copy in filter(Copy.has_diverged, recorder.copies):
        warnings.warn(
            f"Layer {copy.name!r} returned a view of a tensor that is kept elsewhere, and one of "
            "the two was then changed in place. The capture hands on a copy of such a view, so the "
            "other did not change with it. Make that write out of place, or leave the layer out "
            "with `where`.",
            RetapeWarning,
            stacklevel=3,
        )

    result = Audit(loss)
    reached: set[Record] = set()
    seen: dict[Node, set[frozenset[Record]]] = defaultdict(set)
    todo: list[tuple[EdgeKey, frozenset[Record]]] = [(edge_key(loss), frozenset())]
    while todo:
        edge, inside = todo.pop()
        if edge in entries:
            reached.update(entries[edge])
            inside = inside.union([record for record in entries[edge] if record.pieces])
        if inside and edge in exits:
            inside = inside.difference(exits[edge])
        node = edge[0]
        if inside in seen[node]:
            continue
        seen[node].add(inside)
        following = node.next_functions
        for slot, (child, index) in enumerate(following):
            if child is not None:
                todo.append(((child, index), inside))
                if len(seen[node]) == 1:
                    result.consumers[child].append((node, slot))
        if is_function_node(node):
            result.functions.add(node.name())
            if node.name() == "CheckpointFunctionBackward":
                raise hidden_calls_error(list(recorder.hidden))
            if hasattr(node, "ddp_weakref") and (wrapper := node.ddp_weakref()) is not None:
                result.wrappers.append(wrapper)
        elif not following and hasattr(node, "variable"):
            leaf = id(node.variable)
            result.accumulators[leaf] = node
            claimants = [record for record in inside if leaf in claims[record]]
            if len(claimants) == 1:
                result.explained.add((claimants[0], leaf))
            else:
                result.unexplained.add(leaf)

    result.records = [record for record in recorder.records if record in reached]
    if not reached:
        if recorder.hidden and result.functions:
            raise hidden_calls_error(list(recorder.hidden))
        raise RetapeError(
            "This loss does not depend on any captured call, so there is nothing to read. Run its "
            "forward pass inside the `with capture_layers(model)` block, as `model(x)`, with "
            "gradients enabled and outside torch.func transforms."
        )
    return result


def pull_back(
    found: Audit, weights: Tensor | None, records: Sequence[Record], parameters: Sequence[Tensor]
) -> Gradients:
    """Differentiate `(weights * loss).sum()`, keeping the graph and leaving `.grad` alone.

    In grad mode, the gradients have a graph of their own.
    """
    targets: dict[EdgeKey | int, Any] = {id(parameter): parameter for parameter in parameters}
    targets.update((out.key, out.edge) for record in records for out in record.differentiable)
    if not targets:
        return {}
    # With `static_graph`, DDP learns from the first pass which parameters get a gradient. A read
    # gives none of them one, so it would never average any.
    static = [wrapper for wrapper in found.wrappers if wrapper.static_graph]
    inputs, graph = list(targets.values()), torch.is_grad_enabled()
    try:
        for wrapper in static:
            wrapper.static_graph = False
        # Where a node goes on to run, autograd reports its gradient from before the tensor's hooks.
        with listening(records) as heard:
            grads = torch.autograd.grad(found.loss, inputs, weights, True, graph, allow_unused=True)
    finally:
        for wrapper in static:
            wrapper.static_graph = True
    pairs = zip(targets, grads, strict=True)
    return {key: grad.to_dense() for key, grad in pairs if grad is not None} | heard


def hidden_calls_error(names: list[str]) -> RetapeError:
    """The error for layers whose calls left no trace in the graph."""
    subject = f"Layers {', '.join(map(repr, names))}" if names else "Part of this loss"
    return RetapeError(
        f"{subject} ran inside a reentrant checkpoint or another autograd.Function, which hides "
        "the gradients in there. Pass use_reentrant=False to checkpoint(), or call the layers "
        "outside the Function."
    )


def is_overwritten(record: Record) -> bool:
    """Whether a write has rerouted the gradient of an output that is a view of an argument."""
    return any(version(view) != count for view, count in record.aliases)
