"""Running every call of a model under a tape, for code that does not own its training loop."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch

from retape._core.errors import RetapeError
from retape._core.tags import active
from retape._torch import call_stack, modes
from retape.saved.session import Session

if TYPE_CHECKING:
    from retape.saved.tape import Tape


class Attachment:
    """What `Tape.attach` returns. `remove()` undoes it, and so does leaving it as a context."""

    def __init__(self, tape: Tape, model: torch.nn.Module) -> None:
        self._tape, self._model = tape, weakref.ref(model)
        self._previous = call_stack.call_override(model)
        if isinstance(self._previous, _Call):
            raise RetapeError("This model already has a tape attached. Remove that one first.")
        call_stack.set_call_override(model, _Call(self))

    def remove(self) -> None:
        model = self._model()
        call = None if model is None else call_stack.call_override(model)
        if model is not None and isinstance(call, _Call) and call.attachment is self:
            call_stack.set_call_override(model, self._previous)

    def __enter__(self) -> Attachment:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class _Call:
    def __init__(self, attachment: Attachment) -> None:
        self.attachment = attachment

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tape, model = self.attachment._tape, self.attachment._model()
        assert model is not None
        call = self.attachment._previous or call_stack.ordinary_call(model)
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return call(*args, **kwargs)
        session = active.listener
        inside = isinstance(session, Session) and session.ledger is tape._ledger
        if inside or modes.backward_id() != -1:
            return call(*args, **kwargs)
        tape._open(tape._model or model)
        try:
            out = call(*args, **kwargs)
        except BaseException as error:
            tape.__exit__(type(error), error, error.__traceback__)
            raise
        tape.__exit__(None, None, None)
        return out

    def __reduce__(self) -> tuple[Any, ...]:
        # Most modules leave this attribute out of their state; recurrent ones do not.
        return type(None), ()
