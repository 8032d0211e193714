"""From measurements to an answer: what fits, how fast, and whether it beats checkpointing."""

from typing import NamedTuple

from retape._core.sizes import format_size, size_at_least
from retape.cli.result import Result, Run

_LEAST_SAVING = 0.05
"""A setting that takes less than this share off plain PyTorch's peak is not worth a change."""
_SAME_MEMORY, _SAME_TIME = 0.02, 0.03
"""Smaller differences are a tie: the margin that a tape leaves, and the noise of a few steps."""


class Answer(NamedTuple):
    lines: list[str]
    setting: str | None
    """The argument of `Tape` to recommend, if any."""


def decide(result: Result) -> Answer:
    if result.plain.error is not None:
        return _where_plain_fails(result)
    plain = result.total(result.plain)
    asked = result.peaks if result.asked_peaks else []
    lines = [_fit(result, run) for run in asked]
    if result.repeatable and not all(run.identical for run in result.taped):
        return Answer(
            [*lines, "A tape gave other gradients. That is a bug: please report it."], None
        )
    if asked and not result.budgets and all(plain <= (run.limit or 0) for run in asked):
        return Answer([*lines, "No setting is needed at this batch size."], None)
    needed = [run for run in asked if result.fits(run) and plain > (run.limit or 0)]
    wanted = [run for run in result.taped if run not in asked or plain > (run.limit or 0)]
    useful = [run for run in wanted if run in needed or _saves(result, run)]
    if not useful:
        return Answer([*lines, *_nothing_helps(result)], None)
    best = _best(result, useful)
    setting = _setting(result, best)
    lines.append(
        f"With {setting} the step takes {_cost(result, best)}. "
        f"Plain PyTorch takes {format_size(plain)}."
    )
    if result.checkpointing.error is not None:
        return Answer(lines, setting)
    comparison, loses = _against_checkpointing(result, best)
    return Answer([*lines, comparison], None if loses else setting)


def _where_plain_fails(result: Result) -> Answer:
    lines, baseline = ["Plain PyTorch runs out of memory here."], result.checkpointing
    if baseline.error is None:
        size = format_size(result.total(baseline))
        lines.append(f"Checkpointing takes {size}, and {baseline.seconds:.3f} s.")
    if not result.taped:
        return Answer([*lines, 'No setting that was tried fits, but peak="auto" does.'], None)
    best = min(result.taped, key=lambda run: (not result.fits(run), run.seconds))
    setting, size = _setting(result, best), format_size(result.total(best))
    lines.append(f"With {setting} the step takes {size}, and {best.seconds:.3f} s.")
    return Answer(lines, setting)


def _cost(result: Result, run: Run) -> str:
    return f"{format_size(result.total(run))}, at {result.relative_time(run):.2f}x plain's time"


def _fit(result: Result, run: Run) -> str:
    limit, plain = run.limit or 0, result.total(result.plain)
    if plain <= limit:
        return f"{format_size(limit)}: fits without a tape, in {format_size(plain)}."
    if result.fits(run):
        return f"{format_size(limit)}: fits, at {result.relative_time(run):.2f}x plain's time."
    return f"{format_size(limit)}: does not fit. The tape got to {format_size(result.total(run))}."


def _saves(result: Result, run: Run) -> bool:
    return result.total(run) <= (1 - _LEAST_SAVING) * result.total(result.plain)


def _best(result: Result, useful: list[Run]) -> Run:
    """Take the fastest within a limit that was asked for, or as low as checkpointing, or lowest."""
    fitting = [run for run in useful if run.limit is not None and result.fits(run)]
    if result.asked_peaks and fitting:
        return min(fitting, key=result.relative_time)
    target, baseline = min(map(result.total, useful)), result.checkpointing
    if baseline.error is None:
        target = max(target, result.total(baseline))
    low = [run for run in useful if result.total(run) <= (1 + _SAME_MEMORY) * target]
    # A peak that was met goes before a budget, since it also holds when the batch changes.
    return min([run for run in low if run in fitting] or low, key=result.relative_time)


def _setting(result: Result, run: Run) -> str:
    if run.budget is not None:
        return f'budget="{size_at_least(run.budget)}"'
    return f'peak="{size_at_least(max(run.limit or 0, result.total(run)))}"'


def _against_checkpointing(result: Result, run: Run) -> tuple[str, bool]:
    """Return the comparison, and whether checkpointing wins it."""
    other = result.checkpointing
    memory = _order(result.total(run) / result.total(other), _SAME_MEMORY)
    time = _order(result.relative_time(run) / result.relative_time(other), _SAME_TIME)
    verdict = {
        -1: "Better than checkpointing",
        0: "A trade against checkpointing" if memory else "Level with checkpointing",
        1: "Worse than checkpointing",
    }[max(-1, min(memory + time, 1))]
    how = (
        ("less memory", "the same memory", "more memory")[memory + 1],
        ("less time", "the same time", "more time")[time + 1],
    )
    line = f"{verdict}: {' and '.join(how)}. Checkpointing takes {_cost(result, other)}."
    return line, memory + time > 0


def _order(ratio: float, tie: float) -> int:
    return (ratio > 1 + tie) - (ratio < 1 - tie)


def _nothing_helps(result: Result) -> list[str]:
    plain, fixed = result.total(result.plain), sum(result.fixed.values())
    lines = [
        f"No setting that was tried helps: none takes {_LEAST_SAVING:.0%} off plain PyTorch's "
        f"{format_size(plain)}."
    ]
    if 2 * fixed > plain:
        lines.append(
            f"Weights and gradients are {fixed / plain:.0%} of that, and can only be moved. "
            "LoRA or a narrower dtype shrinks them, and a larger batch gives a tape more to do."
        )
    elif 2 * result.saved.saved_bytes < result.plain.peak_bytes:
        lines.append(
            "Most of that is tensors in use, which no tape can free. Take a smaller batch."
        )
    else:
        lines.append("Try a lower --peak, or --spill.")
    if result.checkpointing.error is None and _saves(result, result.checkpointing):
        lines.append(f"Checkpointing does help: it takes {_cost(result, result.checkpointing)}.")
    return lines
