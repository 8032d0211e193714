"""Running the training steps of a Lightning `Trainer` under a tape."""

from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from retape._core.errors import RetapeError
from retape.integrations._callbacks import pause_checkpointing, tape_or_default
from retape.saved.attach import close_block, open_block
from retape.saved.report import summary
from retape.saved.tape import Tape

__all__ = ["TapeCallback"]


class TapeCallback(Callback):
    """Runs each `training_step` under a tape, and logs its peak and replay share.

    Lightning calls `training_step` and not the module, so the block is opened by hooks around it.

    Args:
        tape: The default is `Tape(peak="auto")`, which also takes over from the gradient
            checkpointing of any transformers model inside the module. A tape that is given leaves
            checkpointing on, and warns if that leaves it little to manage.

    Example:
        ```py
        lightning.Trainer(callbacks=[TapeCallback()]).fit(module, loader)
        ```
    """

    def __init__(self, tape: Tape | None = None) -> None:
        self.tape = tape_or_default(tape)
        self._takes_over = tape is None
        self._is_open = False
        self._restore = ExitStack()
        self._first_step = 0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._abandon()
        open_block(self.tape, pl_module)
        self._is_open, self._first_step = True, trainer.global_step
        if self._takes_over:
            pause_checkpointing(pl_module, self._restore)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # Under manual optimization and L-BFGS, more forward passes may follow in this batch.
        repeats = any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers)
        if pl_module.automatic_optimization and not repeats:
            if not self._is_open:
                self.tape._backend.warn_once(
                    "The optimizer ran training_step again in one batch, and only the first run "
                    "was under the tape. Use manual optimization, where the tape covers them all."
                )
            self._close()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._close()
        self._log(trainer)

    def _log(self, trainer: Trainer) -> None:
        """Go to the loggers directly, so that a report is made only for a step that is logged."""
        step, every = trainer.global_step, trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and step // every > self._first_step // every:
            for logger in trainer.loggers:
                logger.log_metrics(summary.metrics(self.tape.report()), step=step - 1)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close(exception)

    def _abandon(self, *_: Any, **__: Any) -> None:
        """Close the block of a batch that never ended: it was skipped, or its error was caught."""
        self._close(RetapeError("The batch was abandoned."))

    on_validation_start = on_train_epoch_end = teardown = _abandon

    def _close(self, error: BaseException | None = None) -> None:
        if self._is_open:
            self._is_open = False
            self._restore.close()
            close_block(self.tape, error)
