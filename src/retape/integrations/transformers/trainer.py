"""Running a Hugging Face `Trainer` under a tape.

`Trainer` has no events around its loss or its evaluation, and its loggers run before any callback
that a user adds. So methods are wrapped on the trainer object. A block and a pause of checkpointing
each end with the call that began them, so an exception leaves neither.
"""

import functools
import inspect
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from retape._core.errors import UsageError
from retape.graph.isolation import Patch
from retape.integrations._callbacks import Callback, Spill, block, has_peak, is_taping
from retape.saved.attach import DATA_PARALLEL, Attachment, wants_block
from retape.saved.memory import meters
from retape.saved.report import summary
from retape.saved.tape import Tape

Method = Callable[..., Any]

# By id of the model, and of the trainer. Trainer has no event for an exception, so an interrupted
# run leaves its tape in place, and the next run has to find it.
_attached: weakref.WeakValueDictionary[int, Attachment] = weakref.WeakValueDictionary()
_wrapped: weakref.WeakValueDictionary[int, ExitStack] = weakref.WeakValueDictionary()
_prepared: weakref.WeakSet[Trainer] = weakref.WeakSet()


class TapeCallback(Callback, TrainerCallback):
    """Trains under a tape, and adds its peak and replay share to the trainer's logs.

    With a limit, it takes over from gradient checkpointing, unless the whole model is compiled, and
    covers all of `compute_loss`. A peak also holds in evaluation and generation. A tape with only
    rules covers the calls of the model, and not a loss computed from their output.

    Args:
        tape: A tape of your own, for rules or a budget, in place of `peak` and `spill`.
        peak: As for `Tape`. The default is "auto".
        spill: As for `Tape`.

    Example:
        ```py
        trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[TapeCallback()])
        trainer.train()
        ```
    """

    def __init__(
        self, tape: Tape | None = None, *, peak: int | str | None = None, spill: Spill = None
    ) -> None:
        super().__init__(tape, peak=peak, spill=spill)
        self._undo = ExitStack()  # Ends with the run.
        self._pause = ExitStack()  # Ends with the step, and gives checkpointing back.

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        _prepare(_calling_trainer(state))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.n_gpu > 1:
            raise UsageError(f"Trainer sees {args.n_gpu} GPUs in one process. {DATA_PARALLEL}")
        model, trainer = kwargs["model"], _calling_trainer(state)
        self.remove()
        for leftover in _attached.get(id(model)), _wrapped.get(id(trainer)):
            if leftover is not None:
                leftover.__exit__(None, None, None)
        self._undo = undo = ExitStack()
        _attached[id(model)] = undo.enter_context(self.tape.attach(model))
        if trainer is None:
            return
        _prepare(trainer)
        _wrapped[id(trainer)] = undo
        if trainer.optimizer is not None:  # After a resume, it has state before its first step.
            meters.note_optimizer(getattr(trainer.optimizer, "optimizer", trainer.optimizer))
        wrappers: dict[str, Method] = {"log": self._log}
        if self.tape._backend.settings.is_limited:
            wrappers["training_step"] = functools.partial(self._step, model, args.torch_compile)
            wrappers["compute_loss"] = functools.partial(self._loss, model)
        # Online trainers, such as GRPO's, generate their batch there.
        if has_peak(self.tape) and type(trainer)._prepare_inputs is not Trainer._prepare_inputs:
            wrappers["_prepare_inputs"] = functools.partial(self._in_block, model)
        for name, wrapper in wrappers.items():
            undo.callback(_wrap(trainer, name, wrapper).undo)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.remove()

    def remove(self) -> None:
        """Take the tape off the model and the trainer. Needed only after `train()` has raised."""
        self._undo.close()

    def _step(
        self, model: torch.nn.Module, compiled: bool, step: Method, /, *args: Any, **kwargs: Any
    ) -> Any:
        """The pause includes backward, where a cached loss calls the model again."""
        with self._pause:
            self._take_over(model, self._pause, compiled)
            loss = step(*args, **kwargs)
            self._refuse_overwritten_save()
        return loss

    def _loss(self, model: torch.nn.Module, compute: Method, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and not (wants_block(self.tape) or is_taping()):
            self._pause.close()  # Other hooks take the saves, so the tape replaces nothing.
        loss = self._in_block(model, compute, *args, **kwargs)
        self._refuse_overwritten_save()
        return loss

    def _in_block(self, model: torch.nn.Module, call: Method, /, *args: Any, **kwargs: Any) -> Any:
        with block(self.tape, model) if wants_block(self.tape) else nullcontext():
            return call(*args, **kwargs)

    def _log(self, log: Method, /, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self.tape._tally is not None:
            logs.update(summary.metrics(self.tape.report()))
        log(logs, *args, **kwargs)


def _prepare(trainer: Trainer | None) -> None:
    """Wrap what also runs outside `train()`, or before its first event.

    These wrappers stay, and do nothing once the trainer has no `TapeCallback`.
    """
    if trainer is not None and trainer not in _prepared:
        _prepared.add(trainer)
        for name in "prediction_step", "_load_optimizer_and_scheduler":
            _wrap(trainer, name, functools.partial(_within_peak, trainer))


def _within_peak(trainer: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, TapeCallback):
                stack.enter_context(callback._evaluating(trainer.model))
        return method(*args, **kwargs)


def _calling_trainer(state: TrainerState) -> Trainer | None:
    """Return the trainer that sent an event. It passes callbacks its parts, and never itself."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            if isinstance(caller, Trainer) and caller.state is state:
                return caller
    return None


def _wrap(trainer: Trainer, name: str, wrapper: Method) -> Patch:
    """Have `wrapper` called with the method and its arguments, until the result is undone."""
    method = getattr(trainer, name)
    return Patch(vars(trainer), name, functools.wraps(method)(functools.partial(wrapper, method)))
