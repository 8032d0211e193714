"""The record of one call of a custom function.

All the tensors of a call are numbered in one pool: first the inputs, then the outputs, and last the
extras, which are what else the forward made and a rule asks for. Once the forward has run, a call
holds no tensor, and `again` gives a twin that can run it once more and records nothing.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from retape.custom import ambient
from retape.custom.signature import Forward, Rule
from retape.custom.skeleton import ATOMS, Opaque, Skeleton, Taker, fill, paths
from retape.custom.watch import Watch


class Call:
    """The arguments of a call. `forward.run` fills in the rest, and the rules only read it."""

    output: Skeleton
    outputs = range(0)
    shapes: list[torch.Size]  # of the inputs
    kept: Mapping[str, Skeleton] = {}  # what the rules ask for
    saved: list[int]  # the tensors in `kept`

    # Defaults for what most calls never set.
    has_run = is_rerun = keeps_objects = False
    is_flat = True  # every argument is a tensor or an atom
    objects: Sequence[Opaque] = ()  # in the arguments
    kinds: tuple[type, ...] = ()  # of the modules in the arguments
    precision: ambient.Settings | None = None
    edited: Sequence[int] = ()  # the inputs that the forward wrote to
    optional: Sequence[int] = ()  # the inputs that the rule may leave out
    successors: Mapping[int, int] | None = None  # saved in the place of some inputs: see Snapshot
    derived: Sequence[int] = ()  # the extras that may depend on the inputs
    # Names something else that the forward made, that a rule can read, and that has no history:
    numbers: str = ""  # a Python float or a NumPy array
    hidden: str = ""  # a tensor in outside state, or an object that may hold one
    unsaved: Any = ()  # of each input that is not saved: its index, a weak reference, its version
    watch: Watch | None = None
    aux: Any = None

    def __init__(
        self, forward: Forward, backward: Rule | None, jvp: Rule | None, values: Any, moving: bool
    ) -> None:
        """With `moving`, a transform may differentiate a tensor whatever its `requires_grad`."""
        self.forward = forward
        self.backward = backward
        self.jvp = jvp
        self.transformed = moving
        self.recording = torch.is_grad_enabled()
        self.values = values
        self.inputs: list[Tensor] = []
        self.arguments: list[Skeleton] = []
        for value in values:
            if type(value) in ATOMS:
                self.arguments.append((value,))
            elif isinstance(value, Tensor):
                self.arguments.append(len(self.inputs))
                self.inputs.append(value)
            else:
                self._take_apart(values)
                break
        if ambient.autocast_enabled():
            self.precision = ambient.autocast_settings()

    def _take_apart(self, values: Any) -> None:
        taker = Taker([])
        taker.owner = values[0] if self.forward.owner else None
        self.arguments = [taker.take(value) for value in values]
        self.is_flat, self.inputs, self.optional = False, taker.pool, taker.optional
        self.objects, self.kinds = taker.objects, tuple(taker.kinds)

    def again(self) -> "Call":
        """Return a twin whose forward and rules leave no trace on the arguments."""
        twin = copy.copy(self)
        twin.is_rerun, twin.watch, twin.derived = True, None, ()
        return twin

    def finish(self, outputs: Sequence[Tensor]) -> Any:
        """Return what the caller gets, given the output tensors with their history."""
        if type(self.output) is int:
            result = outputs[0]
        else:
            result = fill(self.output, dict(zip(self.outputs, outputs, strict=True)), {})
        if not self.forward.has_aux:
            return result
        aux, self.aux = self.aux, None
        return result, aux

    def named_arguments(self) -> dict[str, Skeleton]:
        return dict(zip(self.forward.names, self.arguments, strict=True))

    def path(self, index: int) -> str:
        """Return the name of a tensor in the pool, as a rule would spell it."""
        for name, skeleton in [*self.named_arguments().items(), *self.kept.items()]:
            for path, found in paths(skeleton, name):
                if found == index:
                    spread = name in (self.forward.owner, self.forward.keywords)
                    return path[len(name) + 1 :] if spread else path
        return "a buffer"  # one that the forward changed, and so the rule may not use
