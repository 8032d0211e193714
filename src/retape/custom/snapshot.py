"""A forward and its rules work on copies of containers, and on replicas of modules.

A `Snapshot` keeps those as the forward left them, for the rules. What is assigned on a replica is
repeated on the real module. An edit of a container cannot be repeated, so it is an error.
"""

import types
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from retape._core import pytree
from retape._core.errors import RetapeError
from retape._torch import module_state
from retape._torch.custom_function import version
from retape._torch.module_state import ATTRIBUTES, BUFFERS, PARAMETERS, TABLES
from retape.custom.skeleton import (
    INTERMEDIATES,
    Container,
    Copies,
    Flattener,
    ModuleSkeleton,
    Opaque,
    Skeleton,
    walk,
)

# Buffers up to this size are copied, so that updating a statistic never invalidates a graph.
_COPIED_ELEMENTS = 4096

Assignments = dict[ModuleSkeleton, list[str]]


class Snapshot(Flattener):
    """Flattens values after the forward, into the pool of its inputs and outputs.

    A tensor that is in the pool keeps its index, so a stashed output has the rule's derivative.
    """

    def __init__(
        self, pool: Any, inputs: Any, edited: Sequence[int], copies: Copies, assigned: Assignments
    ) -> None:
        super().__init__(pool)
        self.inputs = inputs
        self.edited = edited
        self.assigned = assigned
        self.indices = {pool[index]: index for index in reversed(range(len(pool)))}
        self.origins = {  # by replica: its first skeleton and its first entries
            replica: (skeleton, entries)
            for skeleton, (replica, entries) in copies.items()
            if type(skeleton) is ModuleSkeleton
        }
        self.saved: list[int] = []  # the indices that the new skeletons refer to
        self.derived: list[int] = []  # those among them that the forward computed
        self.set_attributes: list[tuple[str, Skeleton]] = []
        self.successors: dict[int, int] = {}  # what a module now holds in the place of an input

    def tensor(self, tensor: Tensor) -> int:
        if tensor not in self.indices:
            self.indices[tensor] = super().tensor(tensor)
            self.derived.append(self.indices[tensor])
        self.saved.append(self.indices[tensor])
        return self.indices[tensor]

    def opaque(self, value: Any) -> Skeleton:
        if isinstance(value, bytearray) or type(value).__name__ == "ndarray":
            return (value if is_dynamo_compiling() else value.copy(),)
        return super().opaque(value)

    def module(self, module: nn.Module, seen: dict[Any, Any]) -> ModuleSkeleton:
        if module not in self.origins:  # the forward made it
            return super().module(module, seen)
        before, given = self.origins[module]
        assigned = self.assigned.get(before, ())
        skeleton = super().module(module, seen)
        skeleton.real = before.real
        for name in self._changed_options(module) if INTERMEDIATES in given else ():
            reason = (
                f"A rule of {type(module).__name__} used self.{name}, which the forward "
                "changed, so it could mean the old value or the new. Pass the right one with "
                f"retape.stash({name}=...), or, for an intermediate, initialise it to None."
            )
            skeleton.stores.setdefault(name, ATTRIBUTES)
            skeleton.children[name] = (Unavailable(reason),)
        for name in assigned:
            part = skeleton.children.get(name, (skeleton.state.get(name),))
            self.set_attributes.append((name, part))
        return skeleton

    def entry(self, parent: ModuleSkeleton, name: str, value: Any, seen: dict[Any, Any]) -> Any:
        if value is None or parent.stores[name] not in (BUFFERS, ATTRIBUTES):
            return super().entry(parent, name, value, seen)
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
        if name in given and given[name] is value:
            return self.opaque(value)
        return self.flatten(value)

    def _buffer(self, tensor: Tensor) -> int:
        index = self.indices[tensor] if tensor in self.indices else len(self.pool)
        if index < len(self.inputs):
            # A compiled rule saves only what it reads, so it needs no such precaution.
            is_small = not is_dynamo_compiling() and tensor.numel() <= _COPIED_ELEMENTS
            if index in self.edited or (is_small and tensor is self.inputs[index]):
                self.saved.append(super().tensor(tensor.clone()))
                return self.saved[-1]
        return self.tensor(tensor)

    def _changed_options(self, replica: Any) -> list[str]:
        """Return the entries that had one value before the forward, and have another after it.

        Only the author knows which of the two the forward computed with.
        """
        before, given = self.origins[replica]
        exempt = [INTERMEDIATES, *replica.__dict__[INTERMEDIATES]]
        found = []
        for name, value in module_state.entries(replica).items():
            child = before.children.get(name)
            if name in self.assigned.get(before, ()):
                changed = not isinstance(value, (nn.Module, nn.Parameter))
            elif type(child) is Opaque and isinstance(value, (list, dict)):
                changed = _was_edited(value, child.before)
            else:
                changed = type(child) is int and child in self.edited
            if changed and name not in exempt and given.get(name) is not None:
                found.append(name)
        return found


