"""The signatures of a forward and its rules, read once, at decoration."""

import dataclasses
import difflib
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any

from retape._core.errors import UsageError
from retape.custom.outside import StateFinder

RESERVED = ("output", "needs")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_STARS: dict[Any, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}


class Forward:
    """A forward function, with its arguments as one flat sequence of values.

    `bind(*args, **kwargs)` returns a value for each parameter; `invoke(fn, *values)` undoes that.
    """

    def __init__(self, fn: Callable[..., Any], has_aux: bool, is_method: bool = False) -> None:
        self.fn = fn
        self.has_aux = has_aux
        self.finder = StateFinder(fn)
        self.name: str = getattr(fn, "__qualname__", type(fn).__name__)
        signature = signature_of(fn)
        parameters = list(signature.parameters.values())
        self.index = {name: position for position, name in enumerate(signature.parameters)}
        self.keywords = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        if is_method and not (parameters and parameters[0].kind in _POSITIONAL):
            raise UsageError(f"{self.name} must be an ordinary method, which takes `self` first.")
        self.owner = parameters[0].name if is_method else None
        # Arguments whose contents go by their own names: "weight" for "self.weight".
        self.spread = tuple(name for name in (self.owner, self.keywords) if name)

        # Generated code binds at the interpreter's speed and with the interpreter's own errors.
        bare = [Parameter(p.name, p.kind) for p in parameters]
        passed = [
            f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else _STARS.get(p.kind, "") + p.name
            for p in parameters
        ]
        values = "".join(f"{name}, " for name in self.index)
        self.bind = _define(f"def bind{inspect.Signature(bare)}: return ({values})")
        self.invoke = _define(f"def invoke(__fn, {values}): return __fn({', '.join(passed)})")
        optional = [p for p in parameters if p.default is not p.empty]
        self.bind.__defaults__ = tuple(p.default for p in optional if p.kind in _POSITIONAL)
        self.bind.__kwdefaults__ = {p.name: p.default for p in optional if p.kind is p.KEYWORD_ONLY}
        self.bind.__qualname__ = self.name


@dataclasses.dataclass(eq=False)
class Rule:
    """A backward or jvp rule."""

    fn: Callable[..., Any]
    title: str  # for errors
    names: tuple[str, ...]  # of the values that it asks for
    optional: frozenset[str]  # the names that have a default
    finder: StateFinder
    asks_needs: bool = False
    is_raw: bool = False  # if so, `fn` takes the call and its pool as they are, and is not checked

    def unknown_name(self, name: str, forward: Forward, stashed: Iterable[str]) -> UsageError:
        """Return the error for a parameter that nothing fills."""
        known = [*forward.index, *stashed, *RESERVED]
        fix = f"Call retape.stash({name}=...) in the forward, or give the parameter a default."
        if forward.owner:
            fix += f" An attribute of the module is read as self.{name}."
        return UsageError(
            f"{self.title} asks for `{name}`, which is not an argument of the forward "
            f"({', '.join(forward.index)}), a stashed value, `output` or `needs`."
            f"{suggestion(name, known)} {fix} The gradients of several outputs arrive together, "
            "in the first parameter."
        )


def parse_rule(fn: Callable[..., Any], forward: Forward, kind: str) -> Rule:
    """Check the signature of a "backward" or "jvp" rule."""
    title = f"The {kind} rule of {forward.name}"
    first = "grad" if kind == "backward" else "tangents"
    usage = f"({'self, ' if forward.owner else ''}{first}, ...)"
    parameters = list(signature_of(fn).parameters.values())
    count = 2 if forward.owner else 1
    head, rest = parameters[:count], parameters[count:]
    if len(head) < count or any(p.kind not in _POSITIONAL for p in head):
        raise UsageError(f"{title} has no parameter for `{first}`. Write it as {usage}.")
    if head[-1].name in (*forward.index, *RESERVED, "ctx"):
        raise UsageError(
            f"{title} would receive the {first} as `{head[-1].name}`, a name that means "
            f"something else here. Write it as {usage}, using any free name for `{first}`, "
            "and then name the values that it needs."
        )
    for p in rest:
        if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            raise UsageError(
                f"{title} takes `{_STARS.get(p.kind, '')}{p.name}`, which cannot be "
                "filled by name. Give each value that it needs an ordinary parameter."
            )
        if p.name in RESERVED and p.name in forward.index:
            raise UsageError(
                f"{title} asks for `{p.name}`, which is both a reserved name and an argument "
                "of the forward. Rename the argument."
            )
        if p.name == "needs" and kind != "backward":
            raise UsageError(f"{title} asks for `needs`, which only a backward rule has.")
    asked = [forward.owner, *[p.name for p in rest]]
    names = tuple(name for name in asked if name and name != "needs")
    optional = frozenset(p.name for p in rest if p.default is not p.empty)
    return Rule(fn, title, names, optional, StateFinder(fn), asks_needs="needs" in asked)


def suggestion(name: object, known: Iterable[object]) -> str:
    """Return a sentence that offers the closest of the `known` names, if any is close."""
    close = difflib.get_close_matches(str(name), [str(key) for key in known], n=1)
    return f" Did you mean `{close[0]}`?" if close else ""


def signature_of(fn: Any) -> inspect.Signature:
    try:
        return inspect.signature(fn)
    except (TypeError, ValueError):
        raise UsageError(
            f"Expected a function with named parameters, got {fn!r}. Wrap it in a Python function."
        ) from None


def _define(source: str) -> types.FunctionType:
    return types.FunctionType(_compile(source), globals())


@functools.lru_cache(maxsize=1024)
def _compile(source: str) -> types.CodeType:
    constants = compile(source, "<retape.function>", "exec").co_consts
    return next(code for code in constants if isinstance(code, types.CodeType))
