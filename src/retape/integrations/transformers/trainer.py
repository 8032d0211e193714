"""Running the forward passes of a Hugging Face `Trainer` under a tape.

`Trainer` has no event around its loss, and its loggers run before any callback that a user adds.
So while it trains, `compute_loss` and `log` are wrapped on the trainer object. The block and the
pause of checkpointing both end with the call of `compute_loss`, so an exception leaves neither.
"""

import functools
import inspect
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from retape._core.errors import UsageError
from retape.integrations._callbacks import pause_checkpointing, tape_or_default
from retape.saved.attach import DATA_PARALLEL, Attachment, _wants_block, close_block, open_block
from retape.saved.report import summary
from retape.saved.tape import Tape

# By id of the model, and of the trainer. Trainer has no event for an exception, so an interrupted
# run leaves its tape in place, and the next run has to find it.
_attached: weakref.WeakValueDictionary[int, Attachment] = weakref.WeakValueDictionary()
_wrapped: weakref.WeakValueDictionary[int, ExitStack] = weakref.WeakValueDictionary()


class TapeCallback(TrainerCallback):
    """Trains under a tape, and adds its peak and replay share to the trainer's logs.

    A tape with `peak=` covers all of `compute_loss`, and so a loss that the trainer computes from
    the model's output. Any other tape covers the calls of the model.

    Args:
        tape: The default is `Tape(peak="auto")`, which also takes over from gradient checkpointing,
            unless the whole model is compiled. A tape that is given leaves checkpointing on,
            and warns if that leaves it little to manage.

    Example:
        ```py
        trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[TapeCallback()])
        trainer.train()
        ```
    """

    def __init__(self, tape: Tape | None = None) -> None:
        self.tape = tape_or_default(tape)
        self._takes_over = tape is None
        self._undo = ExitStack()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.n_gpu > 1:
            raise UsageError(f"Trainer sees {args.n_gpu} GPUs in one process. {DATA_PARALLEL}")
        model, trainer = kwargs["model"], _calling_trainer(state)
        self.remove()
        if (attachment := _attached.get(id(model))) is not None:
            attachment.remove()
        if (leftover := _wrapped.get(id(trainer))) is not None:
            leftover.close()
        self._undo = undo = ExitStack()
        _attached[id(model)] = undo.enter_context(self.tape.attach(model))
        if trainer is None:
            return
        _wrapped[id(trainer)] = undo
        _wrap(undo, trainer, "log", self._log)
        if self.tape._peak is not None:
            takes_over = self._takes_over and not args.torch_compile
            _wrap(undo, trainer, "compute_loss", functools.partial(self._loss, model, takes_over))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.remove()

    def remove(self) -> None:
        """Take the tape off the model and the trainer. Needed only after `train()` has raised."""
        self._undo.close()

    def _loss(
        self,
        model: torch.nn.Module,
        takes_over: bool,
        compute_loss: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not _wants_block(self.tape):
            return compute_loss(*args, **kwargs)
        with ExitStack() as stack:
            if takes_over:
                pause_checkpointing(model, stack)
            open_block(self.tape, model)
            stack.push(lambda _, error, __: close_block(self.tape, error))
            return compute_loss(*args, **kwargs)

    def _log(
        self, log: Callable[..., None], /, logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> None:
        if "loss" in logs and self.tape._tally is not None:
            logs.update(summary.metrics(self.tape.report()))
        log(logs, *args, **kwargs)


def _calling_trainer(state: TrainerState) -> Trainer | None:
    """Return the trainer that sent an event. It passes callbacks its parts, and never itself."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            if isinstance(caller, Trainer) and caller.state is state:
                return caller
    return None


def _wrap(undo: ExitStack, trainer: Trainer, name: str, wrapper: Callable[..., Any]) -> None:
    method = getattr(trainer, name)
    if name in vars(trainer):
        undo.callback(setattr, trainer, name, method)
    else:
        undo.callback(vars(trainer).pop, name, None)
    setattr(trainer, name, functools.wraps(method)(functools.partial(wrapper, method)))
