"""Choosing a tape's back end: the engine if it can be built, and else the fallback."""

import threading
import warnings

import torch

from retape._core.errors import RetapeWarning
from retape._torch.extension import Unavailable
from retape.saved import store
from retape.saved.backend import Backend, Block, Settings
from retape.saved.fallback.backend import Fallback
from retape.saved.fallback.block import FallbackBlock
from retape.saved.runtime import Runtime
from retape.saved.session import Session

_lock = threading.Lock()
_reported: set[Unavailable] = set()


def has_engine() -> bool:
    with _lock:
        return not isinstance(store.load_engine(), Unavailable)


def new_backend(settings: Settings, stacklevel: int) -> Backend:
    """The first fallback of a process comes with a warning."""
    with _lock:
        found = store.load_engine()
        if not isinstance(found, Unavailable):
            return Runtime(settings)
        is_first = found not in _reported
        _reported.add(found)
    if is_first:
        warnings.warn(
            "retape is running without its C++ engine. Gradients are the same, but it moves saved "
            "tensors to slower memory where the engine would recompute them, which is slower, and "
            f"it can only estimate a peak. The engine is missing because {found}",
            RetapeWarning,
            stacklevel=stacklevel + 1,
        )
    return Fallback(settings)


def new_block(backend: Backend, model: torch.nn.Module | None, is_tape: bool) -> Block:
    if isinstance(backend, Fallback):
        return FallbackBlock(backend, model, is_tape)
    assert isinstance(backend, Runtime)
    return Session(backend, model, is_tape)
