"""What is kept of one call, and how a loss's gradient is read off at its outputs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from retape._core.errors import RetapeError
from retape._core.pytree import Spec, flatten, unflatten
from retape._torch.module_calls import active_autocast, add_own_hook
from retape.layers.pieces import LayerCall, Piece

EdgeKey = tuple[Node, int]


class Output(NamedTuple):
    """Where an output's gradient arrives. The output's value is not kept."""

    edge: GradientEdge
    key: EdgeKey
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def output_of(tensor: Tensor) -> Output:
    """Describe where the gradient of `tensor` arrives."""
    edge = get_gradient_edge(tensor)
    return Output(edge, (edge.node, edge.output_nr), tensor.shape, tensor.dtype, tensor.device)


@dataclass(eq=False)
class Record:
    """One call of a module, or (`module` is None) of one operation, such as `F.linear`."""

    name: str
    module: nn.Module | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sources: list[EdgeKey]  # where the gradients of the arguments leave the call
    pieces: Sequence[Piece]
    autocast: dict[str, torch.dtype]
    listed: bool = True  # shown by Capture.grad
    stock: bool = False  # the pieces are this package's own, and nothing overrides the layer
    needs_graph: bool = False  # the pieces' operands can be had only until backward frees it
    outputs: list[Output | None] = field(default_factory=list)
    structure: Spec | None = None
    # Outputs that are views of an argument, with their write counts when they were returned.
    aliases: list[tuple[Tensor, int]] = field(default_factory=list)
    # If the outputs in `aliases` are all arguments that were returned as they are: `outputs`, with
    # those arguments in their place.
    passed: list[Output | None] | None = None

    @property
    def differentiable(self) -> list[Output]:
        return [output for output in self.outputs if output is not None]

    def as_call(self, gradients: "Gradients") -> LayerCall:
        leaves = [None if out is None else _gradient_at(out, gradients) for out in self.outputs]
        return LayerCall(self.args, self.kwargs, unflatten(leaves, self.structure))


# By edge, or by id() for a parameter. What the loss does not reach is absent.
Gradients = dict[EdgeKey | int, Tensor]


def begin_record(
    name: str,
    module: nn.Module | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    pieces: Sequence[Piece],
) -> Record:
    """Copy the arguments, since the caller or the layer itself may overwrite them.

    The copies keep their history, which a read with `create_graph` differentiates through.
    """
    # Most calls pass one tensor, and need no pytree.
    if not kwargs and len(args) == 1 and isinstance(args[0], Tensor):
        given, args, kwargs = [args[0]], (args[0].clone(),), {}
    else:
        leaves, structure = flatten((args, kwargs))
        given = list({id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}.values())
        copies = {id(tensor): tensor.clone() for tensor in given}
        args, kwargs = unflatten([copies.get(id(leaf), leaf) for leaf in leaves], structure)
    sources = [edge_key(tensor) for tensor in given if tensor.requires_grad]
    return Record(name, module, args, kwargs, sources, pieces, active_autocast(given))


def edge_key(tensor: Tensor) -> EdgeKey:
    """Identify the edge that carries the gradient of `tensor`."""
    return tensor.grad_fn or get_gradient_edge(tensor).node, tensor.output_nr


def widened(tensor: Tensor) -> Tensor:
    """Return `tensor` in at least single precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@contextlib.contextmanager
def listening(records: Sequence[Record]) -> Iterator[Gradients]:
    """Note the gradients that a backward pass in the block gives to the records' outputs."""
    gradients: Gradients = {}

    def note(key: EdgeKey, incoming: Any) -> None:
        if incoming[key[1]] is not None:
            # The tensor itself: while we hold it, no `.grad` adopts and then changes it.
            gradients[key] = incoming[key[1]].to_dense()

    keys = {out.key for record in records for out in record.differentiable}
    handles = [add_own_hook(key[0].register_prehook, partial(note, key)) for key in keys]
    try:
        with explaining_freed_graph():
            yield gradients
    finally:
        for handle in handles:
            handle.remove()


def _gradient_at(output: Output, gradients: Gradients) -> Tensor:
    found = gradients.get(output.key)
    if found is None:
        return torch.zeros(output.shape, dtype=output.dtype, device=output.device)
    return found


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
