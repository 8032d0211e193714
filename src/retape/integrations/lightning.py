"""Running the training steps of a Lightning `Trainer` under a tape."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from retape._core.errors import RetapeError, UsageError
from retape.saved.attach import close_block, open_block
from retape.saved.tape import Tape

__all__ = ["TapeCallback"]


class TapeCallback(Callback):
    """Run each `training_step` under `tape`: `Trainer(callbacks=[TapeCallback(tape)])`.

    Lightning calls `training_step` and not the module, so the block is opened by hooks around it.
    """

    def __init__(self, tape: Tape) -> None:
        if not isinstance(tape, Tape):
            raise UsageError(
                f'TapeCallback takes a Tape, such as Tape(budget="4GiB"), not {tape!r}.'
            )
        self.tape = tape
        self._is_open = False

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._abandon()
        open_block(self.tape, pl_module)
        self._is_open = True

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # Under manual optimization and L-BFGS, more forward passes may follow in this batch.
        repeats = any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers)
        if pl_module.automatic_optimization and not repeats:
            self._close()

    def on_train_batch_end(self, *_: Any) -> None:
        self._close()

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
            close_block(self.tape, error)
