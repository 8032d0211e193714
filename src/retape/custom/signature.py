"""The signatures of a forward and its rules, read once, at decoration."""

import difflib
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any

from retape._core.errors import UsageError
from retape.custom.outside import Reader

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
        self.reader = Reader(fn)
        self.name: str = getattr(fn, "__qualname__", type(fn).__name__)
        signature = signature_of(fn)
        parameters = list(signature.parameters.values())
        self.names = tuple(signature.parameters)
        self.index = {name: position for position, name in enumerate(self.names)}
        self.taken = frozenset((*self.names, *RESERVED))
        self.keywords = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        if is_method and not (parameters and parameters[0].kind in _POSITIONAL):
            raise UsageError(f"{self.name} must be an ordinary method, which takes `self` first.")
        self.owner = self.names[0] if is_method else None
        # Arguments whose contents go by their own names: "weight" for "self.weight".
        self.spread = tuple(self.index[name] for name in (self.owner, self.keywords) if name)

        # Generated code binds at the interpreter's speed and with the interpreter's own errors.
        bare = [Parameter(p.name, p.kind) for p in parameters]
        passed = [
            f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else _STARS.get(p.kind, "") + p.name
            for p in parameters
        ]
        values = "".join(f"{name}, " for name in self.names)
        self.bind = _define(f"def bind{inspect.Signature(bare)}: return ({values})")
        self.invoke = _define(f"def invoke(__fn, {values}): return __fn({', '.join(passed)})")
        optional = [p for p in parameters if p.default is not p.empty]
        self.bind.__defaults__ = tuple(p.default for p in optional if p.kind in _POSITIONAL)
        self.bind.__kwdefaults__ = {p.name: p.default for p in optional if p.kind is p.KEYWORD_ONLY}
        self.bind.__qualname__ = self.name


class Rule:
    """A backward or jvp rule, and the names that it asks for."""

    flat = False  # if set, `fn` takes the call and its tensors as they are, and is trusted

    def __init__(self, fn: Callable[..., Any], forward: Forward, kind: str) -> None:
        self.fn = fn
        self.title = f"The {kind} rule of {forward.name}"
        self.owner = forward.owner
        self.reader = Reader(fn)
        first = "grad" if kind == "backward" else "tangents"
        parameters = list(signature_of(fn).parameters.values())
        leading = 2 if forward.owner else 1
        usage = f"({'self, ' if forward.owner else ''}{first}, ...)"
        head, rest = parameters[:leading], parameters[leading:]
        if len(head) < leading or any(p.kind not in _POSITIONAL for p in head):
            raise UsageError(f"{self.title} has no parameter for `{first}`. Write it as {usage}.")
        if head[-1].name in forward.taken or head[-1].name == "ctx":
            raise UsageError(
                f"{self.title} would receive the {first} as `{head[-1].name}`, a name that means "
                f"something else here. Write it as {usage}, using any free name for `{first}`, "
                "and then name the values that it needs."
            )
        for parameter in rest:
            self._check(parameter, forward, kind)
        names = [p.name for p in rest]
        self.asks_needs = "needs" in names
        self.names = tuple(name for name in (self.owner, *names) if name and name != "needs")
        self.optional = frozenset(p.name for p in rest if p.default is not p.empty)
        # For shortcut.py: whether it reads only arguments, at these positions, and the output.
        self.sources = [(name, forward.index.get(name)) for name in self.names]
        is_direct = {*forward.names, "output"}.issuperset(names)
        self.is_simple = is_direct and not (self.asks_needs or forward.has_aux)

    def _check(self, parameter: Parameter, forward: Forward, kind: str) -> None:
        name = parameter.name
        if parameter.kind not in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
            raise UsageError(
                f"{self.title} takes `{_STARS.get(parameter.kind, '')}{name}`, which cannot be "
                "filled by name. Give each value that it needs an ordinary parameter."
            )
        if name in RESERVED and name in forward.index:
            raise UsageError(
                f"{self.title} asks for `{name}`, which is both a reserved name and an argument "
                "of the forward. Rename the argument."
            )
        if name == "needs" and kind != "backward":
            raise UsageError(f"{self.title} asks for `needs`, which only a backward rule has.")

    def unknown(self, name: str, forward: Forward, stashed: Iterable[str]) -> UsageError:
        """Return the error for a parameter that nothing fills."""
        known = [*forward.names, *stashed, *RESERVED]
        fix = f"Call retape.stash({name}=...) in the forward, or give the parameter a default."
        if self.owner:
            fix += f" An attribute of the module is read as self.{name}."
        return UsageError(
            f"{self.title} asks for `{name}`, which is not an argument of the forward "
            f"({', '.join(forward.names)}), a stashed value, `output` or `needs`."
            f"{suggestion(name, known)} {fix} The gradients of several outputs arrive together, "
            "in the first parameter."
        )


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
