"""`Trainer` on a card that is smaller than the model."""

import gc

import pytest
import torch
from accelerate.state import AcceleratorState

import retape
from retape.integrations.transformers import TapeCallback
from tests import card
from tests.integrations.fine_tuning import llama, train
from tests.saved.oracle import assert_identical

LAYERS, CAPACITY = 6, 12 * 2**20


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """It keeps its device for the whole process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def free_the_card():
    gc.collect()
    torch.accelerator.empty_cache()


def test_a_placed_model_trains_and_resumes_to_plain_weights(device, simulated, tmp_path):
    expected = train(llama(LAYERS), tmp_path / "plain", use_cpu=False)
    assert sum(weight.nbytes for weight in expected) > CAPACITY
    free_the_card()
    card.set_capacity(torch.cuda.memory_reserved() + CAPACITY)
    for resume in None, tmp_path / "checkpoint-1":
        free_the_card()
        model = retape.place(llama(LAYERS), device)
        found = train(model, tmp_path, TapeCallback(), resume=resume, use_cpu=False)
        assert_identical(found, expected)
        assert model.lm_head.weight.device.type == device.type
        del model
