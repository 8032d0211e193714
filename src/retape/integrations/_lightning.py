"""The hooks of a Lightning callback, for both packages, whose classes do not mix.

Lightning calls `training_step` and not the module, so a block is opened by the hooks around it.
"""

from contextlib import ExitStack
from typing import Any

import torch

from retape._core.errors import RetapeError
from retape.integrations._callbacks import Callback, Spill, block
from retape.saved.memory import meters
from retape.saved.report import summary
from retape.saved.tape import Tape


class Hooks(Callback):
    def __init__(
        self, tape: Tape | None = None, *, peak: int | str | None = None, spill: Spill = None
    ) -> None:
        super().__init__(tape, peak=peak, spill=spill)
        self._batch: ExitStack | None = None
        """Closes the block of the running batch, and gives checkpointing back."""
        self._first_step = self._passes = 0

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._abandon()
        for optimizer in trainer.optimizers:
            meters.note_optimizer(optimizer)  # After a resume, it has state before its first step.
        self._first_step, self._passes = trainer.global_step, 0
        self._batch = ExitStack()
        self._take_over(pl_module, self._batch)
        self._batch.enter_context(block(self.tape, pl_module))

    def on_before_backward(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._passes += 1
        if self._batch is None:
            self.tape._backend.warn_once(
                "The optimizer ran training_step again in one batch, and only the first run "
                "was under the tape. Use manual optimization, where the tape covers them all."
            )
        elif self._passes == 1:  # Later, an optimizer may have written the weights.
            self._refuse_overwritten_save()

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        # Under manual optimization and L-BFGS, more forward passes may follow in this batch.
        repeats = any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers)
        if pl_module.automatic_optimization and not repeats:
            self._close()

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._close()
        # Go to the loggers directly, so that a report is made only for a step that is logged.
        step, every = trainer.global_step, trainer.log_every_n_steps
        if every and step // every > self._first_step // every:
            for logger in trainer.loggers:
                logger.log_metrics(summary.metrics(self.tape.report()), step=step - 1)

    def _begin_evaluation(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._abandon()
        self._batch = ExitStack()
        self._batch.enter_context(self._evaluating(pl_module))

    def _end_evaluation(self, *_: Any, **__: Any) -> None:
        self._close()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_evaluation
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_evaluation

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def _abandon(self, *_: Any, **__: Any) -> None:
        """Close the block of a batch that never ended: it was skipped, or its error was caught."""
        self._close(RetapeError("The batch was abandoned."))

    on_validation_start = on_train_epoch_end = teardown = _abandon

    def _close(self, error: BaseException | None = None) -> None:
        batch, self._batch = self._batch, None
        if batch is not None:
            batch.__exit__(None if error is None else type(error), error, None)
