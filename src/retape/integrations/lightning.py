"""Running a `Trainer` of the package `lightning` under a tape."""

from lightning.pytorch import Callback

from retape.integrations._lightning import Hooks

__all__ = ["TapeCallback"]


class TapeCallback(Hooks, Callback):
    """Runs each `training_step` under a tape, and logs its peak and replay share.

    With a limit, it takes over from the gradient checkpointing of any transformers model inside
    the module, unless that is compiled as a whole. A peak also holds in validation, test and
    prediction.

    A block lasts to the end of backward or, with manual optimization or L-BFGS, of the batch. If
    another optimizer repeats its closure, only the first call is under the tape, which warns.

    Args:
        tape: A tape of your own, for rules or a budget, in place of `peak` and `spill`.
        peak: As for `Tape`. The default is "auto".
        spill: As for `Tape`.

    Example:
        ```py
        lightning.Trainer(callbacks=[TapeCallback()]).fit(module, loader)
        ```
    """
