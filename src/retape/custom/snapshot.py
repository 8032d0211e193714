"""What a rule sees of containers, modules and other objects: their state as the forward left it."""

import copy
import types
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from retape._torch import module_state
from retape._torch.module_state import ATTRIBUTES, BUFFERS
from retape.custom.objects import Remembered, Withheld, has_attributes
from retape.custom.skeleton import INTERMEDIATES, Made, ModuleSkeleton, Node, Skeleton, Taker, paths
from retape.custom.writes import was_edited

# Buffers up to this size are copied, so that updating a statistic never invalidates a graph.
_COPIED_ELEMENTS = 4096


class Snapshot(Taker):
    """Takes values apart after the forward, into the pool of its inputs and outputs.

    A value that is one of those keeps its index, so a stashed output has the rule's derivative.
    """

    in_module = False

    def __init__(
        self, pool: list[Tensor], inputs: Any, edited: Any, made: Made, marks: dict[Any, Any]
    ) -> None:
        self.pool, self.inputs, self.edited, self.marks = pool, inputs, edited, marks
        self.indices = {pool[index]: index for index in reversed(range(len(pool)))}
        self.origins = {
            module: (node, given)
            for node, (module, given) in made.items()
            if type(node) is ModuleSkeleton
        }
        self.taken: dict[int, None] = {}  # the indices that the skeletons refer to, in order
        self.copies: list[int] = []  # of buffers
        self.successors: dict[int, int] = {}  # what a module now has in the place of an input

    def take(self, value: Any) -> Skeleton:
        if self.in_module and isinstance(value, nn.Module):
            return (value,)  # hidden in a list so as not to be a submodule: often the parent
        return super().take(value)

    def tensor(self, tensor: Tensor) -> int:
        index = self.indices[tensor] if tensor in self.indices else super().tensor(tensor)
        self.taken[index] = None
        return index

    def opaque(self, value: Any) -> Skeleton:
        if is_dynamo_compiling():  # the rule is traced at once
            return (value,)
        if isinstance(value, (set, bytearray)) or type(value).__name__ == "ndarray":
            return (value.copy(),)
        return Remembered(value) if has_attributes(value) else (value,)

    def module(self, module: nn.Module, seen: dict[Any, Any]) -> Skeleton:
        skeleton = super().module(module, seen)
        assert isinstance(skeleton, ModuleSkeleton)
        if module in self.origins:
            before, given = self.origins[module]
            for name in self._ambiguous(module, before, given):
                reason = (
                    f"A rule of {type(module).__name__} used self.{name}, which the forward "
                    "changed, so it could mean the old value or the new. Pass the right one with "
                    f"retape.stash({name}=...), or, for an intermediate, initialise it to None."
                )
                skeleton.stores.setdefault(name, ATTRIBUTES)
                skeleton.children[name] = (Withheld(reason),)
            skeleton.real = before.real
            freeze_class_options(skeleton)
        return skeleton

    def entry(self, parent: ModuleSkeleton, name: str, value: Any, seen: dict[Any, Any]) -> Any:
        store = parent.stores[name]
        if value is None or store not in (BUFFERS, ATTRIBUTES):
            return super().entry(parent, name, value, seen)
        # A module that the forward made has no earlier skeleton, and its own will do.
        before, given = self.origins.get(parent.real, (parent, {}))
        if isinstance(value, Tensor):
            if value not in seen:
                seen[value] = self._buffer(value)
            first = before.children.get(name)
            if type(first) is int and first != seen[value] and not self.inputs[first].requires_grad:
                self.successors[first] = seen[value]
            return seen[value]
        if isinstance(value, types.MethodType) and value.__self__ is parent.real:
            return (types.MethodType(value.__func__, before.real),)
        # Where it can, leave the forward's own skeleton fit for a second run, which must neither
        # see later changes nor add to a log.
        same = name in given and given[name] is value
        mark: Any = self.marks.get(before, {}).get(name) if same else None
        if was_edited(value, mark):
            before.children[name] = _Copied(value, mark)
            if len(value) != len(mark):
                return (copy.copy(value),)  # a log, which could be long
        self.in_module = True
        skeleton = self.take(value)
        self.in_module = False
        if same and not (was_edited(value, mark) or paths(skeleton, name)):
            before.children[name] = skeleton
        return skeleton

    def _buffer(self, tensor: Tensor) -> int:
        index = self.indices[tensor] if tensor in self.indices else len(self.pool)
        if index < len(self.inputs):
            # A compiled rule saves only what it reads, so it needs no such precaution.
            small = not is_dynamo_compiling() and tensor.numel() <= _COPIED_ELEMENTS
            if index in self.edited or (small and tensor is self.inputs[index]):
                self.copies.append(len(self.pool))
                return self.tensor(tensor.clone())
        return self.tensor(tensor)

    def _ambiguous(self, module: nn.Module, before: ModuleSkeleton, given: Any) -> list[str]:
        """Return a CustomModule's attributes that had one value before the forward, and have
        another after it. Only the author knows which of the two the forward computed with."""
        if INTERMEDIATES not in given:
            return []
        assigned, found = module_state.changed_entries(module, given, before.machinery), []
        for name, value in module_state.entries(module).items():
            if name in assigned:
                changed = not isinstance(value, (nn.Module, nn.Parameter))
            elif isinstance(value, Tensor):
                changed = self.indices[value] in self.edited
            else:
                changed = was_edited(value, self.marks.get(before, {}).get(name))
            if changed and name != INTERMEDIATES and name not in module.__dict__[INTERMEDIATES]:
                found.append(name)
        return [name for name in found if _had_value(before, given, name)]


class _Copied(Node):
    """A list or dict with the contents that it had before the forward."""

    def __init__(self, value: Any, contents: Any) -> None:
        self.children, self.value, self.contents = {}, value, contents

    def fill(self, pool: Any, made: Made) -> Any:
        value = copy.copy(self.value)
        value.clear()
        (value.extend if isinstance(value, list) else value.update)(self.contents)
        return value


def freeze_class_options(skeleton: ModuleSkeleton) -> None:
    """Give a CustomModule's stand-ins the present values of the options on its class."""
    kind, state = type(skeleton.real), skeleton.state
    for name in getattr(kind, "_class_options", ()):
        if name not in state:
            state[name] = skeleton.options[name] = getattr(kind, name)


def note_intermediates(made: Made, assigned: dict[Any, list[str]]) -> None:
    """Remember what a CustomModule's forward created, so that its next call may replace it."""
    for node, names in assigned.items():
        module, given = made[node]
        if INTERMEDIATES in given:
            now, known = module_state.entries(module), given[INTERMEDIATES]
            new = [n for n in names if now.get(n) is not None and not _had_value(node, given, n)]
            if any(name not in known for name in new):
                module.__dict__[INTERMEDIATES] = (*known, *[n for n in new if n not in known])
                names.append(INTERMEDIATES)


def _had_value(skeleton: ModuleSkeleton, given: dict[str, Any], name: str) -> bool:
    return (given[name] if name in given else getattr(type(skeleton.real), name, None)) is not None
