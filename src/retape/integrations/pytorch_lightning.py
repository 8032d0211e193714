"""Running a `Trainer` of the package `pytorch_lightning` under a tape."""

from pytorch_lightning import Callback

from retape.integrations._lightning import Hooks

__all__ = ["TapeCallback"]


class TapeCallback(Hooks, Callback):
    """The same as `retape.integrations.lightning.TapeCallback`, for `pytorch_lightning`."""
