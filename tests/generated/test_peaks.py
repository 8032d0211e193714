"""A peak holds, from the first step on, for random programs whose tensors are large."""

import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.fused import Gate, Norm
from retape import Tape
from tests.saved.oracle import assert_identical
from tests.saved.test_peak import floor_of, true_peak
from tests.support import LONG

PROGRAMS = 40 if LONG else 12
WIDTH = 64

# Each takes the latest tensor, a recent one, and a square weight.
STEPS = [
    lambda x, y, w: x @ w,
    lambda x, y, w: x + y,
    lambda x, y, w: x.tanh() * y.sigmoid(),
    lambda x, y, w: F.gelu(x @ w.repeat(1, 4)) @ w.repeat(4, 1) / 4 + x,
    lambda x, y, w: F.layer_norm(x, (WIDTH,), w[0], w[1]),
    lambda x, y, w: F.dropout(x, 0.2),
    lambda x, y, w: (x @ y.mT / WIDTH).softmax(-1) @ x,
    lambda x, y, w: F.scaled_dot_product_attention(x[None], y[None], x[None])[0],
    lambda x, y, w: F.conv1d(x.mT, w[..., None].repeat(1, 1, 3) / 2, padding=1).mT,
    lambda x, y, w: torch.cat([x[:, 1:], y[:, :1]], 1),
    lambda x, y, w: (x + 1).relu_(),
    lambda x, y, w: x.flip(1).cumsum(-1).sin(),
    lambda x, y, w: x + torch.randn_like(x),
    lambda x, y, w: Gate.apply(x @ w, y @ w).tanh(),
    lambda x, y, w: Norm.apply(x, w[0], 1e-5) * 4,
]


def program(seed):
    draw = random.Random(seed)
    steps = [(draw.choice(STEPS), draw.randrange(3)) for _ in range(draw.randrange(30, 60))]
    weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 8 for _ in steps)
    shape = draw.randrange(2, 6), draw.randrange(64, 160), WIDTH

    def loss():
        recent = [torch.randn(shape) @ weights[0]] * 3
        for (step, other), weight in zip(steps, weights, strict=True):
            recent = [step(recent[0], recent[other], weight), *recent[:2]]
        return recent[0].square().mean()

    return weights, loss, draw.uniform(0.1, 0.9)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_no_step_exceeds_the_peak(seed):
    model, loss, share = program(seed)
    plain = true_peak(model, loss, nullcontext())
    expected = [weight.grad for weight in model]
    floor = floor_of(model, loss, False)
    tape = Tape(peak=(limit := int(floor + share * (plain - floor))), model=model)
    assert max(true_peak(model, loss, tape) for _ in range(3)) <= limit < plain
    assert_identical([weight.grad for weight in model], expected)
