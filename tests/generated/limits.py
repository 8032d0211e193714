"""Random stacks of awkward layers, and the memory that training one takes under a `peak=`."""

import gc
import random
import warnings
from contextlib import nullcontext
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from retape import Tape
from retape._torch.memory_events import cpu_peak
from retape._torch.operator_events import no_operator_events
from tests.saved.oracle import assert_identical
from tests.saved.training import MIB, everything, far_bytes
from tests.zoo import Net

ROWS, WIDTH = 256, 128
LEAST = 2 * MIB
"""Above what the largest call of any layer takes."""


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()  # out of the hooks' sight
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


def _dense(*middle):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *middle)


def _convolution():
    layers = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))
    return Net(lambda net, x: net.layers(x.view(4, 8, 32, 32)).view_as(x), layers=layers)


def _messages():
    source, target = torch.randint(ROWS, (2, ROWS))

    def forward(net, x):
        messages = net.dense(x[net.source])
        index = net.target[:, None].expand_as(messages)
        return torch.zeros_like(x).scatter_reduce(0, index, messages, "amax", include_self=False)

    net = Net(forward, dense=_dense())
    net.source, net.target = nn.Buffer(source), nn.Buffer(target)
    return net


def _cast_by_hooks():
    layer = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False).half()
    layer.register_forward_pre_hook(lambda layer, _: (layer.float(), None)[1])
    layer.register_forward_hook(lambda layer, *_: (layer.half(), None)[1])
    return layer


def _cached():
    def forward(net, x):
        net.cache = x.detach() * 2
        return x.tanh() * net.cache.sigmoid()

    return Net(forward)


def _fake_quantized():
    return Net(lambda net, x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127).sin())


LAYERS = {
    "dense": lambda: _dense(nn.GELU(), nn.Dropout(0.1), nn.LayerNorm(WIDTH)),
    "rrelu": lambda: _dense(nn.RReLU(inplace=True)),
    "convolution": _convolution,
    "messages": _messages,
    "cast by hooks": _cast_by_hooks,
    "cached": _cached,
    "fake quantized": _fake_quantized,
    "undeclared": lambda: Net(lambda net, x: Opaque.apply(x)),
    "attention": lambda: Net(lambda net, x: F.softmax(x @ x.T / WIDTH, -1) @ x),
}


def random_stack(seed):
    choices = random.Random(seed)
    return choices.choices(sorted(LAYERS), k=choices.randint(12, 16))


def outcome(names, device, limit=None):
    """Train for three steps. Return what that made, and the peak of each step."""
    gc.collect()
    before = 0 if device.type == "cpu" else torch.accelerator.memory_allocated()
    torch.manual_seed(0)
    model = nn.ModuleList([_dense()])
    # The profiler sees a weight freed only if it saw it made.
    cpu_peak(lambda: model.extend(LAYERS[name]() for name in names))
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    tape = nullcontext() if limit is None else Tape(peak=before + limit, model=model)

    def step():
        with tape:
            x = torch.randn(ROWS, WIDTH, device=device)
            for layer in model:
                x = x + layer(x)
            loss = x.square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def measured():
        if device.type != "cpu":
            torch.accelerator.reset_peak_memory_stats()
            step()
            return torch.accelerator.max_memory_allocated() - before
        for layer in model:
            layer.cache = None
        lasting = everything(model, optimizer)
        near = sum(tensor.nbytes for tensor in lasting) - far_bytes(lasting)
        del lasting
        return near + cpu_peak(no_operator_events()(step))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The peak of|.*repeatable")
        with tape:
            pass  # the weights alone may be over the limit, until a block begins
        peaks = [measured() for _ in range(3)]
    return [tensor.to("cpu", copy=True) for tensor in everything(model, optimizer)], peaks


def check_limits(names, device):
    """Every limit above the largest call is met, and a lower one never gives a higher peak."""
    expected, plain = outcome(names, device)
    assert max(plain) > 1.5 * LEAST
    limits = [int(LEAST + share * (max(plain) - LEAST)) for share in (0.8, 0.3, 0)]
    highest = []
    for limit in [*limits, 1024]:
        found, peaks = outcome(names, device, limit)
        assert_identical(found, expected)
        assert max(peaks) <= max(limit, LEAST), (names, limit, peaks)
        highest.append(max(peaks))
    # At the floor, a few tensors that are too small to move may differ.
    assert all(lower <= 1.02 * higher for higher, lower in pairwise(highest)), (names, highest)
