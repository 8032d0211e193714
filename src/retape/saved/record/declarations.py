"""`repeatable`: which custom Functions a tape may run again."""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import torch

from retape._core.errors import UsageError
from retape.saved.record.known import KNOWN

F = TypeVar("F")
_declared: weakref.WeakKeyDictionary[type, tuple[str, ...]] = weakref.WeakKeyDictionary()


@overload
def repeatable(function: F, /, *, overwrites: str | Sequence[str] = ()) -> F: ...
@overload
def repeatable(*, overwrites: str | Sequence[str] = ()) -> Callable[[F], F]: ...
def repeatable(function: Any = None, /, *, overwrites: str | Sequence[str] = ()) -> Any:
    """Declare that a tape may run the forward of `function` again, and return `function`.

    That is true if the forward has no side effect, and gives the same bits for the same arguments.
    It may draw from torch's default generators. A tape never runs any other Function twice: it
    keeps or moves the results. Subclasses are not covered.

    A call still runs only once if it writes to outside memory other than its arguments, calls
    `backward()`, sets a `.grad`, runs a collective, draws from its own generator or while another
    thread draws, or takes uninitialised memory or a sparse, nested or wrapper tensor that is not a
    leaf. So does compiled code, in a process that uses inductor's CUDA graphs.

    Args:
        function: A subclass of `torch.autograd.Function`, a `retape.function`, or a
            `CustomModule` class, which covers the subclasses that inherit its forward and rules.
        overwrites: The names of the forward's parameters whose memory a kernel writes through a
            pointer. Writes by torch's own operators need not be named.

    Example:
        ```py
        @retape.repeatable
        class FusedNorm(torch.autograd.Function): ...

        retape.repeatable(library.RotaryFunction, overwrites=["q", "k"])
        ```
    """
    if function is None:
        return functools.partial(repeatable, overwrites=overwrites)
    names = (overwrites,) if isinstance(overwrites, str) else tuple(overwrites)
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        parameters = _parameters(function)
        for name in names:
            if name not in parameters:
                raise UsageError(
                    f"The forward of {function.__name__} has no parameter {name!r} to overwrite. "
                    f"It has: {', '.join(parameters)}."
                )
        _declared[function] = names
    elif hasattr(function, "_function_classes") and not names:
        _declared.update(dict.fromkeys(function._function_classes(), ()))
    elif hasattr(function, "_function_classes"):
        raise UsageError("A retape.function must not overwrite its arguments through a pointer.")
    else:
        raise UsageError(
            "repeatable() takes a subclass of torch.autograd.Function, or a retape.function, not "
            f"{function!r}. Pass the class itself, not its `apply`."
        )
    return function


def _parameters(function: Any) -> list[str]:
    """Return the names of what `apply` takes, in order."""
    names = list(inspect.signature(function.forward).parameters)
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    return names[takes_context:]


def overwritten_by(function: type, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
    """Return the arguments that a repeatable call overwrites, or None if it is not repeatable."""
    names = _declared.get(function, KNOWN.get(f"{function.__module__}.{function.__qualname__}"))
    if not names:
        return None if names is None else []
    parameters = _parameters(function)
    if not set(names) <= set(parameters):
        return None  # another version of a known library
    given = dict(zip(parameters, args, strict=False)) | kwargs
    return [given.get(name) for name in names]
