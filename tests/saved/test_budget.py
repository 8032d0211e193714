"""The budget, as the allocator sees it, and the error when it cannot be met."""

import re
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from retape import BudgetError, Tape
from retape.cli.measure import peak_bytes
from tests.saved.oracle import SavedBytes, assert_identical, same
from tests.zoo import ZOO, Net

UNIT = 2**17
"""The size of one activation in the models below."""


def _stack(make, depth):
    return nn.Sequential(*(make() for _ in range(depth)))


def _residual():
    def forward(net, x):
        return (x + net.norm(net.conv(x))).relu_()

    return Net(forward, conv=nn.Conv2d(8, 8, 1), norm=nn.BatchNorm2d(8))


# The builder, its input's shape, and how many activations one operator needs on top of the budget.
MODELS = {
    "mlp": (lambda: _stack(lambda: nn.Sequential(nn.Linear(16, 16), nn.GELU()), 40), (2048, 16), 4),
    "residual": (lambda: _stack(_residual, 40), (16, 8, 16, 16), 7),
    "transformer": (
        lambda: _stack(lambda: nn.TransformerEncoderLayer(16, 1, 16, 0.1, batch_first=True), 8),
        (128, 16, 16),
        9,
    ),
}


def test_the_meter_sees_a_known_peak(device):
    def step():
        first = torch.empty(UNIT, dtype=torch.uint8, device=device)
        first.clone()
        first.clone()

    assert peak_bytes(step, device) == 2 * UNIT


