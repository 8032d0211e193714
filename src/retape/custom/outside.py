"""The closed-over and global state that a function can reach.

Python reads such state when the function runs, by which time a loop or a schedule may have moved
on. The search follows the names and constants in the function's code, and in its helpers' code.
"""

import contextlib
import functools
import sys
import types
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from retape._core.errors import RetapeError, RetapeWarning
from retape._torch import module_state
from retape._torch.custom_function import version
from retape.custom.skeleton import ATOMS

# State may refer to anything, a data set included, so the search is bounded.
_PLACES = 10_000
_UNNAMED_ITEMS = 256
_HASHED_ELEMENTS = 2**20  # of a NumPy array, which does not count its writes
_IMPLIED = frozenset(("__call__", "__getattr__", "__getitem__", "forward", "training"))
_CODE = (types.FunctionType, types.MethodType, types.ModuleType, functools.partial, property)
_UNSET = object()


class Place(NamedTuple):
    """A value that a function can reach."""

    value: Any
    slot: tuple[int, Any]  # its holder's id and its key there: the same from any function
    spelled: bool  # whether the function's own code names each step of the way
    mark: object = None  # something that a write to the value would change


class Reader:
    """Finds the outside state of one function."""

    def __init__(self, fn: Any) -> None:
        self.fn = fn
        self.own = _words(fn.__code__) if isinstance(fn, types.FunctionType) else frozenset()
        self.words = self.own | _IMPLIED  # grows by those of each helper that is found
        self.has_state = True  # until it is known to reach nothing but code

    def survey(self, arguments: Mapping[str, Any]) -> dict[str, Place]:
        """Return what the function can reach, from outside and through `arguments`, by path."""
        words, found, seen = self.words, {}, {id(self.fn)}
        queue = [(name, (0, name), value, True) for name, value in arguments.items()]
        queue += [(str(key), (id(at), key), value, True) for at, key, value in _code_parts(self.fn)]
        for path, slot, value, spelled in queue:
            if not isinstance(value, _CODE) and not _is_library_code(value):
                found[path] = Place(value, slot, spelled)
            if type(value) in ATOMS or id(value) in seen or len(queue) > _PLACES:
                continue
            seen.add(id(value))
            if isinstance(value, torch.Tensor) or _is_library_code(value):
                continue
            if isinstance(value, types.FunctionType):
                self.words = self.words | _words(value.__code__)
            for holder, key, part in (*_code_parts(value), *_data_parts(value, words)):
                named = spelled and key in self.own and not isinstance(value, _CODE)
                queue.append((f"{path}.{key}", (id(holder), key), part, named))
        if self.words != words:
            return self.survey(arguments)
        self.has_state = self.has_state and bool(found or arguments)
        return found