def assignments(copies: Copies) -> Assignments:
    """Return the names that were assigned or deleted, for each replica that has any."""
    found = {}
    for skeleton, (replica, before) in copies.items():
        if type(skeleton) is ModuleSkeleton:
            names = module_state.changed_entries(replica, before)
            if names:
                found[skeleton] = names
    return found


def note_intermediates(copies: Copies, assigned: Assignments) -> None:
    """Remember what a CustomModule's forward created, so that its next call may replace it."""
    for skeleton, names in assigned.items():
        replica, before = copies[skeleton]
        if INTERMEDIATES in before:
            now = module_state.entries(replica)
            known = before[INTERMEDIATES]
            created = [n for n in names if before.get(n) is None and now.get(n) is not None]
            new = [name for name in created if name not in known]
            if new:
                replica.__dict__[INTERMEDIATES] = (*known, *new)
                names.append(INTERMEDIATES)


def write_back(copies: Copies, assigned: Assignments) -> None:
    """Repeat `assignments` on the real modules, without history."""
    for skeleton, names in assigned.items():
        for kind in (*TABLES, ATTRIBUTES):
            source = module_state.store(copies[skeleton][0], kind)
            target = module_state.store(skeleton.real, kind)
            for name in names:
                if name in source:
                    detach = kind != PARAMETERS and isinstance(source[name], Tensor)
                    target[name] = source[name].detach() if detach else source[name]
                elif name in target:
                    target.pop(name)


def copied_buffers(copies: Copies) -> list[tuple[Tensor, Tensor, int]]:
    """Return each copy of a CustomModule's buffer, with the real one and the copy's version."""
    found = []
    for skeleton, (_, given) in copies.items():
        if type(skeleton) is ModuleSkeleton and INTERMEDIATES in given:
            for name, store in skeleton.stores.items():
                copied, real = given[name], module_state.store(skeleton.real, store).get(name)
                if store == PARAMETERS or copied is real or not isinstance(real, Tensor):
                    continue
                if isinstance(copied, Tensor) and copied.shape == real.shape:
                    found.append((copied, real, version(copied)))
    return found


def refuse_edits(author: str, named: Mapping[str, Skeleton], copies: Copies) -> None:
    """Raise if the copy of a container among `named` was edited, since nobody would see that."""
    for name, root in named.items():
        for path, part in walk(root, name) if type(root) is Container else ():
            is_copy = type(part) is Container and part in copies
            parts = pytree.split(copies[part][0]) if is_copy else None
            if parts and _was_edited(list(parts[0]), copies[part][1]):
                raise RetapeError(
                    f"{author} changed `{path}`, of which it has only a copy, so the caller would "
                    "not see the change, and a gradient could go to the wrong tensor. Edit a copy "
                    "of your own, return the value as aux, or record it on a plain object."
                )


def _was_edited(value: Any, before: Any) -> bool:
    """Return whether `value` has other contents than `before`, a copy of its lists and dicts."""
    if is_dynamo_compiling() and isinstance(value, (list, tuple, dict)):
        # Older compilers cannot trace `is` between containers, so those go by their contents.
        if isinstance(value, tuple) and isinstance(before, tuple):
            return _was_edited([*value], [*before])
    elif value is before:
        return False
    if isinstance(value, dict) and isinstance(before, dict):
        return list(value) != list(before) or _was_edited([*value.values()], [*before.values()])
    if isinstance(value, list) and isinstance(before, list) and len(value) == len(before):
        return any(_was_edited(a, b) for a, b in zip(value, before, strict=True))
    return True


class Unavailable:
    """Takes the place of a value that a rule must not use. Any use raises the reason."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RetapeError(self.reason)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in pytree.flatten((args, kwargs))[0]:
            if isinstance(value, cls):
                value.refuse()
        return NotImplemented


_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OTHER = "bool int float complex index len iter getitem contains call neg pos abs invert round"
for _name in f"{_BINARY} r{_BINARY.replace(' ', ' r')} {_OTHER} eq ne lt le gt ge".split():
    setattr(Unavailable, f"__{_name}__", Unavailable.refuse)
