"""Find the outside state that a function can reach: what is closed over, global or in an object.

The search follows every key that the function or its helpers load, to any depth. It runs no
property, and stops at the code of other installed packages.
"""

import builtins
import collections
import contextlib
import copy
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from retape._torch import module_state
from retape.custom.bytecode import Reads, global_names, reads
from retape.custom.skeleton import ATOMS

ITEMS = "*"  # the key of a container's contents as a whole
_IMPLIED = Reads(frozenset(("__call__", "__getattr__", "__getitem__", "forward", "training")))
_COMPUTED = ("getattr", "vars", "__dict__")  # with these, code can read any attribute
_LINKS = ("__self__", "__func__", "func", "args", "keywords", "fget")
_WRAPPERS = (types.MethodType, functools.partial, property, staticmethod, classmethod)
_SEQUENCES = (list, tuple, collections.deque)
_UNSET = object()

Parts = Iterator[tuple[Any, Any, Any]]
"""The holder, the key and the value of each part of something."""


class Place(NamedTuple):
    """Where a value is held."""

    holder: Any
    key: Any
    value: Any
    passed: bool  # whether the way to it starts at an argument

    @property
    def slot(self) -> tuple[int, Any]:
        """Identify the place, whichever function reaches it and by whatever path."""
        return id(self.holder), self.key


class Reader:
    """Finds the outside state of one function."""

    def __init__(self, fn: Any) -> None:
        self.fn = fn
        self.package = _package(getattr(fn, "__module__", None))
        self.reads = _IMPLIED  # grows by those of each helper that is found
        self.stateless: set[tuple[type, ...]] = set()  # the `kinds` with which it found only code

    def survey(self, objects: Mapping[str, Any], kinds: tuple[type, ...] = ()) -> dict[str, Place]:
        """Return each place by path, given the objects and the module classes in the arguments."""
        while True:
            known = self.reads
            places = self.search(objects, kinds, known)
            if self.reads == known:
                break
        if not (places or objects):
            self.stateless.add(kinds)
        return places

    def may_read(self, attribute: str, kinds: tuple[type, ...]) -> bool:
        """Return whether the function may read `attribute` of a module among its arguments."""
        if kinds not in self.stateless:
            self.survey({}, kinds)
        return not self.reads.keys.isdisjoint((attribute, *_COMPUTED))

    def search(self, objects: Mapping[str, Any], kinds: Any, known: Reads) -> dict[str, Place]:
        """Like `survey`, following only the keys that are `known`."""
        places: dict[str, Place] = {}
        seen: set[tuple[int, Any]] = set()
        own: list[Any] = [("", self.fn, None), *[(f"{k.__name__}.", k, None) for k in kinds]]
        given = [(f"{p}.", x, known.items_of(p.rpartition(".")[2])) for p, x in objects.items()]
        for passed, queue in ((False, own), (True, given)):
            for prefix, value, items in queue:
                if type(value) in ATOMS or (id(value), items) in seen:
                    continue
                seen.add((id(value), items))
                is_whole = items is None and isinstance(value, (*_SEQUENCES, Mapping))
                for holder, key, part in self._parts(value, items, passed, known):
                    if not self._is_definition(holder, key, part):
                        places[f"{prefix}{key}"] = Place(holder, key, part, passed)
                    if key is not ITEMS and type(part) not in ATOMS:
                        inner = None if is_whole else known.items_of(key)
                        queue.append((f"{prefix}{key}.", part, inner))
        return places

    def _parts(self, value: Any, items: Any, passed: bool, known: Reads) -> Parts:
        if isinstance(value, types.FunctionType):
            if not self._is_library(value.__globals__.get("__name__")):
                self.reads = self.reads.union(reads(value.__code__))
                yield from _variables(value)
            elif hasattr(value, "__wrapped__"):
                yield value, "__wrapped__", value.__wrapped__
        elif isinstance(value, _WRAPPERS):
            yield from ((value, key, getattr(value, key)) for key in _LINKS if hasattr(value, key))
        elif isinstance(value, types.ModuleType):
            if not self._is_library(value.__name__):
                table = vars(value)
                yield from ((table, key, table[key]) for key in known.keys & table.keys())
        elif not isinstance(value, Tensor):
            yield from self._attributes(value, passed, known)
            yield from _items(value, items, known)

    def _attributes(self, value: Any, passed: bool, known: Reads) -> Parts:
        is_class = isinstance(value, type)
        kind = value if is_class else type(value)
        bases = [base for base in reversed(kind.__mro__) if not self._is_library(base.__module__)]
        tables = [vars(base) for base in bases]
        own = {} if is_class else getattr(value, "__dict__", {})
        found = {key: table[key] for table in (*tables, own) for key in known.keys & table.keys()}
        if is_class:  # each call of a CustomModule has its own copy of the class's options
            for key in getattr(value, "_class_options", ()):
                found.pop(key, None)
        elif isinstance(value, nn.Module):
            for table in module_state.TABLES:
                found |= own[table]
        elif not known.keys.isdisjoint(_COMPUTED):
            found |= own
        else:  # a library's code may read these under names that the search does not see
            for key, part in own.items():
                is_trained = isinstance(part, (nn.Module, nn.Parameter)) and not bases
                if is_trained or key == "__wrapped__" or (passed and type(part) in ATOMS):
                    found[key] = part
        found.pop("__dict__", None)
        for key, part in found.items():
            if isinstance(part, types.MemberDescriptorType) and not is_class:  # a slot
                part = getattr(value, key, _UNSET)
            yield value, key, part

    def _is_definition(self, holder: Any, key: Any, value: Any) -> bool:
        """Return whether `value` is a function under its own name, or a library's class or module.

        Those are no state, and a function that reaches nothing else needs no watching.
        """
        if key in ("__class__", "__wrapped__"):
            return True
        if isinstance(value, types.ModuleType):
            return self._is_library(value.__name__)
        if isinstance(holder, types.CellType) or isinstance(value, nn.Module):
            return False
        if isinstance(value, type) and not self._is_library(value.__module__):
            return False
        return callable(value) and getattr(value, "__name__", None) == key

    def _is_library(self, module: str | None) -> bool:
        package = _package(module)
        if package in ("retape", "torch", "builtins"):
            return True
        return package != self.package and _is_installed(package)


