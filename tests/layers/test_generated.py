"""Random programs that share, reuse and misplace parameters, against a pass for each example.

RETAPE_LONG_TESTS=1 runs 600 of them.
"""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from retape import capture_layers
from retape.optim import KFAC, SR
from tests.layers.oracle import flat, jacobian
from tests.support import LONG
from tests.zoo import Net

WIDTH = 4  # often the batch size or the length too, so that shapes give nothing away


def overwritten(net, x):
    y = x.clone()
    y[:, 0] = x[:, 0] * net.gain
    return y


def shuffled(net, x):
    order = x[..., 0].flatten().argsort()
    return net.norm(net.b(x.flatten(0, 1)[order]))[order.argsort()].view_as(x)


def slope(net, x):
    return x + torch.autograd.grad(net.b(x).tanh().sum(), x, create_graph=True)[0]


# Each takes and returns (batch, length, WIDTH).
OPERATIONS = [
    lambda net, x: net.a(x),
    lambda net, x: net.b(x).tanh(),
    lambda net, x: net.a(x).relu_(),
    lambda net, x: net.a.forward(x),
    lambda net, x: net.a(x.transpose(0, 1)).transpose(0, 1),
    lambda net, x: net.a(x.flatten(0, 1)).view_as(x),
    lambda net, x: torch.cat([net.a(x[:1]), net.b(x[1:])]),
    lambda net, x: x + net.a(net.gain),
    lambda net, x: x + net.a(x.mean(0)),
    lambda net, x: x + net.a(x.mean(1))[:, None],
    lambda net, x: checkpoint(net.b, x, use_reentrant=False),
    lambda net, x: x @ net.a.weight,
    lambda net, x: x @ net.matrix @ net.matrix.T,
    lambda net, x: x @ net.matrix.T.contiguous() + net.a.bias,
    lambda net, x: (net.matrix @ x.mT).mT,
    lambda net, x: F.linear(x, net.matrix, net.gain),
    lambda net, x: torch.einsum("btd,de->bte", x, net.matrix),
    lambda net, x: x * net.gain,
    lambda net, x: x + net.gain.sin() * net.gain,
    lambda net, x: x + net.gain.norm(),
    lambda net, x: x + net.gain.repeat(len(x), 1, 1),
    lambda net, x: x + net.gain.repeat(len(x)).view(len(x), 1, WIDTH),
    lambda net, x: torch.cat([net.gain.expand(len(x), 1, WIDTH), x], 1),
    lambda net, x: torch.where(x > 0, x, net.gain),
    lambda net, x: torch.addcmul(net.gain, x, net.gain),
    lambda net, x: torch.lerp(x, x.sin(), net.gain),
    lambda net, x: (1 + x.abs()) ** net.scalar,
    lambda net, x: x + net.position[: x.shape[1]],
    lambda net, x: x + net.embed(torch.arange(x.shape[1], device=x.device) % WIDTH),
    lambda net, x: x + net.embed((9 * x[..., 0]).long() % WIDTH),
    lambda net, x: x @ net.embed.weight.T,
    lambda net, x: net.norm(x),
    lambda net, x: x * net.norm.weight,
    lambda net, x: net.conv(x.mT).mT,
    lambda net, x: net.batch_norm(x.mT).mT,
    lambda net, x: net.attend(x, x, x)[0],
    lambda net, x: net.attend(x, x.sin(), x.cos())[0],
    lambda net, x: x + net.cell(x[:, 0], x[:, -1])[:, None],
    lambda net, x: net.complex(x + 0j).cosh().imag,
    lambda net, x: (torch.complex(x, x.sin()) @ net.complex.weight).real,
    lambda net, x: (x * (1j * net.gain).exp()).real,
    lambda net, x: F.dropout(x, 0.3),
    lambda net, x: x.roll(1, 0),
    lambda net, x: (
        F.conv1d(x.mT, net.matrix[:, None], net.gain, padding=2, groups=WIDTH)[..., 2:].mT
    ),
    lambda net, x: x + F.embedding((9 * x[..., 0]).long() % WIDTH, net.matrix.T),
    lambda net, x: x + net.matrix[(9 * x[..., 0]).long() % WIDTH],
    lambda net, x: x @ net.matrix[[2, 0, 3, 1]],
    lambda net, x: x @ (net.matrix * net.gain),
    lambda net, x: x @ net.stack[1] + x.sin() @ net.stack[-1],
    lambda net, x: (net.stack[(x[..., 0] > 0).long()] @ x[..., None])[..., 0],
    lambda net, x: (x.flatten(0, 1).expand(3, -1, -1) @ net.stack.mT).sum(0).view_as(x),
    shuffled,
    overwritten,
    slope,
]


