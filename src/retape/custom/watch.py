"""Hold a rule to the outside state of its call.

Python reads such state when the rule runs, by which time a loop or a schedule may have moved on.
An object among the arguments is put back as it was, on a copy. Any other change is an error if the
forward could read the value too, or if two live calls saw different values. What is left is an
option that the rule alone reads, at the time of backward.
"""

import copy
import dataclasses
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import xxhash
from torch import Tensor, nn

from retape._core.errors import RetapeError
from retape._torch import edges
from retape._torch.custom_function import version
from retape.custom.outside import CONTENTS, Place, StateFinder
from retape.custom.skeleton import IMMUTABLE, Copies, Opaque

Restored = dict[int, Any]
"""By an object's id, the copy that has its old values, or the object itself if none changed."""


class Reading:
    """A place at one moment."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.version: object = None
        if isinstance(place.value, Tensor):
            self.version = version(place.value)
        elif type(place.value).__name__ == "ndarray":  # which does not count its writes
            self.version = place.value.shape, xxhash.xxh3_64_intdigest(place.value.tobytes())


def _differ(old: Reading | None, new: Reading | None, restored: Restored) -> bool:
    """Return whether two readings differ, other than by restored copies in place of originals."""
    if old is None or new is None:
        return old is not new
    first, second = old.place.value, new.place.value
    if old.place.key is not CONTENTS:
        return old.version != new.version or not _same(first, second, restored)
    if isinstance(first, set):
        return bool(first != second)
    if isinstance(first, dict):
        first, second = [*first, *first.values()], [*second, *second.values()]
    is_identical = len(first) == len(second) and all(map(operator.is_, first, second))
    return not (is_identical or _same(tuple(first), tuple(second), restored))


def _same(old: Any, new: Any, restored: Restored) -> bool:
    if old is new or restored.get(id(old), old) is new:
        return True
    if type(old) is tuple and type(new) is tuple and len(old) == len(new):
        return all(_same(a, b, restored) for a, b in zip(old, new, strict=True))
    return type(old) in IMMUTABLE and type(new) in IMMUTABLE and bool(old == new)


@dataclasses.dataclass
class _Option:
    """A place that live calls have read. It lasts as long as one of them does."""

    reading: Reading
    is_ambiguous: bool = False


_options: weakref.WeakValueDictionary[Any, _Option] = weakref.WeakValueDictionary()


class Watch:
    """The outside state that the rule of one call can reach."""

    def __init__(self, finder: StateFinder, classes: tuple[type, ...]) -> None:
        self.finder = finder
        self.classes = classes
        self.earlier: dict[Any, Reading] = {}  # by slot, from before the forward
        self.used: set[Any] = set()  # the slots that the forward could read, or wrote
        self.options: dict[str, _Option] = {}

    def before_forward(self, objects: dict[str, Any], of_forward: dict[str, Place]) -> None:
        self.used = {place.slot for place in of_forward.values()}
        places = self.finder.find(objects, self.classes)
        self.earlier = {place.slot: Reading(place) for place in places.values()}

    def after_forward(self, objects: dict[str, Opaque]) -> dict[str, Any]:
        """Read the state that the rule will be held to. Return what the forward set, by path."""
        self.objects = objects
        places = self.finder.find(self._roots({}), self.classes)
        self.reads = self.finder.reads
        self.readings = {path: Reading(place) for path, place in places.items()}
        written = {}
        for path, reading in self.readings.items():
            slot = reading.place.slot
            if _differ(self.earlier.get(slot), reading, {}):
                self.used.add(slot)
                written[path] = reading.place.value
            if not edges.in_backward():  # where a checkpoint repeats a call that has been counted
                option = _options.setdefault(slot, _Option(reading))
                option.is_ambiguous |= _differ(option.reading, reading, {})
                self.options[path] = option
        self.earlier = {}
        return written

    def release(self) -> None:
        """Stop counting this call as live, since backward has freed its graph."""
        # Copies, or a loop that holds its last loss would pass the ambiguity on to every step.
        self.options = {path: copy.copy(o) for path, o in self.options.items() if o.is_ambiguous}

    def guard(self, who: str, run: Callable[[Copies], Any]) -> Any:
        """Return `run(copies)`, which has the objects as they were. Raise for other changes.

        A value that `run` itself then changes, such as a counter, may have changed before too.
        """
        restored: Restored = {}
        before, changed = self._changes(restored)
        if changed and self.objects:
            for value in self._roots({}).values():
                self._restore(value, changed, restored)
            before, changed = self._changes(restored)
        roots = self._roots(restored)
        result = run({node: (roots[path], None) for path, node in self.objects.items()})
        after = self._changes(restored)[0] if changed else {}
        for path in changed:
            if not _differ(before.get(path), after.get(path), {}):
                self._refuse(who, path, (self.readings.get(path) or before[path]).place)
        return result

    def _refuse(self, who: str, path: str, place: Place) -> None:
        if place.is_passed or place.slot in self.used:
            problem = "has changed since the forward used it"
        elif path in self.options and self.options[path].is_ambiguous:
            problem = "differed between two calls whose graphs were both alive"
        else:
            return
        raise RetapeError(
            f"{who} reads the outside variable `{path.removesuffix('.' + CONTENTS)}`, which "
            f"{problem}, so the gradient would use another call's value. Pass the value as an "
            "argument, or stash it."
        )

    def _roots(self, restored: Restored) -> dict[str, Any]:
        return {path: restored.get(id(x.value), x.value) for path, x in self.objects.items()}

    def _changes(self, restored: Restored) -> tuple[dict[str, Reading], list[str]]:
        """Read the state again. Return it, and the paths that have changed since the forward."""
        places = self.finder.search(self._roots(restored), self.classes, self.reads)
        then, now = self.readings, {path: Reading(place) for path, place in places.items()}
        return now, [
            path for path in then | now if _differ(then.get(path), now.get(path), restored)
        ]

    def _restore(self, value: Any, changed: list[str], restored: Restored) -> Any:
        """Return `value` as it was: itself if nothing in it has changed, or else a copy."""
        if id(value) in restored or not _can_copy(value):
            return restored.get(id(value), value)
        restored[id(value)] = value
        parts, is_stale = {}, False
        for path, reading in self.readings.items():
            place = reading.place
            if place.holder is value:
                parts[place.key] = self._restore(place.value, changed, restored)
                is_stale |= path in changed or parts[place.key] is not place.value
        if is_stale:
            restored[id(value)] = _copy_with(value, parts)
        return restored[id(value)]


def _can_copy(value: Any) -> bool:
    if isinstance(value, (type, types.FunctionType, types.ModuleType, nn.Module, Tensor)):
        return False
    has_attributes = hasattr(value, "__dict__") or bool(getattr(type(value), "__slots__", ()))
    return isinstance(value, (list, dict, set, types.MethodType)) or has_attributes


def _copy_with(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, parts["__self__"])
    copied = copy.copy(parts.pop(CONTENTS, value))
    if copied is value:  # a singleton, such as a logger
        return value
    for key, part in parts.items():
        is_index = (
            isinstance(copied, list) and type(key) is int and -len(copied) <= key < len(copied)
        )
        if is_index or isinstance(copied, dict):
            copied[key] = part
        elif isinstance(key, str) and not isinstance(part, property):
            object.__setattr__(copied, key, part)
    return copied
