"""Uses of parameters, in the one form that all later maths works on."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from retape._core.errors import RetapeError
from retape.layers.factored import Outer, combined, dense, unflat
from retape.layers.loss_graph import LossGraph
from retape.layers.pieces import (
    Affine,
    ColumnLookup,
    Lookup,
    Piece,
    Routed,
    ScaleShift,
    parameters_of,
)
from retape.layers.recorder import Gradients, Record


class Binding(NamedTuple):
    """A call, and one way in which it uses a weight and a bias."""

    record: Record
    piece: Piece


@dataclass(frozen=True, eq=False)
class Use:
    """A binding's operands in one pass: `input` (*rows, *features) and `grad` (*rows, outputs).

    After the probe, the rows are (examples, *positions), and `fit` says how true that is:

    - "exact": each row serves its example alone.
    - "close": a row also feeds other examples' losses a little, as under BatchNorm.
    - "shared": rows have no example, so they all stand as the positions of a single one.
    """

    binding: Binding
    input: Tensor
    grad: Tensor
    experts: Tensor | None  # (*rows), of a `Routed` piece
    fit: Literal["exact", "close", "shared"] = "shared"

    @property
    def piece(self) -> Piece:
        return self.binding.piece

    @property
    def rows(self) -> torch.Size:
        return self.grad.shape[:-1]

    def rearranged(self, move: Callable[[Tensor], Tensor]) -> "Use":
        """Apply a function of the leading dimensions to everything that has rows."""
        experts = None if self.experts is None else move(self.experts)
        return Use(self.binding, move(self.input), move(self.grad), experts, self.fit)


def bind(graph: LossGraph, wanted: set[Tensor]) -> list[Binding]:
    """Return the rules' pieces, cut down to the `wanted` parameters that rules fully explain."""
    pieces = [(record, piece) for record in graph.records for piece in record.pieces]
    roles: dict[Tensor, set[object]] = {}
    for record, piece in pieces:
        for p in parameters_of(piece):
            if (record, p) in graph.explained and not p.is_complex():
                roles.setdefault(p, set()).add(None if record.is_overwritten() else _role(piece, p))
    consistent = {p for p, own in roles.items() if len(own) == 1 and None not in own}
    usable = (consistent & wanted) - graph.unexplained

    bindings = []
    for record, piece in pieces:
        dropped: dict[str, Any] = {
            "weight" if p is piece.weight else "bias": None
            for p in parameters_of(piece)
            if p not in usable or (record, p) not in graph.explained
        }
        if len(dropped) < len(parameters_of(piece)):
            bindings.append(Binding(record, replace(piece, **dropped) if dropped else piece))
    return bindings


def _role(piece: Piece, parameter: Tensor) -> object:
    """Uses of a parameter can share a block only if their roles are equal."""
    if isinstance(piece, ScaleShift):
        return "elementwise"
    if parameter is not piece.weight:
        return "bias"
    return piece.groups if isinstance(piece, Affine) else 1


def make_use(binding: Binding, gradients: Gradients) -> Use:
    """Apply the layer's rule to one backward pass. The result has at least single precision."""
    piece = binding.piece
    x, grad = piece.operands(binding.record.as_call(gradients))
    if binding.record.pieces:  # what was read from the graph needs no check
        _check_shapes(binding, x, grad)
    x = x if torch.is_grad_enabled() else x.detach()
    dtype = torch.promote_types(parameters_of(piece)[0].dtype, torch.float32)
    if isinstance(piece, Lookup):
        x = x.long()
        if piece.padding_idx is not None:
            grad = grad.masked_fill((x == piece.padding_idx)[..., None], 0)
    elif x.dtype != dtype or x.layout != torch.strided:
        x = x.to_dense().to(dtype)
    if grad.dim() == 1:
        x, grad = x[None], grad[None]
    return Use(binding, x, grad.to(dtype), piece.experts if isinstance(piece, Routed) else None)


