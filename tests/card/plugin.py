"""A pytest plugin that keeps the tests that take a device, and fails a test that has a race."""

import gc
import os
import re

import pytest
import torch

from retape.saved.memory import checksum
from tests import card

UNSIMULATED = re.compile(
    r"'(Sparse|SparseCsr|NestedTensor|Quantized)CUDA' backend|simulated card has no kernel|Triton"
    r'|"histogram_cpu" not implemented'
)
"""What torch says when a test needs something that the card lacks."""

SLOW_FOLDERS = "cli", "examples", "integrations", "project"
SLOW_TESTS = re.compile(
    "test_operators.py|test_interrupts.py|test_signals.py|memory_stays_flat|chain_of_5000|long_chain"
    "|runs_each_inverse_once|test_pairs.py|graph/.*(masking|under hooks)"
)
"""On the simulated card, these are left to `make test-long`."""


def is_quick_run():
    return card.is_installed() and not os.environ.get("RETAPE_LONG_TESTS")


def is_wanted(item):
    if is_quick_run() and SLOW_TESTS.search(item.nodeid):
        return False
    # The tests in these folders make their tensors on the device, apart from those of the build.
    is_all_on_device = item.nodeid.startswith(("tests/card/", "tests/graph/"))
    is_all_on_device &= "test_extension.py" not in item.nodeid
    return is_all_on_device or "device" in item.fixturenames or hasattr(item.module, "DEVICE")


def pytest_ignore_collect(collection_path):
    return (is_quick_run() and collection_path.name in SLOW_FOLDERS) or None


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_collection_finish():
    # Many tests collect garbage, which is slow if it has to visit all that has been imported.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def prompt_release(request, monkeypatch):
    """A device's thread lets go of a graph just after backward returns, or raises.

    The tests of lifetimes, which all use `no_gc`, look at once. So for them every pass is followed
    by an empty one, whose node is the oldest and so runs last.
    """
    if "no_gc" not in request.fixturenames:
        return
    leaf = torch.zeros(0, device=request.getfixturevalue("device"), requires_grad=True)
    last, run = leaf.clone(), torch.autograd._engine_run_backward

    def run_and_settle(*args, **kwargs):
        try:
            return run(*args, **kwargs)
        finally:
            if torch._C._current_graph_task_id() == -1:
                run((last,), (leaf,), True, False, (leaf,), True, accumulate_grad=False)

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", run_and_settle)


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
        checksum._unanswered.clear()  # a planted mismatch would fail a later optimizer's step
        card.reset()
        races = card.take_races()
        # Or the next test would race with what this one has left on its streams.
        for device in range(card.library.DEVICES):
            torch.accelerator.synchronize(device)
    if races:
        pytest.fail("\n".join(["A race on the simulated card:", *races]), pytrace=False)
    return result
