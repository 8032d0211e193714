"""From figures to an answer: whether it fits, what that costs, and the setting to use."""

from typing import NamedTuple

from retape._core.sizes import format_size, size_at_least
from retape.cli.result import OUT_OF_MEMORY, Result, Run
from retape.cli.timing import FEWEST_ROUNDS

_SAME_MEMORY = 0.02
"""A smaller difference is a tie: a tape leaves that much as a margin."""


class Answer(NamedTuple):
    lines: list[str]
    setting: str | None
    """The argument of `Tape` to recommend, if any."""


def decide(result: Result, peak: str | None) -> Answer:
    """`peak` is the user's first `--peak`."""
    if result.has_other_gradients:
        return Answer(["A tape gave other gradients. That is a bug: please report it."], None)
    if result.limit is None:
        return _for_budgets(result)
    limit, lines = result.limit, []
    room = f"on a card of {format_size(result.card)}" if result.card else f"in {format_size(limit)}"
    tape = next((run for run in result.peaks if run.limit == limit), None)
    plain_fits = result.fits(result.plain, limit)
    if plain_fits:
        lines.append(f"It fits {room} without a tape.")
    elif tape is not None and result.fits(tape, limit):
        lines.append(f"It fits {room} with a tape. {_without_a_tape(result)}")
    else:
        return Answer([f"It does not fit {room}. {_remedy(result, tape)}"], None)
    # Unless it is needed, the tape at the limit only shows its overhead.
    compared = [
        run for run in result.peaks if run.error is None and (run is not tape or not plain_fits)
    ]
    if compared and result.checkpointing.error is None and not result.is_dry:
        lines.append(_against_checkpointing(result, compared[0]))
    # A card's size includes its context and fragmentation, which "auto" allows for.
    is_auto = peak is None or result.device == "card"
    return Answer(lines, 'peak="auto"' if is_auto else f'peak="{size_at_least(limit)}"')


def _without_a_tape(result: Result) -> str:
    if result.fits(result.checkpointing, result.limit):
        return "Plain PyTorch does not, but checkpointing does."
    if result.checkpointing.error in (None, OUT_OF_MEMORY):
        return "Plain PyTorch and checkpointing do not."
    return "Plain PyTorch does not."


def _remedy(result: Result, tape: Run | None) -> str:
    if tape is None or tape.error is not None:
        return "Take a smaller batch."
    return (
        f"The tape needs {format_size(result.total(tape))}, since a call's arguments and results "
        "have to fit at once. Take a smaller batch or length."
    )


def _for_budgets(result: Result) -> Answer:
    best = min(result.taped, key=result.total)
    setting, plain = f'budget="{size_at_least(best.budget or 0)}"', result.plain
    lines = [f"With {setting} the step takes {format_size(result.total(best))}."]
    if plain.error is None:
        lines[0] += f" Plain PyTorch takes {format_size(result.total(plain))}."
    if result.checkpointing.error is None and not result.is_dry:
        lines.append(_against_checkpointing(result, best))
    is_useless = result.fits(plain, int((1 + _SAME_MEMORY) * result.total(best)))
    return Answer(lines, None if is_useless else setting)


def _against_checkpointing(result: Result, run: Run) -> str:
    """Give a verdict on time only if the whole interval is on one side."""
    share = result.total(run) / result.total(result.checkpointing)
    memory = "the same" if abs(share - 1) <= _SAME_MEMORY else f"{share:.2f}x the"
    time = result.time(run, result.checkpointing)
    if time is None or not time.is_bounded:
        verdict = f"a verdict on time needs --steps {FEWEST_ROUNDS} or more"
    elif time.high < 1:
        verdict = f"is faster, at {time}"
    elif time.low > 1:
        verdict = f"is slower, at {time}"
    else:
        verdict = f"no difference in time shows, at {time}"
    return f"Against checkpointing, the tape takes {memory} memory, and {verdict}."
