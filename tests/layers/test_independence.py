"""The proof that examples stay apart, against one backward pass for each example."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from retape import RetapeWarning, capture_layers
from retape.layers.independence import prove
from retape.layers.record import edge_key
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


def test_whatever_is_proven_is_true():
    chance, proven = random.Random(0), 0
    for _ in range(500):
        x = start = noise(N, N, N, N).requires_grad_()
        steps = [
            (chance.randrange(len(OPERATIONS)), chance.randrange(-4, 4), chance.randrange(-4, 4))
            for _ in range(chance.randint(1, 3))
        ]
        for index, *dims in steps:
            x = OPERATIONS[index](x, *dims)
        losses = (x * noise(N, N, N, N)).sum((1, 2, 3))
        if (place := prove(losses)[edge_key(start)]) is not None:
            proven += 1
            for example, loss in enumerate(losses):
                (gradient,) = torch.autograd.grad(loss, start, retain_graph=True)
                assert place.run == 1 and not gradient.select(place.dim, 1 - example).any(), steps
    assert 150 < proven < 400


@pytest.mark.parametrize(
    "name", ["mlp", "sequence_mlp", "dropout", "embedding", "transformer", "weight_used_outside"]
)
def test_a_proof_leaves_one_backward_pass(name, device):
    case = ZOO[name](device)
    for expected in (2, 1):
        with capture_layers(case.model) as layers:
            losses = case.per_example()
        with backward_passes() as passes:
            gradients = layers.per_example_grad(losses)
        assert len(passes) == expected
        assert_close(gradients, example_gradients(case.model, losses))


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

    with pytest.warns(RetapeWarning, match="packed"):
        check_in_half_precision(layer, run, device)


def test_rounding_is_not_taken_for_an_interaction(device):
    blocks = [(nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.GELU()) for _ in range(4)]
    model = nn.Sequential(*(layer for block in blocks for layer in block), nn.Conv2d(4, 1, 1))
    x, slopes = torch.rand(8, 4, 24, 24).to(device), torch.randn(8, 1, 24, 24).to(device)
    check_in_half_precision(model, lambda: (model(x) * slopes).sum((1, 2, 3)), device, 2)
