"""Side-by-side timing on a noisy machine, for the command and the benchmarks alike."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from retape._torch.modes import started_accelerator

K = TypeVar("K")
CONFIDENCE = 0.9
FEWEST_ROUNDS = 5
"""With fewer, even the lowest and the highest ratio do not enclose the median that surely."""


class Ratio(NamedTuple):
    """A ratio of two times, and the interval that it may lie in."""

    middle: float
    low: float = 0.0
    high: float = math.inf

    @property
    def is_bounded(self) -> bool:
        return self.high < math.inf

    def __str__(self) -> str:
        interval = f" ({self.low:.2f}-{self.high:.2f})" if self.is_bounded else ""
        return f"{self.middle:.2f}x{interval}"


def interleave(
    contenders: Mapping[K, Callable[[], object]],
    rounds: int,
    warmup: int = 1,
    prepare: Callable[[K], object] = lambda name: None,
) -> dict[K, list[float]]:
    """Time each contender once a round, so that a drift in speed hits all alike.

    The order is shuffled, because a step pays for what the one before it left in the allocator.
    `prepare` is called before each step, and is not timed.
    """
    names, order = list(contenders), random.Random(0)
    times: dict[K, list[float]] = {name: [] for name in names}
    for index in range(-warmup, rounds):
        for name in order.sample(names, len(names)):
            prepare(name)
            start = _now()
            contenders[name]()
            if index >= 0:
                times[name].append(_now() - start)
    return times


def ratio(times: Sequence[float], baseline: Sequence[float]) -> Ratio:
    """Return the median of the round-by-round ratios, with the sign test's confidence interval.

    That interval assumes nothing about the distribution of the noise.
    """
    ratios = sorted(a / b for a, b in zip(times, baseline, strict=True))
    median, count = statistics.median(ratios), len(ratios)
    found, chance_of_a_miss = Ratio(median), 0.0
    for outside in range(count // 2):
        chance_of_a_miss += 2 * math.comb(count, outside) / 2**count
        if chance_of_a_miss > 1 - CONFIDENCE:
            break
        found = Ratio(median, ratios[outside], ratios[-1 - outside])
    return found


def _now() -> float:
    if started_accelerator() is not None:
        torch.accelerator.synchronize()
    return time.perf_counter()