def build(chance, device):
    steps = chance.choices(OPERATIONS, k=chance.randint(1, 4))

    def forward(net, x):
        x = net.stem(x)
        for step in steps:
            x = step(net, x)
        return x.sin().sum((1, 2))

    shapes = {"matrix": (WIDTH, WIDTH), "gain": (WIDTH,), "position": (8, WIDTH), "scalar": ()}
    shapes["stack"] = (3, WIDTH, WIDTH)
    net = Net(
        forward,
        **{name: nn.Linear(WIDTH, WIDTH) for name in ("stem", "a", "b")},
        **{name: nn.Parameter(torch.randn(shape) / 2) for name, shape in shapes.items()},
        embed=nn.Embedding(WIDTH, WIDTH, padding_idx=chance.choice([None, 1])),
        norm=nn.LayerNorm(WIDTH),
        conv=nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=chance.choice([1, 2])),
        batch_norm=nn.BatchNorm1d(WIDTH).train(chance.random() < 0.5),
        attend=nn.MultiheadAttention(WIDTH, 2, batch_first=True),
        cell=nn.GRUCell(WIDTH, WIDTH),
    ).to(device, torch.float64)
    net.complex = nn.Linear(WIDTH, WIDTH, device=device, dtype=torch.complex128)
    ties = [(net.b, "weight", net.a.weight), (net.embed, "weight", net.a.weight)]
    for layer, name, parameter in [*ties, (net.b, "bias", net.gain)]:
        if chance.random() < 0.3:
            setattr(layer, name, parameter)
    net.a.weight.requires_grad_(chance.random() < 0.8)
    return net


@pytest.mark.parametrize("seed", range(600 if LONG else 30))
def test_program(seed, device):
    chance = random.Random(seed)
    net = build(chance, device)
    options = {
        "params": [p for p in net.parameters() if not p.is_complex()],
        "sharing": chance.choice(["expand", "reduce"]),
        "eigenvalue_correction": chance.random() < 0.5,
    }
    kfac, sr = KFAC(net, 1e-3, **options), SR(net)
    for batch in range(3):
        x = torch.randn(chance.choice([2, 3, 4, 4]), chance.randint(2, 4), WIDTH, device=device)
        with capture_layers(net) as layers:
            losses = net(x.double())
        rows = jacobian(net, losses)
        assert_close(flat(layers.per_example_grad(losses).values(), 1), rows)
        assert_close(layers.per_example_norms(losses), rows.norm(dim=1))
        assert_close(layers.gram(losses), rows @ rows.T)

        for opt in (kfac, sr):
            opt.update_curvature(layers, losses, weights=torch.rand_like(losses))
        net.zero_grad()
        kfac.backward(layers, losses)
        trainable = [p for p in net.parameters() if p.requires_grad]
        gradient = flat([torch.zeros_like(p) if p.grad is None else p.grad for p in trainable])
        assert_close(gradient, rows.mean(0))
        for opt in (kfac, sr):
            opt.load_state_dict(opt.state_dict())
        if batch:
            kfac.step()
    sr.step()
