import warnings

import pytest


@pytest.fixture(autouse=True)
def second_derivatives_after_the_block():
    """Many tests take one, and are about its value. test_promise.py is about the warning."""
    warnings.filterwarnings("ignore", "A backward pass with create_graph=True is running after")
