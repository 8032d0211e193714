"""The wording that the terminal and the page share."""

import re

from retape._core.sizes import format_size
from retape.saved.report.data import Figures, Row


def headline(report: Figures) -> str:
    saved, held = report.saved_bytes, report.held_bytes
    share = f" ({held / saved:.0%})" if saved else ""
    budget = "" if report.budget is None else f" of a budget of {format_size(report.budget)}"
    totals = f"Saved {format_size(saved)}, held {format_size(held)}{share}."
    most = f"{format_size(report.peak_bytes)}{budget}"
    if report.memory_limit is None or report.memory_peak is None:
        return f"{totals} Peak {most}."
    relation = "over" if report.memory_peak > report.memory_limit else "within"
    return (
        f"Memory peaked at {format_size(report.memory_peak)}, {relation} the limit of "
        f"{format_size(report.memory_limit)}. {totals} The tape held at most {most}."
    )


def notes(report: Figures) -> list[str]:
    lines = []
    if report.replayed_ops:
        lines.append(
            f"Replayed {report.replayed_ops} operators (the forward pass ran "
            f"{report.forward_ops}): {report.replayed_flops / 1e9:.3g} GFLOP in "
            f"{report.replay_seconds:.3g} s."
        )
    if report.moves is not None:
        moves = report.moves
        lines.append(
            f"Moved {format_size(moves.out_bytes)} to {moves.destination}, and "
            f"{format_size(moves.back_bytes)} back, of which "
            f"{moves.prefetched_bytes / max(moves.back_bytes, 1):.0%} was prefetched."
        )
    if report.lossy:
        lines.append("Some tensors are lossy, so gradients are approximate.")
    lines += [f"Unmanaged: {count} x {where}." for where, count in report.unmanaged.items()]
    return [printable(line) for line in lines]


def residents(report: Figures) -> list[tuple[str, str, str]]:
    """Return the table of where everything is, with its heading first."""
    lines = [
        (printable(part.kind), format_size(part.near_bytes), format_size(part.far_bytes))
        for part in report.residents
    ]
    return [("kind", "on the device", "in far memory"), *lines]


def metrics(report: Figures) -> dict[str, float]:
    """Return what the trainer callbacks log."""
    found = {"tape_replay_share": report.replayed_ops / max(report.forward_ops, 1)}
    if report.memory_peak is not None:
        found["tape_peak_gib"] = report.memory_peak / 2**30
    return found


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey. Names come from anywhere."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def action(row: Row) -> str:
    return f"{row.action} (lossy)" if row.lossy else row.action


def module_name(module: str | None) -> str:
    return "(no module)" if module is None else module or "(model)"


def module_pattern(module: str | None) -> str:
    """Fold repeated blocks into one name, which is also a pattern for a rule."""
    return re.sub(r"(?<=\.)\d+(?![^.])|^\d+(?=\.)", "*", module_name(module))
