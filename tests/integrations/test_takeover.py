"""Which checkpointing `TapeCallback()` switches off."""

from contextlib import ExitStack, nullcontext

import pytest
import torch

from retape import RetapeWarning, Tape
from retape.integrations._callbacks import Callback
from tests.integrations.test_bounded_cache import build


def compile_in_place(model):
    model.compile()
    Tape().attach(model)


def compile_forward(model):
    model.forward = torch.compile(model.forward)


def compile_layers(model):
    for layer in model.model.layers:
        layer.compile()


@pytest.mark.parametrize(
    ("change", "stays_on"),
    [
        (lambda model: None, False),
        (compile_layers, False),
        (compile_in_place, True),
        (compile_forward, True),
        (torch.compile, True),
    ],
    ids=["eager", "layers", "in place", "forward", "wrapper"],
)
def test_a_model_that_is_compiled_whole_keeps_its_checkpoints(change, stays_on):
    (model := build()).gradient_checkpointing_enable()
    layers, outermost = model.model.layers, change(model)
    advice = pytest.warns(RetapeWarning, match="compile each layer")
    with ExitStack() as undo, advice if stays_on else nullcontext():
        Callback()._take_over(model if outermost is None else outermost, undo)
        assert {layer.gradient_checkpointing for layer in layers} == {stays_on}
    assert all(layer.gradient_checkpointing for layer in layers)