@pytest.fixture
def without_cudnn(monkeypatch):
    """Its convolutions are not replayed."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


@pytest.mark.parametrize("share", [0.5, 0.25, 0.12])
@pytest.mark.parametrize("name", MODELS)
def test_the_budget_holds_through_forward_and_backward(name, share, device, without_cudnn):
    build, shape, working = MODELS[name]
    model, x = build().to(device), torch.randn(shape, device=device)

    def step(context):
        torch.manual_seed(1)
        model.zero_grad(set_to_none=False)
        with context:
            loss = model(x).sum()
        loss.backward()

    step(meter := SavedBytes())
    step(nullcontext())
    expected = [p.grad.clone() for p in model.parameters()]
    tape = Tape(budget=int(meter.peak * share))
    measured = peak_bytes(lambda: step(tape), device)
    working += device.type != "cpu"  # fused kernels have more results
    assert measured <= tape.budget + working * UNIT < meter.peak
    assert_identical([p.grad for p in model.parameters()], expected)
    assert tape.report().saved_bytes == meter.peak and tape.report().replayed_ops


def test_the_budget_covers_all_live_graphs(device):
    model, x = MODELS["mlp"][0]()[:8].to(device), torch.randn(2048, 16, device=device)
    tape = Tape(budget=8 * UNIT)

    def step():
        losses = []
        for _ in range(4):
            with tape:
                losses.append(model(x).sum())
        for loss in losses:
            loss.backward(retain_graph=True)

    assert peak_bytes(step, device) <= 13 * UNIT


def test_inputs_that_only_a_recipe_keeps_alive_are_counted(device):
    w, tape = torch.randn(1024, device=device, requires_grad=True), Tape(budget="1MiB")
    with tape:
        batch = torch.tensor([1.0] * 1024, device=device)
        loss = (w + batch).repeat(4).sin().sum()
        del batch
    assert tape.held_bytes == 4096 + 4 * 4096
    del loss
    assert tape.held_bytes == 0


def _opaque(device):
    def scenario(context):
        w = torch.randn(64, 64, device=device, requires_grad=True)
        with context:
            x = w
            for _ in range(4):
                x = F.gelu(F.dropout(x.logcumsumexp(0)) + 1).sin()
            loss = x.sum()
        return torch.autograd.grad(loss, w)

    return scenario


def test_a_budget_that_cannot_be_met_names_the_cause_and_one_that_can(device):
    tape = Tape(budget="1KiB")
    with pytest.raises(BudgetError, match=r"1.0 KiB cannot be met.*logcumsumexp") as caught:
        _opaque(device)(tape)
    minimum, suggested = caught.value.minimum, re.search('budget="(.*?)"', str(caught.value))[1]
    assert 4 * 2**14 <= minimum < 4.5 * 2**14
    for budget in (minimum, suggested):
        same(_opaque(device), Tape(budget=budget))
    with pytest.raises(BudgetError):
        _opaque(device)(Tape(budget=minimum - 1))


def test_a_tape_works_after_a_budget_error(device):
    tape, w = Tape(budget=0), torch.randn(8, device=device, requires_grad=True)
    with pytest.raises(BudgetError):
        _opaque(device)(tape)
    with tape:
        loss = (w + 1).sin().sum()
    assert_identical(torch.autograd.grad(loss, w), (w + 1).cos().detach())


def _shrinking(w):
    """Each small saved tensor is made from a large one that cannot be recomputed."""
    return sum((w + w.detach().repeat(8, 1).logcumsumexp(0).mean(0)).sin().sum() for _ in range(9))


def _overwritten(w):
    state, loss = torch.tensor([[1.0] * 64] * 8, device=w.device), 0
    for step in range(8):
        loss = loss + (w + state[step]).sin().sum()
        state[step] += 1
    return loss


def _growing(w):
    """A large tensor that is never saved is still in use when the budget runs out."""
    wide = (w + w.detach().logcumsumexp(0)).repeat(64)
    return wide.sum() + sum(wide[:1].clone().sin().sum() for _ in range(3))


@pytest.mark.parametrize("forward", [_shrinking, _overwritten, _growing])
def test_a_budget_of_the_plain_saved_bytes_is_always_met(forward, device):
    def scenario(context):
        w = torch.randn(64, device=device, requires_grad=True)
        with context:
            loss = forward(w)
        return torch.autograd.grad(loss, w)

    scenario(meter := SavedBytes())
    assert same(scenario, Tape(budget=meter.peak), replays=False).report().held_bytes <= meter.peak


def test_shapes_and_control_flow_may_change_every_step(device):
    def scenario(context):
        layer, grads = nn.Linear(8, 8).to(device), []
        for step in range(2, 9):
            with context:
                x = torch.randn(step * 5, 8, device=device)
                for depth in range(step):
                    x = layer(x).tanh() if depth % 2 else F.gelu(layer(x))[1:]
            grads.append(torch.autograd.grad(x.sum(), layer.weight))
        return grads

    same(scenario, Tape(budget=3000))


# What cannot be recomputed: the bits of dropout masks, and the results of a fused kernel.
FLOORS = {"dropout": 16, "transformer": 137, "lstm": 29152}


@pytest.mark.parametrize("share", [None, 1, 0.5, 0])
@pytest.mark.parametrize("name", ZOO)
def test_zoo(name, share, device, without_cudnn):
    def scenario(context):
        case = ZOO[name](device)
        for _ in range(2):
            with context:
                loss = case.per_example().sum()
            loss.backward()
        return [p.grad for p in case.model.parameters()], dict(case.model.state_dict())

    if share is None:
        same(scenario)
        return
    torch.manual_seed(0)
    scenario(meter := SavedBytes())
    has_floor = name != "lstm" or device.type == "cpu"  # a card's fused cell is replayed
    budget = max(int(meter.peak * share), FLOORS.get(name, 0) * has_floor)
    tape = same(scenario, Tape(budget=budget), replays=False)
    assert tape.report().held_bytes <= tape.budget
    assert share or tape.report().replayed_ops


def test_a_mask_that_no_save_needs_does_not_exceed_what_plain_pytorch_saves():
    class Opaque(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.cos())
            return x.sin().sum()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    def scenario(context):
        w = nn.Parameter(torch.ones(64))
        with context:
            noise = F.dropout(torch.ones(64))  # its recipe reads the mask
            loss = Opaque.apply(w) + noise.sum()
        return torch.autograd.grad(loss, w), noise

    with SavedBytes() as meter:
        scenario(nullcontext())
    same(scenario, Tape(budget=meter.peak), replays=False)
