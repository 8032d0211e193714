import pytest


@pytest.fixture(autouse=True)
def on_both_recorders(recorder):
    pass
