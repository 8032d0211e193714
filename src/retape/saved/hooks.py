"""Saved-tensor hooks that are told which tensor they were handed."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ContextDecorator, ExitStack, contextmanager
from types import TracebackType
from typing import Any

import torch

from retape._core.errors import UsageError
from retape._core.tags import active
from retape.saved.advice import warn_unused
from retape.saved.info import SavedInfo
from retape.saved.runtime.engine import PORTABLE
from retape.saved.runtime.notes import Hooks
from retape.saved.runtime.owner import Runtime
from retape.saved.session import Session, module_names


class saved_tensors_hooks(ContextDecorator):
    """Like torch's context of this name, but `pack(tensor, info)` knows what it is packing.

    `pack` runs once for each save that a graph still needs, when the forward code lets go of the
    tensor or at the end of the block. Its tensor is detached, so returning it is safe. Blocks
    nest, in one another or in a `Tape`, and the innermost one takes the save. Autograd's check
    for in-place changes stays on.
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
        self._blocks: dict[int, list[AbstractContextManager[None]]] = {}
        """The open blocks of each thread, innermost last."""

    def __enter__(self) -> None:
        block = _block(Hooks(*self._hooks), self._model)
        blocks = self._blocks.setdefault(threading.get_ident(), [])
        try:
            block.__enter__()
            blocks.append(block)
        except KeyboardInterrupt as error:  # `with` calls no __exit__ if __enter__ raises
            if block in blocks:
                self.__exit__(KeyboardInterrupt, error, None)
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._blocks[threading.get_ident()].pop().__exit__(kind, error, traceback)


@contextmanager
def _block(own: Hooks, model: torch.nn.Module | None) -> Iterator[None]:
    names, session = module_names(model), active.listener
    outermost = not isinstance(session, Session)
    with ExitStack() as stack:
        if isinstance(session, Session):
            stack.enter_context(session.autograd_hooks())
        else:
            # Hooks need Python for every save and operator, so C++ would gain them nothing.
            session = Session(Runtime(PORTABLE), model, is_tape=False)
            stack.enter_context(session.running())
        with session.hooked(own, names):
            yield
    if outermost:
        warn_unused(session.runtime, session.tally, stacklevel=5)


def _accepts(function: Callable[..., Any], count: int) -> bool:
    """`pack` runs some time after the save, so a wrong signature would surface far from here."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in without a signature
        pass
    return True
