"""Runs the tests that take a device, and no others: `python -m pytest -p tests.card.plugin`.

The device is the one that RETAPE_TEST_DEVICE names, or else the simulated card. There a race fails
the test in which it happened.
"""

import importlib
import os
import re

import pytest

from tests import card
from tests.card import library

SIMULATES = "RETAPE_TEST_DEVICE" not in os.environ
UNSIMULATED = re.compile(
    r"'(Sparse|SparseCsr|NestedTensor|Quantized)CUDA' backend|simulated card has no kernel|Triton"
)
"""What torch says when a test needs something that the card lacks."""

if SIMULATES and not library.obstacle():
    card.install()
    # Only while it is read: a process that a test starts has no card.
    os.environ["RETAPE_TEST_DEVICE"] = "cuda"
    importlib.import_module("tests.support")
    del os.environ["RETAPE_TEST_DEVICE"]


def pytest_sessionstart():
    if SIMULATES and library.obstacle():
        pytest.exit(f"Skipped the device tests: {library.obstacle()}.", returncode=0)


def takes_a_device(item):
    is_ours = item.nodeid.startswith("tests/card/")
    return is_ours or "device" in item.fixturenames or hasattr(item.module, "DEVICE")


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not takes_a_device(item)])
    items[:] = filter(takes_a_device, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    if not card.is_installed():
        return (yield)
    try:
        result = yield
    except Exception as error:
        if UNSIMULATED.search(str(error)):
            pytest.skip(f"not simulated: {str(error)[:80]}")
        raise
    finally:
        card.reset()
        races = card.take_races()
    if races:
        pytest.fail("\n".join(["A race on the simulated card:", *races]), pytrace=False)
    return result
