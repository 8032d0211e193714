"""Weights that change while steps that ran with them are still in a `Window`."""

import copy
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import retape
from retape.graph.weights import Weights
from tests.graph.helpers import (
    Net,
    assert_same,
    fused_adam,
    grads_of,
    randn,
    sgd,
    train_by_running_again,
    train_with_window,
    window_matches_oracle,
)

pytestmark = pytest.mark.usefixtures("mode")


def by_hand(write):
    def make_update(model):
        @torch.no_grad()
        def update():
            for p in model.parameters():
                write(p, 0.1 * p.grad)

        return update

    return make_update


UPDATES = {
    "sgd": sgd,
    "fused adam": fused_adam,
    "in place": by_hand(lambda p, change: p.sub_(change)),
    "through data": by_hand(lambda p, change: p.data.sub_(change)),
    "new storage": by_hand(lambda p, change: setattr(p, "data", p - change)),
}
updates = pytest.mark.parametrize("update", UPDATES.values(), ids=list(UPDATES))


def compiled(model):
    cell = torch.compile(model.cell.forward, backend="aot_eager")
    return lambda x, state: {"hc": tuple(cell(x, state["hc"])), "t": 0}


def checkpointed(reentrant):
    def make_step(model):
        def step(x, state):
            def cell(x, h, c):
                return model.cell(x, (h, c))

            x = x.clone().requires_grad_()
            return {"hc": checkpoint(cell, x, *state["hc"], use_reentrant=reentrant), "t": 0}

        return step

    return make_step


@updates
@pytest.mark.parametrize("step", [None, compiled])
def test_each_step_uses_the_weights_it_ran_with(update, step):
    window_matches_oracle(2, 5, update, step)


def test_a_compiled_optimizer_step():
    def update(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return torch.compile(lambda: optimizer.step(), backend="eager")

    window_matches_oracle(2, 5, update)


class Fused(nn.Module):
    """nn.GRU, whose state is a view here, with all weights in one buffer as on cuDNN."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 5).to(randn(1))
        flat = nn.utils.parameters_to_vector(self.parameters()).detach()
        nn.utils.vector_to_parameters(flat, self.parameters())

    def start(self):
        return randn(2, 5) * 0

    def forward(self, x, state):
        return self.gru(x.expand(2, -1, -1), state[None])[0][-1]

    def loss(self, state):
        return state.square().sum()


def test_weights_that_share_one_buffer():
    window_matches_oracle(2, 5, sgd, make_model=Fused)


@pytest.mark.parametrize(
    "use",
    [
        lambda w, h: h @ w.conj().t(),
        lambda w, h: h * w.conj().imag,
        lambda w, h: h @ w + h * w.detach(),
        lambda w, h: h * w[1].expand(3, 3),
    ],
)
@pytest.mark.parametrize("fused", [False, True])
def test_an_update_between_forward_and_backward(use, fused):
    real, h = randn(3, 3, 2, grad=True), torch.view_as_complex(randn(3, 3, 2)).requires_grad_()
    (expected,) = torch.autograd.grad(use(torch.view_as_complex(real), h).abs().sum(), h)
    real.grad = torch.ones_like(real)
    with retape.Window(2) as window:
        loss = window.push(use(torch.view_as_complex(real), h)).abs().sum()
        torch.optim.Adam([real], lr=1, fused=fused).step()
        window.backward(loss)
    assert_same([h.grad], [expected])


@updates
def test_losses_that_wait_through_several_updates(update):
    """No walk from the state or from an earlier loss finds the head's saved weight."""
    model, xs = Net(), randn(4, 2, 3)
    step, versions, losses, state = update(model), [], [], model.start()
    with retape.Window(4) as window:
        for x in xs:
            versions.append(copy.deepcopy(model))
            state = window.push(model(x, state))
            losses.append(model.loss(state))
            window.backward(state["hc"][1].sum() + model.head.weight.sum() + model.head.bias.sum())
            step()
            model.zero_grad()
        window.backward(sum(losses))

    state = model.start()
    for x, version in zip(xs, versions, strict=True):
        state = version(x, state)
        version.loss(state).backward(retain_graph=True)
    assert_same(grads_of(model), map(sum, zip(*map(grads_of, versions), strict=True)))


def test_second_derivatives_through_old_weights():
    w, h = randn(3, grad=True), randn(3, grad=True)

    def penalty(out):
        (grad,) = torch.autograd.grad(out.sum(), h, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), (w, h))

    expected = penalty((h * w).tanh())
    with retape.Window(2) as window:
        out = window.push((h * w).tanh())
        window.backward(out.sum())
        torch.optim.SGD([w], lr=1).step()
    assert_same(penalty(out), expected)


