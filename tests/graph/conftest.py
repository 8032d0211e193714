import pytest

from retape.graph import native


@pytest.fixture
def cpp():
    """The real extension, from the user's cache, so that all tests share one build."""
    assert native.extension() is not None


@pytest.fixture
def masking(monkeypatch):
    """As on a machine with no compiler, after the warning."""
    monkeypatch.setattr(native, "_load", lambda: (None, []))


@pytest.fixture(params=["cpp", "masking"])
def either(request):
    request.getfixturevalue(request.param)
    return request.param
