"""The examples in the docstrings of `retape.layers` and `retape.optim` run."""

import doctest

import pytest
import torch

import retape

PUBLIC = {name: getattr(p, name) for p in (retape.layers, retape.optim) for name in p.__all__}


@pytest.mark.parametrize("name", PUBLIC)
def test_example(name):
    names = PUBLIC | {"torch": torch, "nn": torch.nn, "retape": retape}
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(PUBLIC[name], globs=names):
        runner.run(example)
    assert not runner.failures
    assert runner.tries
