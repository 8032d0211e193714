"""A loss's graph: which captured calls it passes through, and backward passes to their outputs."""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from retape._core.errors import RetapeError, RetapeWarning
from retape._torch.backward_nodes import is_function
from retape._torch.module_calls import add_own_hook
from retape.layers.pieces import parameters_of
from retape.layers.recorder import EdgeKey, Gradients, Record, Recorder, edge_key


class LossGraph:
    """What a loss depends on.

    A path from the loss to a parameter is explained if it ends inside exactly one call whose rule
    names that parameter.
    """

    def __init__(self, recorder: Recorder, loss: Tensor) -> None:
        self.loss = loss
        self.explained: set[tuple[Record, Tensor]] = set()
        self.unexplained: set[Tensor] = set()  # parameters with any other path
        self.accumulators: dict[Tensor, Node] = {}
        self.consumers: dict[Node, list[tuple[Node, int]]] = defaultdict(list)  # with the slot
        self.functions: dict[Any, str] = {}  # the nodes of `autograd.Function`s, and their names
        for copy in recorder.copies:
            if copy.has_diverged():
                warnings.warn(
                    f"Layer {copy.name!r} returned a view of a tensor that is kept elsewhere, and "
                    "one of the two was then changed in place. The capture hands on a copy of such "
                    "a view, so the other did not change with it. Make that write out of place, or "
                    "leave the layer out with `where`.",
                    RetapeWarning,
                    stacklevel=3,
                )
        reached = self._walk(recorder.records)
        self.records = [record for record in recorder.records if record in reached]
        is_reentrant = "CheckpointFunctionBackward" in self.functions.values()
        if is_reentrant or (not reached and recorder.hidden and self.functions):
            raise hidden_calls_error(recorder.hidden)
        if not reached:
            raise RetapeError(
                "This loss does not depend on any captured call, so there is nothing to read. Run "
                "its forward pass inside the `with capture_layers(model)` block, as `model(x)`, "
                "with gradients enabled and outside torch.func transforms."
            )

    def _walk(self, records: Sequence[Record]) -> set[Record]:
        """Follow every path to a leaf, tracking the calls that it is inside. Return those met."""
        entries: dict[EdgeKey, list[Record]] = defaultdict(list)
        exits: dict[EdgeKey, list[Record]] = defaultdict(list)
        claims = {r: {p for piece in r.pieces for p in parameters_of(piece)} for r in records}
        for record in records:
            rerouted = record.returned_arguments if record.is_overwritten() else None
            for output in filter(None, record.outputs + (rerouted or [])):
                entries[output.key].append(record)
            for source in record.sources:
                exits[source].append(record)

        reached: set[Record] = set()
        seen: dict[Node, set[frozenset[Record]]] = defaultdict(set)
        todo: list[tuple[EdgeKey, frozenset[Record]]] = [(edge_key(self.loss), frozenset())]
        while todo:
            edge, inside = todo.pop()
            if edge in entries:
                reached.update(entries[edge])
                inside = inside.union(record for record in entries[edge] if record.pieces)
            if edge in exits:
                inside = inside.difference(exits[edge])
            node = edge[0]
            if inside in seen[node]:
                continue
            seen[node].add(inside)
            children = node.next_functions
            for slot, (child, index) in enumerate(children):
                if child is not None:
                    todo.append(((child, index), inside))
                    if len(seen[node]) == 1:
                        self.consumers[child].append((node, slot))
            if is_function(node):
                self.functions[node] = node.name()
            elif not children and hasattr(node, "variable"):
                leaf = node.variable
                self.accumulators[leaf] = node
                claimants = [record for record in inside if leaf in claims[record]]
                if len(claimants) == 1:
                    self.explained.add((claimants[0], leaf))
                else:
                    self.unexplained.add(leaf)
        return reached

    def backward(
        self, weights: Tensor | None, records: Sequence[Record], parameters: Sequence[Tensor] = ()
    ) -> Gradients:
        """Differentiate `(weights * loss).sum()`, keeping the graph and leaving `.grad` alone.

        In grad mode, the gradients have a graph of their own.
        """
        targets: dict[EdgeKey | Tensor, Any] = {parameter: parameter for parameter in parameters}
        targets.update((out.key, out.edge) for record in records for out in record.differentiable)
        if not targets:
            return {}
        # With `static_graph`, DDP learns from the first pass which parameters get a gradient. This
        # pass gives none of them one, so DDP would never average any.
        wrappers = [node.ddp_weakref() for node in self.functions if hasattr(node, "ddp_weakref")]
        static = [wrapper for wrapper in wrappers if wrapper is not None and wrapper.static_graph]
        inputs, create_graph = list(targets.values()), torch.is_grad_enabled()
        try:
            for wrapper in static:
                wrapper.static_graph = False
            # `autograd.grad` may report a gradient from before the tensor's hooks. A pre-hook of
            # the node sees it after them, so that one is preferred.
            with output_gradients(records) as after_hooks:
                grads = torch.autograd.grad(
                    self.loss, inputs, weights, True, create_graph, allow_unused=True
                )
        finally:
            for wrapper in static:
                wrapper.static_graph = True
        pairs = zip(targets, grads, strict=True)
        return {key: grad.to_dense() for key, grad in pairs if grad is not None} | after_hooks


@contextlib.contextmanager
def output_gradients(records: Sequence[Record]) -> Iterator[Gradients]:
    """Collect the gradients that a backward pass in the block gives to the records' outputs."""
    gradients: Gradients = {}

    def note(key: EdgeKey, incoming: Any) -> None:
        if incoming[key[1]] is not None:
            # No copy is needed: a `.grad` adopts only a tensor that nothing else holds.
            gradients[key] = incoming[key[1]].to_dense()

    keys = {out.key for record in records for out in record.differentiable}
    handles = [add_own_hook(key[0].register_prehook, functools.partial(note, key)) for key in keys]
    try:
        with explaining_freed_graph():
            yield gradients
    finally:
        for handle in handles:
            handle.remove()


@contextlib.contextmanager
def explaining_freed_graph() -> Iterator[None]:
    """Turn torch's error about a freed graph into one that fits a capture."""
    try:
        yield
    except RuntimeError as error:
        if "backward through the graph a second time" not in str(error):
            raise
        raise RetapeError(
            "An earlier backward() has freed the graph of the captured forward pass. Read the "
            "layers (or update the curvature) first, or pass retain_graph=True to that backward()."
        ) from error


def hidden_calls_error(names: Iterable[str]) -> RetapeError:
    """Return the error for layers whose calls left no trace in the graph."""
    listed = ", ".join(map(repr, names))
    subject = f"Layers {listed}" if listed else "Part of this loss"
    return RetapeError(
        f"{subject} ran inside a reentrant checkpoint or another autograd.Function, which hides "
        "the gradients in there. Pass use_reentrant=False to checkpoint(), or call the layers "
        "outside the Function."
    )
