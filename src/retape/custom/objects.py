"""Options that are kept in plain objects or in a closure, and may change before backward."""

import builtins
import copy
import dis
import enum
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from retape._core import pytree
from retape._torch.custom_function import version
from retape.custom.skeleton import ATOMS
from retape.custom.withheld import Withheld

# An object may refer to anything, a data set included, so the search is bounded.
_DEPTH = 4
_WIDTH = 64
_UNSET = object()


def remember(value: Any, depth: int = _DEPTH) -> Callable[[], Any]:
    """Return a function that gives `value` as it is now: itself if unchanged, or else a copy."""
    if isinstance(value, torch.Tensor):
        stamp = version(value)
        reason = (
            f"A rule used a tensor of shape {tuple(value.shape)} that is an attribute of one of "
            "its options, and was changed in place after the forward. Stash a clone of it."
        )
        return lambda: value if version(value) == stamp else Withheld(reason)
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


def _parts(value: Any) -> tuple[list[Any], Any, Any] | None:
    if type(value) in ATOMS or callable(value) or isinstance(value, types.ModuleType | enum.Enum):
        return None
    if (parts := pytree.split(value)) is not None:
        return list(parts[0]), parts[1], parts[2]
    if not hasattr(value, "__dict__"):
        return None

    def rebuild(children: list[Any], names: list[str]) -> Any:
        restored = copy.copy(value)
        if restored is not value:  # a singleton, such as a logger, is its own copy
            vars(restored).clear()
            vars(restored).update(zip(names, children, strict=True))
        return restored

    return list(vars(value).values()), list(vars(value)), rebuild


class SharedVariables:
    """The closed-over and global variables that both a forward and its rule mention.

    Python reads them when the rule runs, by which time a loop or a schedule may have moved on.
    """

    def __init__(self, forward: Any, rule: Any) -> None:
        ours, theirs = _variables(rule), _variables(forward)
        self.places = {
            name: place
            for name, place in ours.items()
            if theirs.get(name) is place and _may_be_option(_read(name, place))
        }
        if self.places:  # one that the rule assigns to is its own business, such as a counter
            for name in _names(rule.__code__, ("STORE_DEREF", "STORE_GLOBAL")):
                self.places.pop(name, None)

    def stamp(self) -> dict[str, tuple[Any, int]]:
        """Return each variable's value, and its version if it is a tensor."""
        values = {name: _read(name, place) for name, place in self.places.items()}
        return {n: (v, version(v) if isinstance(v, torch.Tensor) else 0) for n, v in values.items()}

    def changed(self, stamp: dict[str, tuple[Any, int]]) -> str | None:
        """Return the name of a variable that is no longer as in `stamp`."""
        for name, (new, new_version) in self.stamp().items():
            old, old_version = stamp[name]
            equal = new is old or (type(new) in ATOMS and type(old) in ATOMS and new == old)
            if not equal or new_version != old_version:
                return name
        return None


def _variables(fn: Any) -> dict[str, Any]:
    """Return, for each outside name in `fn`, the cell or the dict of globals that holds it."""
    if not isinstance(fn, types.FunctionType):
        return {}
    code = fn.__code__
    places: dict[str, Any] = dict(zip(code.co_freevars, fn.__closure__ or (), strict=True))
    for name in _names(code, ("LOAD_GLOBAL", "STORE_GLOBAL")):
        if name in fn.__globals__ or not hasattr(builtins, name):
            places[name] = fn.__globals__
    return places


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType, operations: tuple[str, ...]) -> frozenset[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname in operations}
    inner = [_names(c, operations) for c in code.co_consts if isinstance(c, types.CodeType)]
    return frozenset(names.union(*inner))


def _read(name: str, place: Any) -> Any:
    try:
        return place[name] if isinstance(place, dict) else place.cell_contents
    except (KeyError, ValueError):
        return _UNSET


def _may_be_option(value: Any) -> bool:
    return not (callable(value) or isinstance(value, types.ModuleType))
