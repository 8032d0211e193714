import warnings

import pytest

from retape.saved.policies import disk


@pytest.fixture
def open_files(monkeypatch):
    """Lists the descriptors of `Offload`'s open files, which have no names to look for."""
    made, make = [], disk._Stream

    def recorded(folder):
        stream = make(folder)
        made.append(stream.raw)
        return stream

    monkeypatch.setattr(disk, "_Stream", recorded)
    return lambda: [file.fileno() for file in made if not file.closed]


@pytest.fixture(autouse=True)
def second_derivatives_after_the_block():
    """Many tests take one, and are about its value. test_promise.py is about the warning."""
    warnings.filterwarnings("ignore", "A backward pass with create_graph=True is running after")
