"""Find the outside state that a function can reach: what is closed over, global or in an object.

The search follows every *key* (variable, attribute, string or integer) that the bytecode of the
function or its helpers loads, to any depth. It runs no property, and stops at installed libraries.
"""

import builtins
import collections
import contextlib
import copy
import dis
import functools
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from retape._torch import module_state
from retape.custom.skeleton import IMMUTABLE

CONTENTS = "*"  # the key of all the items of a container
_IMPLIED = ("__call__", "__getattr__", "__getitem__", "forward", "training")
_COMPUTED = ("getattr", "vars", "__dict__")  # with these, code can read any attribute
_WRAPPERS = (types.MethodType, functools.partial, property, staticmethod, classmethod)
_WRAPPED = ("__self__", "__func__", "func", "args", "keywords", "fget")
_SEQUENCES = (list, tuple, collections.deque)
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_UNSET = object()
_scanning = threading.Lock()

Reads = dict[Any, frozenset[Any]]
"""For each key that code loads, the items that it reads of a container under that key."""

Parts = Iterator[tuple[Any, Any, Any]]
"""The holder, the key and the value of each part of something."""

_ALL = frozenset([CONTENTS])


class Place(NamedTuple):
    """Where a value is held."""

    holder: Any
    key: Any
    value: Any
    is_passed: bool  # whether the way to it starts at an argument

    @property
    def slot(self) -> tuple[int, Any]:
        """Identify the place, whichever function reaches it and by whatever path."""
        return id(self.holder), self.key


class StateFinder:
    """Finds the outside state of one function."""

    def __init__(self, fn: Any) -> None:
        self.fn = fn
        self.package = str(getattr(fn, "__module__", None)).partition(".")[0]
        self.reads: Reads = dict.fromkeys(_IMPLIED, frozenset())  # replaced as helpers are found
        self.stateless: set[tuple[type, ...]] = set()  # the `classes` with which it found only code
        self._scanned: set[types.CodeType] = set()

    def find(self, objects: Mapping[str, Any], classes: tuple[type, ...] = ()) -> dict[str, Place]:
        """Return each place by path, given the objects and the module classes in the arguments."""
        reads = None
        while reads is not self.reads:
            reads = self.reads
            places = self.search(objects, classes, reads)
        if not (places or objects):
            self.stateless.add(classes)
        return places

    def may_read(self, attribute: str, classes: tuple[type, ...]) -> bool:
        """Return whether the function may read `attribute` of a module among its arguments."""
        if classes not in self.stateless:
            self.find({}, classes)
        return any(key in self.reads for key in (attribute, *_COMPUTED))

    def search(self, objects: Mapping[str, Any], classes: Any, reads: Reads) -> dict[str, Place]:
        """Like `find`, following only the keys in `reads`."""
        places: dict[str, Place] = {}
        seen: set[tuple[int, Any]] = set()
        own: list[Any] = [("", self.fn, _ALL), *[(f"{c.__name__}.", c, _ALL) for c in classes]]
        passed = [(f"{p}.", x, reads.get(p.rpartition(".")[2], _ALL)) for p, x in objects.items()]
        for is_passed, queue in ((False, own), (True, passed)):
            for prefix, value, items in queue:
                if type(value) in IMMUTABLE or (id(value), items) in seen:
                    continue
                seen.add((id(value), items))
                is_whole = CONTENTS in items and isinstance(value, (*_SEQUENCES, Mapping))
                for holder, key, part in self._parts(value, items, is_passed, reads):
                    if not self._is_definition(holder, key, part):
                        places[f"{prefix}{key}"] = Place(holder, key, part, is_passed)
                    if key is not CONTENTS and type(part) not in IMMUTABLE:
                        inner = _ALL if is_whole else reads.get(key, _ALL)
                        queue.append((f"{prefix}{key}.", part, inner))
        return places

    def _parts(self, value: Any, items: frozenset[Any], is_passed: bool, reads: Reads) -> Parts:
        if isinstance(value, types.FunctionType):
            if not self._is_library(value.__globals__.get("__name__")):
                self._scan(value.__code__)
                yield from _variables(value)
            elif hasattr(value, "__wrapped__"):
                yield value, "__wrapped__", value.__wrapped__
        elif isinstance(value, _WRAPPERS):
            yield from ((value, k, getattr(value, k)) for k in _WRAPPED if hasattr(value, k))
        elif isinstance(value, types.ModuleType):
            if not self._is_library(value.__name__):
                table = vars(value)
                yield from ((table, key, table[key]) for key in reads.keys() & table.keys())
        elif not isinstance(value, Tensor):
            yield from self._attributes(value, is_passed, reads)
            yield from _items(value, items, reads)

    def _scan(self, code: types.CodeType) -> None:
        """Add what `code` loads to a new `reads`, since live calls still use the old one."""
        if code not in self._scanned:
            with _scanning:
                reads = dict(self.reads)
                for _, key, items in _loads(code):
                    reads[key] = reads.get(key, frozenset()) | items
                self.reads = reads
                self._scanned.add(code)

    def _attributes(self, value: Any, is_passed: bool, reads: Reads) -> Parts:
        is_class = isinstance(value, type)
        mro = (value if is_class else type(value)).__mro__
        bases = [base for base in reversed(mro) if not self._is_library(base.__module__)]
        own = {} if is_class else getattr(value, "__dict__", {})
        tables = [*map(vars, bases), own]
        found = {key: table[key] for table in tables for key in reads.keys() & table.keys()}
        if is_class:  # each call of a CustomModule has its own copy of the class's options
            for key in getattr(value, "_class_options", ()):
                found.pop(key, None)
        elif isinstance(value, nn.Module):
            for table in module_state.TABLES:
                found |= own[table]
        elif any(key in reads for key in _COMPUTED):
            found |= own
        else:  # a library's code may read these under names that the search does not see
            for key, part in own.items():
                is_trained = isinstance(part, (nn.Module, nn.Parameter)) and not bases
                if is_trained or key == "__wrapped__" or (is_passed and type(part) in IMMUTABLE):
                    found[key] = part
        found.pop("__dict__", None)
        for key, part in found.items():
            is_slot = isinstance(part, types.MemberDescriptorType) and not is_class
            yield value, key, getattr(value, key, _UNSET) if is_slot else part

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
        package = str(module).partition(".")[0]
        if package in ("retape", "torch", "builtins"):
            return True
        return package != self.package and _is_installed(package)


