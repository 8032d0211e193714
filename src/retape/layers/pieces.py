"""The kinds of operation that a layer rule can say a parameter takes part in.

`operands(call)` returns an input and a gradient that share their leading dimensions, the "rows":
the batch and every position that shares the weights, in any order. The last dimension of the
gradient, and all remaining dimensions of the input, are features.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from retape.layers.call import LayerCall

Operands = Callable[[LayerCall], tuple[Tensor, Tensor]]


def _as_called(call: LayerCall) -> tuple[Tensor, Tensor]:
    return call.input, call.grad_output


@dataclass(frozen=True, eq=False)
class Affine:
    """In each row, `output = weight @ input + bias`.

    `weight` is read as a matrix (outputs, everything else), or as (inputs, outputs) if
    `transposed`. With `groups`, inputs and outputs are split evenly, as in a grouped convolution.

    Args:
        weight: the matrix, or None.
        bias: one entry for each output, or None.
        operands: maps a `LayerCall` to the input and the gradient. By default, the call's own.
        groups: the number of independent parts. More than 1 excludes `transposed`.
        transposed: whether the weight is stored as (inputs, outputs).

    Examples:
        >>> layer = nn.Linear(3, 2)
        >>> piece = Affine(layer.weight, layer.bias)
    """

    weight: Tensor | None
    bias: Tensor | None = None
    operands: Operands = _as_called
    _: KW_ONLY
    groups: int = 1
    transposed: bool = False


@dataclass(frozen=True, eq=False)
class Lookup:
    """In each row, `output = weight[input]`: the input is one integer.

    The entry at `padding_idx` gets no gradient, and the optimizer leaves it as it is.

    Args:
        weight: the table, (entries, features).
        operands: maps a `LayerCall` to the indices and the gradient. By default, the call's own.
        padding_idx: the entry that gets no gradient, or None.

    Examples:
        >>> piece = Lookup(nn.Embedding(10, 4).weight)
    """

    weight: Tensor | None
    operands: Operands = _as_called
    _: KW_ONLY
    padding_idx: int | None = None


@dataclass(frozen=True, eq=False)
class ScaleShift:
    """In each row, `output = weight * input + bias`, feature by feature.

    Args:
        weight: one factor for each feature, or None.
        bias: one term for each feature, or None.
        operands: maps a `LayerCall` to the input and the gradient. By default, the call's own.

    Examples:
        >>> piece = ScaleShift(nn.Parameter(torch.ones(4)))
    """

    weight: Tensor | None
    bias: Tensor | None = None
    operands: Operands = _as_called


@dataclass(frozen=True, eq=False)
class FunctionalLinear:
    """The layer passes these parameters, or ranges of their rows, to `F.linear`.

    Capture watches for those calls, so the operands need not be visible from outside the layer.

    Args:
        parameters: the weights and biases to watch for. None is ignored.

    Examples:
        >>> layer = nn.Linear(3, 2)
        >>> piece = FunctionalLinear((layer.weight, layer.bias))
    """

    parameters: tuple[Tensor | None, ...]


Piece = Affine | Lookup | ScaleShift


def parameters_of(piece: Piece) -> list[Tensor]:
    """Return the weight and the bias, where present."""
    found = [] if piece.weight is None else [piece.weight]
    return found if isinstance(piece, Lookup) or piece.bias is None else [*found, piece.bias]
