"""`Tape(peak=...)` on real models, against the profiler's record of the allocator.

limits: whether five limits hold from the first step on, and how much of the room is used.
speed: time at checkpointing's peak, from `grad = None` and with LoRA on a long text.
lengths: one limit over many steps of random lengths, and the growth of the process.
"""

import argparse
import contextlib
import dataclasses
import functools
import os
import random
import resource
import warnings

import peft
import psutil
import torch
import transformers
import workloads

import retape
from retape.cli import checkpointing
from retape.cli.measure import Workload, peak_bytes
from retape.cli.timing import interleave, ratio
from retape.saved.memory.meters import lasting_bytes

CPU, MIB = torch.device("cpu"), 2**20
SMALL = {"vit": (4, None), "resnet50": (4, None), "distilgpt2": (1, 512), "smollm2": (1, 384)}
WITH_LORA = (1, 128)


def load(name: str, lora: bool = False, shape: tuple | None = None) -> Workload:
    workload = workloads.load(name, CPU, shape)
    if lora:
        config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
        workload = dataclasses.replace(workload, model=peft.get_peft_model(workload.model, config))
    return workload


def step(workload: Workload, tape=None, accumulate: bool = False) -> None:
    workload.model.zero_grad(set_to_none=not accumulate)
    torch.manual_seed(0)
    with tape or contextlib.nullcontext():
        loss = workload.loss()
    loss.backward()


def measure(workload: Workload, tape=None, accumulate: bool = False) -> tuple[int, int]:
    """Return what was there before a step, and the step's peak with that."""
    workload.model.zero_grad(set_to_none=not accumulate)
    fixed = sum(lasting_bytes(workload.model, CPU).values())
    return fixed, fixed + peak_bytes(lambda: step(workload, tape, accumulate), CPU)


def limits(options: argparse.Namespace) -> None:
    print("| model | gradients | fixed, floor, plain | highest over each limit | room used |")
    print("|---|---|---|--:|--:|")
    for name in options.models:
        for lora in (False, True) if SMALL[name][1] else (False,):
            workload = load(name, lora, WITH_LORA if lora else SMALL[name])
            for accumulate in (False, True):
                fixed, plain = measure(workload, None, accumulate)
                expected = [gradient.clone() for gradient in workload.gradients()]
                floor = measure(
                    workload,
                    retape.Tape(peak="1KiB", model=workload.model, spill=False),
                    accumulate,
                )[1]
                over, used = [], []
                for share in (0.05, 0.25, 0.5, 0.75, 1) if floor < plain else (1,):
                    limit = int(floor + share * (plain - floor))
                    tape = retape.Tape(peak=limit, model=workload.model, spill=False)
                    peaks = [measure(workload, tape, accumulate)[1] for _ in range(3)]
                    assert workload.has_gradients(expected)
                    over.append(max(peaks) / limit)
                    if tape.report().replayed_ops:  # or there was nothing more to keep
                        used.append((peaks[2] - fixed) / (limit - fixed))
                sizes = ", ".join(f"{n / MIB:.0f}" for n in (fixed, floor, plain))
                mode = "accumulated" if accumulate else "None"
                cells = " ".join(f"{x:.3f}" for x in over) + f" | {min(used, default=1):.0%}"
                print(f"| {name}{', LoRA' * lora} | {mode} | {sizes} | {cells} |", flush=True)


def speed(options: argparse.Namespace) -> None:
    print("| model | contender | peak, MiB | above the weights | time (interval) |")
    print("|---|---|--:|--:|---|")
    for name, lora, shape in (("smollm2", 0, None), ("vit", 0, None), ("smollm2", 1, (1, 2048))):
        if name not in options.models or lora != options.lora:
            continue
        workload = load(name, lora, shape)

        def checkpointed(run=step, workload=workload):
            with checkpointing.applied(checkpointing.blocks_of(workload.model)):
                return run(workload)

        peaks = {"checkpointing": checkpointed(measure)}
        expected = [gradient.clone() for gradient in workload.gradients()]
        fixed, target = peaks["checkpointing"]
        steps = {"plain": functools.partial(step, workload), "checkpointing": checkpointed}
        tape = retape.Tape(peak=target, model=workload.model, spill=False)
        step(workload, tape)
        peaks["tape at that peak"] = measure(workload, tape)
        assert workload.has_gradients(expected)
        steps["tape at that peak"] = functools.partial(step, workload, tape)
        if lora:
            peaks["tape at its floor"] = measure(
                workload, retape.Tape(peak="1KiB", model=workload.model, spill=False)
            )
            assert workload.has_gradients(expected)
        seconds = interleave(steps, options.rounds, warmup=0)
        for label, (_, peak) in peaks.items():
            time = ratio(seconds[label], seconds["plain"]) if label in steps else ()
            cells = f"{peak / MIB:.0f} | {(peak - fixed) / MIB:.0f} | "
            cells += "{:.3f} ({:.3f}-{:.3f})".format(*time) if time else ""
            print(f"| {name}{', LoRA' * lora}, {workload.batch} | {label} | {cells} |", flush=True)


def lengths(options: argparse.Namespace) -> None:
    model = load("smollm2", True).model
    del model.base_model.model.model.layers[options.layers :]
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    for parameter in model.parameters():
        parameter.sum()  # mapped weights become resident when they are first read
    fixed, draw = sum(lasting_bytes(model, CPU).values()), random.Random(0)
    tape = retape.Tape(peak=fixed + options.room * MIB, model=model)
    before, highest, replaying = psutil.Process().memory_info().rss, 0, 0
    for _ in range(options.steps):
        ids = torch.randint(model.config.vocab_size, (1, draw.randrange(16, options.longest)))
        loss = functools.partial(lambda ids: model(ids, labels=ids, use_cache=False).loss, ids)
        workload = Workload("", "", model, loss, CPU)
        if options.unprofiled:
            step(workload, tape)
        peak = tape.report().memory_peak if options.unprofiled else measure(workload, tape)[1]
        highest, replaying = max(highest, peak), replaying + bool(tape.report().replayed_ops)
        optimizer.step()
    print(f"{options.steps} steps, {replaying} with replays.", end=" ")
    print(f"Highest over limit: {highest / tape.report().memory_limit:.3f}.")
    if options.unprofiled:
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
        print(
            f"The process grew by {grown / MIB:.0f} MiB, its tensors {(highest - fixed) / MIB:.0f}."
        )


def main() -> None:
    parts = {part.__name__: part for part in (limits, speed, lengths)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts, nargs="?", default="limits")
    parser.add_argument("--models", nargs="+", choices=SMALL, default=SMALL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--lora", action="store_true", help="speed: the long text")
    for name, default in (("steps", 200), ("layers", 30), ("longest", 512), ("room", 320)):
        parser.add_argument(f"--{name}", type=int, default=default, help="for lengths")
    parser.add_argument("--unprofiled", action="store_true", help="lengths: measure the process")
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    parts[options.part](options)


if __name__ == "__main__":
    main()
