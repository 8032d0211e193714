"""Oracles in plain PyTorch."""

import copy

import torch
from torch import nn

import retape
from retape._core import pytree
from retape._torch import edges
from tests.support import DEVICE


def randn(*shape, grad=False):
    return torch.randn(shape, dtype=torch.float64, device=DEVICE, requires_grad=grad)


def graph_size(tensor):
    return sum(1 for _ in edges.walk([tensor.grad_fn]))


def assert_same(actual, expected):
    """Compare gradients, of which a missing one is zero."""
    for a, e in zip(actual, expected, strict=True):
        if a is None and e is None:
            continue
        a = torch.zeros_like(e) if a is None else a
        e = torch.zeros_like(a) if e is None else e
        torch.testing.assert_close(a, e, rtol=1e-10, atol=1e-12)


class Cutter:
    """Lets a scenario mark a tensor where it is made, and cut it later."""

    def mark(self, tensor):
        return tensor

    def cut(self, *tensors, **options):
        retape.cut(*tensors, **options)


class Detacher:
    """The oracle: `.detach()` at the marked place."""

    def mark(self, tensor):
        return tensor.detach()

    def cut(self, *tensors, **options):
        pass


def as_with_detach(scenario):
    """Run `scenario(way, w, v)` both ways, and compare the gradients of w and v."""
    results = []
    for way in (Cutter(), Detacher()):
        torch.manual_seed(1)
        w, v = randn(4, 4, grad=True), randn(4, 4, grad=True)
        scenario(way, w, v)
        results.append([w.grad, v.grad])
    assert any(grad is not None and grad.any() for grad in results[1])
    assert_same(*results)


class Net(nn.Module):
    """An LSTM cell and a head, with a dict for its state."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(3, 5), nn.Linear(5, 1)
        self.to(DEVICE, torch.float64)

    def start(self):
        return {"hc": (randn(2, 5) * 0, randn(2, 5) * 0), "t": 0}

    def forward(self, x, state):
        return {"hc": tuple(self.cell(x, state["hc"])), "t": state["t"] + 1}

    def loss(self, state):
        return self.head(state["hc"][0]).square().sum()


def grads_of(model):
    return [None if p.grad is None else p.grad.clone() for p in model.parameters()]


def train_with_window(model, xs, k1, k2, update=None, step=None):
    """Return the gradients of each backward pass."""
    found, state, loss = [], model.start(), 0
    with retape.Window(k2) as window:
        for t, x in enumerate(xs, 1):
            state = window.push((step or model)(x, state))
            loss = loss + model.loss(state)
            if t % k1 == 0:
                window.backward(loss)
                found.append(grads_of(model))
                if update:
                    update()
                model.zero_grad()
                loss = 0
    return found


def train_by_running_again(model, xs, k1, k2, update=None):
    """The oracle: before each backward, rerun its steps, each on a copy of its own weights."""
    found, versions, states = [], [], [model.start()]
    for t, x in enumerate(xs, 1):
        versions.append(copy.deepcopy(model))
        with torch.no_grad():
            states.append(model(x, states[-1]))
        if t % k1:
            continue
        first = max(0, t - max(k1, k2))
        copies = [copy.deepcopy(version) for version in versions[first:]]
        state, loss = states[first], 0
        for index, version in enumerate(copies, first):
            state = version(xs[index], state)
            if index < t - k2:
                state = pytree.map_tensors(torch.detach, state)
            if index >= t - k1:
                loss = loss + version.loss(state)
        loss.backward()
        for p, *twins in zip(model.parameters(), *(c.parameters() for c in copies), strict=True):
            p.grad = sum(twin.grad for twin in twins if twin.grad is not None) + torch.zeros_like(p)
        found.append(grads_of(model))
        if update:
            update()
        model.zero_grad()
    return found


def window_matches_oracle(k1, k2, make_update=None, make_step=None, make_model=Net):
    model, xs = make_model(), randn(12, 2, 3)
    twin = copy.deepcopy(model)
    update, twin_update = (make_update and make_update(m) for m in (model, twin))
    expected = train_by_running_again(twin, xs, k1, k2, twin_update)
    actual = train_with_window(model, xs, k1, k2, update, make_step and make_step(model))
    assert len(actual) == 12 // k1
    for a, e in zip(actual, expected, strict=True):
        assert_same(a, e)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1).step


def fused_adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step
