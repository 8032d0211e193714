"""LoRA's embeddings, fused experts and Mamba's convolution take few backward passes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from retape import capture_layers
from retape.optim import KFAC, SR
from tests.layers.oracle import backward_passes, check_derivatives, flat, jacobian
from tests.optim.helpers import dense
from tests.zoo import Net

transformers = pytest.importorskip("transformers")

BATCH = 9  # enough for the slow way to warn, which fails a test
SIZES = {"vocab_size": 13, "hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 16}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "attn_implementation": "eager"}


def lora():
    peft = pytest.importorskip("peft")
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(pad_token_id=0, **SIZES, **HEADS)
    )
    config = peft.LoraConfig(
        r=2, target_modules=["embed_tokens", "q_proj"], init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def experts(family, implementation, **options):
    config = getattr(transformers, family + "Config")(
        num_local_experts=4, num_experts_per_tok=2, **SIZES, **HEADS, **options
    )
    model = getattr(transformers, family + "ForCausalLM")(config)
    model.set_experts_implementation(implementation)
    return model


MODELS = {
    "lora": lora,
    "mamba": lambda: transformers.MambaForCausalLM(transformers.MambaConfig(state_size=4, **SIZES)),
    "mixtral_eager": lambda: experts("Mixtral", "eager"),
    "mixtral_batched": lambda: experts("Mixtral", "batched_mm"),
    "mixtral_grouped": lambda: experts("Mixtral", "grouped_mm"),
    "gpt_oss_eager": lambda: experts("GptOss", "eager", head_dim=4),
    "gpt_oss_grouped": lambda: experts("GptOss", "grouped_mm", head_dim=4),
}


def captured(model, device):
    tokens = torch.randint(13, (BATCH, 5), device=device)
    mask = torch.arange(5, device=device) < 2 + torch.arange(BATCH, device=device)[:, None] % 4
    with capture_layers(model.to(device)) as layers:
        logits = model(tokens, attention_mask=mask, use_cache=False).logits.float()
    terms = F.cross_entropy(logits[:, :-1].mT, tokens[:, 1:], reduction="none")
    return layers, (terms * mask[:, 1:]).sum(1)


def assert_near(actual, expected, tolerance=1e-4):
    assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("name", MODELS)
def test_gradients_and_curvature(name, device):
    model = MODELS[name]()
    layers, losses = captured(model, device)
    with backward_passes() as passes:
        gradients = layers.per_example_grad(losses)
    assert sum(loss is losses for loss in passes) <= 3
    rows = jacobian(model, losses)
    sizes = [g[0].numel() for g in gradients.values()]
    expected = dict(zip(gradients, rows.split(sizes, 1), strict=True))
    for title, gradient in gradients.items():
        assert_near(gradient.flatten(1), expected[title])
    assert_near(layers.per_example_norms(losses), rows.norm(dim=1))
    assert_near(layers.gram(losses), rows @ rows.T)

    opt = KFAC(model)
    opt.backward(layers, losses)
    for title, block in opt.blocks().items():
        assert "example" not in block.note
        assert block.kind == "kronecker" or not ("conv1d" in title or "lora" in title)
        if block.kind == "diagonal":
            assert_near(block.diagonal.flatten(), expected[title].square().mean(0))


@pytest.mark.parametrize("name", ["lora", "mamba", "mixtral_eager", "mixtral_grouped"])
def test_derivatives(name, device):
    model = MODELS[name]()
    check_derivatives(model, *captured(model, device), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("name", ["mamba", "mixtral_grouped"])
def test_half_precision(name, device):
    model = MODELS[name]().bfloat16()
    layers, losses = captured(model, device)
    assert_near(flat(layers.per_example_grad(losses).values(), 1), jacobian(model, losses), 0.02)


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
@pytest.mark.parametrize("kind", ["lookup", "convolution"])
def test_a_bare_weight_has_the_curvature_of_its_layer(kind, sharing, device):
    if kind == "lookup":
        layer, x = nn.Embedding(6, 3, padding_idx=1), torch.randint(6, (BATCH, 4))
        twin = Net(lambda net, x: F.embedding(x, net.weight.T, 1))
        twin.weight = nn.Parameter(layer.weight.T.contiguous())
    else:
        layer, x = nn.Conv2d(4, 4, 2, 2, 1, groups=2), torch.randn(BATCH, 4, 4, 4).double()
        twin = Net(lambda net, x: F.conv2d(x, net.weight.view(4, 2, 2, 2), net.bias, 2, 1, 1, 2))
        twin.weight, twin.bias = nn.Parameter(layer.weight.flatten(1)), layer.bias
    results = []
    for model in (layer, twin):
        opt = KFAC(model.to(device, torch.float64), sharing=sharing, eigenvalue_correction=True)
        with capture_layers(model) as layers:
            losses = model(x.to(device)).sin().flatten(1).sum(1)
        for _ in range(2):
            opt.step()
            opt.update_curvature(layers, losses)
        vector = {name: p.detach() for name, p in model.named_parameters()}
        product = opt.curvature().multiply(vector)["weight"]
        product = product.T if model is twin and kind == "lookup" else product
        results.append((dense(opt.blocks()["weight"]), product.flatten()))
    assert_close(*results)


def test_sr_with_a_transposed_table(device):
    model = Net(lambda net, x: F.embedding(x, net.table.T), table=nn.Parameter(torch.randn(8, 9)))
    opt = SR(model.to(device, torch.float64), 1.0, 0.1, norm_constraint=None, center=False)
    with capture_layers(model) as layers:
        losses = model(torch.randint(9, (BATCH, 2), device=device)).sin().sum((1, 2))
    rows, start = jacobian(model, losses), flat([model.table]).clone()
    opt.backward(layers, losses)
    opt.load_state_dict(opt.state_dict())
    opt.step()
    matrix = rows.T @ rows / BATCH + 0.1 * torch.eye(72).to(rows)
    assert_close(start - flat([model.table]), torch.linalg.solve(matrix, rows.mean(0)))
