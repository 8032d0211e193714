"""Catch tensors that need a gradient but reach a forward by some way other than its arguments.

The forward runs with autograd on and its arguments detached. So an output has history only if
such a tensor took part, whether it came from a closure, a global or an attribute.
"""

import inspect
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from retape._core.errors import RetapeError
from retape._torch import edges
from retape.custom.call import Call
from retape.custom.signature import Forward


def refuse_closed_over(
    call: Call, inputs: Sequence[torch.Tensor], pool: list[torch.Tensor]
) -> None:
    """Detach what the forward made, and raise if a tensor from outside was behind the outputs.

    A leaf that dies with the forward's history, as the variable of an inner optimization does,
    cannot be waiting for a gradient.
    """
    own = {id(alias) for alias, tensor in zip(pool, inputs, strict=False) if alias is not tensor}
    suspects = _leaves_behind(pool[call.first_output :], own)
    pool[len(inputs) :] = [tensor.detach() for tensor in pool[len(inputs) :]]
    for suspect in suspects:
        if (leaf := suspect()) is not None:
            passed = [index for index, tensor in enumerate(inputs) if tensor is leaf]
            raise closure_error(call.forward, leaf, call.path(passed[0]) if passed else None)


def _leaves_behind(
    outputs: list[torch.Tensor], excused: set[int]
) -> list["weakref.ref[torch.Tensor]"]:
    starts = [get_gradient_edge(output).node for output in outputs if output.requires_grad]
    leaves = [node.variable for node in edges.walk(starts) if edges.is_accumulator(node)]
    return [weakref.ref(leaf) for leaf in leaves if id(leaf) not in excused]


def closure_error(
    forward: Forward, leaf: torch.Tensor | None, argument: str | None = None
) -> RetapeError:
    """Return the error for a forward that used `leaf` from outside, though it may be `argument`."""
    culprit = "a tensor"
    if leaf is not None:
        culprit = _name_of(leaf, forward.fn) or f"a tensor of shape {tuple(leaf.shape)}"
    if argument is not None:
        return RetapeError(
            f"The output of {forward.name} depends on {culprit}, which is passed as `{argument}` "
            "but was reached by another way, which no rule could know of: a closure, or a compiled "
            "or scripted module. Use the argument itself, and pass modules uncompiled."
        )
    return RetapeError(
        f"The output of {forward.name} depends on {culprit}, which needs a gradient but is not "
        "among its arguments, so no rule could give it one. It is closed over, global, or inside "
        "an object that is not a plain list, tuple or dict, a dataclass or a module. Pass it as an "
        "argument, or .detach() it if it is meant as a constant."
    )


def _name_of(leaf: torch.Tensor, fn: Any) -> str | None:
    try:
        variables = inspect.getclosurevars(fn)
    except (TypeError, ValueError):
        return None
    for name, value in {**variables.globals, **variables.nonlocals}.items():
        if value is leaf:
            return f"`{name}`"
        if isinstance(value, torch.nn.Module):
            for path, parameter in value.named_parameters(prefix=name):
                if parameter is leaf:
                    return f"`{path}`"
    return None
