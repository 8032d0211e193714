"""The part of the runtime that runs for each operator and each save.

It exists twice. This package is the definition, and what runs on a machine without a compiler.
`_torch/native` has the same classes in C++, which is what makes a tape cheap. The rest of the tape
uses only the names that both have, and gets every object from a `Store`.
"""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from retape._core.errors import RetapeWarning
from retape._core.layout import Layout
from retape.saved.runtime.engine import saving
from retape.saved.runtime.engine.dial import THE_LOSS, Counter
from retape.saved.runtime.engine.graph import Recipe, Saves, Storage, Value, View
from retape.saved.runtime.engine.handles import Handle
from retape.saved.runtime.engine.journal import Charge
from retape.saved.runtime.engine.saving import Store
from retape.saved.trace import Buffer, Entry, Op

__all__ = [
    "PORTABLE",
    "THE_LOSS",
    "Charge",
    "Counter",
    "Engine",
    "Handle",
    "Recipe",
    "Saves",
    "Storage",
    "Store",
    "Value",
    "View",
    "best",
]


class Engine(NamedTuple):
    store: type[Store]
    unpack: Callable[[Handle], torch.Tensor]
    native: Any = None
    """The C++ module, if this is that engine."""


PORTABLE = Engine(Store, saving.unpack)
_lock = threading.Lock()


def best(stacklevel: int = 1) -> Engine:
    """Return the native engine, building it if need be. The first failure is a warning."""
    with _lock:
        engine, unreported = _load()
        reason = unreported.pop() if unreported else None
    if reason is not None:
        warnings.warn(
            "retape is recording operators in Python. Gradients are the same, but it is slower, "
            f"by about 0.1 ms an operator. The fast recorder is a C++ extension, and {reason}",
            RetapeWarning,
            stacklevel=stacklevel + 1,
        )
    return engine


@functools.cache
def _load() -> tuple[Engine, list[str]]:
    from retape._torch import native_engine
    from retape._torch.extension import Unavailable

    try:
        module = native_engine.load(layout=Layout, op=Op, buffer=Buffer, entry=Entry)
    except Unavailable as error:
        return PORTABLE, [str(error)]
    return Engine(module.Store, module.unpack, module), []
