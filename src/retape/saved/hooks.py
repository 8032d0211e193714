"""Saved-tensor hooks that are told which tensor they were handed."""

import inspect
import threading
from collections.abc import Callable
from contextlib import ContextDecorator
from types import TracebackType
from typing import Any

import torch

from retape._core.errors import UsageError
from retape._core.tags import active
from retape._torch import function_calls
from retape._torch.interrupts import Scope, Steps, scope, watched
from retape.saved.advice import warn_unused
from retape.saved.backend import Block, Settings
from retape.saved.backends import new_backend, new_block
from retape.saved.info import Hooks, SavedInfo
from retape.saved.tape import check_model


class saved_tensors_hooks(ContextDecorator):
    """Like torch's context of this name, but `pack(tensor, info)` knows what it is packing.

    It differs from torch's in four more ways:

    - `pack` runs late: when the forward code lets go of the tensor, or at the end of the block,
      since packing sooner would free nothing. It does not run for a graph that is gone by then.
    - The tensor is detached, so returning it makes no cycle. It shares the original's memory, so
      an in-place operator on it is an error.
    - Autograd's check for in-place changes stays on.
    - Blocks nest, in one another or in a `Tape`, and the innermost one takes the save. What `pack`
      returns is outside the tape's budget.

    Args:
        pack: Takes the tensor and its `SavedInfo`, and returns anything.
        unpack: Takes that, and returns a tensor of the original's shape and dtype.
        model: Gives saves their module names.

    Example:
        ```py
        def pack(tensor, info):
            return tensor.cpu() if info.tag == "keys" else tensor, tensor.device


        with retape.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1])):
            loss = model(x).sum()
        ```
    """

    def __init__(
        self,
        pack: Callable[[torch.Tensor, SavedInfo], Any],
        unpack: Callable[[Any], torch.Tensor],
        *,
        model: torch.nn.Module | None = None,
    ) -> None:
        if not _accepts(pack, 2) or not _accepts(unpack, 1):
            raise UsageError(
                "saved_tensors_hooks takes two functions: pack(tensor, info), unpack(x)."
            )
        self._hooks, self._model = (pack, unpack), model
        self._blocks: dict[int, list[Scope]] = {}
        """The open blocks of each thread, innermost last."""

    def __enter__(self) -> None:
        block = _block(Hooks(*self._hooks), self._model)
        blocks = self._blocks.setdefault(threading.get_ident(), [])
        try:
            blocks.append(block)
            block.enter_for(self)
        except BaseException:
            block.leave(failed=True)
            raise

    @watched
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        blocks = self._blocks[threading.get_ident()]
        while blocks[-1].is_over:
            blocks.pop()  # it failed to open, or Ctrl-C closed it
        blocks[-1].leave(failed=kind is not None)
        blocks.pop()


@scope
def _block(own: Hooks, model: torch.nn.Module | None) -> Steps:
    check_model(model)
    block = active.listener
    if isinstance(block, Block):
        with function_calls.hooked(block.pack, block.unpack), block.hooked(own, model):
            yield
        return
    block = new_block(new_backend(Settings(), stacklevel=4), model, is_tape=False)
    with block.running(), block.hooked(own, None):
        yield
    warn_unused(block.backend.matcher, block.backend.tally, stacklevel=5)


def _accepts(function: Callable[..., Any], count: int) -> bool:
    """Check early: `pack` runs after the save, so its error would be raised far from the cause."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in without a signature
        pass
    return True
