"""Refuse tensors that need a gradient but reach a forward by some way other than its arguments.

The forward runs with autograd on and its arguments detached. So an output has history only if
such a tensor took part, whether it came from a closure, a global or an attribute. A forward that
turns autograd off leaves no history; if it can reach such a tensor, its operations are watched.
"""

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from retape._core.errors import RetapeError
from retape._torch import edges
from retape._torch.tracing import leave_compiler
from retape.custom.outside import Place, StateFinder
from retape.custom.trace import operands


def leaves_behind(outputs: Sequence[Tensor], own: Collection[int]) -> list["weakref.ref[Tensor]"]:
    """Return the leaves in the history of `outputs`, other than those whose id is in `own`.

    The references are weak, because a leaf that dies with that history, as the variable of an inner
    optimization does, cannot be waiting for a gradient.
    """
    starts = [get_gradient_edge(output).node for output in outputs if output.requires_grad]
    return [weakref.ref(leaf) for leaf in edges.leaves(edges.walk(starts)) if id(leaf) not in own]


def describe_leaf(leaf: Tensor, finder: StateFinder) -> str:
    """Name a tensor from outside, if the function's code does."""
    paths = [path for path, place in finder.find({}).items() if place.value is leaf]
    return f"`{paths[0]}`" if paths else f"a tensor of shape {tuple(leaf.shape)}"


def closure_error(name: str, culprit: str = "a tensor") -> RetapeError:
    """Return the error for a forward that used a tensor from outside."""
    return RetapeError(
        f"The output of {name} depends on {culprit}, which needs a gradient but is not "
        "among its arguments, so no rule could give it one. It is closed over, global, or inside "
        "an object that is not a plain list, tuple or dict, a dataclass or a module. Pass it as an "
        "argument (a module itself, not a lambda or a method), or .detach() it if it is a constant."
    )


def trainable(places: dict[str, Place], inputs: Sequence[Tensor] = ()) -> dict[int, str]:
    """Return the path, by id, of each tensor that needs a gradient and is not among `inputs`."""
    passed = {id(tensor) for tensor in inputs}
    return {
        id(place.value): path
        for path, place in reversed(places.items())
        if isinstance(place.value, Tensor) and place.value.requires_grad
        if id(place.value) not in passed
    }


def reaches_trainable(finder: StateFinder) -> bool:
    return bool(trainable(finder.find({})))


class UsesUnderNoGrad(TorchFunctionMode):
    """Finds out which of the `suspects`, from `trainable`, are computed with under `no_grad`."""

    def __init__(self, suspects: dict[int, str]) -> None:
        super().__init__()
        self.suspects = suspects
        self.found: dict[str, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in operands(func, args, kwargs) if _computes_untracked(func, result) else ():
            if not torch.compiler.is_dynamo_compiling():
                if id(tensor) in self.suspects:
                    self.found[self.suspects[id(tensor)]] = tensor
            elif (
                tensor.requires_grad
            ):  # the compiler cannot search for suspects, but eager code can
                leave_compiler("A forward uses a tensor that needs a gradient under no_grad.")
        return result


def _computes_untracked(func: Any, result: Any) -> bool:
    """Return whether an operation used the values of its operands, under `no_grad`."""
    if torch.is_grad_enabled() or not isinstance(result, (Tensor, tuple, float)):
        return False
    if getattr(func, "__name__", "") == "__get__":
        return func.__self__.__name__ in ("T", "mT", "H", "mH", "real", "imag")
    return func not in (Tensor.detach, torch.detach)
