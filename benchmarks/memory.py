"""Peak memory against step time: the tape beside plain PyTorch and checkpointing.

The tape runs under budgets, and with each peer's measured peak as `peak=`.
"""

import argparse
import dataclasses
import functools
import json
import os
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
import workloads
from plot import draw
from retape._torch.arithmetic import flops
from timing import interleave, ratio
from torch.utils._python_dispatch import TorchDispatchMode

import retape
from retape._torch.modes import backward_id
from retape._torch.operators import describe
from retape.cli.measure import Workload, peak_bytes
from retape.saved.memory.meters import lasting_bytes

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
        self.tapes: dict[str, retape.Tape] = {}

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
        """Add the whole model under the compiler's own budget, and compiled blocks under a tape."""
        compile_block = functools.cache(functools.partial(torch.compile, dynamic=False))

        def blocks(tape: retape.Tape | None = None) -> None:
            with workloads.wrapped(self.workload.model, compile_block):
                self.workload.step(tape)

        torch._dynamo.config.recompile_limit = 64  # ResNet's blocks differ in shape
        whole = dataclasses.replace(self.workload, loss=torch.compile(self.workload.loss))
        blocks()
        with torch._functorch.config.patch(activation_memory_budget=0.5):
            whole.step()
        self.add("compile, 0.5", whole.step, kind="peer", replayed_flops=None)
        self.add("compiled blocks", blocks, kind="compiled", replayed_flops=None)
        self.expected = [gradient.clone() for gradient in self.workload.gradients()]
        for peer in ("compile, 0.5", "checkpoint"):
            self.match(peer, "compiled", blocks)

    def add_budget(self, name: str, budget: int) -> None:
        tape = self.tapes[name] = retape.Tape(budget=budget)
        self.add(name, functools.partial(self.workload.step, tape), kind="budget")

    def match(self, peer: str, kind: str = "tape", run: Callable | None = None, **options) -> None:
        """Give a tape the peak of `peer`. Moved weights would slow the other contenders too."""
        options.setdefault("spill", False)
        model = self.workload.model
        fixed = sum(lasting_bytes(model, self.workload.device).values())
        tape = retape.Tape(peak=fixed + self.rows[peer]["peak_bytes"], model=model, **options)
        step = functools.partial(run or self.workload.step, tape)
        step()
        self.add(name := f"{kind} at {peer}", step, kind=kind)
        self.tapes[name] = tape

    def time(self, rounds: int) -> list[dict]:
        seconds = interleave(self.steps, rounds, warmup=0)  # measuring the peak warmed each up
        for name, tape in self.tapes.items():
            self.rows[name]["replayed_flops"] = tape.report().replayed_flops
        for name, row in self.rows.items():
            row["seconds"] = seconds[name]
        return with_ratios(list(self.rows.values()))


def with_ratios(rows: list[dict]) -> list[dict]:
    """Relate each time to the mean of its round's two plain steps, whose noise all rows share."""
    plain = [row["seconds"] for row in rows if row["name"].startswith("plain")]
    baseline = list(map(statistics.fmean, zip(*plain, strict=True)))
    for row in rows:
        row["time"], row["time_low"], row["time_high"] = ratio(row["seconds"], baseline)
    return rows


def compare(name: str, options: argparse.Namespace) -> dict:
    workload = workloads.load(name, torch.device(options.device))
    comparison = Comparison(workload)
    comparison.add("plain", workload.step, kind="peer", replayed_flops=0)
    comparison.add("plain again", workload.step, kind="noise", replayed_flops=0)
    comparison.add_peer("checkpoint", workloads.checkpointed)
    comparison.add_peer("every second", workloads.checkpointed, every=2)
    comparison.add_budget("budget, unreached", 2 * comparison.saved)
    for share in sorted({50, *options.shares}, reverse=True):
        comparison.add_budget(f"budget, {share}%", comparison.saved * share // 100)
    for peer in ("every second", "checkpoint"):
        comparison.match(peer)
    if options.more:
        comparison.add_peer("selective", workloads.selective)
        comparison.match("selective")
        comparison.match("checkpoint", "spill", spill="disk" if options.device == "cpu" else "cpu")
    if options.compile:
        comparison.add_compiled()  # last: the rows after it are compared with compiled blocks
    rows = comparison.time(options.rounds)
    return {"model": name, "batch": workload.batch, "saved_bytes": comparison.saved, "rows": rows}


def print_table(result: dict) -> None:
    print(f"\n{result['model']}, {result['batch']}: {result['saved_bytes'] / MIB:.0f} MiB saved\n")
    print("| contender | peak, MiB | time (quartiles) | replayed GFLOP | gradients |")
    print("|---|--:|---|--:|---|")
    for row in result["rows"]:
        cells = [
            row["name"],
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
