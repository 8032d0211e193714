"""Deals sequences of different lengths into the rows of a batch, one step at a time.

A step takes one time step of each row, or a chunk of them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from retape._core import pytree
from retape._core.errors import UsageError

_END = object()
_MAX_RUN = 16


@dataclass
class Sequence:
    """A sequence that has been read from the stream."""

    index: int
    start: int  # The batch's step at which it entered.
    stop: int  # The first step after its last.
    length: int  # In time steps.
    inputs: list[torch.Tensor]  # With one entry for each step.


class Feed:
    """Reads sequences as they are needed, and checks that they can share a batch."""

    def __init__(self, sequences: Iterable[Any], chunk: int | None) -> None:
        try:
            self._source = iter(sequences)
        except TypeError:
            found = type(sequences).__name__
            raise UsageError(f"`sequences` must be iterable; got {found}.") from None
        self._chunk = chunk
        self._count = 0
        self._run = range(0)
        self._stacked: list[torch.Tensor] = []  # The inputs of the steps in `_run`.
        self.spec: pytree.Spec | None = None
        self._signature: list[tuple[object, ...]] | None = None

    def read(self, start: int) -> Sequence | None:
        """Return the next sequence, or None at the end. A bad one is an error, and is skipped."""
        item = next(self._source, _END)
        if item is _END:
            self._source = iter(())
            return None
        index, self._count = self._count, self._count + 1
        leaves, spec = pytree.flatten(item)
        for leaf in leaves:
            if not isinstance(leaf, torch.Tensor) or leaf.ndim == 0:
                found = "a 0-d tensor" if isinstance(leaf, torch.Tensor) else type(leaf).__name__
                raise UsageError(
                    f"Sequence {index} holds {found}. A sequence is a tensor whose first dimension "
                    "is time, or a tuple, dict or dataclass of such tensors."
                )
        lengths = {len(leaf) for leaf in leaves} or {0}
        if len(lengths) > 1:
            raise UsageError(
                f"The tensors of sequence {index} have lengths {sorted(lengths)}. Each needs one "
                "entry for each time step."
            )
        length = lengths.pop()
        if length:
            self._check_like_others(index, leaves, spec)
        # Copied, because a loader may reuse its buffer while the sequence is still running.
        if self._chunk is None:
            return Sequence(index, start, start + length, length, [leaf.clone() for leaf in leaves])
        # The last time step fills up the last chunk. Zeros might be an input on which the model
        # gives NaN, and that would reach the weights even with a gradient of zero.
        steps = -(-length // self._chunk)
        times = torch.arange(steps * self._chunk).clamp(max=length - 1).view(steps, self._chunk)
        return Sequence(index, start, start + steps, length, [leaf[times] for leaf in leaves])

    def gather(self, rows: list[Sequence], step: int) -> list[torch.Tensor]:
        """Return the inputs of `rows` at `step`, batched. They are the leaves of `spec`."""
        if step not in self._run:
            # Rows stay the same until one ends, and stacking costs little more for several steps.
            stop = min(step + _MAX_RUN, *(row.stop for row in rows))
            self._stacked = [
                torch.stack([row.inputs[i][step - row.start : stop - row.start] for row in rows], 1)
                for i in range(len(rows[0].inputs))
            ]
            self._run = range(step, stop)
        return [leaf[step - self._run.start].clone() for leaf in self._stacked]

    def _check_like_others(
        self, index: int, leaves: list[torch.Tensor], spec: pytree.Spec | None
    ) -> None:
        signature: list[tuple[object, ...]]
        signature = [(tuple(leaf.shape[1:]), leaf.dtype, str(leaf.device)) for leaf in leaves]
        if self._signature is None:
            self._signature, self.spec = signature, spec
        elif spec != self.spec:
            raise UsageError(
                f"Sequence {index} is not structured like the earlier ones, so they cannot share "
                "a batch. Use the same containers and keys, with time as each tensor's first "
                "dimension."
            )
        elif signature != self._signature:
            raise UsageError(
                f"A time step of sequence {index} is {signature}, but earlier ones were "
                f"{self._signature}. Sequences in one batch may differ only in length."
            )
