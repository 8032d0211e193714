"""Control of PyTorch's autograd tape."""

import importlib
from typing import Any

from retape._core.errors import RetapeError, RetapeWarning
from retape._core.tags import tag

__all__ = ["RetapeError", "RetapeWarning", "tag"]

_PARTS = {
    "graph": "cut Window ContinuousBatch",
    "custom": "function stash CustomModule check_gradients",
    "layers": "capture_layers",
    "saved": "Tape Rule Keep Recompute Undo Offload Quantize Cast rebuild saved_tensors_hooks "
    "SavedInfo Report BudgetError",
}


def __getattr__(name: str) -> Any:
    if name == "optim":
        return importlib.import_module("retape.optim")
    for part, names in _PARTS.items():
        if name in names.split():
            return getattr(importlib.import_module(f"retape.{part}"), name)
    raise AttributeError(name)
