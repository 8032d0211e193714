"""Finding each row's example, against one backward pass for each example."""

import functools
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from retape import RetapeError, capture_layers
from retape.optim import KFAC
from tests.layers.oracle import backward_passes, example_gradients, flat, jacobian
from tests.zoo import ZOO

N = 2  # the batch, and every other size, so that shapes give nothing away


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64)


def attend(x):
    return F.scaled_dot_product_attention(x, x.sin(), x.cos())


# Each takes and returns (N, N, N, N), and is given two dimensions, which may be negative.
OPERATIONS = [
    lambda x, a, b: x.tanh() * noise(N, N),
    lambda x, a, b: x + x.transpose(a, b),
    lambda x, a, b: x.transpose(a, b),
    lambda x, a, b: x.movedim(a, b),
    lambda x, a, b: x.softmax(a),
    lambda x, a, b: x.log_softmax(a),
    lambda x, a, b: x * x.sum(a),
    lambda x, a, b: x - x.mean(a, keepdim=True),
    lambda x, a, b: x.amax((a % 2, 2 + b % 2)).expand_as(x),
    lambda x, a, b: x.logsumexp(a).unsqueeze(b) + noise(N, N, N, N),
    lambda x, a, b: x / torch.linalg.vector_norm(x, dim=a, keepdim=True),
    lambda x, a, b: x + x.sum(),
    lambda x, a, b: x * x.select(a, 1),
    lambda x, a, b: torch.stack(x.unbind(a), b),
    lambda x, a, b: torch.cat(x.split(1, a)[::-1], a),
    lambda x, a, b: torch.cat([x, noise(N, N, N, N)], a).narrow(a, 1, N),
    lambda x, a, b: x.gather(a, torch.randint(N, x.shape)),
    lambda x, a, b: x @ noise(N, N),
    lambda x, a, b: x @ x.sin(),
    lambda x, a, b: (noise(N * N, N * N) @ x.reshape(N * N, -1)).view_as(x),
    lambda x, a, b: torch.addmm(*[x.reshape(N * N, -1)] * 2, noise(N * N, N * N)).view_as(x),
    lambda x, a, b: x.reshape(N, -1).t().reshape(x.shape),
    lambda x, a, b: F.layer_norm(x, [N] * (1 + a % 4)),
    lambda x, a, b: F.group_norm(x, 1),
    lambda x, a, b: F.batch_norm(x, noise(N), 1 + noise(N).abs(), training=a < 0),
    lambda x, a, b: F.conv2d(x, noise(N, N, 3, 3), padding=1),
    lambda x, a, b: F.avg_pool2d(x, 3, 1, 1),
    lambda x, a, b: x * F.cross_entropy(x, torch.randint(N, (N,) * 3), reduction="none")[:, None],
    lambda x, a, b: attend(x),
    lambda x, a, b: x.flip(a),
    lambda x, a, b: x.cumsum(a),
]


def test_operations_that_move_or_mix_examples():
    chance, layer, quick = random.Random(0), nn.Linear(N, N).double(), 0
    for _ in range(200):
        with capture_layers(layer) as layers:
            x = layer(noise(N, N, N, N))
        for operation in chance.choices(OPERATIONS, k=chance.randint(1, 3)):
            x = operation(x, chance.randrange(-4, 4), chance.randrange(-4, 4))
        losses = (x * noise(N, N, N, N)).sum((1, 2, 3))
        with backward_passes() as passes:
            gradients = layers.per_example_grad(losses)
        assert_close(gradients, example_gradients(layer, losses))
        quick += len(passes) <= 3
    assert 80 < quick < 180


@pytest.mark.parametrize(
    "name", ["mlp", "sequence_mlp", "dropout", "embedding", "transformer", "weight_used_outside"]
)
def test_every_read_takes_the_same_two_passes(name, device):
    case = ZOO[name](device)
    for _ in range(2):
        with capture_layers(case.model) as layers:
            losses = case.per_example()
        with backward_passes() as passes:
            gradients = layers.per_example_grad(losses)
        assert len(passes) == 2
        assert_close(gradients, example_gradients(case.model, losses))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("batch", "passes"), [(2, 3), (16, 3), (17, 4), (300, 5)])
def test_rows_in_any_order_and_number(batch, passes, dtype, device):
    """Some examples have no rows, and some rows have no example."""
    model = nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 1))
    x, owners = torch.randn(3 * batch + 5, 3), torch.randint(batch + 1, (3 * batch + 5,))
    model, x, owners = model.to(device, dtype), x.to(device, dtype), owners.to(device)
    with capture_layers(model) as layers:
        terms = model(x)[:, 0].float().sin()
    losses = terms.new_zeros(batch + 1).index_add(0, owners, terms)[:batch]
    with backward_passes() as taken:
        actual = flat(layers.per_example_grad(losses).values(), 1)
    rows = jacobian(model, losses)
    assert ((actual - rows).norm(dim=1) <= 20 * torch.finfo(dtype).eps * rows.norm(dim=1)).all()
    assert len(taken) == passes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_two_examples_that_change_places(dtype, device):
    layer, x = nn.Linear(2, 2).to(device, dtype), torch.randn(12, 2).to(device, dtype)
    with capture_layers(layer) as layers:
        out = layer(x).sum(1)
    for first, second in itertools.combinations(range(12), 2):
        order = list(range(12))
        order[first], order[second] = second, first
        assert_close(layers.per_example_grad(out[order])["weight"][:, 0], x[order])