def _check_shapes(binding: Binding, x: object, grad: object) -> None:
    piece, weight = binding.piece, binding.piece.weight
    if isinstance(x, Tensor) and isinstance(grad, Tensor) and grad.dim():
        rank, outputs = grad.dim() - 1, grad.shape[-1]
        inputs = math.prod(x.shape[rank:])
        fits = x.shape[:rank] == grad.shape[:rank]
        if isinstance(piece, Lookup):
            fits &= x.dim() == rank and weight is not None and weight.shape[1:] == (outputs,)
        else:
            fits &= piece.bias is None or piece.bias.numel() == outputs
        if isinstance(piece, ScaleShift) and weight is not None:
            fits &= weight.numel() == inputs == outputs
        if isinstance(piece, Affine) and weight is not None:
            fits &= weight.numel() * piece.groups == inputs * outputs
            fits &= weight.shape[-1 if piece.transposed else 0] == outputs
            fits &= not piece.transposed or piece.groups == 1
        if fits:
            return
    x, grad = (tuple(t.shape) if isinstance(t, Tensor) else type(t).__name__ for t in (x, grad))
    raise RetapeError(
        f"The layer rule for {binding.record.name!r} gave an input {x} and a gradient {grad} for "
        f"parameters {[tuple(p.shape) for p in parameters_of(piece)]}, which do not fit. Its "
        "`operands` must return tensors (*rows, *input features) and (*rows, outputs)."
    )


def uses_by_parameter(uses: Iterable[Use]) -> dict[Tensor, list[Use]]:
    """Return the uses of each parameter that has any."""
    found: dict[Tensor, list[Use]] = {}
    for use in uses:
        for parameter in parameters_of(use.piece):
            found.setdefault(parameter, []).append(use)
    return found


def grouping(keys: Tensor, count: int) -> Callable[[Tensor], Tensor]:
    """Return a function from (*keys.shape, *features) to (count, longest group, *features).

    It sorts rows by their key, and pads each group with zeros. Rows with the key -1 are dropped.
    """
    order = keys.flatten().argsort(stable=True)
    dropped, sizes = torch.bincount(keys.flatten() + 1, minlength=count + 1).split([1, count])
    filled = torch.arange(int(sizes.max()), device=keys.device) < sizes[:, None]
    sources = torch.unravel_index(order[int(dropped) :], keys.shape)

    def grouped(tensor: Tensor) -> Tensor:
        zeros = tensor.new_zeros(*filled.shape, *tensor.shape[keys.dim() :])
        return zeros.index_put_((filled,), tensor[sources])

    return grouped


def part_of(use: Use, parameter: Tensor) -> Tensor | Outer:
    """Return what a use adds to the gradient of `parameter`, for each of its examples."""
    piece, batch, positions = use.piece, len(use.grad), math.prod(use.rows[1:])
    grad = use.grad.reshape(batch, positions, use.grad.shape[-1])
    if parameter is not piece.weight:
        return grad[:, 0] if positions == 1 else grad.sum(1)
    x = use.input.reshape(batch, positions, math.prod(use.input.shape[len(use.rows) :]))
    if isinstance(piece, Lookup):
        flipped = isinstance(piece, ColumnLookup)
        return Outer(x.mT, grad[:, None], parameter.shape[flipped], flipped)
    if isinstance(piece, ScaleShift):
        return (x * grad).sum(1)
    if use.experts is None:
        grad, x = (t.unflatten(2, (piece.groups, -1)).transpose(1, 2) for t in (grad, x))
    else:
        count = len(parameter)
        firsts = count * torch.arange(batch, device=grad.device)[:, None]
        keys = firsts + use.experts.reshape(batch, positions)
        grouped = grouping(keys.where(grad.any(2), -1), batch * count)
        grad, x = (grouped(t).unflatten(0, (batch, count)) for t in (grad, x))
    left, right = (x, grad) if piece.transposed else (grad, x)
    return Outer(left, right, left.shape[3])


def whole_gradient(uses: list[Use], parameter: Tensor) -> Tensor:
    """Return the gradient of `parameter` over all rows of `uses`."""
    parts = [part_of(use.rearranged(lambda rows: rows[None]), parameter) for use in uses]
    return unflat(dense(combined(parts)), parameter)[0]
