"""The hooks that a parameter's gradient passes on its way into `.grad`.

Those of the tensor come first, and then the pre-hooks of the node that accumulates, which
`autograd.grad` never runs. Later hooks act on `.grad` itself, as DDP and an optimizer in backward
do, and a read must not set them off.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from retape._torch.module_calls import add_own_hook, has_gradient_hooks, run_gradient_hooks

Hook = Callable[[Tensor], Tensor]


def hooks_of(parameter: Tensor, accumulator: Node | None, on_tensor: bool = True) -> Hook | None:
    """Return all of these hooks as one function, if there are any. The tensor's are optional."""
    prehooks = [] if accumulator is None else _prehooks(accumulator)
    first = on_tensor and has_gradient_hooks(parameter)
    return functools.partial(_run, parameter, first, prehooks) if first or prehooks else None


def _prehooks(node: Node) -> list[Any]:
    """Only a new hook's handle leads to their table."""
    with add_own_hook(node.register_prehook, lambda gradients: None) as handle:
        return [hook for key, hook in handle.hooks_dict_ref().items() if key != handle.id]


def _run(parameter: Tensor, first: bool, prehooks: list[Any], gradient: Tensor) -> Tensor:
    gradients = (run_gradient_hooks(parameter, gradient) if first else gradient,)
    for hook in prehooks:
        gradients = hook(gradients) or gradients
    return torch.zeros_like(gradient) if gradients[0] is None else gradients[0]
