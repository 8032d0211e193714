"""The verdict on given figures, so that no test depends on a clock."""

import pytest

from retape import Report
from retape.cli.answer import decide
from retape.cli.result import Result, Run
from retape.cli.workloads import Job

MIB = 2**20
SAVED = Report((), None, 0, 0, 0, 0, 0.0, {}, ())


def run(total, times=(1.0,) * 5, budget=None, limit=None, identical=True):
    """Sizes are in MiB, and 100 of the total are weights."""
    sizes = budget and budget * MIB, limit and limit * MIB, (total - 100) * MIB
    return Run(*sizes, times=list(times), identical=identical)


def answer(*runs, limit=None, peak=None, rounds=5):
    peaks, budgets = [r for r in runs if r.limit], [r for r in runs if r.budget]
    baselines = run(1000, [0.8] * rounds), run(200, [1.0] * rounds)
    facts = Job(), "batch 1", "cpu", limit and limit * MIB, None, True, SAVED
    found = decide(Result(*facts, {"weights": 100 * MIB}, *baselines, 4, peaks, budgets), peak)
    return " ".join(found.lines), found.setting


@pytest.mark.parametrize(
    ("times", "verdict"),
    [
        ([0.8, 0.9, 0.85, 0.99, 0.7], "is faster, at 0.85x (0.70-0.99)"),
        ([0.8, 0.9, 0.85, 1.01, 0.7], "no difference in time shows"),
        ([1.1, 1.2, 1.3, 1.2, 1.01], "is slower"),
        ([0.5, 0.5, 0.5, 0.5], "needs --steps 5"),
    ],
)
def test_a_verdict_needs_the_whole_interval(times, verdict):
    text, _ = answer(run(200, times, limit=200), limit=5000, rounds=len(times))
    assert "the same memory" in text and verdict in text


def test_without_a_limit_of_the_users_the_setting_is_auto():
    text, setting = answer(run(200, limit=200), limit=5000)
    assert text.startswith("It fits in 4.9 GiB without a tape.") and setting == 'peak="auto"'


@pytest.mark.parametrize(
    ("total", "limit", "words", "setting"),
    [
        (495, 500, "with a tape. Plain PyTorch does not, but checkpointing does", 'peak="500MiB"'),
        (149, 150, "with a tape. Plain PyTorch and checkpointing do not", 'peak="150MiB"'),
        (180, 120, "does not fit in 120.0 MiB. The tape needs 180.0 MiB", None),
    ],
)
def test_a_limit_that_was_asked_for_is_answered(total, limit, words, setting):
    text, found = answer(run(total, limit=limit), limit=limit, peak=f"{limit}MiB")
    assert words in text and found == setting


def test_a_budget_that_saves_nothing_is_passed_over():
    useless = run(990, budget=500)
    assert answer(useless, run(600, budget=250))[1] == 'budget="250MiB"'
    assert answer(useless)[1] is None


def test_other_gradients_end_all_advice():
    text, setting = answer(run(200, limit=200), run(300, budget=9, identical=False), limit=200)
    assert setting is None and "other gradients" in text