def _variables(fn: types.FunctionType) -> Parts:
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            yield cell, name, cell.cell_contents
        except ValueError:
            yield cell, name, _UNSET
    for name in global_names(fn.__code__):
        if name in fn.__globals__ or not hasattr(builtins, name):  # it may be assigned later
            yield fn.__globals__, name, fn.__globals__.get(name, _UNSET)
    defaults = (*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values())
    for position, default in enumerate(defaults):
        if type(default) not in ATOMS:
            yield fn, f"defaults.{position}", default


def _items(value: Any, items: frozenset[Any] | None, known: Reads) -> Parts:
    """Yield the `items` of a container, or for None, its contents and all that they lead to."""
    keys = known.keys if items is None else items
    named: dict[Any, Any] = {}
    if isinstance(value, _SEQUENCES):
        named = {k: value[k] for k in keys if type(k) is int and -len(value) <= k < len(value)}
        named |= {name: getattr(value, name) for name in getattr(value, "_fields", ())}
    elif isinstance(value, dict):
        named = {key: value[key] for key in keys & value.keys()}
    elif isinstance(value, Mapping):
        # It runs its own code, which may refuse a key, or make a new object at each read.
        for key in list(value) if items is None else items:
            with contextlib.suppress(Exception):
                if key in value and (type(value[key]) in ATOMS or value[key] is value[key]):
                    named[key] = value[key]
    if items is None and isinstance(value, (list, collections.deque, dict, set)):
        yield value, ITEMS, copy.copy(value)
    if items is None and isinstance(value, (*_SEQUENCES, dict)):
        parts = value.values() if isinstance(value, dict) else value
        if not ATOMS.issuperset(map(type, parts)) and not hasattr(value, "_fields"):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            named |= {key: item for key, item in pairs if type(item) not in ATOMS}
    yield from ((value, key, item) for key, item in named.items())


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _is_installed(package: str) -> bool:
    path = str(getattr(sys.modules.get(package), "__file__", ""))
    return "-packages" in path or package in sys.stdlib_module_names
