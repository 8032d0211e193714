"""The closed-over and global variables of a function, which may change before backward.

Python reads them when the function runs, by which time a loop or a schedule may have moved on.
"""

import builtins
import contextlib
import dis
import functools
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from retape._torch import module_state
from retape._torch.custom_function import version
from retape.custom.skeleton import ATOMS

Stamp = dict[str, tuple[Any, object]]
# An attribute or a string key, or ("rates", 0) for `rates[0]`. An index goes with its holder's
# name, since `x.shape[0]` is everywhere.
_Key = str | tuple[str, int]

_DEPTH = 3  # as in `trainer.config.schedule.rate`
_COMPARED_ELEMENTS = 4096  # of a NumPy array, which does not count its writes
_UNSET = object()
_LIBRARIES = ("math", "numpy", "torch")
_MACHINERY = (*_LIBRARIES, "builtins", "functools", "retape")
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
        self._keys: frozenset[_Key] = frozenset()
        if self.places:  # what the rule assigns to is its own business, such as a counter
            mentions = _mentions(rule.__code__)
            self._keys = (mentions.keys & _mentions(forward.__code__).keys) - mentions.assigned
            for name in mentions.rebound:
                self.places.pop(name, None)

    def stamp(self) -> Stamp:
        """Return each value by its dotted path, with something that a write to it would change."""
        return {
            path: (value, _fingerprint(value))
            for name, place in self.places.items()
            for path, value in self._parts(name, _read(name, place), _DEPTH)
        }

    def changed(self, stamp: Stamp) -> str | None:
        """Return the path of a value that is no longer as in `stamp`."""
        now = self.stamp()
        for path, (old, old_mark) in stamp.items():
            new, new_mark = now.get(path, (_UNSET, None))
            equal = new is old or (type(new) in ATOMS and type(old) in ATOMS and new == old)
            if not equal or new_mark != old_mark:
                return path
        return None

    def _parts(self, path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        yield path, value
        if not depth or type(value) in ATOMS or not _may_be_option(value):
            return
        for key in self._keys:
            if isinstance(key, str):
                label, part = key, _item(value, key)
                part = _attribute(value, key) if part is _UNSET else part
            elif key[0] == path.rpartition(".")[2]:
                label, part = str(key[1]), _item(value, key[1])
            else:
                continue
            if part is not _UNSET:
                yield from self._parts(f"{path}.{label}", part, depth - 1)


def _fingerprint(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return version(value)
    small_array = type(value).__name__ == "ndarray" and value.size <= _COMPARED_ELEMENTS
    return value.tobytes() if small_array else None


def _item(holder: Any, key: str | int) -> Any:
    if isinstance(holder, list | tuple):
        return holder[key] if isinstance(key, int) and -len(holder) <= key < len(holder) else _UNSET
    if isinstance(holder, dict):
        return holder.get(key, _UNSET)
    if isinstance(holder, Mapping):
        # It runs its own code, which may refuse the key, or make a new object at each read.
        with contextlib.suppress(Exception):
            if key in holder and (type(item := holder[key]) in ATOMS or item is holder[key]):
                return item
    return _UNSET


def _attribute(holder: Any, name: str) -> Any:
    """Return an attribute that is stored, wherever that is. No property is run."""
    if isinstance(holder, type):
        classes = holder.__mro__
    else:
        classes = type(holder).__mro__
        registered = module_state.registered(holder) if isinstance(holder, torch.nn.Module) else []
        for table in (getattr(holder, "__dict__", {}), *registered):
            if name in table:
                return table[name]
    found = next((vars(kind)[name] for kind in classes if name in vars(kind)), _UNSET)
    is_field = isinstance(holder, tuple) and name in getattr(holder, "_fields", ())
    if is_field or isinstance(found, types.MemberDescriptorType):  # of a named tuple, or a slot
        return getattr(holder, name, _UNSET)
    return _UNSET if hasattr(type(found), "__get__") else found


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
    keys: frozenset[_Key]  # attributes, constant indices, and strings that could be a dict's keys
    assigned: frozenset[_Key]  # keys that are assigned to


@functools.lru_cache(maxsize=1024)
def _mentions(code: types.CodeType) -> _Mentions:
    inner = [_mentions(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    merged: list[set[Any]] = [set().union(*(m[i] for m in inner)) for i in range(4)]
    names, rebound, keys, assigned = merged
    holder = ""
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
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(step.argval) is int:
            if following.opname in _ITEM_STORES:
                assigned.add((holder, step.argval))
            elif following.opname == "BINARY_SUBSCR" or following.argrepr == "[]":
                keys.add((holder, step.argval))
        holder = step.argval if isinstance(step.argval, str) else ""
    return _Mentions(*map(frozenset, merged))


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
    """Anything but a function, an imported module, or a class or callable of a library's."""
    if isinstance(value, types.ModuleType):
        return False
    if isinstance(value, torch.nn.Module) or not callable(value):
        return True
    kind = value if isinstance(value, type) else type(value)
    return str(kind.__module__).partition(".")[0] not in _MACHINERY
