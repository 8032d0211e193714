"""What a rule sees of containers, modules and other objects: their state as the forward left it."""

import copy
import types
from typing import Any

import torch
from torch import nn

from retape._torch import module_state
from retape._torch.custom_function import version
from retape._torch.module_state import ATTRIBUTES, BUFFERS, PARAMETERS
from retape.custom.objects import has_attributes, remember
from retape.custom.skeleton import ModuleSkeleton, Node, Skeleton, StandIn, Taker
from retape.custom.withheld import Withheld

# On a CustomModule, the names of the attributes that its forward has created.
INTERMEDIATES = "_retape_intermediates"
# Buffers up to this size are copied, so that updating a statistic never invalidates a graph.
_COPIED_ELEMENTS = 4096


class Snapshot(Taker):
    """Takes values apart after the forward, into a pool that starts with the forward's inputs."""

    def __init__(
        self,
        pool: list[torch.Tensor],
        inputs: list[torch.Tensor],
        edited: list[int],
        stand_ins: dict[Any, StandIn],
    ) -> None:
        super().__init__(pool)
        self.originals = inputs
        self.edited = edited
        self.inputs = {pool[index]: index for index in range(len(inputs))}
        self.stand_ins = {stand_in.module: stand_in for stand_in in stand_ins.values()}
        self.in_module = False
        self.taken: dict[int, None] = {}  # the indices that the skeletons refer to, in order

    def take(self, value: Any) -> Skeleton:
        if self.in_module and isinstance(value, nn.Module):
            return (value,)  # hidden in a list so as not to be a submodule: often the parent
        return super().take(value)

    def tensor(self, tensor: torch.Tensor) -> int:
        index = self.inputs[tensor] if tensor in self.inputs else super().tensor(tensor)
        self.taken[index] = None
        return index

    def module_tensor(self, tensor: torch.Tensor, kind: int) -> int:
        if kind == PARAMETERS or tensor not in self.inputs:
            return self.tensor(tensor)
        index = self.inputs[tensor]
        constant = tensor is self.originals[index]
        # A compiled rule saves only what it reads, so it needs no such precaution.
        small = not torch.compiler.is_dynamo_compiling() and tensor.numel() <= _COPIED_ELEMENTS
        if index in self.edited or (constant and small):
            self.state.add(len(self.pool))
            return self.tensor(tensor.clone())
        return self.tensor(tensor)

    def attribute(self, module: nn.Module, name: str, value: Any) -> Skeleton:
        stand_in = self.stand_ins.get(module)
        if stand_in and stand_in.edited(name, value) and len(value) != len(stand_in.contents[name]):
            return (copy.copy(value),)  # a log, which could be long
        if stand_in and isinstance(value, types.MethodType) and value.__self__ is module:
            return (types.MethodType(value.__func__, stand_in.real),)
        self.in_module = True
        skeleton = self.take(value)
        self.in_module = False
        return skeleton

    def opaque(self, value: Any) -> Skeleton:
        if torch.compiler.is_dynamo_compiling():  # the rule is traced at once
            return (value,)
        if isinstance(value, (set, bytearray)) or type(value).__name__ == "ndarray":
            return (value.copy(),)
        return Remembered(value) if has_attributes(value) else (value,)

    def module(self, module: nn.Module, seen: dict[Any, Skeleton]) -> Skeleton:
        stand_in = self.stand_ins.get(module)
        if stand_in is None or module in seen:
            return super().module(module, seen)
        ambiguous = self._ambiguous(stand_in) if INTERMEDIATES in module.__dict__ else []
        skeleton = super().module(module, seen)
        assert isinstance(skeleton, ModuleSkeleton)
        skeleton.real, skeleton.ambiguous = stand_in.real, ambiguous
        for name in getattr(type(module), "_class_options", ()):
            if name not in skeleton.children:
                skeleton.kinds[name], skeleton.children[name] = ATTRIBUTES, (getattr(module, name),)
        return skeleton

    def _ambiguous(self, stand_in: StandIn) -> list[str]:
        """Return the attributes that had one value before the forward, and another after it.

        Only the author knows which of the two the forward computed with.
        """
        created = stand_in.module.__dict__[INTERMEDIATES]
        stores = module_state.stores(stand_in.module)
        ambiguous = []
        for kind in (BUFFERS, ATTRIBUTES):
            for name, value in stores[kind].items():
                if name in created or name == INTERMEDIATES:
                    continue
                if stand_in.assigned(kind, name, value):
                    changed = True
                elif isinstance(value, torch.Tensor):
                    changed = self.inputs[value] in self.edited
                else:
                    changed = stand_in.edited(name, value)
                if changed and _had_value(stand_in, kind, name):
                    ambiguous.append(name)
        return ambiguous


def note_intermediates(stand_in: StandIn) -> None:
    """Remember what a CustomModule's forward created, so that its next call may replace it."""
    state = stand_in.module.__dict__
    if INTERMEDIATES in state:
        stores = module_state.stores(stand_in.module)
        created = [
            name
            for kind in (BUFFERS, ATTRIBUTES)
            for name, value in stores[kind].items()
            if value is not None
            and name not in state[INTERMEDIATES]
            and not _had_value(stand_in, kind, name)
        ]
        if created:
            state[INTERMEDIATES] = (*state[INTERMEDIATES], *created)


def _had_value(stand_in: StandIn, kind: int, name: str) -> bool:
    if name in stand_in.given[kind]:
        return stand_in.given[kind][name] is not None
    return getattr(type(stand_in.real), name, None) is not None


def withhold_ambiguous(stand_ins: dict[Any, StandIn]) -> None:
    """Make a rule fail if it uses an attribute that the forward changed."""
    for skeleton, stand_in in stand_ins.items():
        for name in skeleton.ambiguous:
            reason = (
                f"A rule of {type(stand_in.real).__name__} used self.{name}, which the forward "
                "changed, so it could mean the old value or the new. Pass the right one with "
                f"retape.stash({name}=...), or, for an intermediate, initialise it to None."
            )
            stand_in.give(skeleton.kinds[name], name, Withheld(reason))


class Records:
    """Passes on what a CustomModule's rule writes into its copies of buffers, lists and dicts."""

    def __init__(self, stand_in: StandIn) -> None:
        self.stand_in = stand_in
        self.stamps = [
            (kind, name, value, version(value))
            for kind in (BUFFERS, ATTRIBUTES)
            for name, value in stand_in.given[kind].items()
            if isinstance(value, torch.Tensor)
        ]

    def write_back(self) -> None:
        stand_in = self.stand_in
        for kind, name, value, stamp in self.stamps:
            real = module_state.store(stand_in.real, kind).get(name)
            written = version(value) != stamp and real is not value
            if written and isinstance(real, torch.Tensor) and real.shape == value.shape:
                real.detach().copy_(value.detach())
        for name, before in stand_in.contents.items():
            value, real = stand_in.given[ATTRIBUTES][name], vars(stand_in.real).get(name)
            if isinstance(value, list) and isinstance(real, list) and real is not value:
                real += value[len(before) :]
            elif isinstance(value, dict) and isinstance(real, dict):
                real.update({k: v for k, v in value.items() if before.get(k, self) is not v})


class Remembered(Node):
    """A plain object, such as a configuration, or a callable."""

    def __init__(self, value: Any) -> None:
        self.children = {}
        self.recall = remember(value)

    def fill(self, pool: Any, stand_ins: dict[Any, StandIn]) -> Any:
        return self.recall()
