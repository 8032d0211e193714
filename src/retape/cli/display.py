"""The profile in a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from retape._core.sizes import format_size, size_at_least
from retape.cli.profile import Result, Run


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


def show(console: Console, result: Result) -> None:
    workload = result.workload
    console.print(Text(f"{workload.name}: {workload.batch}, on {workload.device}\n", style="bold"))
    console.print(result.saved)
    table = Table(box=box.SIMPLE_HEAD, caption_justify="left")
    table.caption = "Peak is measured, above parameters and gradients."
    for column in ("budget", "of saved", "peak", "step", "vs plain", "gradients"):
        table.add_column(column, justify="right")
    for run in result.runs:
        table.add_row(*_cells(result, run))
    console.print(table)
    for run in result.runs:
        if run.error is not None:
            console.print(Text(run.error))
    if not result.repeatable:
        console.print(
            "Plain PyTorch does not repeat its own gradients here, so they cannot be compared. "
            "See torch.use_deterministic_algorithms."
        )
    if result.budgeted:
        spill = f', spill="{result.spill}"' if result.spill else ""
        budget = size_at_least(result.budgeted[0].budget or 0)
        console.print(
            "\nIn your training loop:\n\n"
            f'    tape = retape.Tape(budget="{budget}", model=model{spill})\n'
            "    with tape:\n"
            "        loss = ...  # the forward pass\n"
            "    loss.backward()",
            markup=False,
        )


def _cells(result: Result, run: Run) -> list[str]:
    if run.budget is None:
        cells = ["plain PyTorch", "100%"]
    else:
        cells = [format_size(run.budget), f"{run.budget / max(result.saved.saved_bytes, 1):.0%}"]
    if run.peak_bytes is None:
        return [*cells, "", "", "", f"needs {size_at_least(run.minimum or 0)}"]
    if run.budget is None:
        verdict = "reference"
    elif run.identical:
        verdict = "[green]bit-identical[/]"
    else:
        verdict = "[red]DIFFERENT[/]" if result.repeatable else "not comparable"
    time = f"{run.seconds:.3f} s", f"{result.relative_time(run):.2f}x"
    return [*cells, format_size(run.peak_bytes), *time, verdict]
