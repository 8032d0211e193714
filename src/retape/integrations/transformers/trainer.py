"""Running the forward passes of a Hugging Face `Trainer` under a tape."""

import weakref
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from retape._core.errors import UsageError
from retape.saved.attach import DATA_PARALLEL, Attachment
from retape.saved.tape import Tape

# By id of the model. Trainer has no event for an exception, so an interrupted run leaves its tape
# attached, and the next run has to find it.
_attached: weakref.WeakValueDictionary[int, Attachment] = weakref.WeakValueDictionary()


class TapeCallback(TrainerCallback):
    """Attach `tape` to the model while it trains: `Trainer(callbacks=[TapeCallback(tape)])`."""

    def __init__(self, tape: Tape) -> None:
        if not isinstance(tape, Tape):
            raise UsageError(
                f'TapeCallback takes a Tape, such as Tape(budget="4GiB"), not {tape!r}.'
            )
        self.tape = tape
        self._attachment: Attachment | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.n_gpu > 1:
            raise UsageError(f"Trainer sees {args.n_gpu} GPUs in one process. {DATA_PARALLEL}")
        model = kwargs["model"]
        self.remove()
        if (leftover := _attached.get(id(model))) is not None:
            leftover.remove()
        self._attachment = _attached[id(model)] = self.tape.attach(model)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.remove()

    def remove(self) -> None:
        """Detach the tape. Needed only after `train()` has raised."""
        attachment, self._attachment = self._attachment, None
        if attachment is not None:
            attachment.remove()
