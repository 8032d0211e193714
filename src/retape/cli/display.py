"""The profile in a terminal."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from retape.cli import summary
from retape.cli.answer import Answer
from retape.cli.result import Result
from retape.saved.report.summary import printable

_SECONDS_BETWEEN_LINES = 15


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yield a function to call with what is about to happen. A log gets a line now and then."""
    console = Console(stderr=True)
    start = last_line = time.monotonic()

    def announce(activity: str) -> None:
        nonlocal last_line
        now = time.monotonic()
        text = Text(f"{now - start:4.0f} s  {activity}")
        if console.is_terminal:
            live.update(text, refresh=True)
        elif now > last_line + _SECONDS_BETWEEN_LINES:
            last_line = now
            console.print(text)

    # No refresh thread: it would take turns with the steps that are being timed.
    with Live(console=console, transient=True, auto_refresh=False) as live:
        yield announce


def show(console: Console, result: Result, answer: Answer, in_detail: bool) -> None:
    def say(*lines: str, style: str = "", wrap: bool = True) -> None:
        console.print(Text("\n".join(map(printable, lines)), style=style), soft_wrap=not wrap)

    say(*answer.lines, style="bold")
    say(summary.title(result), "")
    for rows in filter(None, (summary.step_table(result), summary.reach_table(result))):
        console.print(_table(rows))
        console.print()
    say(*summary.remarks(result))
    if answer.setting is not None:
        say("", *summary.code(result, answer.setting), wrap=False)
    if in_detail:
        say("", *summary.details(result), "")
        console.print(result.saved)


def _table(rows: list[list[str]]) -> Table:
    heading, *body = rows
    table = Table(box=None, pad_edge=False)
    for index, cell in enumerate(heading):
        table.add_column(cell, justify="right" if index else "left", no_wrap=index > 0)
    for row in body:
        table.add_row(*row)
    return table
