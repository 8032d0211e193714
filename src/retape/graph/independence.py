"""Finds out whether a step of a `ContinuousBatch` mixes rows, or looks ahead in a chunk.

The step is run twice in isolation, the second time with some of its input replaced. What must not
depend on that part has to come out the same. The replacements are copies of other rows or time
steps, as filler is, so they are valid input of any type.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from retape._core.errors import RetapeError
from retape._torch import modes
from retape.graph.isolation import RngStates, is_check_due, isolated, rng_states, same_rng_states

_TRIALS = 2
"""Steps to try for each property. At the first, all rows still have the same state."""
MIXED_ROWS = (
    "`step` lets rows affect one another, as batch normalization does in training mode, or a "
    "recurrent layer without batch_first=True. A sequence's gradient would depend on which others "
    "share the batch. Compute each row from that row alone."
)
_LOOKS_AHEAD = (
    "The loss that `step` returns for a time step depends on later ones in the chunk, as with a "
    "bidirectional layer or a convolution that is padded on both sides. It would see filler, and "
    "nothing of the next chunk. Make the step causal, or train on padded batches."
)
_ERRATIC = (
    "`step` gave two results for the same inputs and state, so there is no telling whether it "
    "mixes rows. Keep all that it carries over in the state, and draw from torch's default "
    "generator, or from one that is an attribute of a module."
)

Step = Callable[[list[Any], list[Any]], tuple[list[Any], torch.Tensor]]
"""Takes the leaves of the inputs and of the state, and returns those of the state, and losses."""


class _Trial(NamedTuple):
    """Altered arguments, and the part of the results that they must leave as it was."""

    fault: str
    inputs: list[Any]
    state: list[Any]
    part: tuple[slice, ...]


class _Outcome(NamedTuple):
    results: list[torch.Tensor]  # The losses and then the state, all with the rows first.
    rng: RngStates


class Independence:
    """Tries steps until enough of them have had input that could show a fault."""

    def __init__(self, state_dim: int, chunk: int | None) -> None:
        self._dim, self._chunk = state_dim, chunk or 1
        self._steps_to_try = {MIXED_ROWS: _TRIALS, _LOOKS_AHEAD: _TRIALS}
        self._passes = 0

    def after_backward(self) -> None:
        """Try again from time to time, since weights that start at zero hide a fault."""
        self._passes += 1
        if is_check_due(self._passes):
            self._steps_to_try = {fault: count or 1 for fault, count in self._steps_to_try.items()}

    def check(self, step: Step, inputs: list[torch.Tensor], state: list[Any]) -> None:
        """Raise an error if `step` is found to depend on what it must not."""
        trials: list[_Trial] = []
        if self._steps_to_try[MIXED_ROWS] and len(inputs[0]) > 1:
            trials += self._with_other_rows(inputs, state)
        if self._steps_to_try[_LOOKS_AHEAD] and self._chunk > 1:
            trials += self._with_other_futures(inputs, state)
        trials = [t for t in trials if _any_changed([*inputs, *state], [*t.inputs, *t.state])]
        if not trials:
            return
        usual = self._run(step, inputs, state)
        # Losses that are masked, as those of a prompt are, show nothing.
        trials = [t for t in trials if t.fault == MIXED_ROWS or usual.results[0][t.part].any()]
        for trial in trials:
            other = self._run(step, trial.inputs, trial.state)
            if not _differs(usual, other, trial.part, only_losses=trial.fault == _LOOKS_AHEAD):
                continue
            is_erratic = _differs(usual, self._run(step, inputs, state), (), only_losses=False)
            raise RetapeError(_ERRATIC if is_erratic else trial.fault)
        for fault in {trial.fault for trial in trials}:
            self._steps_to_try[fault] -= 1

    def _with_other_rows(self, inputs: list[Any], state: list[Any]) -> Iterator[_Trial]:
        """Keep each half of the rows in turn, and replace the other half."""
        rows = torch.arange(len(inputs[0]))
        half = len(rows) // 2
        for kept in slice(0, half), slice(half, len(rows)):
            source = rows.clamp(kept.start, kept.stop - 1)
            other_inputs, other_state = select(inputs, 0, source), select(state, self._dim, source)
            yield _Trial(MIXED_ROWS, other_inputs, other_state, (kept,))

    def _with_other_futures(self, inputs: list[Any], state: list[Any]) -> Iterator[_Trial]:
        """Keep the first time steps, and replace the others by the very first.

        Filler would not do: a loss on a sequence's last time step is followed by filler already.
        """
        times = torch.arange(self._chunk)
        for length in {1, self._chunk - 1}:
            other_inputs = select(inputs, 1, times.where(times < length, 0))
            yield _Trial(_LOOKS_AHEAD, other_inputs, state, (slice(None), slice(length)))

    def _run(self, step: Step, inputs: list[Any], state: list[Any]) -> _Outcome:
        devices = [leaf.device for leaf in (*inputs, *state) if leaf is not None]
        accelerator = modes.started_accelerator()
        if accelerator is not None:  # The step may move its inputs there.
            devices.append(accelerator)
        with isolated(devices):
            leaves, losses = step(_cloned(inputs), _cloned(state))
            results = [leaf.movedim(self._dim, 0) for leaf in leaves if leaf is not None]
            return _Outcome([x.detach().clone() for x in (losses, *results)], rng_states(devices))


def _cloned(leaves: list[Any]) -> list[Any]:
    return [None if leaf is None else leaf.clone() for leaf in leaves]


def select(leaves: list[Any], dim: int, index: torch.Tensor) -> list[Any]:
    return [None if x is None else x.index_select(dim, index.to(x.device)) for x in leaves]


def _any_changed(before: list[Any], after: list[Any]) -> bool:
    pairs = zip(before, after, strict=True)
    return any(old is not None and not torch.equal(old, new) for old, new in pairs)


def _differs(first: _Outcome, second: _Outcome, part: tuple[slice, ...], only_losses: bool) -> bool:
    # Draws whose number depends on the data shift those of the other rows.
    if not same_rng_states(first.rng, second.rng):
        return False
    pairs = list(zip(first.results, second.results, strict=True))
    return not all(_close(a[part], b[part]) for a, b in (pairs[:1] if only_losses else pairs))


def _close(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not (first.is_floating_point() or first.is_complex()) or not first.numel():
        return torch.equal(first, second)
    # The shapes are the same, so most kernels give the same bits. Those that group rows do not.
    scale = first.abs().nan_to_num(0, 0).max().item()
    precision = torch.finfo(first.dtype).eps
    tolerance = min(100 * precision, max(4 * precision, 1e-5))
    return torch.allclose(first, second, rtol=0, atol=tolerance * scale, equal_nan=True)