def test_a_shared_row_of_one_feature_is_given_to_no_example(device):
    """Its gradient is a multiple of itself under any weights, so it looks like some example's."""
    layer = nn.Linear(2, 1).to(device)
    with capture_layers(layer) as layers:
        out = layer(torch.ones(1, 2, device=device))[0]
    for slopes in itertools.product([-1.0, 0.0, 1.0, 2.0], repeat=3):
        losses = out * out.new_tensor(slopes)
        assert_close(layers.per_example_grad(losses), example_gradients(layer, losses))


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e12])
def test_gradients_far_from_one(size, device):
    layer, x = nn.Linear(3, 2).to(device), torch.randn(4, 4, 3, device=device)
    with capture_layers(layer) as layers:
        losses = size * layer(x).sin().sum((0, 2))
    actual = flat(layers.per_example_grad(losses).values(), 1)
    assert_close(actual / size, jacobian(layer, losses) / size, rtol=1e-5, atol=1e-6)


def test_a_replaced_forward_is_checked_at_every_read(device, monkeypatch):
    layer, x = nn.Linear(3, 2).to(device), torch.randn(4, 3, device=device)
    opt = KFAC(layer)
    with capture_layers(layer) as layers:
        opt.update_curvature(layers, layer(x).sum(1))
    monkeypatch.setattr(nn.Linear, "forward", lambda m, x: F.linear(x.sin(), m.weight, m.bias))
    with capture_layers(layer) as layers, pytest.raises(RetapeError, match="disagrees"):
        opt.update_curvature(layers, layer(x).sum(1))


def test_a_replaced_step_of_one_layer_is_checked(device):
    layer = nn.Conv1d(2, 2, 3, padding=1).to(device)
    layer._conv_forward = lambda x, *weights: F.conv1d(F.pad(x, (1, 1), "circular"), *weights)
    with capture_layers(layer) as layers, pytest.raises(RetapeError, match="disagrees"):
        layers.gram(layer(torch.randn(4, 2, 5, device=device)).sum((1, 2)))


@pytest.mark.parametrize(
    ("owner", "name", "layer"),
    [
        (F, "linear", nn.Linear(3, 2)),
        (F, "conv1d", nn.Conv1d(2, 2, 2)),
        (torch, "layer_norm", nn.LayerNorm(3)),
    ],
)
def test_a_replaced_function_is_checked(owner, name, layer, device, monkeypatch):
    original, x = getattr(owner, name), torch.randn(4, 2, 3, device=device)
    layer.to(device)

    def read(change):
        replacement = functools.wraps(original)(lambda *args: change(original(*args)))
        monkeypatch.setattr(owner, name, replacement)
        with capture_layers(layer) as layers:
            losses = layer(x).cos().sum((1, 2))
        assert_close(layers.per_example_grad(losses), example_gradients(layer, losses))

    read(lambda y: y)
    with pytest.raises(RetapeError, match="has been replaced"):
        read(lambda y: 2 * y)


def test_examples_that_begin_to_interact_later(device):
    layer, x = nn.Linear(3, 3).to(device), torch.randn(4, 3, device=device)
    for gate in (0.0, 0.0, 1.0):
        with capture_layers(layer) as layers:
            hidden = layer(x)
            losses = (hidden + gate * hidden.mean(0)).square().sum(1)
        assert_close(layers.per_example_grad(losses), example_gradients(layer, losses))


def check_in_half_precision(model, run, device, passes=None):
    with torch.autocast(device.type, torch.bfloat16), capture_layers(model.to(device)) as layers:
        losses = run()
    with backward_passes() as taken:
        gradients = layers.per_example_grad(losses)
    rows = jacobian(model, losses)
    assert ((flat(gradients.values(), 1) - rows).norm(dim=1) < 0.02 * rows.norm(dim=1)).all()
    assert passes in (None, len(taken))


@pytest.mark.parametrize("batch", [2, 8])
def test_an_interaction_below_the_rounding_of_half_precision(batch, device):
    model = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4, affine=False))
    x, slopes = torch.rand(batch, 2, 66, 66).to(device), torch.randn(batch, 4, 64, 64).to(device)
    check_in_half_precision(model, lambda: (model(x) * slopes).sum((1, 2, 3)), device)


def test_one_stray_row_among_thousands(device):
    layer, (x, slopes) = nn.Linear(8, 8), torch.randn(2, 64 * 200, 8, device=device)
    owners = torch.arange(64).repeat_interleave(torch.tensor([201, 199, *[200] * 62])).to(device)

    def run():
        return x.new_zeros(64).index_add(0, owners, (layer(x) * slopes).sum(1))

    check_in_half_precision(layer, run, device, 4)


def test_rounding_is_not_taken_for_an_interaction(device):
    blocks = [(nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.GELU()) for _ in range(4)]
    model = nn.Sequential(*(layer for block in blocks for layer in block), nn.Conv2d(4, 1, 1))
    x, slopes = torch.rand(8, 4, 24, 24).to(device), torch.randn(8, 1, 24, 24).to(device)
    check_in_half_precision(model, lambda: (model(x) * slopes).sum((1, 2, 3)), device, 2)
