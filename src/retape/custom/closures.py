"""Catch tensors that need a gradient but reach a forward by some way other than its arguments.

The forward runs with autograd on and its arguments detached. So an output has history only if
such a tensor took part, whether it came from a closure, a global or an attribute. A forward that
turns autograd off leaves no history; if it can reach such a tensor, its operations are watched.
"""

import warnings
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from retape._core import pytree
from retape._core.errors import RetapeError, RetapeWarning
from retape._torch import edges
from retape._torch.tracing import call_now, leave_compiler
from retape.custom.outside import Place, Reader

if TYPE_CHECKING:
    from retape.custom.call import Call


_SHAPE_ONLY = (
    Tensor.size,
    *[getattr(torch, f"{n}_like") for n in ("empty", "zeros", "ones", "full", "rand", "randn")],
    *[getattr(Tensor, f"new_{n}") for n in ("empty", "zeros", "ones", "full", "tensor")],
)
_FIRST_ONLY = (Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as)


def operands(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Return the tensors whose values an operation reads."""
    if func in _FIRST_ONLY:
        return [args[0]]
    values = [*(args[1:] if func in _SHAPE_ONLY else args), *(kwargs or {}).values()]
    return [tensor for value in values for tensor in pytree.tensors(value)]


def refuse_closed_over(call: "Call", inputs: Sequence[Tensor], pool: list[Tensor]) -> None:
    """Detach what the forward made, and raise if a tensor from outside was behind the outputs.

    A leaf that dies with the forward's history, as the variable of an inner optimization does,
    cannot be waiting for a gradient.
    """
    own = {id(alias) for alias, tensor in zip(pool, inputs, strict=False) if alias is not tensor}
    suspects = leaves_behind([pool[index] for index in call.outputs], own)
    pool[len(inputs) :] = [tensor.detach() for tensor in pool[len(inputs) :]]
    for suspect in suspects:
        if (leaf := suspect()) is not None:
            passed = [call.path(index) for index, tensor in enumerate(inputs) if tensor is leaf]
            names = [f"`{p}`" for p, at in call.forward.reader.survey({}).items() if at[0] is leaf]
            culprit = names[0] if names else f"a tensor of shape {tuple(leaf.shape)}"
            if not passed:
                raise closure_error(call.forward.name, culprit)
            raise RetapeError(
                f"The output of {call.forward.name} depends on {culprit}, which is passed as "
                f"`{passed[0]}` but was reached by another way, which no rule could know of: a "
                "closure, or a compiled or scripted module. Use the argument itself, and pass "
                "modules uncompiled."
            )


def leaves_behind(outputs: list[Tensor], excused: set[int]) -> list["weakref.ref[Tensor]"]:
    """Return the leaves in the history of `outputs`, other than those whose id is `excused`."""
    starts = [get_gradient_edge(output).node for output in outputs if output.requires_grad]
    leaves = [node.variable for node in edges.walk(starts) if edges.is_accumulator(node)]
    return [weakref.ref(leaf) for leaf in leaves if id(leaf) not in excused]


def closure_error(name: str, culprit: str = "a tensor") -> RetapeError:
    """Return the error for a forward that used a tensor from outside."""
    return RetapeError(
        f"The output of {name} depends on {culprit}, which needs a gradient but is not "
        "among its arguments, so no rule could give it one. It is closed over, global, or inside "
        "an object that is not a plain list, tuple or dict, a dataclass or a module. Pass it as an "
        "argument (a module itself, not a lambda or a method), or .detach() it if it is a constant."
    )


class UntrackedUses(TorchFunctionMode):
    """Notes which of the trainable tensors among `places` are computed with under `no_grad`."""

    def __init__(self, places: dict[str, Place], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.suspects = {
            id(place.value): path
            for path, place in reversed(places.items())
            if isinstance(place.value, Tensor) and place.value.requires_grad
        }
        for tensor in inputs:
            self.suspects.pop(id(tensor), None)
        self.used: dict[str, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _computes(func, result):
            for tensor in operands(func, args, kwargs):
                if id(tensor) in self.suspects:
                    self.used[self.suspects[id(tensor)]] = tensor
        return result

    def report(self, name: str, rule: Reader | None, callbacks: Sequence[str]) -> None:
        """Raise for a use through one of the arguments `callbacks`, and warn of any other."""
        for path in self.used:
            error = closure_error(name, f"`{path}`")
            # A rule that calls backward() may be adding to the tensor's .grad by itself.
            if path.startswith(tuple(callbacks)) and not (rule and "backward" in rule.own):
                raise error
        for path in list(self.used)[:1]:
            _warn_of_use(name, f"`{path}`")


def _warn_of_use(name: str, culprit: str = "a tensor") -> None:
    message = f"{closure_error(name, culprit)} It was used under no_grad."
    warnings.warn(message, RetapeWarning, stacklevel=3)


def reaches_trained(reader: Reader) -> bool:
    """Return whether a function can reach, from outside, a tensor that needs a gradient."""
    return bool(UntrackedUses(reader.survey({}), ()).suspects)


class UntrackedUsesCompiled(TorchFunctionMode):
    """The compiler cannot search a callback, so it hands any doubtful call to `UntrackedUses`."""

    def __init__(self, name: str, has_callbacks: bool) -> None:
        super().__init__()
        self.name, self.has_callbacks = name, has_callbacks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _computes(func, result) and any(x.requires_grad for x in operands(func, args, kwargs)):
            if self.has_callbacks:
                leave_compiler("A callback uses a tensor that needs a gradient under no_grad.")
            call_now(_warn_of_use, self.name)
        return result


def _computes(func: Any, result: Any) -> bool:
    """Return whether an operation used the values of its operands, under `no_grad`."""
    if torch.is_grad_enabled() or not isinstance(result, (Tensor, tuple, float)):
        return False
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return func.__self__.__name__ in ("T", "mT", "H", "mH", "real", "imag")
    return func not in (Tensor.detach, torch.detach)
