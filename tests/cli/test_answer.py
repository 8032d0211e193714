"""The verdict on given figures, so that no test depends on a clock."""

import pytest

from retape import Report
from retape.cli.answer import decide
from retape.cli.result import Result, Run

MIB = 2**20
SAVED = Report((), None, 0, 0, 0, 0, 0.0, {}, ())


def run(total, time, budget=None, limit=None, identical=True):
    """Sizes are in MiB, and 100 of the total are weights."""
    sizes = budget and budget * MIB, limit and limit * MIB, (total - 100) * MIB
    return Run(*sizes, times=[time], identical=identical)


def answer(*runs, checkpointing=(200, 1.3), asked=False):
    peaks, budgets = [r for r in runs if r.limit], [r for r in runs if r.budget]
    baselines = run(1000, 1.0), run(*checkpointing)
    fixed = {"weights": 100 * MIB}
    found = decide(Result(None, None, "native", SAVED, fixed, *baselines, 4, peaks, budgets, asked))
    return " ".join(found.lines), found.setting


@pytest.mark.parametrize(
    ("total", "time", "verdict", "recommended"),
    [
        (200, 1.1, "Better than checkpointing: the same memory and less time", True),
        (150, 1.3, "Better than checkpointing: less memory and the same time", True),
        (200, 1.3, "Level with checkpointing", True),
        (400, 1.1, "A trade against checkpointing: more memory and less time", True),
        (200, 1.6, "Worse than checkpointing: the same memory and more time", False),
        (400, 1.6, "Worse than checkpointing: more memory and more time", False),
    ],
)
def test_against_checkpointing(total, time, verdict, recommended):
    text, setting = answer(run(total, time, limit=total))
    assert verdict in text
    assert setting == (f'peak="{total}MiB"' if recommended else None)


def test_a_budget_that_saves_nothing_is_passed_over():
    useless = run(990, 1.0, budget=500)
    assert answer(useless, run(600, 1.1, budget=250))[1] == 'budget="250MiB"'
    text, setting = answer(useless)
    assert setting is None and "No setting" in text and "Checkpointing does help" in text


def test_the_fastest_that_is_as_low_as_checkpointing_wins():
    runs = run(500, 1.0, budget=400), run(195, 1.1, budget=90), run(150, 1.2, budget=40)
    assert answer(*runs)[1] == 'budget="90MiB"'


def test_a_limit_that_was_asked_for_is_answered():
    assert answer(run(975, 1.01, limit=980), asked=True)[1] == 'peak="980MiB"'
    text, setting = answer(run(1000, 1.0, limit=2000), asked=True)
    assert setting is None and "No setting is needed" in text
    text, setting = answer(run(180, 1.3, limit=120), asked=True)
    assert setting == 'peak="180MiB"' and "120.0 MiB: does not fit" in text


def test_other_gradients_end_all_advice():
    text, setting = answer(run(200, 1.1, limit=200), run(300, 1.0, budget=9, identical=False))
    assert setting is None and "other gradients" in text
