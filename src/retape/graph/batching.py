"""`ContinuousBatch`: a batch that is always full, and the full gradient of every sequence.

All rows share one graph, and a backward pass costs the same however few rows it is for. So
finished sequences wait, and one pass serves `merge` of them. It covers the steps from the first
start to the last end among them, with every other row's loss left out.

A "step" here is one call of the user's function, for one time step or a chunk of them. Rows change
hands only between steps, so the function never has to restart a state itself.
"""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from retape._core import pytree
from retape._core.counts import whole_number
from retape._core.errors import RetapeError, UsageError
from retape._torch.edges import Grads, Node
from retape.graph import checks, native
from retape.graph.feed import Feed, Sequence
from retape.graph.history import History
from retape.graph.independence import MIXED_ROWS, Independence, select
from retape.graph.state import flatten_state, reset_rows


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
    remaining: list[int]  # Time steps that each had left. Those beyond are filler.
    losses: torch.Tensor
    recorded: bool  # Whether it ran with grad on.


class _NotFinite(RetapeError):
    """Sequences cannot be trained on, through the fault of another."""


class ContinuousBatch:
    """Runs sequences of different lengths in one batch, refilling each row as soon as it ends.

    Each iteration runs until `merge` more sequences have ended, and adds their gradients to
    `.grad`. Weights may be updated between iterations. Each time step's gradient uses the weights
    that the step ran with. Under `torch.no_grad()` it yields losses alone, and a sequence that
    began so cannot be trained on.

    A sequence that cannot join the batch is an error that gives its position, and is skipped. After
    that, or an exception from `step`, iteration can go on and loses no other sequence. A NaN loss
    would reach the weights' gradients from any row, so the sequences that shared steps with it are
    an error too, and are skipped.

    A `step` that mixes rows or looks ahead is an error. To find out, it is also run on altered
    inputs: at the start, until some losses are not zero, and after the 1st, 4th, 16th, ...
    iteration. Modules and random generators are then restored.

    Args:
        step: `step(inputs, state)` returns the next state and one loss for each row. Rows are
            dimension 0 of every tensor, must not affect one another, and dwindle at the end.
        sequences: An iterable, possibly endless. A sequence is a tensor whose first dimension is
            time, or a nested container of such tensors, and may be empty. For a loss on the last
            time step alone, put a mask among them.
        initial: The state at the start of one sequence, with no batch dimension. A parameter is
            learned. A tensor computed from parameters keeps the value that it has now.
        rows: The batch size.
        merge: Sequences for each backward pass; by default `8 * rows`. Fewer means more frequent
            updates and less memory, but more steps that are walked by several passes.
        reduction: Differentiate the "sum" of these sequences' losses, or their "mean" per step.
        chunk: Time steps for each call of `step`, so that a fused kernel can run them together.
            Inputs are then (rows, chunk, ...) and losses (rows, chunk). A sequence's last chunk is
            filled up with repeats of its last time step, whose losses are left out, so a loss must
            not depend on later time steps.
        state_dim: The dimension of the state's tensors that holds the rows, if it is not 0. It is
            1 for `nn.GRU` and `nn.LSTM`.

    Yields:
        An object with the `indices` of the finished sequences in the stream, their `lengths`, and
        their `losses`, each summed over time.

    Example:
        ```python
        gru = torch.nn.GRU(4, 8, batch_first=True)
        optimizer = torch.optim.SGD(gru.parameters(), lr=0.01)

        def step(x, h):
            out, h = gru(x, h)
            return h, out.square().mean(2)

        sequences = (torch.randn(length, 4) for length in (30, 5, 12, 41, 7))
        for finished in retape.ContinuousBatch(
            step, sequences, torch.zeros(1, 8), rows=2, merge=3, chunk=8, state_dim=1
        ):
            optimizer.step()
            optimizer.zero_grad()
        ```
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
        chunk: int | None = None,
        state_dim: int = 0,
    ) -> None:
        if not callable(step):
            raise UsageError(f"`step` must be a function of (inputs, state); got {step!r}.")
        if reduction not in ("sum", "mean"):
            raise UsageError(f"`reduction` must be 'sum' or 'mean'; got {reduction!r}.")
        self._step, self._reduction = step, reduction
        self._size = whole_number(rows, "rows")
        self._merge = 8 * self._size if merge is None else whole_number(merge, "merge")
        self._chunk = None if chunk is None else whole_number(chunk, "chunk")
        self._dim = whole_number(state_dim, "state_dim", least=0)
        self._initial, self._spec = flatten_state(initial, "`initial`")
        for leaf in self._initial:
            if leaf is not None and not isinstance(leaf, torch.Tensor):
                raise UsageError(
                    f"`initial` holds {leaf!r}, which could not differ between rows or restart "
                    "with a sequence. Make it a tensor."
                )
            if leaf is not None and leaf.ndim < self._dim:
                raise UsageError(
                    f"`state_dim` is {self._dim}, but `initial` holds a tensor of shape "
                    f"{tuple(leaf.shape)}. Give it every dimension but that of the rows, as in "
                    "(layers, hidden) for nn.GRU."
                )
        self._feed = Feed(sequences, self._chunk)
        self._history = History()
        self._independence = Independence(self._dim, self._chunk)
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
            group = sorted(list(self._ended)[: self._merge], key=lambda sequence: sequence.index)
            try:
                finished = self._backward(group)
            except _NotFinite:
                self._retire(len(group))
                raise
            self._retire(len(group))
            self._independence.after_backward()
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
        """Take one step. If it fails, nothing has changed and it can be taken again."""
        now = self._history.steps
        rows = [sequence for sequence in self._rows if sequence is not None]
        inputs, state = self._feed.gather(rows, now), self._entering_state(now, len(rows))
        self._independence.check(self._call, inputs, state)
        leaves, losses = self._call(inputs, state)

        self._state, gate = self._history.push(leaves)
        owners = [sequence.index for sequence in rows]
        remaining = [s.length - (now - s.start) * (self._chunk or 1) for s in rows]
        self._steps.append(
            _Step(self._entrance, owners, remaining, losses, torch.is_grad_enabled())
        )
        self._entrance = gate
        self._rows = [sequence if sequence.stop > now + 1 else None for sequence in rows]
        for sequence in rows:
            if sequence.stop == now + 1:
                sequence.inputs = []
                self._ended.append(sequence)

    def _call(self, inputs: list[Any], state: list[Any]) -> tuple[list[Any], torch.Tensor]:
        arguments = pytree.unflatten(inputs, self._feed.spec), pytree.unflatten(state, self._spec)
        try:
            result = self._step(*arguments)
        except StopIteration as error:  # It would pass for the end of the stream.
            raise RetapeError("`step` raised StopIteration.") from error
        return self._check_result(result, len(inputs[0]))

    def _entering_state(self, now: int, count: int) -> list[Any]:
        dim = self._dim
        if now == 0:
            return _map(lambda leaf: torch.stack([leaf] * count, dim), self._initial)
        state = self._state
        if count < len(self._rows):
            kept = [row for row, sequence in enumerate(self._rows) if sequence is not None]
            state = select(state, dim, torch.tensor(kept))
        fresh = [sequence.start == now for sequence in self._rows if sequence is not None]
        if any(fresh):
            initial = _map(lambda leaf: leaf.unsqueeze(dim), self._initial)
            mask = torch.tensor(fresh)
            pairs = zip(state, initial, strict=True)
            return [reset_rows(leaf, mask, start, dim) for leaf, start in pairs]
        return state

    def _check_result(self, result: Any, count: int) -> tuple[list[Any], torch.Tensor]:
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError(f"`step` must return (state, losses); got {type(result).__name__}.")
        leaves, spec = flatten_state(result[0], "The state that `step` returned")
        found = [_shape(leaf) for leaf in leaves]
        shapes, dim = map(_shape, self._initial), self._dim
        wanted = [None if s is None else (*s[:dim], count, *s[dim:]) for s in shapes]
        if spec != self._spec or found != wanted:
            raise UsageError(
                "`step` must return first the next state, structured like `initial` and with "
                f"shapes {wanted}; got {type(result[0]).__name__} with shapes {found}. `initial` "
                "is the state of one sequence, with no batch dimension, and `state_dim` says where "
                "that dimension goes."
            )
        losses = result[1]
        shape = _shape(losses)
        expected = (count,) if self._chunk is None else (count, self._chunk)
        if shape != expected or not losses.is_floating_point():
            got = type(losses).__name__ if shape is None else f"{losses.dtype} of shape {shape}"
            raise UsageError(
                f"`step` must return second a floating-point loss for each row and time step, of "
                f"shape {expected}; got {got}. Rows are back-propagated at different times, so "
                "compute the loss with reduction='none'."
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

        # Filler and other sequences' losses are summed into one extra slot, which is left out.
        slot_of, extra = {index: slot for slot, index in enumerate(indices)}, len(group)
        slots = torch.tensor([slot_of.get(o, extra) for step in steps for o in step.owners])
        remaining = torch.tensor([count for step in steps for count in step.remaining])
        slots = slots[:, None].where(torch.arange(self._chunk or 1) < remaining[:, None], extra)
        losses = torch.cat([step.losses for step in steps]).flatten()
        losses = losses.to(torch.promote_types(losses.dtype, torch.float32))
        sums = losses.new_zeros(extra + 1).index_add(0, slots.flatten().to(losses.device), losses)
        totals = sums[:-1]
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
            if not sums[-1].isfinite() and totals.isfinite().all():
                raise _not_finite(indices, steps)
            scale = sum(lengths) if self._reduction == "mean" else 1
            with ExitStack() as stack:
                for gate, others in _foreign_rows(steps, set(indices)):
                    check = partial(_require_zero, self._dim, others)
                    for node in gate:
                        stack.enter_context(node.register_prehook(check))
                self._history.backward(totals.sum() / scale, None, stop=steps[0].entrance)
        return Finished(indices, lengths, totals.detach())

    def _retire(self, count: int) -> None:
        """Forget the first `count` of the ended sequences, and the steps that only they needed."""
        for _ in range(count):
            self._ended.popleft()
        waiting = [s for s in (*self._rows, *self._ended) if s is not None and s.length]
        first = min((sequence.start for sequence in waiting), default=self._history.steps)
        self._history.drop_before(first)
        while len(self._steps) > self._history.steps - first:
            self._steps.popleft()


def _foreign_rows(steps: list[_Step], group: set[int]) -> list[tuple[list[Node], list[int] | None]]:
    """Return gates, each with the rows (None for all) that no gradient of `group` may reach."""
    found: list[tuple[list[Node], list[int] | None]] = [(steps[0].entrance, None)]
    # A gradient stays exact as long as it does not reach the first gate. Looking at one step that
    # the group shares with another sequence finds mixed rows sooner, and costs little.
    for before, step in zip(steps[-2::-1], steps[::-1], strict=False):
        running = set(step.owners) - group
        if others := [row for row, owner in enumerate(before.owners) if owner in running]:
            return [*found, (step.entrance, others)]
    return found


def _require_zero(dim: int, rows: list[int] | None, grads: Grads) -> None:
    (grad,) = grads
    if grad is None:
        return
    if rows is not None:
        grad = grad.movedim(dim, 0)[rows]
    # NaN passes: it says that the model has diverged, and not that rows are mixed.
    if (grad.abs() > 0).any():
        raise RetapeError(MIXED_ROWS)


def _not_finite(indices: tuple[int, ...], steps: list[_Step]) -> _NotFinite:
    culprits = {
        owner
        for step in steps
        for owner, losses in zip(step.owners, step.losses, strict=True)
        if not losses.isfinite().all()
    }
    return _NotFinite(
        f"The losses of the sequences {indices} are finite, but they shared steps with the "
        f"sequences {sorted(culprits)}, whose losses or filler are not. A weight's gradient is "
        "summed over all rows, so theirs would be NaN. They were skipped, and iteration can go on."
    )


def _map(fn: Callable[[torch.Tensor], torch.Tensor], leaves: list[Any]) -> list[Any]:
    return [fn(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def _shape(leaf: Any) -> tuple[int, ...] | None:
    return tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else None
