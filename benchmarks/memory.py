"""Peak memory against step time: the tape beside the strongest ways to do without it.

Each rival's measured peak is given to a tape as `peak=`. Plain PyTorch runs twice, to show the
noise. Run it on an idle machine.
"""

import argparse
import dataclasses
import functools
import os
from collections.abc import Callable

import torch
import transformers
import workloads
from timesharing import at_once

import retape
from retape.cli.measure import Workload, fixed_bytes, peak_bytes
from retape.cli.timing import interleave, ratio

MIB = 2**20


class Comparison:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        for _ in range(2):
            workload.step()
        self.expected = [gradient.clone() for gradient in workload.gradients()]
        self.steps: dict[str, Callable[[], None]] = {}
        self.peaks: dict[str, int] = {}
        self.is_identical: dict[str, bool] = {}
        self.rival_of: dict[str, str] = {}

    def add(self, name: str, step: Callable[[], None]) -> None:
        self.steps[name] = step
        self.peaks[name] = peak_bytes(step, self.workload.device)
        self.is_identical[name] = self.workload.has_gradients(self.expected)

    def add_with_tape(self, rival: str, step: Callable[[], None]) -> None:
        """Add a rival, and a tape at its peak. Moved weights would slow the other contenders."""
        self.add(rival, step)
        limit = sum(fixed_bytes(self.workload).values()) + self.peaks[rival]
        tape = retape.Tape(peak=limit, model=self.workload.model, spill=False)
        self.workload.step(tape)
        name = f"tape at {rival}"
        self.add(name, functools.partial(self.workload.step, tape))
        self.rival_of[name] = rival

    def print_times(self, rounds: int) -> None:
        if self.workload.device.type == "cpu" and torch.get_num_threads() == 1:
            seconds = at_once(self.steps, rounds)
        else:
            seconds = interleave(self.steps, rounds, warmup=0)  # measuring the peak warmed each up
        print(f"\n{self.workload.name}, {self.workload.batch}: {min(seconds['plain']):.2f} s\n")
        print("| contender | peak, MiB | over plain | over its rival | gradients |")
        print("|---|--:|---|---|---|")
        for name, times in seconds.items():
            cells = [
                name,
                f"{self.peaks[name] / MIB:.0f}",
                str(ratio(times, seconds["plain"])),
                str(ratio(times, seconds[self.rival_of[name]])) if name in self.rival_of else "",
                "identical" if self.is_identical[name] else "differ",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


def checkpointed_step(workload: Workload, every: int = 1) -> Callable[[], None]:
    return lambda: workload.step(workloads.checkpointed(workload.model, every))


def compare(name: str, options: argparse.Namespace) -> None:
    workload = workloads.load(name, torch.device(options.device))
    comparison = Comparison(workload)
    comparison.add("plain", workload.step)
    comparison.add("plain again", workload.step)
    comparison.add_with_tape("every second layer", checkpointed_step(workload, every=2))
    comparison.add_with_tape("checkpointing", checkpointed_step(workload))
    if workload.model.main_input_name == "input_ids":
        chunked = workloads.load(name, workload.device, model=workload.model, chunked=True)
        comparison.add_with_tape("checkpointing and TRL's loss", checkpointed_step(chunked))
    if options.compile:
        compiled = dataclasses.replace(workload, loss=torch.compile(workload.loss))
        with torch._functorch.config.patch(activation_memory_budget=0.5):
            compiled.step()
        comparison.add_with_tape("compile, budget 0.5", compiled.step)
    comparison.print_times(options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=workloads.MODELS, default=workloads.MODELS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--compile", action="store_true", help="add torch.compile; takes long")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in options.models:
        compare(name, options)


if __name__ == "__main__":
    main()
