"""Peak memory against step time: the tape beside plain PyTorch and checkpointing.

For each peer the tape also runs at a budget whose measured peak is no higher than that peer's.
"""

import argparse
import dataclasses
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
import workloads
from plot import draw
from timing import interleave, ratio
from torch.utils._python_dispatch import TorchDispatchMode

import retape
from retape._torch.arithmetic import flops
from retape._torch.modes import backward_id
from retape._torch.operators import describe
from retape.cli.measure import Workload, peak_bytes
from retape.saved.runtime.peak.meters import lasting_bytes

MIB = 2**20


class ReplayedFlops(TorchDispatchMode):
    """Counts the forward arithmetic that a checkpoint repeats, as the tape counts its own."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        op = describe(func)
        if op.product and backward_id() != -1 and torch.is_grad_enabled():
            shapes = [arg.shape for arg in args if isinstance(arg, torch.Tensor)]
            self.total += flops(
                op.product, shapes, (out[0] if isinstance(out, tuple) else out).shape
            )
        return out


class Comparison:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        workload.step(survey := retape.Tape())
        self.saved = survey.report().saved_bytes
        self.expected: list[torch.Tensor] = []
        self.steps: dict[str, Callable[[], None]] = {}
        self.rows: dict[str, dict] = {}

    def add(self, name: str, step: Callable[[], None], **facts) -> dict:
        peak = peak_bytes(step, self.workload.device)
        self.expected = self.expected or [g.clone() for g in self.workload.gradients()]
        identical = self.workload.has_gradients(self.expected)
        self.steps[name] = step
        self.rows[name] = {"name": name, "peak_bytes": peak, "identical": identical, **facts}
        return self.rows[name]

    def add_peer(self, name: str, wrap: Callable, every: int = 1) -> None:
        def step() -> None:
            with workloads.wrapped(self.workload.model, wrap, every):
                self.workload.step()

        with ReplayedFlops() as counter:
            step()
        self.add(name, step, kind="peer", replayed_flops=counter.total)

    def add_compiled(self) -> None:
        torch._functorch.config.activation_memory_budget = 0.5
        compiled = dataclasses.replace(self.workload, loss=torch.compile(self.workload.loss))
        compiled.step()
        self.add("compile, 0.5", compiled.step, kind="peer", replayed_flops=None)

    def add_tape(self, name: str, budget: int, spill: str | None = None) -> dict:
        tape = retape.Tape(budget=budget, spill=spill)
        step = functools.partial(self.workload.step, tape)
        row = self.add(name, step, kind="spill" if spill else "tape", budget=budget)
        row["replayed_flops"] = tape.report().replayed_flops
        return row

    def match(self, peer: str, spill: str | None = None) -> None:
        """Find a budget whose peak is at most that of `peer`, or else give that peak as `peak=`."""
        target, half = self.rows[peer]["peak_bytes"], self.rows["tape 50%"]
        budget = target - (half["peak_bytes"] - half["budget"])
        name, model = f"{'spill' if spill else 'tape'} at {peer}", self.workload.model
        for _ in range(3):
            over = self.add_tape(name, budget, spill)["peak_bytes"] - target
            if over <= 0:
                return
            if over > target // 20:
                break  # the loss's tensor was dropped, and no smaller budget will help
            budget -= over + MIB
        fixed = sum(lasting_bytes(model, self.workload.device).values())
        tape = retape.Tape(peak=fixed + target, model=model, spill=spill)
        step = functools.partial(self.workload.step, tape)
        step()
        row = self.add(name, step, kind="spill" if spill else "tape")
        row["replayed_flops"] = tape.report().replayed_flops

    def time(self, rounds: int) -> list[dict]:
        seconds = interleave(self.steps, rounds, warmup=0)  # measuring the peak warmed each up
        for name, row in self.rows.items():
            row["seconds"] = seconds[name]
            row["time"], row["time_low"], row["time_high"] = ratio(seconds[name], seconds["plain"])
        return list(self.rows.values())


def compare(name: str, options: argparse.Namespace) -> dict:
    workload = workloads.load(name, torch.device(options.device))
    comparison = Comparison(workload)
    comparison.add("plain", workload.step, kind="peer", replayed_flops=0)
    comparison.add("plain again", workload.step, kind="noise", replayed_flops=0)
    comparison.add_peer("checkpoint", workloads.checkpointed)
    comparison.add_peer("every second", workloads.checkpointed, every=2)
    if options.compile:
        comparison.add_compiled()
    comparison.add_tape("tape, unreached", 2 * comparison.saved)
    for share in sorted({50, *options.shares}, reverse=True):
        comparison.add_tape(f"tape {share}%", comparison.saved * share // 100)
    for peer in ("every second", "checkpoint"):
        comparison.match(peer)
    if options.more:
        comparison.add_peer("selective", workloads.selective)
        comparison.match("selective")
        comparison.match("checkpoint", "disk" if options.device == "cpu" else "cpu")
    rows = comparison.time(options.rounds)
    return {"model": name, "batch": workload.batch, "saved_bytes": comparison.saved, "rows": rows}


def print_table(result: dict) -> None:
    print(f"\n{result['model']}, {result['batch']}: {result['saved_bytes'] / MIB:.0f} MiB saved\n")
    print("| contender | budget, MiB | peak, MiB | time (quartiles) | replayed GFLOP | gradients |")
    print("|---|--:|--:|---|--:|---|")
    for row in result["rows"]:
        cells = [
            row["name"],
            f"{row['budget'] / MIB:.0f}" if "budget" in row else "",
            f"{row['peak_bytes'] / MIB:.0f}",
            f"{row['time']:.3f} ({row['time_low']:.3f}-{row['time_high']:.3f})",
            "" if row["replayed_flops"] is None else f"{row['replayed_flops'] / 1e9:.0f}",
            "identical" if row["identical"] else "differ",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=workloads.MODELS, default=workloads.USUAL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shares", nargs="*", type=int, default=[], help="more budgets, in %%")
    parser.add_argument("--threads", type=int, default=1, help="with 1, time is CPU time")
    parser.add_argument("--more", action="store_true", help="add selective checkpointing, spill")
    parser.add_argument("--compile", action="store_true", help="add torch.compile; takes long")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options.out.mkdir(parents=True, exist_ok=True)
    data = {"torch": torch.__version__, "device": options.device, "rounds": options.rounds}
    data |= {"threads": torch.get_num_threads(), "results": []}
    for name in options.models:
        data["results"].append(compare(name, options))
        print_table(data["results"][-1])
        (options.out / "memory.json").write_text(json.dumps(data, indent=1) + "\n")
        draw(data["results"], options.out / "memory.png")


if __name__ == "__main__":
    main()
