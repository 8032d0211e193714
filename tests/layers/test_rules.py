import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import retape
from retape import RetapeError, capture_layers
from retape.layers import Affine, FunctionalLinear, register_rule
from tests.layers.oracle import example_gradients
from tests.zoo import ZOO, Net


def check(model, run):
    """Compare per-example gradients with the oracle's, and return K-FAC's blocks."""
    with capture_layers(model) as layers:
        losses = run()
    if losses.dim() > 1:
        losses = (losses * torch.randn_like(losses)).sin().flatten(1).sum(1)
    expected = example_gradients(model, losses)
    assert_close(layers.per_example_grad(losses), expected, rtol=1e-4, atol=2e-5)
    opt = retape.optim.KFAC(model)
    opt.update_curvature(layers, losses)
    blocks = opt.blocks()
    for name, block in blocks.items():
        if block.kind == "diagonal" and not block.note.startswith(("rows", "examples")):
            assert_close(block.diagonal, expected[name].square().mean(0), rtol=1e-3, atol=1e-5)
    return blocks


def notes(blocks):
    return {name: block.note for name, block in blocks.items() if block.note}


@pytest.mark.parametrize("name", ZOO)
def test_zoo(name, device):
    case = ZOO[name](device)
    assert check(case.model, case.per_example)


def untracked(layer):
    layer.track_running_stats = False
    return layer.eval()


LAYERS = [
    (lambda: untracked(nn.InstanceNorm1d(3, affine=True, track_running_stats=True)), (4, 3, 5)),
    (lambda: untracked(nn.BatchNorm1d(3)), (4, 3)),
    (lambda: nn.Linear(3, 2), (4, 2, 5, 3)),
    (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, groups=2), (3, 4, 9)),
    (lambda: nn.Conv2d(2, 3, (4, 2), padding="same", padding_mode="circular"), (3, 2, 6, 5)),
    (lambda: nn.Conv2d(2, 4, 2, dilation=(2, 3), padding="valid", bias=False), (3, 2, 6, 7)),
    (lambda: nn.Conv3d(2, 2, 2, padding=(1, 0, 1)), (3, 2, 3, 3, 3)),
    (lambda: nn.LayerNorm((2, 3)), (4, 5, 2, 3)),
    (lambda: nn.LayerNorm(3, bias=False), (4, 3)),
    (lambda: nn.RMSNorm(3), (4, 2, 3)),
    (lambda: nn.GroupNorm(2, 4), (3, 4, 5)),
    (lambda: nn.BatchNorm1d(3), (4, 3)),
    (lambda: nn.BatchNorm2d(3).eval(), (4, 3, 2, 2)),
    (lambda: nn.InstanceNorm1d(3, affine=True), (4, 3, 5)),
    (lambda: nn.InstanceNorm2d(3, affine=True, track_running_stats=True).eval(), (4, 3, 2, 2)),
]


@pytest.mark.parametrize(("build", "shape"), LAYERS)
def test_built_in_rules_need_no_fallback(build, shape, device):
    layer = build().to(device)
    assert not notes(check(layer, lambda: layer(torch.randn(shape, device=device))))


@pytest.mark.parametrize(
    "layer", [nn.Linear(4, 2), nn.Conv1d(3, 2, 2), nn.InstanceNorm1d(3, affine=True)]
)
def test_unbatched_input(layer, device):
    layer.to(device)
    assert not notes(check(layer, lambda: layer(torch.randn(3, 4, device=device))[None]))


@pytest.mark.parametrize("options", [{"padding_idx": 1}, {"sparse": True}, {"max_norm": 1.0}])
def test_embedding_options(options, device):
    layer = nn.Embedding(4, 3, **options).to(device)
    blocks = check(layer, lambda: layer(torch.randint(4, (5, 6), device=device)))
    assert blocks["weight"].kind == "kronecker"


@pytest.mark.parametrize("sources", ["xxx", "xyy", "xyz"])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"add_bias_kv": True, "dropout": 0.2}])
def test_attention(sources, options, device):
    layer = nn.MultiheadAttention(4, 2, **options).to(device)
    given = {name: torch.randn(3, 3, 4, device=device) for name in "xyz"}
    blocks = check(layer, lambda: layer(*(given[name] for name in sources))[0].transpose(0, 1))
    assert set(notes(blocks)) <= {"bias_k", "bias_v"}
    assert blocks["in_proj_weight"].kind == blocks["out_proj.weight"].kind == "kronecker"


def test_gpt2(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=13, n_positions=4, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).to(device)
    blocks = check(model, lambda: model(torch.randint(13, (4, 4), device=device)).logits)
    assert not notes(blocks)
    assert blocks["transformer.h.0.attn.c_attn.bias"].input_factor.shape == (1, 9, 9)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(("family", "head"), [("Llama", "ForCausalLM"), ("Bert", "ForMaskedLM")])
def test_padded_language_models(family, head, checkpointed, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 13, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = getattr(transformers, family + "Config")(num_hidden_layers=1, **sizes)
    model = getattr(transformers, family + head)(config).to(device)
    if checkpointed:
        model.gradient_checkpointing_enable()
    tokens = torch.randint(13, (4, 4), device=device)
    mask = torch.ones_like(tokens).tril(1)
    remarks = notes(check(model, lambda: model(tokens, attention_mask=mask).logits))
    assert all(name.endswith("norm.weight") for name in remarks)
    assert set(remarks.values()) <= {"no layer rule"}


@pytest.mark.parametrize(
    "through",
    [
        lambda f, x: f(x.transpose(0, 1)).transpose(0, 1),
        lambda f, x: f(x.flatten(0, 1)).view(4, 4, -1),
        lambda f, x: f(x.transpose(0, 1).flatten(0, 1)).view(4, 4, -1).transpose(0, 1),
    ],
)
def test_the_batch_is_found_where_shapes_cannot_tell(through, device):
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)).to(device)
    assert not notes(check(model, lambda: through(model, torch.randn(4, 4, 3, device=device))))


