"""A report as one page, with no script and nothing to fetch."""

from collections import Counter
from html import escape

from retape._core.sizes import format_size
from retape.saved.report import summary, treemap
from retape.saved.report.data import Figures

_WIDTH, _MAP_HEIGHT, _CHART_HEIGHT = 1000, 460, 150
_COLOURS = {
    "Keep": "#8fb8de",
    "Recompute": "#f5b971",
    "Bits": "#c7b3e5",
    "Offload": "#8fd3b6",
    "Undo": "#e8e08a",
    "Rebuild": "#b9d98a",
    "Released": "#dddddd",
}
_LOSSY, _OTHER = "#f19a9a", "#d9b8a3"
_STYLE = """
body { font: 15px system-ui, sans-serif; color: #1c2430; background: #fff; margin: 16px auto;
       max-width: 1000px; padding: 0 16px }
h1 { font-size: 20px; margin: 0 0 4px } h2 { font-size: 15px; margin: 16px 0 6px }
p { margin: 2px 0 } svg { font-size: 11px } text { pointer-events: none; fill: #1c2430 }
.leaf { stroke: #fff; stroke-width: .6 } .leaf:hover { stroke: #1c2430; stroke-width: 1.5 }
.module { fill: #eef1f5; stroke: #fff; stroke-width: 2 }
th, td { padding: 1px 24px 1px 0; text-align: right } tr > :first-child { text-align: left }
.key { margin-right: 18px; white-space: nowrap }
.key i { display: inline-block; width: 11px; height: 11px; margin-right: 5px }
"""


def render(report: Figures) -> str:
    notes = "".join(f"<p>{escape(line)}</p>" for line in summary.notes(report))
    title, memory = "Bytes held through the step", ""
    held = _chart("timeline", title, report.timeline, report.peak_bytes, report.budget, "budget")
    if report.memory_peak is not None:
        title, limit = "All tensor memory through the step", report.memory_limit
        memory = _chart("memory", title, report.memory_timeline, report.memory_peak, limit, "limit")
    page = (
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>retape report</title><style>{_STYLE}</style></head><body>"
        f"<h1>{escape(summary.headline(report))}</h1>{notes}{_residents(report)}{memory}"
        f"<h2>Saved bytes by module</h2><p>{_legend(report)}</p>{_map(report)}"
        f"{held}{_causes(report)}</body></html>"
    )
    return page.encode(errors="backslashreplace").decode()  # a name may hold a lone surrogate


def render_frame(report: Figures) -> str:
    """Wrap the page for a notebook, whose own styles it must not touch."""
    style = f"width: 100%; height: {1240 if report.memory_timeline else 840}px; border: 0"
    return f'<div><iframe sandbox style="{style}" srcdoc="{escape(render(report))}"></iframe></div>'


def _colour(action: str) -> str:
    return _LOSSY if action.endswith("(lossy)") else _COLOURS.get(action, _OTHER)


def _legend(report: Figures) -> str:
    totals: Counter[str] = Counter()
    for row in report.rows:
        totals[summary.action(row)] += row.saved_bytes
    return " ".join(
        f'<span class="key"><i style="background:{_colour(action)}"></i>'
        f"{escape(action)} {format_size(saved)}</span>"
        for action, saved in totals.most_common()
    )


def _map(report: Figures) -> str:
    shapes = []
    whole = treemap.Box(0, 0, _WIDTH, _MAP_HEIGHT)
    for node, label, (x, y, width, height) in treemap.layout(treemap.tree(report.rows), whole):
        frame = f'x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}"'
        row = node.row
        if row is None:
            shapes.append(f'<rect class="module" {frame}/>')
        else:
            tip = (
                f"{summary.module_name(row.module)}\n{row.producer or 'input'}"
                f"{f', tagged {row.tag}' if row.tag else ''}\n"
                f"{format_size(row.saved_bytes)} saved, {format_size(row.held_bytes)} held\n"
                f"{summary.action(row)}: {row.reason}"
                f"{f', because of {row.cause}' if row.cause else ''}"
            )
            fill = _colour(summary.action(row))
            shapes.append(
                f'<rect class="leaf" {frame} fill="{fill}"><title>{escape(tip)}</title></rect>'
            )
        room = int((width - 6) / 6.2)
        if label and height > 14 and room >= min(len(label), 7):
            text = label if len(label) <= room else label[: room - 1] + "\N{HORIZONTAL ELLIPSIS}"
            shapes.append(f'<text x="{x + 3:.1f}" y="{y + 11.5:.1f}">{escape(text)}</text>')
    return _svg("treemap", "Saved bytes by module", _MAP_HEIGHT, shapes)


def _causes(report: Figures) -> str:
    totals: Counter[str] = Counter()
    for row in report.rows:
        if row.cause:
            totals[f"{row.cause}, in {summary.module_pattern(row.module)}"] += row.held_bytes
    lines = (f"<p>{format_size(held)}: {escape(cause)}</p>" for cause, held in totals.most_common())
    return f"<h2>Kept because of</h2>{''.join(lines)}" if totals else ""


def _residents(report: Figures) -> str:
    if not report.residents:
        return ""
    heading, *lines = summary.residents(report)
    rows = ["".join(f"<th>{cell}</th>" for cell in heading)]
    rows += ["".join(f"<td>{escape(cell)}</td>" for cell in line) for line in lines]
    return f"<h2>Where everything is</h2><table><tr>{'</tr><tr>'.join(rows)}</tr></table>"


def _chart(
    element: str,
    title: str,
    points: tuple[tuple[int, bool], ...],
    peak: int,
    limit: int | None,
    limit_name: str,
) -> str:
    left, base = 70, _CHART_HEIGHT - 18
    top = max(peak, limit or 0, 1)
    step = (_WIDTH - left) / max(len(points), 1)

    def height(nbytes: int) -> float:
        return base - (base - 16) * nbytes / top

    shapes = []
    for backward, name, colour in ((False, "forward", "#8fb8de"), (True, "backward", "#5b7fa6")):
        bars = [
            (left + i * step, held) for i, (held, back) in enumerate(points) if back == backward
        ]
        if bars:
            path = "".join(f"M{x:.2f} {base}V{height(h):.1f}h{step:.2f}V{base}z" for x, h in bars)
            shapes.append(f'<path d="{path}" fill="{colour}" shape-rendering="crispEdges"/>')
            shapes.append(f'<text x="{bars[0][0]:.1f}" y="{base + 14}">{name}</text>')
    for level in (0, top):
        at = f'x="{left - 6}" y="{height(level) + 4:.1f}"'
        shapes.append(f'<text {at} text-anchor="end">{format_size(level)}</text>')
    if limit is not None:
        y, label = height(limit), f"{limit_name} {format_size(limit)}"
        shapes.append(f'<path d="M{left} {y:.1f}H{_WIDTH}" stroke="#b33" stroke-dasharray="5 4"/>')
        shapes.append(f'<text x="{_WIDTH}" y="{y - 4:.1f}" text-anchor="end">{label}</text>')
    return f"<h2>{title}</h2>{_svg(element, title, _CHART_HEIGHT, shapes)}"


def _svg(name: str, label: str, height: int, shapes: list[str]) -> str:
    frame = f'id="{name}" role="img" aria-label="{label}" viewBox="0 0 {_WIDTH} {height}"'
    return f"<svg {frame}>{''.join(shapes)}</svg>"
