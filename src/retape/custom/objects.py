"""Options that are kept in plain objects or in callables, and may change before backward."""

import copy
import enum
import functools
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from retape._core import pytree
from retape._core.errors import RetapeError
from retape._torch.custom_function import version
from retape.custom.outside import Reader, Stamp
from retape.custom.skeleton import ATOMS, Made, Node

# An object may refer to anything, a data set included, so the search is bounded.
_DEPTH = 4
_WIDTH = 64


class Remembered(Node):
    """The skeleton of a plain object, such as a configuration, or of a callable."""

    def __init__(self, value: Any) -> None:
        self.children, self.recall = {}, remember(value)
        self.plain = not isinstance(value, types.FunctionType)

    def fill(self, pool: Any, made: Made) -> Any:
        return self.recall()


def remember(value: Any, depth: int = _DEPTH) -> Callable[[], Any]:
    """Return a function that gives `value` as it is now: itself if unchanged, or else a copy."""
    if isinstance(value, torch.Tensor):
        stamp = version(value)
        reason = (
            f"A rule used a tensor of shape {tuple(value.shape)} that is an attribute of one of "
            "its options, and was changed in place after the forward. Stash a clone of it."
        )
        return lambda: value if version(value) == stamp else Withheld(reason)
    if isinstance(value, types.FunctionType):
        return _remember_function(value)
    parts = _parts(value) if depth else None
    if parts is None or (depth < _DEPTH and len(parts[0]) > _WIDTH):
        return lambda: value
    children, context, rebuild = parts
    memories = [remember(child, depth - 1) for child in children]

    def recall() -> Any:
        then, now = [memory() for memory in memories], _parts(value)
        unchanged = now and len(now[0]) == len(then) and now[1] == context
        if now and unchanged and all(a is b for a, b in zip(then, now[0], strict=True)):
            return value
        return rebuild(then, context)

    return recall


def _remember_function(fn: types.FunctionType) -> Callable[[], Any]:
    stamp = Stamp(Reader(fn))

    def guarded(*args: Any, **kwargs: Any) -> Any:
        return stamp.guard(f"A rule used {fn.__qualname__}, which reads", {}, fn, *args, **kwargs)

    return lambda: functools.wraps(fn)(guarded) if stamp.changed({}) else fn


def _parts(value: Any) -> tuple[list[Any], Any, Any] | None:
    if type(value) in ATOMS or isinstance(value, type | types.ModuleType | enum.Enum):
        return None
    if isinstance(value, types.MethodType):
        return [value.__self__], value.__func__, lambda owner, fn: types.MethodType(fn, owner[0])
    if callable(value) and _is_machinery(value):
        return None
    if (parts := pytree.split(value)) is not None:
        return list(parts[0]), parts[1], parts[2]
    if not has_attributes(value):
        return None
    shared = {name: item for kind in type(value).__mro__[::-1] for name, item in vars(kind).items()}
    shared = {name: item for name, item in shared.items() if not name.startswith("__")}
    slots = [name for name, item in shared.items() if isinstance(item, types.MemberDescriptorType)]
    slots = slots if hasattr(type(value), "__slots__") else []
    state = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    if hasattr(value, "__dict__"):  # a copy gets its class's options as attributes of its own
        state |= {name: item for name, item in shared.items() if type(item) in ATOMS} | vars(value)

    def rebuild(children: list[Any], names: list[str]) -> Any:
        restored = copy.copy(value)
        if restored is not value:  # a singleton, such as a logger, is its own copy
            getattr(restored, "__dict__", {}).clear()
            for name, child in zip(names, children, strict=True):
                if name in slots:
                    object.__setattr__(restored, name, child)
                else:
                    vars(restored)[name] = child
        return restored

    return list(state.values()), list(state), rebuild


def has_attributes(value: Any) -> bool:
    """Return whether `value` is of a kind whose attributes can be assigned."""
    return hasattr(value, "__dict__") or bool(getattr(type(value), "__slots__", ()))


def _is_machinery(value: Any) -> bool:
    """The attributes of a module, an operator or a custom function are no plain options."""
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, torch.nn.Module) or package in ("retape", "torch")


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