@pytest.mark.parametrize(
    "mix", [lambda y: y + y[[2, 0, 3, 1]], lambda y: y @ y.T, lambda y: y[None] * y[:, :1, None]]
)
def test_rows_that_are_not_examples(mix, device):
    layer = nn.Linear(3, 2).to(device)
    assert notes(check(layer, lambda: mix(layer(torch.randn(4, 3, device=device)))))


class Scaled(nn.Linear):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return F.linear(x, 2 * self.weight, self.bias)


class Standardized(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Scaled(3, 2),
        lambda: Standardized(2, 2, 2),
        lambda: parametrizations.weight_norm(nn.Linear(3, 2)),
        lambda: parametrizations.spectral_norm(nn.Linear(3, 2)),
        lambda: prune.random_unstructured(nn.Linear(3, 2), "weight", 0.5),
        lambda: nn.PReLU(2),
    ],
)
def test_a_layer_that_changes_its_weight_gets_the_fallback(build, device):
    layer = build().to(device)
    blocks = check(layer, lambda: layer(torch.randn(4, 2, 3, device=device)))
    assert {block.kind for name, block in blocks.items() if "weight" in name} == {"diagonal"}


def test_the_fallback_leaves_no_trace_on_the_layer(device):
    layer = parametrizations.spectral_norm(Scaled(3, 2)).to(device)
    with capture_layers(layer) as layers:
        losses = layer(torch.randn(4, 3, device=device)).sum(1)
    before = copy.deepcopy(layer.state_dict())
    layers.per_example_grad(losses)
    assert layer.calls == 1
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("witness", ["hook", "argument"])
def test_the_fallback_does_not_repeat_side_effects(witness, device):
    def forward(net, x, cache):
        if cache is not None:
            cache.seen.append(x)
        return x * net.gain

    model = Net(forward, gain=nn.Parameter(torch.randn(3))).to(device)
    cache = types.SimpleNamespace(seen=[])
    if witness == "hook":
        model.register_forward_hook(lambda *call: cache.seen.append(call))
    x = torch.randn(4, 3, device=device)
    check(model, lambda: model(x, cache if witness == "argument" else None))
    assert len(cache.seen) == 1


def test_the_quick_fallback_is_checked(device):
    def forward(net, x):
        return torch.einsum("bi,i->b", x + x.mean(0), net.gain)

    model = Net(forward, gain=nn.Parameter(torch.randn(3))).to(device)
    blocks = check(model, lambda: model(torch.randn(4, 3, device=device)))
    assert notes(blocks) == {"gain": "no layer rule; one backward pass per example"}


def test_the_quick_fallback_in_chunks(device, monkeypatch):
    monkeypatch.setattr("retape.layers.fallback._CHUNK_ELEMENTS", 18)
    case = ZOO["einsum_envelope"](device)
    assert notes(check(case.model, case.per_example)) == {"decay": "no layer rule"}


def test_a_loss_made_of_derivatives(device):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).to(device)
    x = torch.randn(4, 3, device=device, requires_grad=True)
    blocks = check(model, lambda: torch.autograd.grad(model(x).sum(), x, create_graph=True)[0])
    assert blocks["0.weight"].note.startswith("also used outside")


def test_outside_use_through_the_autocast_cache(device):
    layer, x = nn.Linear(3, 3).to(device), torch.randn(4, 3, device=device)
    with torch.autocast(device.type, torch.bfloat16), capture_layers(layer) as layers:
        losses = F.linear(layer(x), layer.weight).float().sum(1)
    expected = example_gradients(layer, losses)
    # The oracle rounds each product to bfloat16.
    assert_close(layers.per_example_grad(losses), expected, rtol=0.02, atol=0.01)


def test_users_hooks_are_outside_the_rule(device):
    layer = nn.Linear(3, 2).to(device)
    layer.register_forward_pre_hook(lambda _, args: args[0].sin())
    layer.register_forward_hook(lambda _, args, out: out.square())
    assert not notes(check(layer, lambda: layer(torch.randn(4, 3, device=device))))


@pytest.mark.parametrize(
    ("rule", "error"),
    [
        (lambda m: [Affine(m.weight, None, lambda c: (2 * c.input, c.grad_output))], None),
        (lambda m: [FunctionalLinear((m.weight,))], None),
        (lambda m: [Affine(m.weight)], "disagrees with autograd"),
        (lambda m: [Affine(m.weight, transposed=True)], "do not fit"),
        (lambda m: Affine(m.weight), "must return a list"),
    ],
)
def test_a_users_rule(rule, error, device):
    class Mine(nn.Linear):
        def forward(self, x):
            return F.linear(2 * x, self.weight) + self.bias

    register_rule(Mine)(rule)
    layer, x = Mine(3, 2).to(device), torch.randn(4, 3, device=device)
    if error:
        with pytest.raises(RetapeError, match=error):
            check(layer, lambda: layer(x))
    else:
        blocks = check(layer, lambda: layer(x))
        assert (blocks["weight"].kind, blocks["bias"].kind) == ("kronecker", "diagonal")


def test_register_rule_needs_a_class():
    with pytest.raises(RetapeError, match="Module classes"):
        register_rule(lambda layer: [])
