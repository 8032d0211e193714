"""What is kept of one call, and how a loss's gradient is read off at its outputs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from retape._core.errors import RetapeError
from retape._core.pytree import Spec, flatten, unflatten
from retape._torch.module_calls import active_autocast, add_own_hook
from retape.layers.call import LayerCall
from retape.layers.pieces import Piece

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
    row_dims: Sequence[int] = ()  # of the output, known to become the pieces' first row dimensions
    needs_graph: bool = False  # the pieces' operands can be had only until backward frees it
    outputs: list[Output | None] = field(default_factory=list)
    differentiable: list[Output] = field(default_factory=list)  # `outputs` without None
    structure: Spec | None = None
    # Outputs that are views of an argument, with their write counts when they were returned.
    aliases: list[tuple[Tensor, int]] = field(default_factory=list)

    # If the outputs in `aliases` are all arguments that were returned as they are: `outputs`, with
    # those arguments in their place.
    passed: list[Output | None] | None = None

    def add_output(self, tensor: Tensor) -> None:
        output = output_of(tensor)
        self.outputs.append(output)
        self.differentiable.append(output)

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
    """Copy the arguments, since the caller or the layer itself may overwrite them."""
    # Most calls pass one tensor, and need no pytree.
    single = not kwargs and len(args) == 1 and isinstance(args[0], Tensor)
    if single:
        given, args, kwargs = [args[0]], (args[0].detach().clone(),), {}
    else:
        leaves, structure = flatten((args, kwargs))
        given = list({id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}.values())
        copies = {id(tensor): tensor.detach().clone() for tensor in given}
        args, kwargs = unflatten([copies.get(id(leaf), leaf) for leaf in leaves], structure)
    sources = [edge_key(tensor) for tensor in given if tensor.requires_grad]
    return Record(name, module, args, kwargs, sources, pieces, active_autocast(given))


def edge_key(tensor: Tensor) -> EdgeKey:
    """Identify the edge that carries the gradient of `tensor`."""
    return tensor.grad_fn or get_gradient_edge(tensor).node, tensor.output_nr


def uniform(per_example: Tensor, scale: float) -> Tensor:
    """Return `scale` for each example: infinity, and no error, if half precision overflows."""
    return torch.ones_like(per_example) * scale


def widened(tensor: Tensor) -> Tensor:
    """Return `tensor` in at least single precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def pull_back(
    loss: Tensor,
    weights: Tensor | None,
    records: Sequence[Record],
    parameters: Sequence[Tensor] = (),
) -> Gradients:
    """Differentiate `(weights * loss).sum()`, keeping the graph and leaving `.grad` alone."""
    targets: dict[EdgeKey | int, Any] = {id(parameter): parameter for parameter in parameters}
    targets.update((out.key, out.edge) for record in records for out in record.differentiable)
    if not targets:
        return {}
    found: list[Tensor | None] = []

    def differentiate() -> None:
        inputs = list(targets.values())
        found.extend(torch.autograd.grad(loss, inputs, weights, True, allow_unused=True))

    # Where a node goes on to run, autograd reports its gradient from before the tensor's hooks.
    heard = listen(differentiate, records)
    pairs = zip(targets, found, strict=True)
    return {key: grad.to_dense() for key, grad in pairs if grad is not None} | heard


def listen(backward: Callable[[], object], records: Sequence[Record]) -> Gradients:
    """Run a backward pass, and note the gradients that the records' outputs' nodes are given."""
    gradients: Gradients = {}

    def note(key: EdgeKey) -> Callable[[Any], None]:
        def hook(incoming: Any) -> None:
            if incoming[key[1]] is not None:
                # The tensor itself: while we hold it, no `.grad` adopts and then changes it.
                gradients[key] = incoming[key[1]].to_dense()

        return hook

    keys = {out.key for record in records for out in record.differentiable}
    handles = [add_own_hook(key[0].register_prehook, note(key)) for key in keys]
    try:
        with explaining_freed_graph():
            backward()
    finally:
        for handle in handles:
            handle.remove()
    return gradients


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
