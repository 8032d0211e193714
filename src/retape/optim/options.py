"""The valid values of the optimizers' options."""

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from retape._core.errors import UsageError


def is_plain_tensor(value: object) -> bool:
    """Whether `value` is a dense tensor whose elements can be read."""
    if not isinstance(value, Tensor):
        return False
    return value.layout == torch.strided and not value.is_meta and not value.is_nested


def _number(test: Callable[[float], bool], kind: type = Real) -> Callable[[Any], bool]:
    def check(value: Any) -> bool:
        if is_plain_tensor(value) and value.shape in ((), (1,)):
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, kind):
            return False
        try:
            return math.isfinite(value) and test(value)  # type: ignore[arg-type]
        except OverflowError:
            return False

    return check


def _or_off(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: value is False or check(value)


_positive = _number(lambda x: x > 0)
_VALID: dict[str, tuple[Callable[[Any], bool], str]] = {
    "lr": (_number(lambda x: x >= 0), "a number that is not negative"),
    "damping": (_positive, "a positive number"),
    "momentum": (_or_off(_number(lambda x: 0 <= x < 1)), "in [0, 1)"),
    "weight_decay": (_or_off(_number(lambda x: x >= 0)), "a number that is not negative"),
    "decay": (_number(lambda x: 0 <= x <= 1), "in [0, 1]"),
    "norm_constraint": (lambda x: x is None or _positive(x), "a positive number or None"),
    "invert_every": (_number(lambda x: x >= 1, Integral), "a positive integer"),
    "sharing": (lambda x: isinstance(x, str) and x in ("expand", "reduce"), "'expand' or 'reduce'"),
    "max_factor_size": (_number(lambda x: x >= 0, Integral), "an integer that is not negative"),
    "eigenvalue_correction": (lambda x: isinstance(x, bool), "True or False"),
    "center": (lambda x: isinstance(x, bool), "True or False"),
}


def check_options(owner: str, names: Iterable[str], group: Mapping[str, Any]) -> None:
    """Raise for the first of the options `names` that a parameter group lacks or gets wrong."""
    for name in filter(_VALID.__contains__, names):  # torch adds some of its own
        is_valid, expected = _VALID[name]
        if name not in group or not is_valid(group[name]):
            got = f"{group[name]!r:.200}" if name in group else "nothing"
            raise UsageError(f"{owner}'s `{name}` must be {expected}; got {got}.")
