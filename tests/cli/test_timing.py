import random

import pytest
from scipy import stats

from retape.cli.timing import CONFIDENCE, FEWEST_ROUNDS, interleave, ratio


@pytest.mark.parametrize("count", [5, 8, 11, 30])
def test_the_interval_is_the_narrowest_that_the_sign_test_allows(count):
    times = random.Random(0).sample(range(1, count + 1), count)
    found = ratio(times, [1] * count)
    outside = int(found.low) - 1
    assert found.high == count - outside and found.middle == (count + 1) / 2
    misses = 2 * stats.binom.cdf([outside, outside + 1], count, 0.5)
    assert misses[0] <= 1 - CONFIDENCE < misses[1]


def test_too_few_rounds_give_no_interval():
    rounds = FEWEST_ROUNDS - 1
    assert str(ratio([2.0] * rounds, [1.0] * rounds)) == "2.00x"


def test_each_contender_is_prepared_and_run_once_a_round():
    log = []
    contenders = {name: lambda name=name: log.append(name) for name in "abc"}
    times = interleave(contenders, 4, warmup=1, prepare=lambda name: log.append(name.upper()))
    assert [len(found) for found in times.values()] == [4, 4, 4]
    assert [name.lower() for name in log[::2]] == log[1::2]
    rounds = {"".join(log[1::2][start : start + 3]) for start in range(0, 15, 3)}
    assert len(rounds) > 1 and all(sorted(order) == list("abc") for order in rounds)
