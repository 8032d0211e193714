"""The wording that the terminal and the page share."""

import re

from retape._core.sizes import format_size
from retape.saved.report.data import Figures, Row


def headline(report: Figures) -> str:
    saved, held = report.saved_bytes, report.held_bytes
    share = f" ({held / saved:.0%})" if saved else ""
    budget = "" if report.budget is None else f" of a budget of {format_size(report.budget)}"
    return (
        f"Saved {format_size(saved)}, held {format_size(held)}{share}. "
        f"Peak {format_size(report.peak_bytes)}{budget}."
    )


def notes(report: Figures) -> list[str]:
    lines = []
    if report.replayed_ops:
        lines.append(
            f"Replayed {report.replayed_ops} operators (the forward pass ran "
            f"{report.forward_ops}): {report.replayed_flops / 1e9:.3g} GFLOP in "
            f"{report.replay_seconds:.3g} s."
        )
    if report.lossy:
        lines.append("Some tensors are lossy, so gradients are approximate.")
    lines += [f"Unmanaged: {count} x {where}." for where, count in report.unmanaged.items()]
    return lines


def action(row: Row) -> str:
    return f"{row.action} (lossy)" if row.lossy else row.action


def module_name(module: str | None) -> str:
    return "(no module)" if module is None else module or "(model)"


def module_pattern(module: str | None) -> str:
    """Fold repeated blocks into one name, which is also a pattern for a rule."""
    return re.sub(r"(?<=\.)\d+(?![^.])|^\d+(?=\.)", "*", module_name(module))