def test_a_weight_that_is_only_ever_saved_detached():
    w, h = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    w.grad = torch.ones(3)
    with retape.Window(2) as window:
        out = window.push(h * w.detach())
        torch.optim.Adam([w], lr=1, fused=True).step()
        window.backward(out.sum())
    assert h.grad.tolist() == [1, 1, 1]


def test_an_update_through_a_written_view():
    w, h = torch.ones(3, requires_grad=True), torch.ones(2, 3, requires_grad=True)
    with retape.Window(2) as window:
        out = h * 1
        out[0].mul_(w)
        loss = window.push(out).sum()
        window.backward(loss)
        torch.optim.SGD([w], lr=5).step()
        window.backward(loss)
    assert (h.grad == 2).all()


def test_a_weight_that_is_never_saved_is_never_copied(monkeypatch):
    table, h, copied = nn.Embedding(9, 3), torch.zeros(3), []
    monkeypatch.setattr(Weights, "copy", copied.append)
    with retape.Window(3) as window:
        for token in torch.arange(5):
            h = window.push((h + table(token)).tanh())
            window.backward(h.sum())
            sgd(table)()
    assert copied == []


def test_a_plain_backward_never_sees_a_fused_update():
    w, h = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    w.grad = torch.ones(3)
    with retape.Window(2):
        loss = (h * w).sum()
        torch.optim.Adam([w], lr=1, fused=True).step()
        try:
            loss.backward()
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:
            assert h.grad.tolist() == [1, 1, 1]


def test_a_sparse_weight():
    w, h = torch.eye(3).to_sparse().requires_grad_(), torch.ones(3, 1, requires_grad=True)
    with retape.Window(2) as window:
        loss = window.push(torch.sparse.mm(w, h)).sum()
        window.backward(loss)
        with torch.no_grad():
            w.mul_(5)
        window.backward(loss)
    assert h.grad.tolist() == [[2], [2], [2]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_steps(reentrant):
    window_matches_oracle(2, 5, None, checkpointed(reentrant))
    window_matches_oracle(3, 3, sgd, checkpointed(reentrant))


@pytest.mark.parametrize("reentrant", [False, True])
@updates
def test_checkpointed_steps_survive_updates(reentrant, update):
    window_matches_oracle(2, 5, update, checkpointed(reentrant))


def test_checkpointed_weights_that_share_one_buffer():
    def make_step(model):
        return lambda x, h: checkpoint(model, x, h, use_reentrant=False)

    window_matches_oracle(2, 5, sgd, make_step, Fused)


class KeepsOnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, w):
        ctx.kept = {"w": w.detach()}
        return h * w

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.kept["w"], None


def written_view(h, w):
    out = h.clone()
    out[:].mul_(w)
    return out


def through_an_outer_view(h, w):
    view = w.view(3)
    return checkpoint(lambda h: h * view, h, use_reentrant=False)


