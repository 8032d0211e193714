"""Arguments, output files and exit codes."""

import argparse
import json
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import NoReturn

import torch
from rich.console import Console

from retape import __version__
from retape._core.errors import RetapeError, UsageError
from retape._core.sizes import parse_peak, parse_share, parse_size
from retape._torch import extension
from retape.cli import answer, display, measure, page, profile, sizing, timing
from retape.cli.common import Settings
from retape.cli.optimizers import OPTIMIZERS
from retape.cli.workloads import Job, Shape
from retape.saved.report.summary import printable

_BUDGETS = "50%", "25%", "12%"


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 if a gradient differed or a step failed, and 2 for bad input."""
    words = _joined(sys.argv[1:] if argv is None else argv)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces each start and stop
    try:
        options = _parser().parse_args(words)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return _build() if options.command == "build" else _profile(options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if "--traceback" in words:
            raise
        own = isinstance(error, RetapeError)
        cause = error if own else f"{type(error).__name__}: {error} (--traceback shows where)"
        print(printable(" ".join(f"retape: {cause}".split("\n"))), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="retape", description="Control of the autograd tape.")
    parser.add_argument("--version", action="version", version=f"retape {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "build",
        help="build the C++ extensions now, and not on first use",
        description="Build into RETAPE_CACHE_DIR, or ~/.cache/retape, for an image or a cluster.",
    )
    command = commands.add_parser(
        "profile",
        help="find whether a model's training step fits, what else would, and at what cost",
        description="Measure a training step in plain PyTorch, with checkpointing and with a tape.",
    )
    add = command.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a Hugging Face name or folder, or package.module:factory "
        "(default: a small built-in transformer)",
    )
    add("--dry-run", action="store_true", help="size it from its config: no weights, no card")
    add("--batch-size", type=_positive, metavar="N", help="default: depends on the model")
    add("--seq-len", type=_positive, metavar="N", help="tokens per example (default: up to 512)")
    add(
        "--peak",
        action="append",
        metavar="SIZE",
        help='a limit on all tensor memory: a size such as "20GiB", a share of the device such as '
        '"80%%", or "auto"; may be repeated (default: what is free)',
    )
    add(
        "--budget",
        action="append",
        metavar="SIZE",
        help='a size such as "300MiB", or a share of the saved bytes such as "50%%"; '
        "may be repeated",
    )
    add(
        "--lora",
        nargs="?",
        const=16,
        type=_positive,
        metavar="RANK",
        help="train LoRA adapters on the linear layers, and freeze the rest (default rank: 16)",
    )
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="of the weights and the batch (default: float32, or what a factory returns)",
    )
    add("--4bit", dest="four_bit", action="store_true", help="linear layers in NF4, with --lora")
    add("--optimizer", choices=OPTIMIZERS, default="adamw", help="default: adamw, which is fused")
    add("--spill", choices=["cpu", "disk"], help="let a budget move tensors there, as a peak does")
    add("--device", help="default: cpu, or for a dry run any card of the size of --peak")
    add(
        "--steps",
        type=_positive,
        default=timing.FEWEST_ROUNDS,
        metavar="N",
        help="timed steps of each contender; more narrow the intervals (default: %(default)s)",
    )
    add("--detail", action="store_true", help="show where the memory goes, and try three budgets")
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON, to stdout by default")
    add("--html", nargs="?", const="retape-report.html", metavar="FILE", help="write a page")
    add("--traceback", action="store_true", help="show the traceback of an error")
    return parser


def _joined(argv: Sequence[str]) -> list[str]:
    """Keep argparse from taking "--budget -1GB" for two options, which hides the real mistake."""
    joined: list[str] = []
    for word in argv:
        if joined[-1:] in (["--budget"], ["--peak"]) and word[:1] == "-" and word[1:2].isdigit():
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def _budget(text: str) -> int | float:
    """Return bytes as an int, or a share as a float."""
    return (parse_share if text.strip().endswith("%") else parse_size)(text, "budget")


def _device(name: str) -> torch.device:
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise UsageError(
            f"The device {name!r} is not usable: {reason}. Leave --device out."
        ) from None
    if not probe.is_cpu:
        measure.peak_bytes(lambda: None, probe.device)  # refuse now what cannot be measured
    return probe.device  # with its index, as the model's tensors will have it


def _output(name: str | None, suffix: str) -> Path | None:
    """Check a destination before minutes are spent on what goes there."""
    if name is None or (name, suffix) == ("-", ".json"):
        return None
    path = Path(name).expanduser()
    if path.is_dir() or not path.parent.is_dir() or path.suffix.lower() not in (suffix, suffix[:4]):
        raise UsageError(
            f"Cannot write {name!r}: name a {suffix} file in a folder that exists. "
            "(MODEL goes before this option.)"
        )
    if path.name == "config.json":
        raise UsageError(f"Cannot write over the config {name!r}. (MODEL goes before this option.)")
    if not all(os.access(p, os.W_OK) for p in (path, path.resolve().parent) if p.exists()):
        raise UsageError(f"Cannot write {name!r}: permission denied. Choose another folder.")
    return path


def _write(path: Path, text: str) -> None:
    """Replace the file whole, or not at all."""
    target = path.resolve()
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".retape-") as folder:
            draft = Path(folder, target.name)
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        reason = error.strerror or error
        raise RetapeError(f"Cannot write {str(path)!r}: {reason}. It is unchanged.") from error


def _build() -> int:
    for part, purpose in extension.PARTS.items():
        try:
            print(f"{purpose}: {extension.load(part).__file__}")
        except extension.Unavailable as error:
            raise RetapeError(f"Cannot build {purpose}: {error}") from error
    return 0


def _settings(options: argparse.Namespace) -> Settings:
    for text in options.peak or ():
        parse_peak(text)
    if options.four_bit and options.lora is None:
        raise UsageError("4-bit weights cannot be trained, so --4bit needs --lora.")
    if options.dry_run and options.spill:
        raise UsageError("A dry run cannot size --spill. Give --peak, which moves tensors itself.")
    is_default = not (options.budget or options.peak)
    wants_detail = options.detail or options.json or options.html
    budgets = _BUDGETS if is_default and wants_detail else options.budget or ()
    return Settings(
        peaks=options.peak or (),
        budgets=[_budget(text) for text in budgets],
        is_default=is_default,
        spill=options.spill,
        rounds=options.steps,
        draws=options.html is not None,
    )


def _profile(options: argparse.Namespace) -> int:
    settings = _settings(options)
    json_path, html_path = _output(options.json, ".json"), _output(options.html, ".html")
    device = None if options.device is None else _device(options.device)
    shape = Shape(options.batch_size, options.seq_len)
    job = Job(
        options.model, shape, options.dtype, options.lora, options.four_bit, options.optimizer
    )
    # What the model prints must not end up in the JSON.
    with redirect_stdout(sys.stderr), display.progress() as announce:
        if options.dry_run:
            result = sizing.size(job, device, settings, announce)
        else:
            result = profile.measure(job, device or torch.device("cpu"), settings, announce)
    if result.limit is None and not result.taped:
        raise UsageError(result.budgets[-1].error)
    verdict = answer.decide(result, next(iter(settings.peaks), None))
    data = json.dumps(result.to_dict() | {"answer": verdict._asdict()}, indent=2)
    if options.json == "-":
        print(data)
    else:
        display.show(Console(highlight=False), result, verdict, options.detail)
    if json_path is not None:
        _write(json_path, data + "\n")
    if html_path is not None:
        _write(html_path, page.render(result, verdict))
        print(f"Wrote {html_path}", file=sys.stderr)
    return int(result.has_other_gradients)
