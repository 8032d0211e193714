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
from retape.saved import moves
from retape.saved.handles import Hooks
from retape.saved.info import SavedInfo
from retape.saved.ledger import Ledger
from retape.saved.session import Session, module_names
from retape.saved.tape import warn_unused
from retape.saved.unpack import unpack as unpack_handle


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
            hooks = torch.autograd.graph.saved_tensors_hooks(session.pack, unpack_handle)
            stack.enter_context(hooks)
        else:
            session = Session(Ledger(), names, is_tape=False)
            stack.enter_context(session.running())
        previous = session.hooks, session.names, session.ledger.packs
        session.hooks, session.names = own, names or session.names
        session.consumers.wanted = session.ledger.packs = True
        try:
            yield
            with moves.working(session.ledger):
                session.flush()
        finally:
            session.hooks, session.names, session.ledger.packs = previous
    if outermost:
        warn_unused(session.ledger, stacklevel=5)


def _accepts(function: Callable[..., Any], count: int) -> bool:
    """`pack` runs some time after the save, so a wrong signature would surface far from here."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in without a signature
        pass
    return True
