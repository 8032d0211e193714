"""Control of PyTorch's autograd tape: name and pack, cut, define, capture."""

import importlib as _importlib
from typing import TYPE_CHECKING

from retape._core.errors import RetapeError, RetapeWarning
from retape._core.tags import tag
from retape._torch.support import complaint as _complaint

if TYPE_CHECKING:
    from retape import layers, optim
    from retape.custom import CustomModule, check_gradients, function, stash
    from retape.graph import ContinuousBatch, Window, cut
    from retape.layers import capture_layers
    from retape.saved import (
        BudgetError,
        Cast,
        Keep,
        Offload,
        Quantize,
        Recompute,
        Report,
        Rule,
        SavedInfo,
        Tape,
        Undo,
        place,
        rebuild,
        repeatable,
        saved_tensors_hooks,
    )
    from retape.solvers import implicit

    __version__: str

__all__ = [
    "BudgetError",
    "Cast",
    "ContinuousBatch",
    "CustomModule",
    "Keep",
    "Offload",
    "Quantize",
    "Recompute",
    "Report",
    "RetapeError",
    "RetapeWarning",
    "Rule",
    "SavedInfo",
    "Tape",
    "Undo",
    "Window",
    "capture_layers",
    "check_gradients",
    "cut",
    "function",
    "implicit",
    "layers",
    "optim",
    "place",
    "rebuild",
    "repeatable",
    "saved_tensors_hooks",
    "stash",
    "tag",
]

# Each part loads on first use, so that `import retape` costs next to nothing.
_PARTS = {
    "custom": ("CustomModule", "check_gradients", "function", "stash"),
    "graph": ("ContinuousBatch", "Window", "cut"),
    "layers": ("capture_layers",),
    "solvers": ("implicit",),
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for valid

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _version()
        if name not in __all__:
            raise AttributeError(f"module 'retape' has no attribute {name!r}")
        if (message := _complaint()) is not None:
            raise RetapeError(message)
        if name in ("layers", "optim"):
            return _importlib.import_module(f"retape.{name}")
        part = next((part for part, names in _PARTS.items() if name in names), "saved")
        found = globals()[name] = getattr(_importlib.import_module(f"retape.{part}"), name)
        return found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _version() -> str:
    from importlib import metadata  # slow to import

    try:
        return metadata.version("retape")
    except metadata.PackageNotFoundError:  # a source tree that was never installed
        return "0+unknown"
