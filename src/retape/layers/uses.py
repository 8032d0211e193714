"""Uses of parameters, in the one form that all later maths works on."""

import dataclasses
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from retape._core.errors import RetapeError
from retape.layers.audit import Audit, is_overwritten
from retape.layers.pieces import Affine, Lookup, Piece, ScaleShift, parameters_of
from retape.layers.record import Gradients, Record
from retape.layers.shares import Outer, combined, dense, shaped


class Layout(NamedTuple):
    """Where the batch is among a use's rows."""

    dim: int
    fastest: bool  # if the dimension holds positions too: whether the example varies fastest
    exact: bool  # False if a row also feeds other examples' losses a little, as under BatchNorm


class Binding(NamedTuple):
    """A piece of one call, cut down to the parameters that rules fully account for."""

    record: Record
    piece: Piece
    key: str  # the same in later passes, for as long as the layout can be expected to be


@dataclass(frozen=True, eq=False)
class Use:
    """`grad` is (*rows, outputs), and `input` is (*rows, *features)."""

    piece: Piece
    input: Tensor
    grad: Tensor
    layout: Layout | None  # None if rows cannot be assigned to examples

    @property
    def rows(self) -> torch.Size:
        return self.grad.shape[:-1]


def bind(found: Audit, wanted: Collection[int], batch: int) -> list[Binding]:
    """Return the uses of those `wanted` parameters that need no fallback."""
    roles: dict[int, object] = {}  # None for a parameter that needs the fallback
    for record in found.records:
        usable = not record.aliases or not is_overwritten(record)
        for piece in record.pieces:
            for parameter in parameters_of(piece):
                if (record, key := id(parameter)) in found.explained:
                    fits = usable and key in wanted and key not in found.unexplained
                    role = _role(piece, parameter) if fits and not parameter.is_complex() else None
                    roles[key] = role if roles.get(key, role) == role else None

    bindings = []
    calls: dict[str, int] = {}
    for record in found.records:
        for piece in record.pieces:
            count = calls[record.name] = calls.get(record.name, 0) + 1
            parameters = parameters_of(piece)
            dropped: dict[str, Any] = {
                "weight" if p is piece.weight else "bias": None
                for p in parameters
                if roles.get(id(p)) is None or (record, id(p)) not in found.explained
            }
            if len(dropped) < len(parameters):
                piece = dataclasses.replace(piece, **dropped) if dropped else piece
                bindings.append(Binding(record, piece, binding_key(record, count, batch)))
    return bindings


def binding_key(record: Record, count: int, batch: int) -> str:
    """Name the `count`-th piece of a layer, for finding its layout again in later passes."""
    return f"{record.name}#{count}:{_pattern(record, batch)}"


def _role(piece: Piece, parameter: Tensor) -> object:
    """Uses of a parameter can share a block only if their roles are equal."""
    if isinstance(piece, ScaleShift):
        return "elementwise"
    if parameter is not piece.weight:
        return "bias"
    return piece.groups if isinstance(piece, Affine) else 1


def _pattern(record: Record, batch: int) -> str:
    """Which output dimensions could hold the batch."""
    if batch == 1:
        return "single"
    return ",".join([_multiples(output.shape, batch) for output in record.differentiable])


@functools.lru_cache(maxsize=1024)
def _multiples(shape: torch.Size, batch: int) -> str:
    return "".join("-" if size % batch else "B" if size == batch else "m" for size in shape)


def make_use(binding: Binding, gradients: Gradients, layout: Layout | None = None) -> Use:
    """Apply the layer's rule to one backward pass. The result has at least single precision."""
    piece = binding.piece
    x, grad = piece.operands(binding.record.as_call(gradients))
    _check_shapes(binding, x, grad)
    dtype = torch.promote_types(parameters_of(piece)[0].dtype, torch.float32)
    if isinstance(piece, Lookup):
        x = x.long()
        if piece.padding_idx is not None:
            grad = grad.masked_fill((x == piece.padding_idx)[..., None], 0)
    elif x.dtype != dtype or x.layout != torch.strided:
        x = x.to_dense().to(dtype)
    if grad.dim() == 1:
        x, grad = x[None], grad[None]
    return Use(piece, x, grad if grad.dtype == dtype else grad.to(dtype), layout)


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


def by_example(tensor: Tensor, layout: Layout, batch: int) -> Tensor:
    """View (*rows, *features) as (batch, *positions, *features)."""
    positions = tensor.shape[layout.dim] // batch
    sizes = (positions, batch) if layout.fastest else (batch, positions)
    return tensor.unflatten(layout.dim, sizes).movedim(layout.dim + layout.fastest, 0)  # type: ignore[no-any-return]


def part_of(use: Use, parameter: Tensor, batch: int) -> Tensor | Outer:
    """Return what a use adds to a parameter's gradients. Without a layout, `batch` must be 1."""
    piece, outputs, layout = use.piece, use.grad.shape[-1], use.layout or WHOLE
    positions = math.prod(use.rows) // batch
    grad = by_example(use.grad, layout, batch).reshape(batch, positions, outputs)
    if parameter is not piece.weight:
        return grad[:, 0] if positions == 1 else grad.sum(1)
    inputs = math.prod(use.input.shape[len(use.rows) :])
    x = by_example(use.input, layout, batch).reshape(batch, positions, inputs)
    if isinstance(piece, Lookup):
        return Outer(x.mT, grad[:, None], len(parameter))
    if isinstance(piece, ScaleShift):
        return (x * grad).sum(1)
    grad, x = (t.unflatten(2, (piece.groups, -1)).transpose(1, 2) for t in (grad, x))
    left, right = (x, grad) if piece.transposed else (grad, x)
    return Outer(left, right, left.shape[3])


def example_gradients(use: Use, parameter: Tensor, batch: int) -> Tensor:
    """Return `part_of` as a tensor (batch, *shape)."""
    return shaped(dense(combined([part_of(use, parameter, batch)])), parameter)


WHOLE = Layout(0, False, True)  # with a batch of 1: all rows together