class Stamp:
    """The state that `reader` reaches, as it is now. Of its outside state, only `shared` slots."""

    def __init__(self, reader: Reader, arguments: Any = None, shared: Any = None) -> None:
        self.reader = reader
        self.places = {
            path: _marked(place)
            for path, place in reader.survey(arguments or {}).items()
            if (
                # A rule may get a restored copy of an argument, and its tensors are guarded.
                type(place.value) in ATOMS or _is_array(place.value)
                if path.partition(".")[0] in (arguments or ())
                else shared is None or place.slot in shared
            )
        }

    def changed(self, arguments: Mapping[str, Any]) -> list[str]:
        """Return the path of each value that is no longer as it was."""
        now = self._now(arguments, self.places) if self.places else {}
        return [path for path, old in self.places.items() if _differ(old, now.get(path))]

    def _now(self, arguments: Mapping[str, Any], marked: Any) -> dict[str, Place]:
        places = self.reader.survey(arguments)
        return places | {path: _marked(places[path]) for path in marked if path in places}

    def guard(self, who: str, arguments: Any, fn: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
        """Call `fn`, and object if it may have read a value that has changed.

        What `fn` itself then changes, such as a counter or a log, is its own business.
        """
        if not (changed := self.changed(arguments)):
            return fn(*a, **k)
        before = self._now(arguments, changed)
        result = fn(*a, **k)
        after = self._now(arguments, changed)
        own = [p for p in (*before, *after) if _differ(before.get(p), after.get(p))]
        grown = tuple(p.rpartition(".")[0] + "." for p in own if (p in before) != (p in after))
        left = [path for path in changed if path not in own and not path.startswith(grown)]
        for path in sorted(left, key=lambda path: not self.places[path].spelled)[:1]:
            message = (
                f"{who} the outside variable `{path}`, which has changed since the forward used "
                "it. Pass its value as an argument, or stash it."
            )
            if self.places[path].spelled:
                raise RetapeError(message)
            message += " The gradient is wrong if a helper or a computed index does read it."
            warnings.warn(message, RetapeWarning, stacklevel=2)
        return result


def marked(places: dict[str, Place], words: frozenset[Any]) -> dict[str, Place]:
    """Return `places`, fit to show writes to tensors, and to arrays that one of `words` names."""
    return {
        path: _marked(at) if at.slot[1] in words or not _is_array(at.value) else at
        for path, at in places.items()
    }


def rewritten(before: dict[str, Place], after: dict[str, Place]) -> dict[str, Place]:
    """Return the places of `after` that have been assigned or written to since `before`."""
    old = {at.slot: at for at in before.values()}
    return {
        path: at
        for path, at in after.items()
        if at.slot not in old or old[at.slot].value is not at.value or old[at.slot].mark != at.mark
    }


def _differ(old: Place | None, new: Place | None) -> bool:
    if old is None or new is None:
        return old is not new
    if type(old.value) in ATOMS and type(new.value) in ATOMS:
        return old.value is not new.value and bool(old.value != new.value)
    return old.value is not new.value or old.mark != new.mark


def _marked(place: Place) -> Place:
    value = place.value
    if _is_array(value):
        sample = value.reshape(-1)[:: 1 + value.size // _HASHED_ELEMENTS]
        return place._replace(mark=(value.shape, zlib.crc32(sample.tobytes())))
    return place._replace(mark=version(value)) if isinstance(value, torch.Tensor) else place


def _is_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray"


@functools.lru_cache(maxsize=1024)
def _words(code: types.CodeType) -> frozenset[Any]:
    """Return the names, strings and integers in `code`: the keys by which it can reach things."""
    inner = [_words(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    keys = [const for const in code.co_consts if type(const) in (str, int)]
    return frozenset([*code.co_names, *keys]).union(*inner)


def _code_parts(value: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yield the holder, the key and the value of all that a callable brings along."""
    if isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                yield cell, name, cell.cell_contents
        for name in _words(value.__code__) & value.__globals__.keys():
            yield value.__globals__, name, value.__globals__[name]
        if any(type(default) not in ATOMS for default in value.__defaults__ or ()):
            yield value, "__defaults__", value.__defaults__
    elif isinstance(value, _CODE) and not isinstance(value, types.ModuleType):
        for name in ("__self__", "__func__", "func", "args", "keywords", "fget"):
            if hasattr(value, name):
                yield value, name, getattr(value, name)


def _data_parts(value: Any, words: frozenset[Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Like `_code_parts`, for items and stored attributes. No property is run."""
    if isinstance(value, (list, tuple)):
        fields = getattr(value, "_fields", range(min(len(value), _UNNAMED_ITEMS)))
        yield from ((value, key, item) for key, item in zip(fields, value, strict=False))
        named = [k for k in words if type(k) is int and -len(value) <= k < len(value)]
        yield from ((value, key, value[key]) for key in named)
    elif isinstance(value, Mapping):
        # It may run its own code, which may refuse a key, or make a new object at each read.
        with contextlib.suppress(Exception):
            keys = list(value) if len(value) <= _UNNAMED_ITEMS else []
            for key in [k for k in keys or words if k in words and k in value] or keys:
                if type(item := value[key]) in ATOMS or item is value[key]:
                    yield value, key, item
    if isinstance(value, torch.nn.Module):
        for table in module_state.TABLES:
            yield from ((value, key, item) for key, item in vars(value).get(table, {}).items())
    kinds = value.__mro__ if isinstance(value, type) else type(value).__mro__
    tables = [*map(vars, kinds[-2::-1]), getattr(value, "__dict__", {})]
    found = {name: t[name] for t in tables for name in words if name in t}
    if not isinstance(value, (type, types.ModuleType, torch.nn.Module)):
        # Code that computes a name, or that is not searched, may read any attribute.
        if "getattr" in words:
            found = {**tables[-1], **found}
        elif _is_library(str(type(value).__module__)):
            trained = (torch.nn.Module, torch.nn.Parameter)
            found |= {name: x for name, x in tables[-1].items() if isinstance(x, trained)}
    for name, part in found.items():
        if isinstance(part, types.MemberDescriptorType):  # a slot
            part = getattr(value, name, _UNSET)
        if part is not _UNSET and (isinstance(part, _CODE) or not hasattr(type(part), "__get__")):
            yield value, name, part


def _is_library_code(value: Any) -> bool:
    """A library's functions, classes and modules hold no options of the user's."""
    if isinstance(value, types.ModuleType):
        return _is_library(value.__name__)
    if not callable(value) or isinstance(value, (torch.nn.Module, types.MethodType)):
        return False
    source = value if isinstance(value, (type, types.FunctionType)) else type(value)
    return not isinstance(value, functools.partial) and _is_library(str(source.__module__))


@functools.lru_cache(maxsize=1024)
def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    installed = "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))
    return installed or package in ("retape", "torch", *sys.stdlib_module_names)
