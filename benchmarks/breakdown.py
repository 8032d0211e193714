"""Where a taped step spends its extra time, from timers around the tape's stages.

Shares of one step are steadier than ratios of two. They leave out what torch spends on calling into
Python, and what the tape's work costs the model in cache misses.
"""

import argparse
import dataclasses
import functools
import statistics
import time
from collections import Counter
from collections.abc import Callable

import torch
import transformers
import workloads

import retape
from retape.saved import moves, planner, recorder, replay, session, values

MODEL, HEAVY, LIGHT = "model", "replay, heavy", "replay, light"
STAGES = ("record", "pack, unpack", "plan", "checksum", "bits", HEAVY, LIGHT)


class Clock:
    """Charges each moment to the innermost stage that is running."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.stack, self.last = [MODEL], time.perf_counter()

    def tick(self) -> None:
        now = time.perf_counter()
        self.seconds[self.stack[-1]] += now - self.last
        self.last = now

    def timed(self, function: Callable, stage: Callable[..., str]) -> Callable:
        def run(*args, **kwargs):
            self.tick()
            self.stack.append(stage(*args))
            try:
                return function(*args, **kwargs)
            finally:
                self.tick()
                self.stack.pop()

        return run

    def patch(self, owner: object, name: str, stage: str) -> None:
        setattr(owner, name, self.timed(getattr(owner, name), lambda *_: stage))

    def shares(self, step: Callable[[], None]) -> dict[str, float]:
        self.tick()
        self.seconds.clear()
        step()
        self.tick()
        return {stage: self.seconds[stage] / self.seconds[MODEL] for stage in STAGES}


def instrument(clock: Clock) -> None:
    describe = recorder.describe

    def caller(*_) -> str:
        """An operator counts for whoever called it: the model, or a stage of the tape."""
        return clock.stack[-2 if clock.stack[-1] == "record" else -1]

    @functools.cache
    def describe_timed(func):
        op = describe(func)
        return dataclasses.replace(op, call=clock.timed(op.call, caller))

    recorder.describe = describe_timed
    clock.patch(recorder.Recorder, "observe", "record")
    clock.patch(session.Session, "pack", "pack, unpack")
    clock.patch(session, "unpack", "pack, unpack")
    clock.patch(planner, "make_room", "plan")
    clock.patch(replay, "fetch", "plan")
    for module in (moves, replay):
        clock.patch(module, "checksum", "checksum")
    for name in ("call_pack", "call_unpack"):
        clock.patch(moves, name, "bits")
    for recipe in values.Recipe.__subclasses__():
        recipe.run = clock.timed(recipe.run, lambda self, _: HEAVY if self.flops() else LIGHT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = ["smollm2", "distilgpt2", "resnet50", "vit"]
    parser.add_argument("--models", nargs="+", choices=workloads.MODELS, default=models)
    parser.add_argument("--shares", nargs="+", type=int, default=[200, 50], help="budgets, in %%")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    instrument(clock := Clock())
    print(f"| model | budget | {' | '.join(STAGES)} | all |\n|---|{'--:|' * (len(STAGES) + 2)}")
    for name in options.models:
        workload = workloads.load(name, torch.device("cpu"))
        workload.step(survey := retape.Tape())
        for share in options.shares:
            tape = retape.Tape(budget=survey.report().saved_bytes * share // 100)
            step = functools.partial(workload.step, tape)
            rounds = [clock.shares(step) for _ in range(options.rounds)]
            medians = [statistics.median(found[stage] for found in rounds) for stage in STAGES]
            cells = " | ".join(f"{median:.1%}" for median in (*medians, sum(medians)))
            print(f"| {name} | {share}% | {cells} |", flush=True)


if __name__ == "__main__":
    main()
