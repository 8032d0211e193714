"""The range allocator, against a set of the bytes that are lent."""

import random

import pytest

from retape.saved.policies.ranges import Ranges


@pytest.mark.parametrize("seed", range(5))
def test_ranges_never_overlap_and_are_refused_only_without_room(seed):
    rng, ranges, lent = random.Random(seed), Ranges(64), []
    for _ in range(500):
        if lent and rng.random() < 0.45:
            ranges.give_back(*lent.pop(rng.randrange(len(lent))))
            continue
        size = rng.randint(1, 12)
        used = {byte for start, length in lent for byte in range(start, start + length)}
        possible = [at for at in range(65 - size) if used.isdisjoint(range(at, at + size))]
        start = ranges.take(size)
        assert start in (possible or [None])
        if start is not None:
            lent.append((start, size))
    assert ranges.is_unused() == (not lent)
    for span in lent:
        ranges.give_back(*span)
    assert ranges.is_unused()
