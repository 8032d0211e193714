"""The closed-over and global variables of a function, which may change before backward.

Python reads them when the function runs, by which time a loop or a schedule may have moved on.
"""

import builtins
import dis
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from retape._torch.custom_function import version
from retape.custom.skeleton import ATOMS

Stamp = dict[str, tuple[Any, int]]

_DEPTH = 3  # as in `trainer.config.schedule.rate`
_UNSET = object()
_LIBRARIES = ("math", "numpy", "torch")
_AUTOGRAD = ("autograd", "enable_grad", "set_grad_enabled")
# What follows the key in `d["key"] = ...` and in `d["key"] += ...`.
_ITEM_STORES = ("STORE_SUBSCR", "COPY", "DUP_TOP_TWO")


class SharedVariables:
    """The outside variables that two functions both read, with the attributes and items of them."""

    def __init__(self, forward: Any, rule: Any) -> None:
        ours, theirs = _variables(rule), _variables(forward)
        self.places = {
            name: place
            for name, place in ours.items()
            if theirs.get(name) is place and _may_be_option(_read(name, place))
        }
        self._keys: frozenset[str] = frozenset()
        if self.places:  # what the rule assigns to is its own business, such as a counter
            mentions = _mentions(rule.__code__)
            self._keys = (mentions.keys & _mentions(forward.__code__).keys) - mentions.assigned
            for name in mentions.rebound:
                self.places.pop(name, None)

    def stamp(self) -> Stamp:
        """Return each value by its dotted path, with its version if it is a tensor."""
        return {
            path: (value, version(value) if isinstance(value, torch.Tensor) else 0)
            for name, place in self.places.items()
            for path, value in self._parts(name, _read(name, place), _DEPTH)
        }

    def changed(self, stamp: Stamp) -> str | None:
        """Return the path of a value that is no longer as in `stamp`."""
        now = self.stamp()
        for path, (old, old_version) in stamp.items():
            new, new_version = now.get(path, (_UNSET, 0))
            equal = new is old or (type(new) in ATOMS and type(old) in ATOMS and new == old)
            if not equal or new_version != old_version:
                return path
        return None

    def _parts(self, path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        yield path, value
        entries = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        if depth and entries and _may_be_option(value):
            for key in self._keys:
                if key in entries:
                    yield from self._parts(f"{path}.{key}", entries[key], depth - 1)


def may_use_autograd(fn: Any) -> bool:
    """Return False if `fn` plainly runs no backward pass, given only tensors and numbers."""
    if not isinstance(fn, types.FunctionType) or _mentions(fn.__code__).keys & {*_AUTOGRAD}:
        return True
    return not all(
        type(value := _read(name, place)) in ATOMS
        or (isinstance(value, types.ModuleType) and value.__name__ in _LIBRARIES)
        for name, place in _variables(fn).items()
    )


class _Mentions(NamedTuple):
    globals: frozenset[str]
    rebound: frozenset[str]  # outside variables that are assigned to
    keys: frozenset[str]  # attributes, and strings that could be a dict's keys
    assigned: frozenset[str]  # keys that are assigned to


@functools.lru_cache(maxsize=1024)
def _mentions(code: types.CodeType) -> _Mentions:
    inner = [_mentions(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    names, rebound, keys, assigned = (set().union(*(m[i] for m in inner)) for i in range(4))
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            names.add(step.argval)
        if step.opname in ("STORE_DEREF", "STORE_GLOBAL"):
            rebound.add(step.argval)
        elif step.opname == "STORE_ATTR":
            assigned.add(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            keys.add(step.argval)
        elif step.opname == "LOAD_CONST" and isinstance(step.argval, str):
            (assigned if following.opname in _ITEM_STORES else keys).add(step.argval)
    return _Mentions(*map(frozenset, (names, rebound, keys, assigned)))


def _variables(fn: Any) -> dict[str, Any]:
    """Return, for each outside name in `fn`, the cell or the dict of globals that holds it."""
    if not isinstance(fn, types.FunctionType):
        return {}
    code = fn.__code__
    places: dict[str, Any] = dict(zip(code.co_freevars, fn.__closure__ or (), strict=True))
    for name in _mentions(code).globals:
        if name in fn.__globals__ or not hasattr(builtins, name):
            places[name] = fn.__globals__
    return places


def _read(name: str, place: Any) -> Any:
    try:
        return place[name] if isinstance(place, dict) else place.cell_contents
    except (KeyError, ValueError):
        return _UNSET


def _may_be_option(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):
        return True
    return not (callable(value) or isinstance(value, types.ModuleType))
