"""Walk a loss's graph, to learn whether the layer rules account for every use of a parameter."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

from retape._core.errors import RetapeError, RetapeWarning
from retape._torch.module_calls import is_function_node
from retape._torch.storage import version
from retape.layers.pieces import parameters_of
from retape.layers.record import EdgeKey, Record, edge_key
from retape.layers.recorder import Copy, Recorder


@dataclass
class Audit:
    """What a loss depends on. Parameters are given by id()."""

    records: list[Record] = field(default_factory=list)
    explained: set[tuple[Record, int]] = field(default_factory=set)
    unexplained: set[int] = field(default_factory=set)
    accumulators: dict[int, Node] = field(default_factory=dict)
    has_functions: bool = False
    synchronized: bool = False  # backward mixes in the gradients of other processes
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

    result = Audit()
    reached: set[Record] = set()
    seen: set[tuple[Node, frozenset[Record]]] = set()
    todo: list[tuple[EdgeKey, frozenset[Record]]] = [(edge_key(loss), frozenset())]
    while todo:
        edge, inside = todo.pop()
        if edge in entries:
            reached.update(entries[edge])
            inside = inside.union([record for record in entries[edge] if record.pieces])
        if inside and edge in exits:
            inside = inside.difference(exits[edge])
        node = edge[0]
        if (node, inside) in seen:
            continue
        seen.add((node, inside))
        following = node.next_functions
        for child, slot in following:
            if child is not None:
                todo.append(((child, slot), inside))
        if is_function_node(node):
            result.has_functions = True
            if node.name() == "CheckpointFunctionBackward":
                raise hidden_calls_error(list(recorder.hidden))
            result.synchronized |= node.name() == "SyncBatchNormBackward"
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
        if recorder.hidden and result.has_functions:
            raise hidden_calls_error(list(recorder.hidden))
        raise RetapeError(
            "This loss does not depend on any captured call, so there is nothing to read. Run its "
            "forward pass inside the `with capture_layers(model)` block, as `model(x)`, with "
            "gradients enabled and outside torch.func transforms."
        )
    return result


@contextlib.contextmanager
def unnoticed_by(wrappers: Sequence[DistributedDataParallel]) -> Iterator[None]:
    """Keep DDP from taking the backward passes in this block for a training step's.

    With `static_graph`, it learns from the first pass which parameters get a gradient. A read gives
    none of them one, so it would never average any.
    """
    static = [wrapper for wrapper in wrappers if wrapper.static_graph]
    try:
        for wrapper in static:
            wrapper.static_graph = False
        yield
    finally:
        for wrapper in static:
            wrapper.static_graph = True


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
