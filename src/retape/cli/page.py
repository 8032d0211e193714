"""The profile as one page, with no script and nothing to fetch."""

from html import escape

from retape._core.sizes import format_size
from retape.cli import summary
from retape.cli.answer import Answer
from retape.cli.dry import Sample
from retape.cli.result import Result

_LEFT, _WIDTH, _TOP, _BASE = 70, 1000, 22, 150
_COLOURS = {
    "weights": "#5b7fa6",
    "gradients": "#8fd3b6",
    "optimizer state": "#c7b3e5",
    "activations": "#f5b971",
}
_STYLE = """
body { font: 15px system-ui, sans-serif; color: #1c2430; background: #fff; margin: 16px auto;
       max-width: 1000px; padding: 0 16px }
h1 { font-size: 20px } h2 { font-size: 16px; margin: 20px 0 6px } p { margin: 4px 0 }
table { margin: 12px 0 } th, td { padding: 1px 24px 1px 0; text-align: right }
tr > :first-child { text-align: left } svg { font-size: 12px }
pre { background: #eef1f5; padding: 8px } span { margin-right: 18px }
i { display: inline-block; width: 11px; height: 11px; margin-right: 5px }
iframe { width: 100%; height: 1300px; border: 0 }
"""


def render(result: Result, answer: Answer) -> str:
    headline, *rest = answer.lines
    parts = [f"<h1>{escape(headline)}</h1>", _paragraphs([*rest, summary.title(result)])]
    parts += map(_table, filter(None, (summary.step_table(result), summary.reach_table(result))))
    parts.append(_paragraphs(list(summary.remarks(result))))
    if answer.setting is not None:
        code = "\n".join(summary.code(result, answer.setting))
        parts.append(f"<pre>{escape(code)}</pre>")
    parts.append(_charts(result if result.is_dry else result.forecast))
    report = next((run.report for run in result.taped if run.report), result.saved)
    parts += ["<h2>Details</h2>", _paragraphs(list(summary.details(result)))]
    parts.append(f'<iframe sandbox title="Report" srcdoc="{escape(report.to_html())}"></iframe>')
    return (
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>retape profile</title><style>{_STYLE}</style></head>"
        f"<body>{''.join(parts)}</body></html>"
    )


def _paragraphs(lines: list[str]) -> str:
    return "".join(f"<p>{escape(line)}</p>" for line in lines)


def _table(rows: list[list[str]]) -> str:
    heading, *body = rows
    lines = ["".join(f"<th>{escape(cell)}</th>" for cell in heading)]
    lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in body]
    return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>"


def _charts(result: Result | None) -> str:
    if result is None:
        return ""
    runs = [(name, run) for name, run in summary.contenders(result) if run.dry is not None]
    top = max(result.total(run) for _, run in runs)
    limit = result.limit if result.limit is not None and result.limit < 2 * top else 0
    legend = (f'<span><i style="background:{c}"></i>{kind}</span>' for kind, c in _COLOURS.items())
    charts = (
        _chart(
            f"{name}: {format_size(result.total(run))}", run.dry.timeline, max(top, limit), limit
        )
        for name, run in runs
        if run.dry is not None
    )
    heading = "<h2>Memory through the step, call by call, from a dry run</h2>"
    return f"{heading}<p>{''.join(legend)}</p>{''.join(charts)}"


def _chart(title: str, samples: list[Sample], top: int, limit: int) -> str:
    width = (_WIDTH - _LEFT) / max(len(samples), 1)

    def y_of(nbytes: int) -> float:
        return _BASE - (_BASE - _TOP) * nbytes / max(top, 1)

    bars = dict.fromkeys(_COLOURS, "")
    starts: dict[str, float] = {}
    for index, sample in enumerate(samples):
        x, below = _LEFT + index * width, 0
        starts.setdefault(sample.phase, x)
        for kind in _COLOURS:
            above = below + sample.near[kind]
            bars[kind] += (
                f"M{x:.2f} {y_of(below):.1f}V{y_of(above):.1f}h{width:.2f}V{y_of(below):.1f}z"
            )
            below = above
    shapes = [f'<path d="{bars[kind]}" fill="{colour}"/>' for kind, colour in _COLOURS.items()]
    shapes.append(f'<text x="{_LEFT}" y="14" font-weight="bold">{escape(title)}</text>')
    shapes.append(
        f'<text x="{_LEFT - 6}" y="{_TOP + 8}" text-anchor="end">{format_size(top)}</text>'
    )
    for phase, x in starts.items():
        shapes.append(f'<text x="{min(x, _WIDTH - 60):.0f}" y="{_BASE + 14}">{phase}</text>')
    if limit:
        line = f"M{_LEFT} {y_of(limit):.1f}H{_WIDTH}"
        shapes.append(f'<path d="{line}" stroke="#b33" stroke-dasharray="5 4"/>')
    frame = f'role="img" aria-label="{escape(title)}" viewBox="0 0 {_WIDTH} {_BASE + 24}"'
    return f'<svg {frame} shape-rendering="crispEdges">{"".join(shapes)}</svg>'
