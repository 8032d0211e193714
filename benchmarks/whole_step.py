"""A full fine-tune of SmolLM2-135M under one limit: AdamW, accumulation and clipping.

Each contender has a process of its own. Memory is the kernel's high-water mark of resident pages,
with Python, its libraries and mapped files included. Linux only.
"""

import argparse
import contextlib
import hashlib
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import retape
from retape.integrations.transformers import TapeCallback

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCHES_IN_A_STEP = 2
CONTENDERS = "plain", "checkpointing", "tape", "tape, cold cache"


class Result(NamedTuple):
    mebibytes: int
    seconds: float
    digest: str


def resident_peak() -> int:
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def keep_cache_cold(folder: str) -> None:
    """Write the files in `folder` to disk and drop them from the page cache, ten times a second."""
    while True:
        time.sleep(0.1)
        for link in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(link).startswith(folder):
                    os.fdatasync(int(link.name))
                    os.posix_fadvise(int(link.name), 0, 0, os.POSIX_FADV_DONTNEED)


def load(options: argparse.Namespace) -> tuple[torch.nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.config.use_cache = False
    shape = options.steps, BATCHES_IN_A_STEP, options.tokens // BATCHES_IN_A_STEP
    return model.train(), torch.randint(model.config.vocab_size, shape)


def in_a_loop(model, texts, limit: dict) -> list[float]:
    tape = retape.Tape(model=model, **limit) if limit else contextlib.nullcontext()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    times = [time.perf_counter()]
    for batches in texts:
        for tokens in batches[:, None]:
            with tape:
                loss = model(input_ids=tokens, labels=tokens).loss / len(batches)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    return times


def in_a_trainer(model, texts, limit: dict, folder: str, resume: bool) -> list[float]:
    times = [time.perf_counter()]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            times.append(time.perf_counter())
            control.should_save = state.global_step == 1

    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=BATCHES_IN_A_STEP,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    data = [{"input_ids": tokens, "labels": tokens} for tokens in texts.flatten(0, 1)]
    callbacks = [Clock(), *([TapeCallback(**limit)] if limit else [])]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
    with contextlib.redirect_stdout(sys.stderr):
        trainer.train(resume_from_checkpoint=resume)
    return times


def run(name: str, options: argparse.Namespace, folder: str) -> Result:
    model, texts = load(options)
    limit = {}
    if name.startswith("tape"):
        limit = {"peak": options.peak, "spill": retape.Offload("disk", directory=folder)}
    if name == "checkpointing":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if name == "tape, cold cache":
        threading.Thread(target=keep_cache_cold, args=[folder], daemon=True).start()
    Path("/proc/self/clear_refs").write_text("5")  # loading is not training
    if options.trainer:
        times = in_a_trainer(model, texts, limit, folder, resume=name == "tape, resumed")
    else:
        times = in_a_loop(model, texts, limit)
    peak, digest = resident_peak(), hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().clone().numpy())
    steps = torch.tensor(times, dtype=torch.float64).diff().tolist()
    return Result(peak, statistics.median(steps[1:] or steps), digest.hexdigest())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peak", default="740MiB")
    parser.add_argument("--tokens", type=int, default=2048, help="in a step")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--trainer", action="store_true", help="Hugging Face's, and a resume")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    options = parser.parse_args()
    names = ["plain", "tape", "tape, resumed"] if options.trainer else options.only
    print("| | Resident MiB | Share | Seconds a step | Time | Weights |\n|---|---|---|---|---|---|")
    results = []
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        for name in names:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results.append(process.submit(run, name, options, folder).result())
            first, found = results[0], results[-1]
            print(
                f"| {name} | {found.mebibytes:,} | {found.mebibytes / first.mebibytes:.0%} | "
                f"{found.seconds:.1f} | {found.seconds / first.seconds:.2f}x | "
                f"{'identical' if found.digest == first.digest else 'DIFFERENT'} |",
                flush=True,
            )
    return int(len({result.digest for result in results}) > 1)


if __name__ == "__main__":
    sys.exit(main())
