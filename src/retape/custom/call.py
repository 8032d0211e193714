"""The record of one call of a custom function.

All the tensors of a call are numbered in one pool: first the inputs, then the outputs, and last
whatever else the forward made and a rule asks for. After the forward, a call holds no tensor.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from retape._torch.custom_function import forward_mode_active, transforms_active
from retape.custom import ambient
from retape.custom.signature import Forward, Rule
from retape.custom.skeleton import IMMUTABLE, Flattener, Opaque, Skeleton, paths, unflatten
from retape.custom.watch import Watch


class Call:
    """The arguments of a call. `forward.run` fills in the rest, and the rules only read it."""

    objects: Sequence[Opaque] = ()  # in the arguments
    classes: tuple[type, ...] = ()  # of the modules in the arguments
    optional: Sequence[int] = ()  # the inputs whose gradient the rule may leave out
    shapes: list[torch.Size]  # of the inputs
    output: Skeleton
    outputs: range  # the indices of the tensors in `output`
    aux: Any = None
    kept: dict[str, Skeleton]  # what the rules ask for, by name
    saved: list[int]  # the indices of the tensors in `kept`
    edited: Sequence[int] = ()  # the inputs that the forward wrote to
    watch: Watch | None = None
    has_run = False
    is_rerun = False

    # The rest serves higher derivatives.
    derived: Sequence[int] = ()  # the saved tensors that the forward computed
    successors: Mapping[int, int] | None = None  # saved in the place of some inputs: see Snapshot
    # These two describe a value that the forward made, that a rule can read, and that is not saved.
    loose_number = ""  # a Python float or a NumPy array
    loose_tensor = ""  # a tensor in outside state, or an object that may hold one

    def __init__(self, forward: Forward, backward: Rule | None, jvp: Rule | None, values: Any):
        self.forward = forward
        self.backward = backward
        self.jvp = jvp
        self.transformed = transforms_active() or forward_mode_active()
        self.grad_enabled = torch.is_grad_enabled()
        self.autocast = ambient.autocast_settings()
        self.values = values
        self.inputs: list[Tensor] = []
        self.arguments: dict[str, Skeleton] = {}
        flattener = None  # most calls need none, and on small tensors its cost shows
        for name, position in forward.index.items():
            value = values[position]
            if type(value) in IMMUTABLE:
                self.arguments[name] = (value,)
            elif isinstance(value, Tensor):
                self.arguments[name] = len(self.inputs)
                self.inputs.append(value)
            else:
                if flattener is None:
                    flattener = Flattener(self.inputs, values[0] if forward.owner else None)
                self.arguments[name] = flattener.flatten(value)
        if flattener is not None:
            self.objects = flattener.objects
            self.classes = flattener.classes
            self.optional = flattener.optional

    def for_rerun(self) -> "Call":
        """Return a copy whose forward and rules leave no trace on the arguments."""
        rerun = copy.copy(self)
        rerun.is_rerun = True
        rerun.watch = None
        rerun.derived = ()
        return rerun

    def result(self, outputs: Sequence[Tensor]) -> Any:
        """Return what the caller gets, given the output tensors with their history."""
        if type(self.output) is int:
            output = outputs[0]
        else:
            output = unflatten(self.output, dict(enumerate(outputs, self.outputs.start)), {})
        if not self.forward.has_aux:
            return output
        aux, self.aux = self.aux, None
        return output, aux

    def path(self, index: int) -> str:
        """Return the name of a tensor in the pool, as a rule would spell it."""
        for name, skeleton in [*self.arguments.items(), *self.kept.items()]:
            for path, found in paths(skeleton, name):
                if found == index:
                    return path[len(name) + 1 :] if name in self.forward.spread else path
        return "a buffer"  # one that the forward changed, and so the rule may not use