HIDDEN = {
    "checkpoint": lambda h, w: checkpoint(lambda h: h * w, h, use_reentrant=False),
    "reentrant": lambda h, w: checkpoint(lambda h: h * w, h, use_reentrant=True),
    "never saved": lambda h, w: checkpoint(lambda h: h * (w + 0), h, use_reentrant=True),
    "argument": lambda h, w: checkpoint(torch.mul, h, w, use_reentrant=False),
    "written view": lambda h, w: checkpoint(written_view, h, w, use_reentrant=False),
    "outer view": through_an_outer_view,
    "attribute": KeepsOnContext.apply,
    "foreach": lambda h, w: torch._foreach_mul([h], [w])[0],
}


@pytest.mark.parametrize("multiply", HIDDEN.values(), ids=list(HIDDEN))
def test_hidden_weights_are_put_back_for_each_step(multiply):
    w, start = torch.full((3,), 2.0, requires_grad=True), torch.ones(3, requires_grad=True)
    h, found = start, []
    with retape.Window(3) as window:
        for _ in range(3):
            h = window.push(multiply(h, w))
            before = w.tolist(), w._version, w.data_ptr()
            window.backward(h.sum())
            assert (w.tolist(), w._version, w.data_ptr()) == before
            with torch.no_grad():
                w += 1
            found.append(start.grad[0].item())
            start.grad = None
    assert found == [2, 2 * 3, 2 * 3 * 4]


def test_checkpointed_losses_that_wait_through_updates():
    w, h = torch.tensor(2.0, requires_grad=True), torch.tensor(1.0, requires_grad=True)
    losses, optimizer = [], torch.optim.SGD([w], lr=1)
    with retape.Window(3) as window:
        for _ in range(3):
            state = window.push(HIDDEN["checkpoint"](h, w))
            losses.append(HIDDEN["checkpoint"](state, w))
            w.grad = -torch.ones(())
            optimizer.step()
        window.backward(sum(losses))
    assert h.grad == 2**2 + 3**2 + 4**2


def test_a_checkpoint_does_not_reuse_the_autocast_of_new_weights():
    w, h = torch.full((1, 1), 2.0, requires_grad=True), torch.ones(1, 1, requires_grad=True)
    state, linear = h, partial(nn.functional.linear, weight=w)
    with retape.Window(2) as window:
        for _ in range(2):
            h.grad = None
            with torch.autocast("cpu", torch.bfloat16):
                state = window.push(checkpoint(linear, state, use_reentrant=False))
                window.backward(state.sum())
            with torch.no_grad():
                w += 1
    assert h.grad == 2 * 3


def after_an_update(window):
    """Return a weight that is now 3, and a checkpointed loss from when it was 2."""
    w, h = torch.tensor(2.0, requires_grad=True), torch.tensor(1.0, requires_grad=True)
    loss = window.push(HIDDEN["checkpoint"](h, w))
    window.backward(loss)
    with torch.no_grad():
        w += 1
    return w, h, loss


def test_a_failed_backward_leaves_the_present_weights():
    with retape.Window(2) as window:
        w, h, loss = after_an_update(window)
        h.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            window.backward(loss)
    assert w == 3


def test_a_plain_backward_cannot_put_weights_back():
    with retape.Window(2) as window:
        _, _, loss = after_an_update(window)
        with pytest.raises(retape.RetapeError, match=r"Use window\.backward"):
            loss.backward()


def test_a_hook_that_writes_to_an_old_weight():
    with retape.Window(2) as window:
        w, _, loss = after_an_update(window)
        w.register_post_accumulate_grad_hook(lambda w: setattr(w, "data", w.data - w.grad))
        with pytest.raises(retape.RetapeError, match="A hook changed a weight"):
            window.backward(loss)


