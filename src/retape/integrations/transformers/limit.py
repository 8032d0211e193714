"""The tape behind `chunked_loss(peak=...)`."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers.cache_utils import Cache

from retape._core.errors import UsageError
from retape._core.tags import active
from retape.integrations.transformers.cache import BoundedCache
from retape.saved.attach import close_block, open_block
from retape.saved.policies.base import Undo
from retape.saved.rules import Rule
from retape.saved.tape import Tape

# A tape learns from one step what the next will need, and warns once, so it lasts as long as its
# model. It is given the model for each block, and so does not keep it alive.
_tapes: weakref.WeakKeyDictionary[torch.nn.Module, tuple[object, Tape]]
_tapes = weakref.WeakKeyDictionary()


@contextmanager
def within_peak(
    model: torch.nn.Module, causal: torch.nn.Module, cache: Cache, peak: Any, spill: Any
) -> Iterator[None]:
    """Run a call of `model`, which is or wraps `causal`, under that model's tape."""
    if peak is None and spill is not None:
        raise UsageError('spill= says where to move tensors, so give peak= too, such as "auto".')
    if peak is None or not torch.is_grad_enabled():
        yield
        return
    if getattr(active.listener, "is_tape", False):
        raise UsageError(
            "chunked_loss(peak=...) opens a tape of its own, and one is already active, as under "
            'TapeCallback. Remove that one, or give it Rule(Undo(), tag=["keys", "values"]) and '
            "the limit, and leave out peak= here."
        )
    rules = [Rule(Undo(), tag=["keys", "values"])] if isinstance(cache, BoundedCache) else []
    settings = rules, repr(peak), repr(spill)
    known, tape = _tapes.get(causal, (None, None))
    if tape is None or known != settings:
        tape = Tape(*rules, peak=peak, spill=spill)
        _tapes[causal] = settings, tape
    with ExitStack() as stack:
        open_block(tape, model)
        stack.push(lambda _, error, __: close_block(tape, error))
        yield
