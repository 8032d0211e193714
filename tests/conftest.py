import gc
import os
import sys

import pytest
import torch

from retape.saved.runtime import engine
from tests.support import DEVICE, LONG

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
torch.set_num_threads(1)
if DEVICE.type != "cpu":
    torch.use_deterministic_algorithms(True, warn_only=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture(params=["native", "portable"])
def recorder(request, monkeypatch):
    """Run a test on the C++ engine, and as on a machine with no compiler, after the warning."""
    if request.param == "portable":
        is_slow = request.node.get_closest_marker("slow_when_portable")
        if is_slow and not LONG:
            pytest.skip("slow on the Python recorder; make test-long runs it")
        monkeypatch.setattr(engine, "_load", lambda: (engine.PORTABLE, []))
    assert (engine.best().native is None) == (request.param == "portable")
    return request.param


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