def test_a_write_between_checkpointed_steps():
    w, h = randn(3, grad=True), randn(3, grad=True)
    with retape.Window(3) as window:
        h = window.push(HIDDEN["checkpoint"](h, w))
        with torch.no_grad():
            w += 1
        h = window.push(HIDDEN["checkpoint"](h, w))
        with pytest.raises(retape.RetapeError, match="were not kept"):
            window.backward(h.sum())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_frozen_weight_that_changes_under_a_checkpoint(reentrant):
    target, h = nn.Linear(3, 3).requires_grad_(False), torch.ones(3, requires_grad=True)
    with retape.Window(2) as window:
        h = window.push(checkpoint(target, h, use_reentrant=reentrant))
        window.backward(h.sum())
        target.weight.mul_(0.9)
        h = window.push(checkpoint(target, h, use_reentrant=reentrant))
        with pytest.raises(retape.RetapeError, match=r"Linear\.weight has changed"):
            window.backward(h.sum())


class Normed(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3).to(randn(1))

    def forward(self, x, state):
        return super().forward(self.norm(x), state)


def test_running_statistics_may_change_under_a_checkpoint():
    def make_step(model):
        return lambda x, state: checkpoint(model, x, state, use_reentrant=False)

    window_matches_oracle(2, 5, sgd, make_step, Normed)


def test_compiled_autograd_cannot_put_weights_back():
    with retape.Window(2) as window:
        _, _, loss = after_an_update(window)
        compiling = torch._dynamo.compiled_autograd._enable(lambda graph: graph)
        with compiling, pytest.raises(retape.RetapeError, match="Compiled autograd"):
            window.backward(loss)


def test_weights_that_cannot_be_put_back():
    w, h = (TwoTensor(torch.ones(3), torch.ones(3)).requires_grad_() for _ in range(2))
    with retape.Window(2) as window:
        loss = window.push(HIDDEN["checkpoint"](h, w)).sum()
        window.backward(loss)
        with torch.no_grad():
            w.mul_(5)
        with pytest.raises(retape.RetapeError, match="tensor subclass"):
            window.backward(loss)


def test_old_weights_are_freed_with_their_steps(mode, monkeypatch, no_gc):
    copies, copy = weakref.WeakSet(), Weights.copy

    def counted(self, tensor):
        copies.add((memory := copy(self, tensor)).untyped_storage())
        return memory

    monkeypatch.setattr(Weights, "copy", counted)
    w, h = randn(3, grad=True), randn(3)
    optimizer = torch.optim.SGD([w], lr=0.1)
    with retape.Window(3) as window:
        for _ in range(20):
            h = window.push(checkpoint(lambda h: (h * w).cos(), h, use_reentrant=False))
            window.backward(h.sum())
            optimizer.step()
        assert 3 <= len(copies) <= (20 if mode == "masking" else 5)


@pytest.mark.parametrize("step", [None, checkpointed(False)])
def test_an_optimizer_step_from_a_hook_during_backward(step):
    def update(model):
        for p in model.parameters():
            step = torch.optim.Adam([p], lr=0.1, fused=True).step
            p.register_post_accumulate_grad_hook(lambda _, step=step: step())

    model, xs = Net(), randn(8, 2, 3)
    twin = copy.deepcopy(model)
    update(model)
    train_with_window(model, xs, 2, 5, step=step and step(model))
    train_by_running_again(twin, xs, 2, 5, fused_adam(twin))
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))


def test_a_weight_whose_storage_is_released_between_uses():
    w, h = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)

    def refill(_):
        w.untyped_storage().resize_(12)
        w.data.fill_(1)

    with retape.Window(2) as window:
        out = window.push(h * w)
        w.untyped_storage().resize_(0)
        out.register_hook(refill)
        window.backward(out.sum())
    assert h.grad.tolist() == [1, 1, 1]


def test_weights_of_a_wrapper_subclass():
    w, h = (TwoTensor(torch.ones(3), torch.ones(3)).requires_grad_() for _ in range(2))
    with retape.Window(2) as window:
        loss = window.push(h * w).sum()
        window.backward(loss)
        with torch.no_grad():
            w.mul_(5)
        window.backward(loss)
    assert h.grad.a.tolist() == [2, 2, 2]
