"""What a layer rule works with: a call, and the kinds of operation that a parameter can be in.

`operands(call)` returns an input and a gradient that share their leading dimensions, the "rows":
the batch and every position that shares the weights, in any order. The last dimension of the
gradient, and all remaining dimensions of the input, are features.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from retape._core.errors import RetapeError
from retape._core.pytree import tensors


@dataclass(frozen=True, eq=False)
class LayerCall:
    """The arguments of one call, and a loss's gradient with respect to what it returned.

    Tensors in `args` and `kwargs` are detached copies, taken just before the call. `grad_output`
    has the structure of the output: zeros where the loss does not depend on a tensor, and None in
    place of anything that does not require a gradient, such as a frozen layer's output on plain
    data. If an output has a hook, its gradient is what the hook returns.

    Attributes:
        args: the positional arguments, as `forward` got them, after any forward hooks.
        kwargs: the keyword arguments.
        grad_output: the gradient of the loss with respect to what `forward` returned.

    Examples:
        >>> layer = nn.Linear(3, 2)
        >>> with retape.capture_layers(layer) as layers:
        ...     loss = layer(torch.randn(8, 3)).sum()
        >>> (call,) = layers.grad(loss)[""]
        >>> (call.grad_output.T @ call.input).shape  # the weight's gradient
        torch.Size([2, 3])
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad_output: Any

    @property
    def input(self) -> Tensor:
        """The first tensor among the arguments, whether passed by position or by keyword."""
        if self.args and isinstance(self.args[0], Tensor):
            return self.args[0]
        for tensor in tensors((self.args, self.kwargs)):
            return tensor
        raise RetapeError("This call was given no tensor, so it has no .input. Read .args instead.")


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


class ColumnLookup(Lookup):
    """A lookup in a table that is stored as (features, entries), as LoRA's embeddings are."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Routed(Affine):
    """In each row, `output = weight[expert] @ input`. `experts` has an integer for each row."""

    experts: Tensor


Piece = Affine | Lookup | ScaleShift


def parameters_of(piece: Piece) -> list[Tensor]:
    """Return the weight and the bias, where present."""
    found = [] if piece.weight is None else [piece.weight]
    return found if isinstance(piece, Lookup) or piece.bias is None else [*found, piece.bias]
