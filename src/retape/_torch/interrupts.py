"""Contexts that Ctrl-C cannot leave half open.

CPython delivers a signal on entering a Python function, after a call of a C function, and where a
loop jumps back. So no `__exit__` that is written in Python is sure to start, and the traceback then
keeps whatever it should have closed alive. Two rules make up for that:

1. A `with` statement holds its bound `__exit__` until it is left, in whatever way. A weak reference
   to that object closes the context, should the call itself not have done so.
2. Undoing that takes more than one C call is written so that it can be repeated, and is called
   once more if it is interrupted.

One interrupt cannot defeat both attempts.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any, ParamSpec

import torch

from retape._torch.modes import never_compile

P = ParamSpec("P")
Steps = Generator[None, None, None]
_latest = threading.local()


class _WatchedExit:
    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    @never_compile
    def __get__(self, instance: object, kind: type | None = None) -> Callable[..., None]:
        if instance is None:
            return self._method
        # Not a bound method, which the interpreter would let go of before calling it.
        bound = functools.partial(self._method, instance)
        _latest.exit = weakref.ref(bound)
        return bound


def watched(method: Callable[..., None]) -> Any:
    """Decorate an `__exit__`, so that `Scope.enter_for` can tell when its statement is left."""
    return _WatchedExit(never_compile(method))


class Scope:
    """Runs a generator up to its `yield`, and at the end resumes it or, on an error, closes it."""

    __slots__ = ("_steps", "_watch")

    @never_compile
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._watch: object = None

    @property
    def is_over(self) -> bool:
        return self._steps.gi_frame is None  # type: ignore[attr-defined]

    def enter_for(self, owner: object) -> None:
        """Start, within the `__enter__` of `owner`, whose `__exit__` is to call `leave`."""
        steps, reference = self._steps, getattr(_latest, "exit", None)
        try:
            bound = None if reference is None else reference()
            if bound is not None and bound.args[0] is owner:
                self._watch = weakref.ref(bound, lambda _: steps.close())
            bound = None  # or a traceback would hold it
            next(steps)
        except BaseException:
            bound = None
            steps.close()
            raise

    def leave(self, failed: bool) -> None:
        if failed:
            self._steps.close()
        else:
            next(self._steps, None)
        self._watch = None

    @never_compile
    def __enter__(self) -> None:
        self.enter_for(self)

    @watched
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.leave(kind is not None)


def scope(function: Callable[P, Steps]) -> Callable[P, Scope]:
    """Like `contextlib.contextmanager`, except that the generator is not shown the error."""

    @functools.wraps(function)
    @never_compile
    def make(*args: P.args, **kwargs: P.kwargs) -> Scope:
        return Scope(function(*args, **kwargs))

    return make


@scope
def finally_(undo: Callable[[], object]) -> Steps:
    """Call `undo` at the end, to completion. It has to be harmless to call it twice."""
    try:
        yield
    finally:
        try:
            undo()
        except BaseException:
            undo()
            raise


@scope
def grad_mode(enabled: bool) -> Steps:
    """Like `torch.set_grad_enabled`, which Ctrl-C can leave in force."""
    before = torch.is_grad_enabled()
    try:
        torch._C._set_grad_enabled(enabled)
        yield
    finally:
        torch._C._set_grad_enabled(before)
