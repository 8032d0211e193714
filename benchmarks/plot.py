"""Peak memory against step time, one panel for each model."""

from pathlib import Path

from matplotlib.figure import Figure

MARKERS = {"checkpoint": "^", "every second": "v", "selective": "D"}
CURVES = (
    ("tape", "retape", "o-C0"),
    ("compiled", "retape, compiled blocks", "o--C9"),
    ("spill", "retape, spill", "*C2"),
)


def draw(results: list[dict], path: Path) -> None:
    columns = min(len(results), 2)
    lines = -(-len(results) // columns)
    figure = Figure(figsize=(4.6 * columns, 3 * lines + 0.5), layout="constrained")
    legend = {}
    for index, result in enumerate(results, 1):
        axes = figure.add_subplot(lines, columns, index)
        rows = sorted(result["rows"], key=lambda row: row["peak_bytes"])
        for kind, label, style in CURVES:
            _series(axes, [row for row in rows if row["kind"] == kind], label, style)
        _series(axes, [row for row in rows if row["name"].startswith("plain")], "plain", "sk")
        for row in rows:
            if row["kind"] == "peer" and row["name"] != "plain":
                _series(axes, [row], row["name"], MARKERS.get(row["name"], "X") + "C3")
        axes.set_title(f"{result['model']}, {result['batch']}", fontsize=10)
        axes.set(xlabel="peak, MiB", ylabel="time / plain", xlim=(0, None))
        axes.grid(alpha=0.25)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=columns + 1)
    figure.savefig(path, dpi=100)


def _series(axes, rows: list[dict], label: str, style: str) -> None:
    if rows:
        spread = [
            [row["time"] - row["time_low"] for row in rows],
            [row["time_high"] - row["time"] for row in rows],
        ]
        peaks, times = [row["peak_bytes"] / 2**20 for row in rows], [row["time"] for row in rows]
        axes.errorbar(peaks, times, spread, fmt=style, label=label, elinewidth=0.6, markersize=6)
