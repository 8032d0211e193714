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
from retape._torch.module_calls import active_autocast
from retape.layers.call import LayerCall
from retape.layers.pieces import Piece

EdgeKey = tuple[Node, int]


class Output(NamedTuple):
    """Where an output's gradient arrives. The output's value is not kept."""

    edge: GradientEdge
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Output":
        return cls(get_gradient_edge(tensor), tensor.shape, tensor.dtype, tensor.device)

    @property
    def key(self) -> EdgeKey:
        return self.edge.node, self.edge.output_nr


@dataclass(eq=False)
class Record:
    """One call of a module, or (`module` is None) of `F.linear` inside one."""

    name: str
    module: nn.Module | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sources: frozenset[EdgeKey]  # where the gradients of the arguments leave the call
    pieces: Sequence[Piece]
    autocast: dict[str, torch.dtype]
    listed: bool = True  # shown by Capture.grad
    outputs: list[Output | None] = field(default_factory=list)
    structure: Spec | None = None
    # Outputs that are views of an argument, with their write counts when they were returned.
    aliases: list[tuple[Tensor, int]] = field(default_factory=list)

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
    """Copy the arguments, since the caller or the layer itself may overwrite them."""
    flat = not kwargs and all(isinstance(arg, Tensor) for arg in args)  # most calls: skip pytrees
    leaves, structure = (args, None) if flat else flatten((args, kwargs))
    given = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    copies = {key: tensor.detach().clone() for key, tensor in given.items()}
    copied = [copies.get(id(leaf), leaf) for leaf in leaves]
    args, kwargs = (tuple(copied), {}) if flat else unflatten(copied, structure)
    edges = [get_gradient_edge(tensor) for tensor in given.values() if tensor.requires_grad]
    sources = frozenset((edge.node, edge.output_nr) for edge in edges)
    autocast = active_autocast(given.values())
    return Record(name, module, args, kwargs, sources, pieces, autocast)


def pull_back(
    loss: Tensor,
    weights: Tensor | None,
    records: Sequence[Record],
    parameters: Sequence[Tensor] = (),
) -> Gradients:
    """Differentiate `(weights * loss).sum()`, keeping the graph and leaving `.grad` alone."""
    targets: dict[EdgeKey | int, Any] = {id(parameter): parameter for parameter in parameters}
    targets.update((out.key, out.edge) for record in records for out in record.differentiable())
    if not targets:
        return {}
    with _explaining_freed_graph():
        found = torch.autograd.grad(
            loss, list(targets.values()), weights, retain_graph=True, allow_unused=True
        )
    pairs = zip(targets, found, strict=True)
    return {
        key: grad.to_dense() if grad.is_sparse else grad for key, grad in pairs if grad is not None
    }


def listen(backward: Callable[[], object], records: Sequence[Record]) -> Gradients:
    """Run an ordinary backward pass, and note the gradients that reach the records' outputs."""
    gradients: Gradients = {}

    def note(key: EdgeKey) -> Callable[[Any], None]:
        def hook(incoming: Any) -> None:
            if incoming[key[1]] is not None:
                # The tensor itself: while we hold it, no `.grad` adopts and then changes it.
                gradients[key] = incoming[key[1]]

        return hook

    keys = {out.key for record in records for out in record.differentiable()}
    handles = [key[0].register_prehook(note(key)) for key in keys]
    try:
        with _explaining_freed_graph():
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
def _explaining_freed_graph() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "backward through the graph a second time" not in str(error):
            raise
        raise RetapeError(
            "An earlier backward() has freed the graph of the captured forward pass. Read the "
            "layers (or update the curvature) first, or pass retain_graph=True to that backward()."
        ) from error
