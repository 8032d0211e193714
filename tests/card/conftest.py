import gc
import sys

import pytest
import torch

from tests import card
from tests.card.workloads import settle
from tests.support import DEVICE

collect_ignore_glob = ["test_*.py"] if DEVICE.type == "cpu" else []


@pytest.fixture
def simulated():
    """For a test that uses the simulated card's controls or counters."""
    if not card.is_installed():
        pytest.skip("needs the simulated card")


@pytest.fixture
def second_device():
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    return torch.device(DEVICE.type, 1)


@pytest.fixture(autouse=True)
def empty_cache():
    """What an earlier test has left would change where this one's tensors go."""
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)  # pytest keeps the latest failure, with its tensors
    settle()
    gc.collect()
    torch.accelerator.empty_cache()
