"""Checks of arguments and context that `cut`, `Window` and `ContinuousBatch` share."""

import enum
import numbers
from typing import Any

import torch

from retape._core import pytree
from retape._core.errors import RetapeError, UsageError

_HOLDS_NO_TENSOR = (type(None), numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device)


def flatten_state(tree: Any, what: str) -> tuple[list[Any], pytree.Spec | None]:
    """Flatten `tree`, refusing objects in which a tensor could hide and keep its history."""
    leaves, spec = pytree.flatten(tree)
    for leaf in leaves:
        if not isinstance(leaf, torch.Tensor) and not isinstance(leaf, _HOLDS_NO_TENSOR):
            raise UsageError(
                f"{what} includes an object of type {type(leaf).__name__}, and retape cannot see "
                "the tensors inside it. Pass tensors, or tuples, lists, dicts or dataclasses of "
                "them."
            )
    return leaves, spec


def refuse_compilation(what: str) -> None:
    """Raise an error if torch.compile is tracing the caller."""
    if torch.compiler.is_compiling():
        # A plain `raise` would only make the compiler give up on this frame and run it eagerly.
        torch.compiler.disable(_raise_compiled)(what)


def _raise_compiled(what: str) -> None:
    raise RetapeError(
        f"{what} was called inside torch.compile. A compiled region is one autograd node, so uses "
        "inside it would bypass the cut. Compile the cell alone, and make this call outside it."
    )
