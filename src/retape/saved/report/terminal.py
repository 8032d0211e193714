"""A report as tables."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterable

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from retape._core.sizes import format_size
from retape.saved.report import summary
from retape.saved.report.data import Figures, Row

_MOST_LINES = 10


def render(report: Figures) -> Group:
    parts: list[RenderableType] = [Text(summary.headline(report), style="bold")]
    if report.residents:
        parts.append(_residents(report))
    if any(row.module is not None for row in report.rows):
        parts.append(_table(report.rows, "module", lambda row: summary.module_pattern(row.module)))
    if report.rows:
        parts.append(_table(report.rows, "producer", lambda row: row.producer or "(input)"))
    if any(row.tag for row in report.rows):
        parts.append(_table(report.rows, "tag", lambda row: row.tag or "(untagged)"))
    if report.rows:
        parts.append(_table(report.rows, "why", lambda row: row.reason))
    caused = [row for row in report.rows if row.cause]
    if caused:
        parts.append(_table(caused, "kept because of", lambda row: row.cause or ""))
    return Group(*parts, *map(Text, summary.notes(report)))


def as_text(report: Figures) -> str:
    out = io.StringIO()
    Console(file=out, width=100, color_system=None, force_jupyter=False).print(render(report))
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


def _residents(report: Figures) -> Table:
    heading, *lines = summary.residents(report)
    table = Table(*heading, box=box.SIMPLE_HEAD)
    for column in table.columns[1:]:
        column.justify = "right"
    for line in lines:
        table.add_row(*map(Text, line))
    return table


def _table(listed: Iterable[Row], title: str, label: Callable[[Row], str]) -> Table:
    groups: defaultdict[str, list[Row]] = defaultdict(list)
    for row in listed:
        groups[label(row)].append(row)
    lines = sorted(groups.items(), key=lambda item: -sum(map(_weight, item[1])))
    rest = lines[_MOST_LINES:]
    if len(rest) > 1:
        lines[_MOST_LINES:] = [(f"{len(rest)} more", [row for _, rows in rest for row in rows])]
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column(title, overflow="fold")
    for column in ("tensors", "saved", "held"):
        table.add_column(column, justify="right", no_wrap=True)
    table.add_column("done")
    for name, rows in lines:
        actions = dict.fromkeys(map(summary.action, sorted(rows, key=_weight, reverse=True)))
        table.add_row(
            Text(summary.printable(name)),  # never markup: tags and module names are the user's
            str(sum(row.count for row in rows)),
            format_size(sum(row.saved_bytes for row in rows)),
            format_size(sum(row.held_bytes for row in rows)),
            Text(summary.printable(", ".join(actions))),
        )
    return table


def _weight(row: Row) -> int:
    return max(row.saved_bytes, row.held_bytes)
