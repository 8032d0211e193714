"""The tape against gradient checkpointing, on real fine-tuning stacks.

The tape gets checkpointing's measured peak, and twice that, as `peak=`. Run it as a module.
"""

import argparse
import functools
import os
import warnings

import torch
import transformers

import retape
from benchmarks.stack_models import STACKS
from retape.cli.measure import Workload, peak_bytes, step_peak
from retape.cli.timing import interleave, ratio
from retape.saved.memory.meters import lasting_bytes

CPU = torch.device("cpu")


def compare(name: str, options: argparse.Namespace) -> None:
    torch.manual_seed(0)

    def build():
        """Each tape gets a model of its own, since it may move the weights."""
        torch.manual_seed(0)
        stack = STACKS[name](options.width, options.depth, options.tokens)
        return stack, Workload(name, "", stack.model, stack.loss, CPU)

    stack, workload = build()

    def checkpointed() -> None:
        with stack.checkpointed():
            workload.step()

    for step in (workload.step, checkpointed, workload.step):
        step()
    expected = [gradient.clone() for gradient in workload.gradients()]
    steps = {"plain": workload.step, "checkpoint": checkpointed}
    peaks = {label: peak_bytes(step, CPU) for label, step in steps.items()}
    fixed = sum(lasting_bytes(stack.model, CPU).values())
    for times in (1, 2):
        _, own = build()
        own.step()
        tape = retape.Tape(peak=fixed + times * peaks["checkpoint"], model=own.model)
        step = steps[f"tape {times}"] = functools.partial(own.step, tape)
        peaks[f"tape {times}"] = max(step_peak(own, step) for _ in range(3))
        assert own.has_gradients(expected), f"{name}: the gradients differ"
    seconds = interleave(steps, options.rounds, warmup=0)
    cells = [
        f"{peaks[label] / 2**20:.1f} MiB, {ratio(seconds[label], seconds['checkpoint'])[0]:.2f}"
        for label in steps
    ]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=STACKS)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--depth", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", FutureWarning)
    print("Highest peak above the weights and gradients, and time relative to checkpointing's.\n")
    print("| stack | plain | checkpointing | tape at that peak | tape at twice that |")
    print("|---|---|---|---|---|")
    for name in options.stacks:
        compare(name, options)


if __name__ == "__main__":
    main()
