"""Ceilings on what a budget replays, so that a worse plan fails a test."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from retape import Tape
from tests.saved.oracle import SavedBytes, assert_identical
from tests.support import DEVICE
from tests.zoo import ZOO

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the ceilings are the CPU's")


def llama():
    sizes = {"hidden_size": 256, "intermediate_size": 640, "vocab_size": 128}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=6, **sizes, **heads)
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(128, (2, 128))
    return model, lambda: model(input_ids=tokens, labels=tokens, use_cache=False).loss


def vit():
    sizes = {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3}
    config = transformers.ViTConfig(num_hidden_layers=6, image_size=32, patch_size=4, **sizes)
    model, images = transformers.ViTForImageClassification(config), torch.randn(4, 3, 32, 32)
    return model, lambda: model(images).logits.square().mean()


def resnet():
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[128, 256], depths=[3, 3])
    model, images = transformers.ResNetForImageClassification(config), torch.randn(8, 3, 64, 64)
    return model, lambda: model(images).logits.square().mean()


def replayed_share(model, loss, share):
    """Return the arithmetic replayed at `share` of the saved bytes, in forward passes."""

    def step(context):
        torch.manual_seed(0)
        with context:
            value = loss()
        trained = [p for p in model.parameters() if p.requires_grad]
        return torch.autograd.grad(value, trained, materialize_grads=True)

    with FlopCounterMode(display=False) as forward:
        loss()
    step(meter := SavedBytes())
    tape = Tape(budget=int(meter.peak * share))
    assert_identical(step(tape), step(nullcontext()))
    return tape.report().replayed_flops / forward.get_total_flops()


CEILINGS = {
    llama: {0.6: 0, 0.4: 0.35, 0.25: 0.63, 0.12: 1.0},
    vit: {0.6: 0.07, 0.4: 0.38, 0.25: 0.58, 0.12: 0.8},
    resnet: {0.6: 0.2, 0.4: 0.46, 0.25: 0.96, 0.12: 1.75},
}
# At half the saved bytes. Operators this small all cost about the same, whatever their arithmetic.
ZOO_CEILINGS = {
    "attention": 0.65,
    "cross_attention": 0.95,
    "dropout": 1.3,
    "einsum_envelope": 0.55,
    "embedding": 0,
    "grouped_conv": 0,
    "inplace_relu": 0.65,
    "mlp": 0.65,
    "nested_inputs": 0.75,
    "reused_module": 0.45,
    "tied_embedding": 0.7,
    "tied_linears": 0.55,
    "transformer": 0.7,
    "unused_parameter": 0,
    "weight_used_outside": 0.55,
}


@pytest.mark.parametrize(
    ("build", "share"), [(build, share) for build in CEILINGS for share in CEILINGS[build]]
)
def test_real_architectures(build, share):
    assert replayed_share(*build(), share) <= CEILINGS[build][share]


@pytest.mark.parametrize("name", sorted(set(ZOO) - {"lstm"}))
def test_zoo(name):
    case = ZOO[name](DEVICE)
    share = replayed_share(case.model, lambda: case.per_example().sum(), 0.5)
    assert share <= ZOO_CEILINGS.get(name, 1)
