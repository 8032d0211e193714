"""A full fine-tune of SmolLM2-135M under one limit: AdamW, accumulation and clipping.

Each contender has a process of its own, and they take their steps in turns. Memory is the
kernel's high-water mark of resident pages, with Python, its libraries and mapped files included.
Linux only.
"""

import argparse
import contextlib
import functools
import hashlib
import multiprocessing
import os
import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

import retape
from retape.cli.timing import interleave, ratio
from retape.integrations.transformers import TapeCallback

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCHES_IN_A_STEP = 2
CONTENDERS = "plain", "checkpointing", "tape", "tape, cold cache"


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
    shape = 1 + options.rounds, BATCHES_IN_A_STEP, options.tokens // BATCHES_IN_A_STEP
    return model.train(), torch.randint(model.config.vocab_size, shape)


def steps_of_a_loop(model, texts, limit: dict):
    tape = retape.Tape(model=model, **limit) if limit else contextlib.nullcontext()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    for batches in texts:
        for tokens in batches[:, None]:
            with tape:
                loss = model(input_ids=tokens, labels=tokens).loss / len(batches)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield


def steps_of_a_trainer(model, texts, limit: dict, folder: str, resume: bool):
    """A trainer takes all its steps at once, and saves a checkpoint after the first."""

    class SaveOnce(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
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
    callbacks = [SaveOnce(), *([TapeCallback(**limit)] if limit else [])]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
    with contextlib.redirect_stdout(sys.stderr):
        trainer.train(resume_from_checkpoint=resume)
    yield


def start(name: str, options: argparse.Namespace, folder: str) -> None:
    """Set up this process's contender."""
    global model, steps
    torch.set_num_threads(options.threads)
    model, texts = load(options)
    limit = {}
    if name.startswith("tape"):
        limit = {"peak": options.peak, "spill": retape.Offload("disk", directory=folder)}
    if name == "checkpointing":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if name == "tape, cold cache":
        threading.Thread(target=keep_cache_cold, args=[folder], daemon=True).start()
    Path("/proc/self/clear_refs").write_text("5")  # loading is not training
    steps = steps_of_a_loop(model, texts, limit)
    if options.trainer:
        steps = steps_of_a_trainer(model, texts, limit, folder, resume=name == "tape, resumed")


def step() -> None:
    next(steps)


def finish() -> tuple[int, str]:
    peak, digest = resident_peak(), hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().clone().numpy())
    return peak, digest.hexdigest()


def call(process: ProcessPoolExecutor, function, *args):
    return process.submit(function, *args).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peak", default="740MiB")
    parser.add_argument("--tokens", type=int, default=2048, help="in a step")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps, after the first")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--trainer", action="store_true", help="Hugging Face's, and a resume")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    options = parser.parse_args()
    names = ["plain", "tape", "tape, resumed"] if options.trainer else options.only
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))
        spawn = multiprocessing.get_context("spawn")
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        for name, process in processes.items():
            call(process, start, name, options, folder)
            call(process, step)
        turns = {name: functools.partial(call, processes[name], step) for name in names}
        times = interleave(turns, 0 if options.trainer else options.rounds, warmup=0)
        results = {name: call(process, finish) for name, process in processes.items()}
    first_peak, first_digest = results[names[0]]
    print("| | Resident MiB | Share | Time | Weights |\n|---|---|---|---|---|")
    for name, (peak, digest) in results.items():
        time_taken = (
            times[name] and f"{min(times[name]):.1f} s, {ratio(times[name], times[names[0]])}"
        )
        weights = "identical" if digest == first_digest else "DIFFERENT"
        print(f"| {name} | {peak:,} | {peak / first_peak:.0%} | {time_taken or ''} | {weights} |")
    return int(any(digest != first_digest for _, digest in results.values()))


if __name__ == "__main__":
    sys.exit(main())
