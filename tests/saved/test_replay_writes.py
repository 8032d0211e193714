"""Writes between the forward pass and a replay: the same gradients, or an error that says why."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from retape import Offload, Recompute, RetapeError, Rule, Tape, Undo, tag
from tests.saved.oracle import assert_identical, evict_all, same


@pytest.fixture(params=["everything", "budget"])
def tape(request):
    """The budget has room for a few copies of small inputs, and for little else."""
    return evict_all() if request.param == "everything" else Tape(budget=1500)


@pytest.fixture
def make(device):
    return lambda: (
        nn.Parameter(torch.randn(64, 8, device=device)),
        torch.randn(8, device=device),
    )


def test_a_write_to_a_saved_tensor_is_an_error(tape, make):
    w, _ = make()
    with tape:
        x = w + 1
        y = x * x
        x.add_(1)
    with pytest.raises(RetapeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_foreach_write_to_a_saved_tensor_is_an_error(tape, make):
    w, b = make()
    with tape:
        y = (w * b).sum()
        torch._foreach_add_([b], 1.0)
    with pytest.raises(RetapeError, match="modified by an inplace operation"):
        y.backward()


def test_undo_does_not_excuse_a_write_from_before_the_tag(make):
    w, _ = make()
    with Tape(Rule(Undo(), tag="state")):
        x = w + 1
        early = x.sin().sum()
        late = tag(x.add_(1), "state").sin().sum()
        x.add_(1)
    assert_identical(torch.autograd.grad(late, w, retain_graph=True), (w + 1 + 1).cos().detach())
    with pytest.raises(RetapeError, match="modified by an inplace operation"):
        early.backward()


WRITES = {
    "add_": lambda b: b.add_(1),
    "slice": lambda b: b[2:4].zero_(),
    "data": lambda b: b.data.mul_(2),
    "foreach": lambda b: torch._foreach_add_([b], 1.0),
    "out=": lambda b: torch.mul(torch.ones_like(b), 3, out=b),
    "ema": lambda b: b.lerp_(torch.ones_like(b), 0.1),
    "resize_": lambda b: b.resize_(64).fill_(1),
    "set_": lambda b: b.set_(torch.ones_like(b)),
    "unsqueeze_": lambda b: b.unsqueeze_(0).add_(1),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_replay_input_inside_the_block(tape, make, write):
    def scenario(context):
        w, b = make()
        with context:
            loss = (w + b).sin().sum()
            WRITES[write](b)
            loss = loss + (w + b.flatten()[:8]).cos().sum()
        return torch.autograd.grad(loss, w), b

    same(scenario, tape)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda b: b.add_(1), "modified in place"),
        (lambda b: b.data.add_(1), "through .data, NumPy"),
        (lambda b: b.numpy().fill(0) if b.is_cpu else b.data.zero_(), "through .data, NumPy"),
        (lambda b: b.untyped_storage().resize_(0), "freed or resized"),
    ],
    ids=["in place", "data", "numpy", "freed"],
)
def test_a_write_to_a_replay_input_after_the_block_is_an_error(tape, make, write, cause):
    w, b = make()
    with tape:
        loss = (w + b).sin().sum()
    write(b)
    with pytest.raises(RetapeError, match=cause) as caught:
        loss.backward()
    assert "aten.add" in str(caught.value)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("kind", ["foreach", "fused", "plain"])
def test_an_optimizer_step_before_backward(tape, make, kind, inside):
    def scenario(context):
        w, b = make()
        b = nn.Parameter(b)
        b.grad = torch.ones_like(b)
        optimizer = torch.optim.Adam([b], lr=1.0, **({} if kind == "plain" else {kind: True}))
        with context:
            loss = (w + b).sin().sum()
            if inside:
                optimizer.step()
        if not inside:
            optimizer.step()
        return torch.autograd.grad(loss, [w, b]), b

    same(scenario, tape)


def test_a_write_to_a_replay_input_that_is_already_packed(make, tmp_path):
    def scenario(context):
        w, _ = make()
        with context:
            x = w * 2
            first, second = x.sin().sum(), (x + 1).sin().sum()
            early = torch.autograd.grad(first, w, retain_graph=True)
            x.add_(1)
        return early, torch.autograd.grad(second, w)

    offload = Rule(Offload("disk", directory=tmp_path), producer="aten.mul")
    same(scenario, Tape(offload, Rule(Recompute())))


def _twice(net, x):
    return net(x).sin() + net(x * 2)


def _eval_then_train(net, x):
    return net.eval()(x + 1).sin() + net.train()(x * 2)


STATEFUL = {
    "batch norm": (lambda: nn.BatchNorm1d(8), _twice),
    "no statistics": (lambda: nn.BatchNorm1d(8, track_running_stats=False), _twice),
    "eval then train": (lambda: nn.BatchNorm1d(8), _eval_then_train),
    "instance norm": (
        lambda: nn.InstanceNorm1d(8, affine=True, track_running_stats=True),
        lambda net, x: _twice(net, x.view(2, 8, -1)),
    ),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), _twice),
    "old spectral norm": (lambda: nn.utils.spectral_norm(nn.Linear(8, 8)), _twice),
    "max_norm": (
        lambda: nn.Embedding(2, 8, max_norm=0.5),
        lambda net, x: (net.weight + 1).sin().sum() * net((x[:, 0] > 0).long()) * x,
    ),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_modules_that_update_their_state(tape, name, device):
    def scenario(context):
        build, forward = STATEFUL[name]
        net, x = build().to(device), torch.randn(64, 8, device=device, requires_grad=True)
        with context:
            loss = forward(net, x).sin().sum()
        return torch.autograd.grad(loss, [x, *net.parameters()]), dict(net.state_dict())

    same(scenario, tape)


def test_a_reused_out_buffer(tape, make):
    def scenario(context):
        (w, b), loss = make(), 0
        buffer = b.new_empty(0)
        with context:
            for step in range(3):
                torch.mul(b, step, out=buffer)
                loss = loss + (w + buffer).sin().sum()
        return torch.autograd.grad(loss, w)

    same(scenario, tape)


@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_fills_its_noise_after_saving_it(make, inplace):
    def scenario(context):
        w, b = make()
        with context:
            loss = (F.rrelu(w + b, training=True, inplace=inplace) + 1).sin().sum()
        return torch.autograd.grad(loss, w)

    same(scenario)


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like, torch.clone])
@pytest.mark.parametrize("route", ["numpy", "pointer"])
def test_a_function_that_fills_its_output_unseen(allocate, route):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out, result = allocate(x), x * 2
            if route == "numpy":
                out.numpy()[:] = result.numpy()
            else:
                ctypes.memmove(out.data_ptr(), result.data_ptr(), result.nbytes)
            return out

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    def scenario(context):
        w = torch.randn(64, requires_grad=True)
        with context:
            loss = Kernel.apply(w + 1).sin().sin().sum()
        return torch.autograd.grad(loss, w)

    same(scenario)


@pytest.mark.parametrize("saved_first", [False, True])
def test_a_tensor_filled_through_numpy_in_the_forward_code(saved_first):
    def scenario(context):
        w = torch.randn(64, requires_grad=True)
        with context:
            scale = torch.zeros(64)
            early = (w * scale).sum() if saved_first else (w * scale.numpy().size).sum()
            scale.numpy()[:] = 3
            loss = early + (w + 1).sin().sum() + (0 if saved_first else (w * scale).sum())
            del scale
        return torch.autograd.grad(loss, w)

    same(scenario)


def test_a_failed_replay_can_be_tried_again(tape, make):
    w, b = make()
    expected = torch.autograd.grad((w + b).sin().sum(), w)
    with tape:
        loss = (w + b).sin().sum()
    original = b.clone()
    b.data.add_(1)
    with pytest.raises(RetapeError):
        torch.autograd.grad(loss, w, retain_graph=True)
    b.data.copy_(original)
    assert_identical(torch.autograd.grad(loss, w), expected)
