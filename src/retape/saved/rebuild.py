"""`rebuild`: the user's own way back from later tensors to an earlier one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from retape._core import pytree
from retape._core.errors import UsageError
from retape._core.tags import active
from retape._torch.storage import kind_of, parameter_of
from retape.saved.backend import Block
from retape.saved.info import Inverse

T = TypeVar("T", bound=torch.Tensor)


def rebuild(
    t: T,
    fn: Callable[..., torch.Tensor],
    *args: Any,
    exact: bool = True,
    keep_every: int | None = None,
) -> T:
    """Declare that `t` equals `fn(*args)`, so that the tape may drop `t`. Returns `t`.

    Outside a `Tape` this does nothing.

    Args:
        t: A plain dense tensor.
        fn: Runs during backward, without gradients and under the autocast state of this call. Its
            side effects happen again, and tensors that it closes over are not watched.
        *args: Any values. Tensors may be nested in lists, tuples and dicts, and are kept unless
            they are rebuilt in their turn. A cycle is an error.
        exact: If True, a result that differs from `t` in any bit is an error. If False it may
            drift, the report marks it as lossy, and drawing random numbers is an error.
        keep_every: Keeps every n-th value of a chain, so that drift builds up over fewer steps.

    Example:
        ```python
        x = torch.randn(100, requires_grad=True)
        with retape.Tape():
            old = x * 2
            loss, new = old.sin().sum(), old.roll(1)
            retape.rebuild(old, torch.roll, new, -1)
        loss.backward()
        ```
    """
    if not isinstance(t, torch.Tensor) or not callable(fn):
        raise UsageError("rebuild(t, fn, *args) takes a tensor, then a function that returns it.")
    if keep_every is not None and (type(keep_every) is not int or keep_every < 1):
        raise UsageError(f"keep_every must be a positive integer or None, not {keep_every!r}.")
    block = active.listener
    if not (isinstance(block, Block) and block.is_tape and torch.is_grad_enabled()):
        return t
    if any(kind_of(tensor) is None for tensor in pytree.tensors((t, args))):
        raise UsageError("rebuild() works on plain dense tensors, not on sparse or wrapped ones.")
    if parameter_of(t) is not None:
        raise UsageError("rebuild() was given a parameter. Its model keeps it, so drop this call.")
    block.rebuild(t, Inverse(fn, args, exact, keep_every))
    return t
