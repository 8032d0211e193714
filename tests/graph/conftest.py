from contextlib import nullcontext

import pytest
import torch

from retape.graph import native
from retape.graph.independence import Independence


@pytest.fixture
def cpp():
    """The real extension, from the user's cache, so that all tests share one build."""
    assert native.extension() is not None


@pytest.fixture
def masking(monkeypatch):
    """As on a machine with no compiler, after the warning."""
    monkeypatch.setattr(native, "_load", lambda: (None, []))


@pytest.fixture
def unchecked(monkeypatch):
    """For tests that follow each call of a ContinuousBatch's step."""
    monkeypatch.setattr(Independence, "check", lambda *_: None)


@pytest.fixture(params=["cpp", "masking"])
def either(request):
    request.getfixturevalue(request.param)
    return request.param


@pytest.fixture(params=["alone", "under hooks", "masking"])
def mode(request, cpp):
    """Saved weights are found by a walk in the first case, and by hooks in the others."""
    if request.param == "masking":
        request.getfixturevalue("masking")
    hooks = torch.autograd.graph.saved_tensors_hooks(checked_alias, unpack_checked)
    with hooks if request.param == "under hooks" else nullcontext():
        yield request.param


def checked_alias(tensor):
    return tensor.detach(), tensor._version


def unpack_checked(packed):
    if packed[0]._version != packed[1]:
        raise RuntimeError("modified by an inplace operation")
    return packed[0]
