"""A `peak=` holds for any stack of layers, from the first step on."""

import sys

import pytest
import torch

from tests.generated.limits import LAYERS, check_limits, random_stack
from tests.support import LONG

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="far memory on the CPU needs Linux")


@pytest.mark.parametrize("name", LAYERS if LONG else ["convolution", "cast by hooks", "undeclared"])
def test_a_stack_of_one_kind(name):
    check_limits([name] * 24, torch.device("cpu"))


@pytest.mark.parametrize("seed", range(50 if LONG else 3))
def test_a_random_stack(seed):
    check_limits(random_stack(seed), torch.device("cpu"))
