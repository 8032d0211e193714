import gc
import os
import sys

import pytest
import torch

from retape._torch.extension import Unavailable
from retape.saved import backends, store
from retape.saved.memory import peak
from tests.support import DEVICE

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
torch.set_num_threads(1)
if DEVICE.type != "cpu":
    torch.use_deterministic_algorithms(True, warn_only=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_step_under_way():
    """An earlier test's tape, if not yet collected, would wait for the next optimizer."""
    peak.end_earlier_step()


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture
def without_engine(monkeypatch):
    """As on a machine with no compiler, after the warning."""
    missing = Unavailable("this test runs without it.")
    monkeypatch.setattr(store, "load_engine", lambda: missing)
    monkeypatch.setattr(backends, "_reported", {missing})


@pytest.fixture
def no_gc():
    """Only reference counting frees memory, so a cycle shows as a leak."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    """Compiled code is shared by all tests of a process, and so are its shapes and donations."""
    yield
    compiler = sys.modules.get("torch._dynamo.convert_frame")
    if compiler is not None and compiler.input_codes.seen:
        torch.compiler.reset()
