"""The tape behind `chunked_loss(peak=...)`."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from retape._core.tags import active
from retape.saved import Rule, Tape, Undo

# A tape learns from one step what the next will need, and warns once, so it lasts as long as its
# model. It is lent the model for each block, and so does not keep it alive.
_tapes: weakref.WeakKeyDictionary[nn.Module, dict[Any, "PeakTape"]] = weakref.WeakKeyDictionary()


def in_tape() -> bool:
    return getattr(active.listener, "is_tape", False)


class PeakTape:
    """A tape with a peak, and with `Undo()` for the keys and values if `undo`."""

    def __init__(self, peak: Any, spill: Any, undo: bool) -> None:
        self._counted = nn.Module()  # On the CPU, a tape counts only old tensors of its model.
        rules = [Rule(Undo(), tag=["keys", "values"])] if undo else []
        self._tape = Tape(*rules, peak=peak, spill=spill, model=self._counted)

    @classmethod
    def of(cls, causal: nn.Module, peak: Any, spill: Any, undo: bool) -> "PeakTape":
        known, settings = _tapes.setdefault(causal, {}), (repr(peak), repr(spill))
        if any(other != settings for other, _ in known):
            known.clear()
        if (settings, undo) not in known:
            known[settings, undo] = cls(peak, spill, undo)
        return known[settings, undo]

    @contextmanager
    def block(self, model: nn.Module, others: Iterable[torch.Tensor] = ()) -> Iterator[None]:
        """Run a forward pass of `model`. The memory of `others` counts toward the peak too."""
        self._counted.model, self._counted.others = model, nn.Module()
        for index, tensor in enumerate(others):
            self._counted.others.register_buffer(str(index), tensor.detach())
        try:
            # Backward may be called in a block of the user's, and tapes do not nest.
            with nullcontext() if in_tape() else self._tape:
                yield
        finally:
            del self._counted.model, self._counted.others
