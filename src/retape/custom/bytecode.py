"""What a function's code can read, by name."""

import dis
import functools
import types
from typing import Any, NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")


class Reads(NamedTuple):
    """The keys by which code reaches values: variables, attributes, strings and integers."""

    keys: frozenset[Any] = frozenset()
    picks: frozenset[tuple[Any, Any]] = frozenset()  # a container's key, and that of one item
    whole: frozenset[Any] = frozenset()  # the keys of containers of which any item may be read

    def union(self, other: "Reads") -> "Reads":
        return Reads(self.keys | other.keys, self.picks | other.picks, self.whole | other.whole)

    def items_of(self, key: Any) -> frozenset[Any] | None:
        """Return the items that are read of a container under `key`, or None if any may be."""
        if key in self.whole or key not in self.keys:
            return None
        return frozenset(item for holder, item in self.picks if holder == key)


@functools.lru_cache(maxsize=1024)
def reads(code: types.CodeType) -> Reads:
    """Return what `code` loads, in its inner functions too. What it only stores is left out."""
    steps = _instructions(code)
    keys, whole = set(), set()
    picks: set[tuple[Any, Any]] = set()
    for position, step in enumerate(steps):
        if step.opname in _LOADS:
            rest = steps[position + 1 :]
        elif _is_key(step) and steps[position + 1].opname != "STORE_SUBSCR":
            rest = steps[position + 2 :]  # what becomes of the item under that key
        else:
            continue
        keys.add(step.argval)
        items = _items_read(*rest[:2]) if len(rest) > 1 else None
        if items is None:
            whole.add(step.argval)
        picks.update((step.argval, item) for item in items or ())
    found = Reads(frozenset(keys), frozenset(picks), frozenset(whole))
    inner = [reads(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    return functools.reduce(Reads.union, inner, found)


@functools.lru_cache(maxsize=1024)
def global_names(code: types.CodeType) -> frozenset[str]:
    """Return the global variables that `code` loads, in its inner functions too."""
    names = [step.argval for step in _instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = [global_names(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    return frozenset(names).union(*inner)


def _items_read(first: dis.Instruction, second: dis.Instruction) -> list[Any] | None:
    """Return the items that two instructions read of a container, or None if they may read any."""
    method = first.argval if first.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
    if method in ("append", "extend") or (_is_key(first) and second.opname == "STORE_SUBSCR"):
        return []
    if _is_key(first) and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"):
        return [first.argval]
    if method == "get" and _is_key(second) and type(second.argval) is str:
        return [second.argval]
    return None


def _is_key(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(step.argval) in (str, int)


def attributes_of_self(code: types.CodeType) -> set[str] | None:
    """Return the attributes that a method reads, or None if it does anything else with `self`."""
    name = code.co_varnames[0] if code.co_argcount else None
    if name is None or name in code.co_cellvars or {"super", "locals"} & {*code.co_names}:
        return None
    steps, found = _instructions(code), set()
    for position, step in enumerate(steps):
        # Since Python 3.13, one instruction may handle two variables.
        variables = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if "FAST" in step.opname and name in variables:
            following = steps[position + 1]
            if "STORE" in step.opname or name in variables[:-1] or following.opname != "LOAD_ATTR":
                return None
            found.add(following.argval)
    return found


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
