"""The profile in a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from retape._core.sizes import format_size, size_at_least
from retape.cli.answer import Answer
from retape.cli.result import Result, Run
from retape.saved.report.summary import printable


@contextmanager
def progress() -> Iterator[Callable[[str, int], None]]:
    """Yield a function to call before each step, with what it is for and the number of steps."""
    console = Console(stderr=True)
    # No refresh thread: it would take turns with the steps that are being timed.
    bar = Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )
    with bar:
        task = bar.add_task("", completed=-1)
        yield lambda activity, total: bar.update(
            task, description=activity, total=total, advance=1, refresh=True
        )


def show(console: Console, result: Result, answer: Answer) -> None:
    """Print the answer, then the evidence. That outgrows a screen, so the answer also ends it."""

    def say(*lines: str, style: str = "") -> None:
        console.print(Text("\n".join(map(printable, lines)), style=style))

    workload = result.workload
    engine = "with the C++ engine" if result.recorder == "native" else "without the C++ engine"
    say(f"{workload.name}: {workload.batch}, on {workload.device}, {engine}", "")
    say(*answer.lines, style="bold")
    console.print(_table(result))
    say(*_makeup(result), *_remarks(result), "", "What plain PyTorch saves for backward:")
    console.print(result.saved)
    console.print()
    if answer.setting is not None:
        spill = f', spill="{result.spill}"' if result.spill else ""
        say(
            "In your training loop:",
            "",
            f"    tape = retape.Tape({answer.setting}, model=model{spill})",
            "    with tape:",
            "        loss = ...  # the forward pass",
            "    loss.backward()",
            "",
        )
        if answer.setting.startswith("peak"):
            say('Add your optimizer\'s state to that size, or give peak="auto".', "")
    say(*answer.lines, style="bold")


def _table(result: Result) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("setting")
    for column in ("peak", "step adds", "time", "vs plain", "gradients"):
        table.add_column(column, justify="right", no_wrap=True)
    table.add_row("plain PyTorch", *_cells(result, result.plain))
    if result.checkpointing.error is None:
        table.add_row("checkpointing", *_cells(result, result.checkpointing))
    for run in result.peaks:
        unmet = "" if result.fits(run) else " (not met)"
        table.add_row(f"peak {format_size(run.limit or 0)}{unmet}", *_cells(result, run))
    for run in result.budgets:
        table.add_row(f"budget {format_size(run.budget or 0)}", *_cells(result, run))
    return table


def _cells(result: Result, run: Run) -> list[str]:
    if run.error is not None:
        return [*[""] * 4, f"needs {size_at_least(run.minimum)}" if run.minimum else run.error]
    memory = format_size(result.total(run)), format_size(run.peak_bytes)
    if result.plain.error is not None:
        return [*memory, f"{run.seconds:.3f} s", "", "not comparable"]
    if run is result.plain:
        verdict = "reference"
    elif run.identical:
        verdict = "[green]bit-identical[/]"
    else:
        verdict = "[red]DIFFERENT[/]" if result.repeatable else "not comparable"
    return [*memory, f"{run.seconds:.3f} s", f"{result.relative_time(run):.2f}x", verdict]


def _makeup(result: Result) -> Iterator[str]:
    fixed = ", ".join(f"{kind} {format_size(n)}" for kind, n in result.fixed.items() if n)
    yield (
        f"Each peak is {fixed}, and what the step adds: saved tensors "
        f"({format_size(result.saved.saved_bytes)} in plain PyTorch, when forward ends) and "
        "tensors in use."
    )
    if not result.fixed["optimizer state"]:
        state = format_size(2 * result.fixed["gradients"])
        yield f"No optimizer ran. Adam's state would add {state}."


def _remarks(result: Result) -> Iterator[str]:
    if result.checkpointing.error is None:
        yield f"Checkpointing wraps each of {result.blocks} repeated blocks."
    else:
        yield f"Checkpointing is left out: {result.checkpointing.error}."
    for run in (*result.peaks, *result.budgets):
        yield from run.warnings if run.error is None else [run.error]
    if not result.repeatable and result.plain.error is None:
        yield (
            "Plain PyTorch does not repeat its own gradients here, so they cannot be compared. "
            "See torch.use_deterministic_algorithms."
        )
