"""The allocator's own record of CPU memory."""

import gc
from collections.abc import Callable
from typing import Any

import torch


def cpu_peak(step: Callable[[], object]) -> int:
    """Run `step` and return the highest running sum of its allocations and frees, in bytes."""
    gc.collect()  # or earlier garbage, freed during the step, would lower the sum
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        step()
    results: Any = profiler.kineto_results
    events = [event for event in results.events() if event.name() == "[memory]"]
    peak = level = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        level += event.nbytes()
        peak = max(peak, level)
    return peak
