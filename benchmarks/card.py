"""Llamas of real sizes on the simulated card: does peak="auto" train wherever checkpointing does?

The card runs dry, so allocations, kernels and waits are counted and nothing is timed. A step is
forward, backward and fused AdamW, in bfloat16. Run it as a module. The exit status is 1 if the tape
fails where checkpointing trains.
"""

import argparse
import contextlib
import gc
import importlib
import itertools
import multiprocessing
import random
import statistics
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

from tests import card

MODELS = {
    "1B": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
VOCABULARIES = {"32k": 32000, "128k": 128256}
BATCHES = {
    ("1B", "full", 23): {"32k": 6, "128k": 3},
    ("1B", "LoRA", 23): {"32k": 4, "128k": 4},
    ("8B", "LoRA", 23): {"32k": 1, "128k": 1},
    ("1B", "full", 79): {"32k": 16, "128k": 16},
    ("1B", "LoRA", 79): {"32k": 16, "128k": 16},
    ("8B", "full", 79): {"32k": 4, "128k": 4},
    ("8B", "LoRA", 79): {"32k": 12, "128k": 12},
}
"""By model, tuning, GiB and vocabulary. An 8B's weights and gradients exceed 23 GiB."""
METHODS = "plain", "checkpointing", "auto"
WARM_UP = 3
"""Steps that the means leave out."""


class Row(NamedTuple):
    model: str
    tuning: str
    gibibytes: int
    vocabulary: str
    lengths: str

    def words(self) -> list[str]:
        return [self.model, self.tuning, f"{self.gibibytes}GiB", self.vocabulary, self.lengths]

    @property
    def batch(self) -> int:
        return BATCHES[self.model, self.tuning, self.gibibytes][self.vocabulary]


ROWS = [
    Row(*setting, vocabulary, lengths)
    for setting, vocabulary, lengths in itertools.product(
        BATCHES, VOCABULARIES, ("fixed", "varying")
    )
]


class Step(NamedTuple):
    replays: int
    flushes: int
    waits: int
    kernels: int


@dataclass
class Run:
    steps: list[Step] = field(default_factory=list)
    peak: int = 0
    failure: str | None = None
    notes: list[str] = field(default_factory=list)
    races: list[str] = field(default_factory=list)


def build(row: Row):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=VOCABULARIES[row.vocabulary],
        num_attention_heads=32,
        num_key_value_heads=8,
        use_cache=False,
        **MODELS[row.model],
    )
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if row.tuning == "LoRA":
        from peft import LoraConfig, get_peft_model

        with torch.device("cuda"):
            model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    torch.cuda.empty_cache()
    return model.train()


def lengths_of(row: Row, steps: int) -> list[int]:
    draw = random.Random(0)
    return [2048 if row.lengths == "fixed" else draw.randrange(1200, 2600, 8) for _ in range(steps)]


def train(row: Row, method: str, steps: int, run: Run) -> None:
    import torch

    import retape

    model = build(row)
    if method == "checkpointing":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    tape = retape.Tape(peak="auto", model=model) if method == "auto" else None
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    for length in lengths_of(row, steps):
        tokens = torch.zeros(row.batch, length, dtype=torch.long, device="cuda")
        with card.counting() as counts:
            with tape or contextlib.nullcontext():
                loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        replays = tape.report().replayed_ops if tape else 0
        run.steps.append(
            Step(replays, counts.flushes, counts.waits.total(), counts.kernels.total())
        )
        loss.item()  # as logging would


def large_host():
    """A dry run touches none of the host memory that it pins."""
    return mock.patch("retape.saved.process.free_memory", lambda: 256 * card.GiB)


def start_process() -> None:
    card.install()
    importlib.import_module("peft")
    gc.freeze()  # or each collection would visit all that has been imported


def measure(row: Row, method: str, steps: int) -> Run:
    import torch

    import retape

    card.set_dry()
    card.set_capacity(row.gibibytes * card.GiB)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run = Run()
    if torch.cuda.memory_allocated():
        run.notes.append(f"An earlier run left {torch.cuda.memory_allocated():,} bytes allocated.")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", retape.RetapeWarning)
        try:
            with large_host():
                train(row, method, steps, run)
        except torch.OutOfMemoryError:
            run.failure = "out of memory"
        except retape.RetapeError as error:
            run.failure = type(error).__name__
            run.notes.append(str(error))
    run.peak = torch.cuda.max_memory_allocated()
    run.notes += [str(w.message) for w in caught if w.category is retape.RetapeWarning]
    run.races = card.take_races()
    return run


def cells(run: Run) -> list[str]:
    if run.failure:
        return [f"{run.failure} in step {len(run.steps) + 1}", *[""] * 5]
    steady = run.steps[WARM_UP:] or run.steps
    means = (f"{round(statistics.mean(column), 1):g}" for column in zip(*steady, strict=True))
    return ["trains", f"{run.peak / card.GiB:.1f}", *means]


def print_line(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> int:
    words = sorted({word for row in ROWS for word in row.words()})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"keep the rows that have all of them: {words}")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS[1:])
    parser.add_argument("--each-step", action="store_true", help="add a line for every step")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    options = parser.parse_args()
    rows = [row for row in ROWS if set(options.words) <= set(row.words())]
    if not rows:
        parser.error(f"no row has all of {options.words}. The words are {words}.")
    if options.steps < 1 or options.jobs < 1:
        parser.error("--steps and --jobs must be at least 1.")
    if card.library.obstacle():
        parser.error(f"{card.library.obstacle()}.")

    print(f"Simulated, {options.steps} steps. Counts are means for a step after step {WARM_UP}.\n")
    counts = "Replays", "Flushes", "Host waits", "Kernels"
    print_line("Llama", "Batch", "Method", "Result", "Peak GiB", *counts)
    print_line(*["---"] * 9)
    notes, lost = [], 0
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, spawn, initializer=start_process) as pool:
        pending = {
            row: {name: pool.submit(measure, row, name, options.steps) for name in options.methods}
            for row in rows
        }
        for row, futures in pending.items():
            label, trained = " ".join(row.words()), {}
            for method, future in futures.items():
                run = future.result()
                print_line(label, row.batch, method, *cells(run))
                for number, step in enumerate(run.steps if options.each_step else (), 1):
                    print_line("", "", "", f"step {number}", "", *step)
                notes += [f"{label}, {method}: {note}" for note in run.notes + run.races]
                trained[method] = run.failure is None and not run.races
            lost += trained.get("checkpointing", False) and not trained.get("auto", True)
    print("", *notes, sep="\n")
    if {"checkpointing", "auto"} <= set(options.methods):
        print(f"The tape fails where checkpointing trains in {lost} of {len(rows)} rows.")
    return int(lost > 0)


if __name__ == "__main__":
    sys.exit(main())
