"""`ContinuousBatch`: a batch that is always full, and the full gradient of every sequence.

All rows share one graph, and a backward pass costs the same however few rows it is for. So
finished sequences wait, and one pass serves `merge` of them. It covers the steps from the first
start to the last end among them, with every other row's loss left out.
"""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch

from retape._core import pytree
from retape._core.counts import whole_number
from retape._core.errors import RetapeError, UsageError
from retape._torch.edges import Node
from retape.graph import checks, native
from retape.graph.feed import Feed, Sequence
from retape.graph.history import History
from retape.graph.rows import reset_rows


@dataclass(frozen=True)
class Finished:
    """The sequences whose gradients have just been added to `.grad`, in the stream's order."""

    indices: tuple[int, ...]
    """Their positions in the stream."""
    lengths: tuple[int, ...]
    """Their numbers of time steps."""
    losses: torch.Tensor
    """Their losses, each summed over its time steps, with no history."""


@dataclass(frozen=True)
class _Step:
    entrance: list[Node]  # The gate through which the previous step's state came in.
    owners: list[int]  # Each row's sequence.
    losses: torch.Tensor
    recorded: bool  # Whether it ran with grad on.


class ContinuousBatch:
    """Runs sequences of different lengths in one batch, refilling each row as soon as it ends.

    Each iteration runs until `merge` more sequences have ended, and adds their gradients to
    `.grad`. Weights may be updated between iterations. Each time step's gradient uses the weights
    that the step ran with.

        for finished in ContinuousBatch(step, sequences, torch.zeros(hidden), rows=32):
            optimizer.step()
            optimizer.zero_grad()

    Args:
        step: `step(inputs, state)` returns the next state and one loss for each row. Rows are
            dimension 0 of every tensor, must not affect one another, and dwindle at the end.
        sequences: An iterable, possibly endless. A sequence is a tensor whose first dimension is
            time, or a nested container of such tensors.
        initial: The state at the start of one sequence, with no batch dimension. May be learned.
        rows: The batch size.
        merge: Sequences for each backward pass; by default `8 * rows`. Fewer means more frequent
            updates and less memory, but more steps that are walked by several passes.
        reduction: Differentiate the "sum" of these sequences' losses, or their "mean" per step.
    """

    def __init__(
        self,
        step: Callable[[Any, Any], tuple[Any, torch.Tensor]],
        sequences: Iterable[Any],
        initial: Any,
        *,
        rows: int,
        merge: int | None = None,
        reduction: Literal["sum", "mean"] = "sum",
    ) -> None:
        if not callable(step):
            raise UsageError(f"`step` must be a function of (inputs, state); got {step!r}.")
        if reduction not in ("sum", "mean"):
            raise UsageError(f"`reduction` must be 'sum' or 'mean'; got {reduction!r}.")
        self._step, self._reduction = step, reduction
        self._size = whole_number(rows, "rows")
        self._merge = 8 * self._size if merge is None else whole_number(merge, "merge")
        self._initial, self._spec = checks.flatten_state(initial, "`initial`")
        for leaf in self._initial:
            if leaf is not None and not isinstance(leaf, torch.Tensor):
                raise UsageError(
                    f"`initial` holds {leaf!r}, which could not differ between rows or restart "
                    "with a sequence. Make it a tensor."
                )
        self._feed = Feed(sequences)
        self._history = History()
        self._state: list[Any] = []
        self._entrance: list[Node] = []
        self._rows: list[Sequence | None] = [None] * self._size
        self._ended: deque[Sequence] = deque()
        self._steps: deque[_Step] = deque()  # The newest ones, as far back as any is needed.

    def __iter__(self) -> "ContinuousBatch":
        return self

    def __next__(self) -> Finished:
        checks.refuse_compilation("ContinuousBatch")
        with self._history.recording(native.extension()):
            while len(self._ended) < self._merge and self._refill():
                self._advance()
            if not self._ended:
                raise StopIteration
            group = list(self._ended)[: self._merge]
            finished = self._backward(sorted(group, key=lambda sequence: sequence.index))
            for _ in group:
                self._ended.popleft()
            self._drop_unneeded()
            return finished

    def _refill(self) -> bool:
        """Fill the free rows. Return whether there is a step to take."""
        for row in range(len(self._rows)):
            while self._rows[row] is None:
                if len(self._ended) >= self._merge:  # The stream may be empty sequences for ever.
                    return False
                sequence = self._feed.read(self._history.steps)
                if sequence is None:
                    break
                if sequence.length:
                    self._rows[row] = sequence
                else:
                    self._ended.append(sequence)
        return any(self._rows)

    def _advance(self) -> None:
        """Take one time step. If it fails, nothing has changed and it can be taken again."""
        now = self._history.steps
        rows = [sequence for sequence in self._rows if sequence is not None]
        state = pytree.unflatten(self._entering_state(now, len(rows)), self._spec)
        try:
            result = self._step(self._feed.gather(rows, now), state)
        except StopIteration as error:  # It would pass for the end of the stream.
            raise RetapeError("`step` raised StopIteration.") from error
        leaves, losses = self._check_result(result, len(rows))

        self._state, gate = self._history.push(leaves)
        owners = [sequence.index for sequence in rows]
        self._steps.append(_Step(self._entrance, owners, losses, torch.is_grad_enabled()))
        self._entrance = gate
        self._rows = [sequence if sequence.stop > now + 1 else None for sequence in rows]
        for sequence in rows:
            if sequence.stop == now + 1:
                sequence.inputs = []
                self._ended.append(sequence)

    def _entering_state(self, now: int, count: int) -> list[Any]:
        if now == 0:
            return _map(lambda leaf: leaf.expand(count, *leaf.shape).clone(), self._initial)
        state = self._state
        if count < len(self._rows):
            kept = [row for row, sequence in enumerate(self._rows) if sequence is not None]
            state = _map(lambda leaf: leaf[kept], state)
        fresh = [sequence.start == now for sequence in self._rows if sequence is not None]
        if any(fresh):
            return reset_rows(state, torch.tensor(fresh), self._initial, 0)
        return state

    def _check_result(self, result: Any, count: int) -> tuple[list[Any], torch.Tensor]:
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError(f"`step` must return (state, losses); got {type(result).__name__}.")
        leaves, spec = checks.flatten_state(result[0], "The state that `step` returned")
        found = [_shape(leaf) for leaf in leaves]
        wanted = [None if (s := _shape(leaf)) is None else (count, *s) for leaf in self._initial]
        if spec != self._spec or found != wanted:
            raise UsageError(
                "`step` must return first the next state, structured like `initial` and with "
                f"shapes {wanted}; got {type(result[0]).__name__} with shapes {found}. `initial` "
                "is the state of one sequence, with no batch dimension."
            )
        losses = result[1]
        shape = _shape(losses)
        if shape != (count,) or not losses.is_floating_point():
            got = type(losses).__name__ if shape is None else f"{losses.dtype} of shape {shape}"
            raise UsageError(
                f"`step` must return second a floating-point loss for each of its {count} rows; "
                f"got {got}. Rows are back-propagated at different times, so compute the loss "
                "with reduction='none'."
            )
        return leaves, losses

    def _backward(self, group: list[Sequence]) -> Finished:
        indices = tuple(sequence.index for sequence in group)
        lengths = tuple(sequence.length for sequence in group)
        if not any(lengths):
            return Finished(indices, lengths, torch.zeros(len(group)))
        offset = self._history.steps - len(self._steps)
        first = min(sequence.start for sequence in group if sequence.length)
        stop = max(sequence.stop for sequence in group if sequence.length)
        steps = list(self._steps)[first - offset : stop - offset]

        # Other sequences' losses are summed into one extra slot, which is then left out.
        slot_of = {index: slot for slot, index in enumerate(indices)}
        slots = [slot_of.get(owner, len(group)) for step in steps for owner in step.owners]
        losses = torch.cat([step.losses for step in steps])
        losses = losses.to(torch.promote_types(losses.dtype, torch.float32))
        totals = losses.new_zeros(len(group) + 1)
        totals = totals.index_add(0, torch.tensor(slots, device=losses.device), losses)[:-1]
        if torch.is_grad_enabled():
            if not all(step.recorded for step in steps):
                raise RetapeError(
                    f"Some of the sequences {indices} began under torch.no_grad(), so their "
                    "gradients would miss those steps. Evaluate with a ContinuousBatch of its own."
                )
            if not totals.requires_grad:
                raise UsageError(
                    "The losses that `step` returned need no gradient, so nothing would be "
                    "trained. To evaluate, iterate under torch.no_grad()."
                )
            scale = sum(lengths) if self._reduction == "mean" else 1
            entrance = steps[0].entrance
            with ExitStack() as stack:
                for node in entrance:
                    stack.enter_context(node.register_prehook(_require_zero))
                self._history.backward(totals.sum() / scale, None, stop=entrance)
        return Finished(indices, lengths, totals.detach())

    def _drop_unneeded(self) -> None:
        waiting = [s for s in (*self._rows, *self._ended) if s is not None and s.length]
        first = min((sequence.start for sequence in waiting), default=self._history.steps)
        self._history.drop_before(first)
        while len(self._steps) > self._history.steps - first:
            self._steps.popleft()


def _require_zero(grads: tuple[torch.Tensor | None, ...]) -> None:
    # NaN passes: it says that the model has diverged, and not that rows are mixed.
    if any(grad is not None and (grad.abs() > 0).any() for grad in grads):
        raise RetapeError(
            "A sequence's gradient reached a time step from before the sequence began, so `step` "
            "lets rows affect one another, as batch normalization does in training mode. "
            "Compute each row from that row alone."
        )


def _map(fn: Callable[[torch.Tensor], torch.Tensor], leaves: list[Any]) -> list[Any]:
    return [fn(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def _shape(leaf: Any) -> tuple[int, ...] | None:
    return tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else None
