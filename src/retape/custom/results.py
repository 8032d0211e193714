"""What a forward returns: its output and its aux."""

from typing import Any

import torch
from torch import Tensor

from retape._core import pytree
from retape._core.errors import UsageError
from retape._torch.custom_function import carries_derivative
from retape.custom.skeleton import ATOMS, Skeleton, Taker, describe


class OutputTaker(Taker):
    """Takes the output of the function `name` apart, and refuses what could hide a tensor."""

    def __init__(self, pool: list[Tensor], name: str) -> None:
        super().__init__(pool)
        self.name = name

    def opaque(self, value: Any) -> Skeleton:
        if isinstance(value, (int, float, str, torch.SymInt)):
            return (value,)
        raise UsageError(
            f"{self.name} returned {describe(value)}, and any tensor inside it would get "
            "no gradient. Return tensors in lists, tuples, dicts or dataclasses, and other "
            "objects as aux, with has_aux=True."
        )

    def module(self, module: torch.nn.Module, seen: dict[Any, Any]) -> Skeleton:
        return self.opaque(module)


def split_aux(name: str, result: Any) -> tuple[Any, Any]:
    """Return the output of a function with `has_aux`, and its aux with no history."""
    if not isinstance(result, tuple) or len(result) != 2:
        raise UsageError(
            f"{name} has has_aux=True, so it must return a pair (output, aux); "
            f"it returned {describe(result)}."
        )
    output, aux = result
    for part in aux.values() if type(aux) is dict else (aux,):
        if type(part) not in ATOMS:  # something closed over may have given it a derivative
            if any(isinstance(x, Tensor) and carries_derivative(x, True) for x in _leaves(aux)):
                return output, pytree.map_tensors(torch.detach, aux)
            break
    return output, aux


def is_number(value: Any) -> bool:
    """Return whether `value` is a float or a floating-point NumPy array."""
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    return isinstance(value, (float, complex)) or kind in ("f", "c")


def _leaves(value: Any) -> list[Any]:
    try:
        return pytree.flatten(value)[0]
    except RecursionError:  # it refers to itself, so it is no tree
        return []
