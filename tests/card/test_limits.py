"""A `peak=` holds on a card for any stack of layers, from the first step on."""

import pytest

from tests.generated.limits import check_limits, random_stack
from tests.support import LONG


@pytest.mark.parametrize("seed", range(20 if LONG else 2))
def test_a_random_stack(seed, device):
    check_limits(random_stack(seed), device)
