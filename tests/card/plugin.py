"""A pytest plugin that keeps the tests that take a device, and fails a test that has a race."""

import re

import pytest
import torch

from tests import card

UNSIMULATED = re.compile(
    r"'(Sparse|SparseCsr|NestedTensor|Quantized)CUDA' backend|simulated card has no kernel|Triton"
)
"""What torch says when a test needs something that the card lacks."""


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
        # Or the next test would race with what this one has left on its streams.
        for device in range(card.library.DEVICES):
            torch.accelerator.synchronize(device)
    if races:
        pytest.fail("\n".join(["A race on the simulated card:", *races]), pytrace=False)
    return result
