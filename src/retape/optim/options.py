"""The valid values of the optimizers' options and arguments."""

import sys
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Annotated, Any, Literal

import msgspec
import torch
from msgspec import Meta
from torch import Tensor

from retape._core.errors import UsageError

Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
NotNegative = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Count = Annotated[int, Meta(ge=0, le=sys.maxsize)]

_VALID: dict[str, tuple[Any, str]] = {
    "lr": (NotNegative, "a number that is not negative"),
    "damping": (Positive, "a positive number"),
    "momentum": (Annotated[float, Meta(ge=0, lt=1)], "in [0, 1)"),
    "weight_decay": (NotNegative, "a number that is not negative"),
    "decay": (Annotated[float, Meta(ge=0, le=1)], "in [0, 1]"),
    "norm_constraint": (Positive | None, "a positive number or None"),
    "invert_every": (Annotated[int, Meta(ge=1)], "a positive integer"),
    "sharing": (Literal["expand", "reduce"], "'expand' or 'reduce'"),
    "max_factor_size": (Count, "an integer that is not negative"),
    "eigenvalue_correction": (bool, "True or False"),
    "center": (bool, "True or False"),
}
# Options are checked at every step, and msgspec prepares a struct's types only once.
_STRUCTS = {name: msgspec.defstruct(name, [(name, kind)]) for name, (kind, _) in _VALID.items()}


def check_options(owner: str, names: Iterable[str], group: Mapping[str, Any]) -> None:
    """Raise for the first of the options `names` that a parameter group lacks or gets wrong."""
    for name in filter(_VALID.__contains__, names):  # torch adds some of its own
        value = group.get(name, ...)
        is_off = value is False and name in ("momentum", "weight_decay")
        try:
            msgspec.convert({name: 0 if is_off else _builtin(value)}, _STRUCTS[name])
        except msgspec.ValidationError:
            got = f"{value!r:.200}" if name in group else "nothing"
            raise UsageError(f"{owner}'s `{name}` must be {_VALID[name][1]}; got {got}.") from None


def _builtin(value: object) -> object:
    """Return a number of NumPy's, or a tensor of one element, as Python's own."""
    if isinstance(value, Tensor) and is_plain(value) and value.shape in ((), (1,)):
        return value.item()
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return value


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` is dense, and its elements can be read."""
    return tensor.layout == torch.strided and not tensor.is_meta and not tensor.is_nested


def described(value: object) -> str:
    """Say what was given in place of a tensor."""
    if isinstance(value, Tensor) and not value.is_nested:
        return f"{value.dtype} {tuple(value.shape)}"
    return type(value).__name__


def checked_weights(weights: object, batch: int) -> Tensor:
    """Return a copy of the examples' weights, on the CPU and in double precision."""
    if weights is None:
        return torch.ones(batch, dtype=torch.float64, device="cpu")
    if not isinstance(weights, Tensor) or weights.shape != (batch,) or weights.is_complex():
        raise UsageError(
            f"`weights` must be a real tensor with one entry for each example, ({batch},); got "
            f"{described(weights)}."
        )
    if (weights < 0).any():
        raise UsageError(
            f"`weights` has a negative entry, {weights.min().item():.3g}, which would make the "
            "curvature indefinite. Pass probabilities or their ratios, not their logarithms."
        )
    return weights.detach().to("cpu", torch.float64, copy=True)
