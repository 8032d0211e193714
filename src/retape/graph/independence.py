"""Finds out whether a step of a `ContinuousBatch` mixes rows, or looks ahead in a chunk.

The step is run twice in isolation, the second time with some of its input replaced. What must not
depend on that part has to come out the same. The replacements are copies of other rows or time
steps, as filler is, so they are valid input of any type.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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

Step = Callable[[list[Any], list[Any]], tuple[list[Any], torch.Tensor]]
"""Takes the leaves of the inputs and of the state, and returns those of the state, and losses."""


@dataclass(frozen=True)
class _Outcome:
    results: list[torch.Tensor]  # The losses and then the state, all with the rows first.
    rng: RngStates


class Independence:
    """Tries steps until enough of them have had input that could show a fault."""

    def __init__(self, state_dim: int, chunk: int | None) -> None:
        self._dim, self._chunk = state_dim, chunk or 1
        self._row_trials = _TRIALS
        self._time_trials = _TRIALS if self._chunk > 1 else 0
        self._passes = 0

    def after_backward(self) -> None:
        """Try again after the 1st, 4th, 16th, ... pass. Weights that start at zero hide a fault."""
        self._passes += 1
        if is_check_due(self._passes):
            self._row_trials = max(self._row_trials, 1)
            self._time_trials = max(self._time_trials, int(self._chunk > 1))

    def check(self, step: Step, inputs: list[torch.Tensor], state: list[Any]) -> None:
        """Raise an error if `step` is found to depend on what it must not."""
        if not (self._row_trials or self._time_trials):
            return
        by_rows = self._other_rows(inputs, state) if self._row_trials else []
        by_time = self._other_futures(inputs) if self._time_trials else []
        if not (by_rows or by_time):
            return
        usual = self._run(step, inputs, state)
        # Losses that are masked, as those of a prompt are, show nothing.
        by_time = [trial for trial in by_time if usual.results[0][:, : trial[0]].any()]

        def differs(other: _Outcome, part: Any, count: int | None = None) -> bool:
            # Draws whose number depends on the data shift those of the other rows.
            if not same_rng_states(usual.rng, other.rng):
                return False
            pairs = list(zip(usual.results, other.results, strict=True))[:count]
            return not all(_close(first[part], second[part]) for first, second in pairs)

        faults = []
        for kept, other_inputs, other_state in by_rows:
            if differs(self._run(step, other_inputs, other_state), kept):
                faults.append(MIXED_ROWS)
        for length, other_inputs in by_time:
            if differs(self._run(step, other_inputs, state), (slice(None), slice(length)), 1):
                faults.append(_LOOKS_AHEAD)
        if faults and differs(self._run(step, inputs, state), slice(None)):
            raise RetapeError(
                "`step` gave two results for the same inputs and state, so there is no telling "
                "whether it mixes rows. Keep all that it carries over in the state, and draw from "
                "torch's default generator, or from one that is an attribute of a module."
            )
        if faults:
            raise RetapeError(faults[0])
        self._row_trials -= bool(by_rows)
        self._time_trials -= bool(by_time)

    def _other_rows(
        self, inputs: list[torch.Tensor], state: list[Any]
    ) -> list[tuple[slice, list[Any], list[Any]]]:
        """Return each half of the rows, with arguments in which the other half is replaced."""
        rows = torch.arange(len(inputs[0]))
        half = len(rows) // 2
        if not half:
            return []
        sources = (slice(half), rows.clamp(max=half - 1)), (slice(half, None), rows.clamp(min=half))
        found = []
        for kept, source in sources:
            other_inputs = select(inputs, 0, source)
            other_state = select(state, self._dim, source)
            if _any_changed([*inputs, *state], [*other_inputs, *other_state]):
                found.append((kept, other_inputs, other_state))
        return found

    def _other_futures(self, inputs: list[torch.Tensor]) -> list[tuple[int, list[Any]]]:
        """Return numbers of time steps, each with inputs that repeat the first after that many.

        Filler would not do: a loss on a sequence's last time step is followed by filler already.
        """
        found = []
        for length in {1, self._chunk - 1}:
            times = torch.arange(self._chunk)
            other_inputs = select(inputs, 1, times.where(times < length, 0))
            if _any_changed(inputs, other_inputs):
                found.append((length, other_inputs))
        return found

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


def _close(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not (first.is_floating_point() or first.is_complex()) or not first.numel():
        return torch.equal(first, second)
    # The shapes are the same, so most kernels give the same bits. Those that group rows do not.
    scale = first.abs().nan_to_num(0, 0).max().item()
    precision = torch.finfo(first.dtype).eps
    tolerance = min(100 * precision, max(4 * precision, 1e-5))
    return torch.allclose(first, second, rtol=0, atol=tolerance * scale, equal_nan=True)
