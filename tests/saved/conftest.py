import os
import warnings
from contextlib import nullcontext

import pytest

from tests.threads import as_on_a_device


@pytest.fixture(autouse=True)
def simulated_device():
    """RETAPE_SIMULATE_DEVICE=1 runs these tests with what the CPU can show of an accelerator."""
    with as_on_a_device() if os.environ.get("RETAPE_SIMULATE_DEVICE") else nullcontext():
        yield


@pytest.fixture(autouse=True)
def second_derivatives_after_the_block():
    """Many tests take one, and are about its value. test_promise.py is about the warning."""
    warnings.filterwarnings("ignore", "A backward pass with create_graph=True is running after")
