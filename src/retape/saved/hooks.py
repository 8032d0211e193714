"""Saved-tensor hooks that are told which tensor they were handed."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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


@contextmanager
def saved_tensors_hooks(
    pack: Callable[[torch.Tensor, SavedInfo], Any],
    unpack: Callable[[Any], torch.Tensor],
    *,
    model: torch.nn.Module | None = None,
) -> Iterator[None]:
    """Like torch's context of this name, but `pack(tensor, info)` knows what it is packing.

    `pack` runs once for each save that a graph still needs, when the forward code lets go of the
    tensor or at the end of the block. Its tensor is detached, so returning it is safe. Blocks
    nest, in one another or in a `Tape`, and the innermost one takes the save. Autograd's check
    for in-place changes stays on.
    """
    if not _accepts(pack, 2) or not _accepts(unpack, 1):
        raise UsageError("saved_tensors_hooks takes two functions: pack(tensor, info), unpack(x).")
    names, session = module_names(model), active.listener
    outermost = not isinstance(session, Session)
    with ExitStack() as stack:
        if isinstance(session, Session):
            hooks = torch.autograd.graph.saved_tensors_hooks(session.pack, unpack_handle)
            stack.enter_context(hooks)
        else:
            session = Session(Ledger(), names, is_tape=False)
            stack.enter_context(session.running())
        previous = session.hooks, session.names
        session.hooks, session.names = Hooks(pack, unpack), names or session.names
        session.consumers.wanted = session.ledger.packs = True
        try:
            yield
            with moves.working(session.ledger):
                session.flush()
        finally:
            session.hooks, session.names = previous
    if outermost:
        warn_unused(session.ledger, stacklevel=4)


def _accepts(function: Callable[..., Any], count: int) -> bool:
    """`pack` runs some time after the save, so a wrong signature would surface far from here."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in without a signature
        pass
    return True
