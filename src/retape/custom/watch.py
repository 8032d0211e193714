"""Hold a rule to the outside state of its call.

Python reads such state when the rule runs, by which time a loop or a schedule may have moved on.
An object among the arguments is put back as it was, on a copy. Any other change is an error if the
forward could read the value too, or if two live calls saw different values. What is left is an
option that the rule alone reads, at the time of backward.
"""

import copy
import operator
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import xxhash
from torch import Tensor, nn

from retape._core.errors import RetapeError
from retape._torch import edges
from retape._torch.custom_function import version
from retape.custom.outside import ITEMS, Place, Reader
from retape.custom.skeleton import ATOMS, Made, Opaque

Copies = dict[int, Any]
"""What stands for an object, by that object's id."""


class Reading(NamedTuple):
    """A place at one moment."""

    place: Place
    contents: object  # changes when a tensor or an array is written


def read(places: dict[str, Place]) -> dict[str, Reading]:
    return {path: Reading(place, _contents(place.value)) for path, place in places.items()}


def _contents(value: Any) -> object:
    if isinstance(value, Tensor):
        return version(value)
    if type(value).__name__ == "ndarray":  # which does not count its writes
        return value.shape, xxhash.xxh3_64_intdigest(value.tobytes())
    return None


def differ(old: Reading | None, new: Reading | None, copies: Copies) -> bool:
    """Return whether two readings differ, other than by `copies` in the place of originals."""
    if old is None or new is None:
        return old is not new
    first, second = old.place.value, new.place.value
    if old.place.key is not ITEMS:
        return old.contents != new.contents or not _same(first, second, copies)
    if isinstance(first, set) or len(first) != len(second):
        return bool(len(first) != len(second) or first != second)
    if isinstance(first, dict):
        first, second = [*first, *first.values()], [*second, *second.values()]
    if all(map(operator.is_, first, second)):
        return False
    return not all(_same(a, b, copies) for a, b in zip(first, second, strict=True))


def _same(old: Any, new: Any, copies: Copies) -> bool:
    if old is new or copies.get(id(old), old) is new:
        return True
    if type(old) is tuple and type(new) is tuple and len(old) == len(new):
        return all(_same(a, b, copies) for a, b in zip(old, new, strict=True))
    return type(old) in ATOMS and type(new) in ATOMS and bool(old == new)


class _Option:
    """A place that live calls have read. It lasts as long as one of them does."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.is_ambiguous = False


_options: weakref.WeakValueDictionary[Any, _Option] = weakref.WeakValueDictionary()


class Watch:
    """The outside state that a rule can reach, as the forward of one call left it."""

    def __init__(self, reader: Reader, objects: dict[str, Opaque], kinds: tuple[type, ...]) -> None:
        self.reader, self.objects, self.kinds = reader, objects, kinds
        self.readings = read(reader.survey(self._roots({}), kinds))
        self.reads = reader.reads
        self.used: Collection[Any] = ()  # the slots that the forward could read, or wrote
        self.options: dict[str, _Option] = {}
        if not edges.in_backward():  # where a checkpoint repeats a call that has been counted
            for path, reading in self.readings.items():
                option = _options.setdefault(reading.place.slot, _Option(reading))
                option.is_ambiguous |= differ(option.reading, reading, {})
                self.options[path] = option

    def release(self) -> None:
        """Stop counting this call as live, since backward has freed its graph."""
        # Copies, or a loop that holds its last loss would pass the ambiguity on to every step.
        self.options = {path: copy.copy(o) for path, o in self.options.items() if o.is_ambiguous}

    def guard(self, who: str, run: Callable[[Made], Any]) -> Any:
        """Return `run(made)`, where `made` has the objects as they were. Raise for other changes.

        What `run` itself then changes, such as a counter, is its own business.
        """
        copies: Copies = {}
        before = self._read(copies)
        changed = self._changed(before, copies)
        if changed and self.objects:
            for value in self._roots({}).values():
                self._restore(value, changed, copies)
            before = self._read(copies)
            changed = self._changed(before, copies)
        roots = self._roots(copies)
        result = run({node: (roots[path], None) for path, node in self.objects.items()})
        after = self._read(copies) if changed else {}
        for path in changed:
            if not differ(before.get(path), after.get(path), {}):
                self._refuse(who, path, (self.readings.get(path) or before[path]).place)
        return result

    def _refuse(self, who: str, path: str, place: Place) -> None:
        if place.passed or place.slot in self.used:
            problem = "has changed since the forward used it"
        elif path in self.options and self.options[path].is_ambiguous:
            problem = "differed between two calls whose graphs were both alive"
        else:
            return
        raise RetapeError(
            f"{who} reads the outside variable `{path.removesuffix('.' + ITEMS)}`, which "
            f"{problem}, so the gradient would use another call's value. Pass the value as an "
            "argument, or stash it."
        )

    def _roots(self, copies: Copies) -> dict[str, Any]:
        return {path: copies.get(id(node.value), node.value) for path, node in self.objects.items()}

    def _read(self, copies: Copies) -> dict[str, Reading]:
        return read(self.reader.search(self._roots(copies), self.kinds, self.reads))

    def _changed(self, now: dict[str, Reading], copies: Copies) -> list[str]:
        then = self.readings
        return [path for path in then | now if differ(then.get(path), now.get(path), copies)]

    def _restore(self, value: Any, changed: list[str], copies: Copies) -> Any:
        """Return `value` as it was: itself if nothing in it has changed, or else a copy."""
        if id(value) in copies or not _can_copy(value):
            return copies.get(id(value), value)
        copies[id(value)] = value
        parts, is_stale = {}, False
        for path, (place, _) in self.readings.items():
            if place.holder is value:
                parts[place.key] = self._restore(place.value, changed, copies)
                is_stale |= path in changed or parts[place.key] is not place.value
        if is_stale:
            copies[id(value)] = _copy_with(value, parts)
        return copies[id(value)]


def _can_copy(value: Any) -> bool:
    if isinstance(value, (type, types.FunctionType, types.ModuleType, nn.Module, Tensor)):
        return False
    has_attributes = hasattr(value, "__dict__") or bool(getattr(type(value), "__slots__", ()))
    return isinstance(value, (list, dict, set, types.MethodType)) or has_attributes


def _copy_with(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, parts["__self__"])
    twin = copy.copy(parts.pop(ITEMS, value))
    if twin is value:  # a singleton, such as a logger
        return value
    for key, part in parts.items():
        if isinstance(twin, dict) or (isinstance(twin, list) and abs(key + 0.5) < len(twin)):
            twin[key] = part
        elif isinstance(key, str) and not isinstance(part, property):
            object.__setattr__(twin, key, part)
    return twin
