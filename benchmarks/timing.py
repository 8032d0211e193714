"""Side-by-side timing on a noisy machine."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch


def interleave(
    contenders: Mapping[str, Callable[[], object]], rounds: int, warmup: int = 1
) -> dict[str, list[float]]:
    """Time each contender once a round, so that drift hits all alike.

    The order is shuffled, because a step pays for what the one before it left in the allocator.
    """
    names, order = list(contenders), random.Random(0)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for index in range(-warmup, rounds):
        for name in order.sample(names, len(names)):
            start = _now()
            contenders[name]()
            if index >= 0:
                seconds[name].append(_now() - start)
    return seconds


def ratio(seconds: list[float], baseline: list[float]) -> tuple[float, float, float]:
    """Return the median, lower quartile and upper quartile of the round-by-round ratios."""
    ratios = [a / b for a, b in zip(seconds, baseline, strict=True)]
    if len(ratios) == 1:
        return ratios[0], ratios[0], ratios[0]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return median, low, high


def _now() -> float:
    """On one thread, read the process's CPU time, which other processes hardly disturb."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.get_num_threads() == 1:
        return time.process_time()
    return time.perf_counter()
