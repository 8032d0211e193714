"""Rounds in which all contenders run at once, on one core, for the steadiest ratios on a CPU.

The speed of a shared machine swings by a quarter from one second to the next, so steps that take
turns meet different machines. Here the kernel switches between them every few milliseconds, and
each is charged its own CPU time. That suits one thread that never waits. Linux only.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Mapping


def at_once(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Return what `retape.cli.timing.interleave` does. Each contender runs in a forked process."""
    context = multiprocessing.get_context("fork")
    start, core = context.Barrier(len(contenders)), max(os.sched_getaffinity(0))
    times = {name: context.Array("d", rounds) for name in contenders}

    def take_steps(name: str) -> None:
        os.sched_setaffinity(0, {core})
        contenders[name]()  # which copies the pages that it shares with the parent
        for index in range(rounds):
            start.wait()
            began = time.process_time()
            contenders[name]()
            times[name][index] = time.process_time() - began

    processes = [context.Process(target=take_steps, args=[name]) for name in contenders]
    for process in processes:
        process.start()
    while not all(process.exitcode == 0 for process in processes):
        if any(process.exitcode for process in processes):
            for process in processes:
                process.kill()
            raise RuntimeError("A contender failed, or was killed for want of memory.")
        time.sleep(1)
    return {name: list(found) for name, found in times.items()}