@functools.lru_cache(maxsize=1024)
def _is_installed(package: str) -> bool:
    path = str(getattr(sys.modules.get(package), "__file__", ""))
    return "-packages" in path or package in sys.stdlib_module_names


def _variables(fn: types.FunctionType) -> Parts:
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            yield cell, name, cell.cell_contents
        except ValueError:
            yield cell, name, _UNSET
    for name in {key for opname, key, _ in _loads(fn.__code__) if opname == "LOAD_GLOBAL"}:
        if name in fn.__globals__ or not hasattr(builtins, name):  # it may be assigned later
            yield fn.__globals__, name, fn.__globals__.get(name, _UNSET)
    defaults = (*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values())
    for position, default in enumerate(defaults):
        if type(default) not in IMMUTABLE:
            yield fn, f"defaults.{position}", default


def _items(value: Any, items: frozenset[Any], reads: Reads) -> Parts:
    """Yield the `items` of a container. Its CONTENTS are a copy, and all that they lead to."""
    is_whole = CONTENTS in items
    keys = reads.keys() if is_whole else items
    named: dict[Any, Any] = {}
    if isinstance(value, _SEQUENCES):
        named = {k: value[k] for k in keys if type(k) is int and -len(value) <= k < len(value)}
        named |= {name: getattr(value, name) for name in getattr(value, "_fields", ())}
    elif isinstance(value, dict):
        named = {key: value[key] for key in keys & value.keys()}
    elif isinstance(value, Mapping):
        # It runs its own code, which may refuse a key, or make a new object at each read.
        for key in list(value) if is_whole else items:
            with contextlib.suppress(Exception):
                if key in value and (type(value[key]) in IMMUTABLE or value[key] is value[key]):
                    named[key] = value[key]
    if is_whole and isinstance(value, (list, collections.deque, dict, set)):
        yield value, CONTENTS, copy.copy(value)
    if is_whole and isinstance(value, (*_SEQUENCES, dict)) and not hasattr(value, "_fields"):
        parts = value.values() if isinstance(value, dict) else value
        if not IMMUTABLE.issuperset(map(type, parts)):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            named |= {key: item for key, item in pairs if type(item) not in IMMUTABLE}
    yield from ((value, key, item) for key, item in named.items())


@functools.lru_cache(maxsize=1024)
def _loads(code: types.CodeType) -> frozenset[tuple[str, Any, frozenset[Any]]]:
    """Return the instruction, key and items of each load in `code` and its inner functions."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    found = set()
    for k, step in enumerate(steps):
        if step.opname in _LOADS:
            found.add((step.opname, step.argval, _items_read(steps[k + 1 : k + 3])))
        elif _is_key(step) and steps[k + 1].opname != "STORE_SUBSCR":
            found.add((step.opname, step.argval, _items_read(steps[k + 2 : k + 4])))
    inner = [_loads(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    return frozenset(found.union(*inner))


def _items_read(steps: list[dis.Instruction]) -> frozenset[Any]:
    """Return the items that the two instructions after its load read of a container."""
    if len(steps) < 2:
        return _ALL
    first, second = steps
    method = first.argval if first.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
    if method in ("append", "extend") or (_is_key(first) and second.opname == "STORE_SUBSCR"):
        return frozenset()
    if _is_key(first) and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"):
        return frozenset([first.argval])
    if method == "get" and _is_key(second) and type(second.argval) is str:
        return frozenset([second.argval])
    return _ALL


def _is_key(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(step.argval) in (str, int)
