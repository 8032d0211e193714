"""What a rule sees of containers and modules: their state as the forward left it."""

import types
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from retape._core.errors import RetapeError
from retape._torch import module_state
from retape._torch.module_state import ATTRIBUTES, BUFFERS
from retape.custom.skeleton import INTERMEDIATES, Made, ModuleSkeleton, Opaque, Skeleton, Taker
from retape.custom.writes import was_edited

# Buffers up to this size are copied, so that updating a statistic never invalidates a graph.
_COPIED_ELEMENTS = 4096


class Snapshot(Taker):
    """Takes values apart after the forward, into the pool of its inputs and outputs.

    A value that is one of those keeps its index, so a stashed output has the rule's derivative.
    """

    def __init__(self, pool: list[Tensor], inputs: Any, edited: Any, made: Made) -> None:
        super().__init__(pool)
        self.inputs, self.edited = inputs, edited
        self.indices = {pool[index]: index for index in reversed(range(len(pool)))}
        self.origins = {
            module: (node, given)
            for node, (module, given) in made.items()
            if type(node) is ModuleSkeleton
        }
        self.taken: dict[int, None] = {}  # the indices that the skeletons refer to, in order
        self.copies: list[int] = []  # of buffers
        self.assigned: list[tuple[str, Skeleton]] = []  # the attributes that the forward set
        self.successors: dict[int, int] = {}  # what a module now has in the place of an input

    def tensor(self, tensor: Tensor) -> int:
        index = self.indices[tensor] if tensor in self.indices else super().tensor(tensor)
        self.taken[index] = None
        return index

    def opaque(self, value: Any) -> Skeleton:
        if isinstance(value, bytearray) or type(value).__name__ == "ndarray":
            return (value if is_dynamo_compiling() else value.copy(),)
        return super().opaque(value)

    def module(self, module: nn.Module, seen: dict[Any, Any]) -> Skeleton:
        skeleton = super().module(module, seen)
        assert isinstance(skeleton, ModuleSkeleton)
        if module in self.origins:
            before, given = self.origins[module]
            assigned = module_state.changed_entries(module, given, before.machinery)
            for name in self._ambiguous(module, before, given, assigned):
                reason = (
                    f"A rule of {type(module).__name__} used self.{name}, which the forward "
                    "changed, so it could mean the old value or the new. Pass the right one with "
                    f"retape.stash({name}=...), or, for an intermediate, initialise it to None."
                )
                skeleton.stores.setdefault(name, ATTRIBUTES)
                skeleton.children[name] = (Withheld(reason),)
            skeleton.real = before.real
            parts = {**{name: (x,) for name, x in skeleton.options.items()}, **skeleton.children}
            self.assigned += [(name, parts[name]) for name in assigned if name in parts]
        return skeleton

    def entry(self, parent: ModuleSkeleton, name: str, value: Any, seen: dict[Any, Any]) -> Any:
        if value is None or parent.stores[name] not in (BUFFERS, ATTRIBUTES):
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
        if name in given and given[name] is value:
            return self.opaque(value)
        return self.take(value)

    def _buffer(self, tensor: Tensor) -> int:
        index = self.indices[tensor] if tensor in self.indices else len(self.pool)
        if index < len(self.inputs):
            # A compiled rule saves only what it reads, so it needs no such precaution.
            small = not is_dynamo_compiling() and tensor.numel() <= _COPIED_ELEMENTS
            if index in self.edited or (small and tensor is self.inputs[index]):
                self.copies.append(len(self.pool))
                return self.tensor(tensor.clone())
        return self.tensor(tensor)

    def _ambiguous(self, module: Any, before: ModuleSkeleton, given: Any, assigned: Any) -> Any:
        """Return a CustomModule's attributes that had one value before the forward, and have
        another after it. Only the author knows which of the two the forward computed with."""
        if INTERMEDIATES not in given:
            return []
        found = []
        for name, value in module_state.entries(module).items():
            child = before.children.get(name)
            if name in assigned:
                changed = not isinstance(value, (nn.Module, nn.Parameter))
            elif isinstance(value, Tensor):
                changed = self.indices.get(value) in self.edited
            else:
                is_container = isinstance(value, (list, dict))
                changed = is_container and type(child) is Opaque and was_edited(value, child.before)
            if changed and name != INTERMEDIATES and name not in module.__dict__[INTERMEDIATES]:
                found.append(name)
        return [name for name in found if given.get(name) is not None]


def note_intermediates(made: Made, assigned: dict[Any, list[str]]) -> None:
    """Remember what a CustomModule's forward created, so that its next call may replace it."""
    for node, names in assigned.items():
        module, given = made[node]
        if INTERMEDIATES in given:
            now, known = module_state.entries(module), given[INTERMEDIATES]
            new = [name for name in names if now.get(name) is not None and given.get(name) is None]
            if any(name not in known for name in new):
                module.__dict__[INTERMEDIATES] = (*known, *[n for n in new if n not in known])
                names.append(INTERMEDIATES)


class Withheld:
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
        for argument in (*args, *(kwargs or {}).values()):
            for value in argument if isinstance(argument, list | tuple) else (argument,):
                if isinstance(value, cls):
                    value.refuse()
        return NotImplemented


_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OTHER = "bool int float complex index len iter getitem contains call neg pos abs invert round"
for _name in f"{_BINARY} r{_BINARY.replace(' ', ' r')} {_OTHER} eq ne lt le gt ge".split():
    setattr(Withheld, f"__{_name}__", Withheld.refuse)
