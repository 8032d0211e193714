"""Changes that reach a stream from the side: other threads, updates outside it, and settings."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

import retape
from retape.graph.weights import Weights
from tests.graph.helpers import sgd, window_matches_oracle

pytestmark = pytest.mark.usefixtures("mode")
recomputed = partial(checkpoint, use_reentrant=False)


def leaves(*values):
    return [torch.tensor(float(value), requires_grad=True) for value in values]


def add_one(*weights):
    """Take a step with a fused optimizer, which raises no version."""
    for weight in weights:
        weight.grad = -torch.ones_like(weight)
    torch.optim.SGD(weights, lr=1, fused=True).step()


def elsewhere(fn, *args):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fn, *args).result()


def test_opening_and_closing_while_another_thread_runs_its_optimizer_hooks():
    def open_and_close():
        with retape.Window(2):
            pass

    retape.Window(2)
    (w,) = leaves(2)
    first = register_optimizer_step_pre_hook(lambda *_: elsewhere(open_and_close))
    with first, register_optimizer_step_pre_hook(lambda *_: None):
        add_one(w)
    assert w == 3


def test_another_threads_update_in_backward_leaves_old_weights_in_place():
    def train_another_model():
        (other,) = leaves(1)
        other.register_post_accumulate_grad_hook(add_one)
        (other * 2).backward()

    def multiply(h):
        if interrupt.is_set():
            elsewhere(train_another_model)
        return h * w

    (w, h), interrupt = leaves(2, 1), threading.Event()
    with retape.Window(2) as window:
        loss = window.push(recomputed(multiply, h))
        add_one(w)
        interrupt.set()
        window.backward(loss)
    assert h.grad == 2


def right_or_refused(window, loss, h, expected):
    h.grad = None
    try:
        window.backward(loss)
    except RuntimeError as error:
        assert "modified by an inplace" in str(error) or "were not kept" in str(error)
    else:
        assert h.grad == expected


def test_a_fused_update_from_another_thread():
    w, h = leaves(2, 1)
    with retape.Window(2) as window:
        loss = window.push(h * w)
        elsewhere(add_one, w)
        right_or_refused(window, loss, h, 2)


@pytest.mark.parametrize("where", ["detached", "after the block", "checkpointed after the block"])
def test_a_fused_update_outside_the_block(where):
    (w, h), window = leaves(2, 1), retape.Window(2)
    with window:
        loss = window.push(h * w.detach() if where == "detached" else h * 1)
    if where != "detached":
        loss = loss * w if where == "after the block" else recomputed(lambda x: x * w, loss)
    add_one(w)
    with window:
        right_or_refused(window, loss, h, 2)


def test_a_checkpointed_weight_that_is_in_no_graph_and_is_updated_between_iterations():
    w, x = torch.tensor(2.0, requires_grad=True), torch.ones(3, requires_grad=True)

    def step(x, h):
        return h, recomputed(lambda x: x * w.detach(), x)

    for _ in retape.ContinuousBatch(step, [x, torch.ones(1)], (), rows=2, merge=1):
        add_one(w)
    assert x.grad.tolist() == [2, 3, 3]


def test_a_checkpointed_module_under_no_grad_that_is_updated_by_hand():
    critic, (h,) = nn.Linear(1, 1, bias=False), leaves(1)
    nn.init.constant_(critic.weight, 2)
    value = torch.no_grad()(lambda: critic(torch.ones(1))[0])
    with retape.Window(2) as window:
        loss = window.push(recomputed(lambda h: h * value(), h))
        window.backward(loss)
        critic.weight.data += 1
        window.backward(loss)
    assert h.grad == 2 + 2


def test_a_window_that_is_merely_alive_does_not_grow(monkeypatch, no_gc):
    (w, h), copies, copy = leaves(2, 1), weakref.WeakSet(), Weights.copy

    def counted(self, tensor):
        copies.add((memory := copy(self, tensor)).untyped_storage())
        return memory

    with retape.Window(2) as window:
        window.push(recomputed(lambda h: h * w, h))
    monkeypatch.setattr(Weights, "copy", counted)
    for _ in range(10):
        loss = w * w
        loss.backward(retain_graph=True)
        add_one(w)
    assert len(copies) == 0


def test_autocast_around_the_whole_loop_sees_each_update():
    w, found = torch.full((1, 1), 2.0, requires_grad=True), []

    def step(x, h):
        return h, nn.functional.linear(x, w)[:, 0]

    with torch.autocast("cpu", torch.bfloat16):
        for finished in retape.ContinuousBatch(step, torch.ones(3, 1, 1), (), rows=1, merge=1):
            found.append(finished.losses.item())
            add_one(w)
    assert found == [2, 3, 4]


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate, self.mask, self.calls = 2.0, torch.ones(()), 0
        self.register_buffer("gain", torch.ones(()))

    def forward(self, h):
        self.calls, self.latest = self.calls + 1, h.detach()
        return (h * self.rate * self.mask * self.gain * (1 + self.training)).sin()


class Owner(Scale):
    """Backward runs its method again, and sees no call of the module."""

    wrap = staticmethod(lambda fn, h: fn(h))

    def forward(self, h):
        return self.wrap(super().forward, h)


def anew(name, make):
    return lambda module: setattr(module, name, make(module))


CHANGES = {
    "number": anew("rate", lambda module: module.rate + 0.5),
    "mode": anew("training", lambda module: not module.training),
    "tensor": anew("mask", lambda _: torch.rand(())),
    "buffer": anew("gain", lambda _: torch.rand(())),
    "write": lambda module: module.gain.uniform_(),
    "data": lambda module: module.gain.data.uniform_(),
}


@pytest.mark.parametrize("way", ["module", "reentrant", "method"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_checkpointed_step_keeps_the_settings_that_it_ran_with(change, way):
    def run(wrap):
        torch.manual_seed(0)
        module, (w, h), found = Owner() if way == "method" else Scale(), leaves(1, 1), []
        with retape.Window(4) as window:
            for t in range(1, 9):
                CHANGES[change](module)
                module.wrap = wrap
                h = window.push(module(h * w) if way == "method" else wrap(module, h * w))
                if t % 2 == 0:
                    window.backward(h)
                    found += [w.grad.item(), module.rate, module.gain.item(), module.calls]
        return found

    def plainly(fn, h):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            return fn(h)

    assert run(partial(checkpoint, use_reentrant=way == "reentrant")) == pytest.approx(run(plainly))


def test_a_setting_that_differs_between_two_calls_in_one_step():
    module, (h,) = nn.Hardtanh(), leaves(1)
    with retape.Window(3) as window, pytest.raises(retape.RetapeError, match=r"Hardtanh\.max_val"):
        for limit in (2.0, 3.0):
            module.max_val = limit
            h = recomputed(module, h)
        window.backward(window.push(h))


@pytest.mark.parametrize("through_data", [False, True])
def test_a_frozen_weight_that_changes_before_the_first_pass(through_data):
    layer, h = nn.Linear(3, 3).requires_grad_(False), torch.ones(3, requires_grad=True)
    with retape.Window(3) as window:
        h = window.push(recomputed(layer, h))
        (layer.weight.data if through_data else layer.weight).mul_(2)
        with pytest.raises(retape.RetapeError, match=r"Linear\.weight has changed"):
            window.backward(window.push(recomputed(layer, h)).sum())


def test_an_attribute_with_a_history_that_has_been_replaced():
    def run(reentrant):
        module, (w, h) = Scale(), leaves(0.5, 1)
        with retape.Window(3) as window:
            for factor in (1, 2):
                module.mask = w * factor
                h = window.push(checkpoint(module, h, use_reentrant=reentrant))
            window.backward(h)
        return w.grad

    (w,) = leaves(0.5)
    assert run(False) == pytest.approx(*torch.autograd.grad((8 * w * (4 * w).sin()).sin(), w))
    with pytest.raises(retape.RetapeError, match=r"Scale\.mask, which has since been replaced"):
        run(True)


@pytest.mark.parametrize("step", [torch.mul, partial(recomputed, torch.mul)], ids=["plain", "ckpt"])
def test_an_update_through_data_between_two_backward_passes(step):
    w, h = leaves(2, 1)
    with retape.Window(3) as window:
        window.backward(h := window.push(step(h, w)))
        h = window.push(step(h, w))
        w.data += 1
        h = window.push(step(h, w))
        with pytest.raises(retape.RetapeError, match=r"through `\.data`"):
            window.backward(h)
        start, w.grad = h.detach(), None
        for _ in range(3):  # Those steps leave the window.
            h = window.push(step(h, w))
        window.backward(h)
    assert w.grad == 3 * 3**2 * start


CALLS = {
    "plain": lambda cell, h: cell(h),
    "checkpoint": recomputed,
    "reentrant": partial(checkpoint, use_reentrant=True),
    "compiled": lambda cell, h: torch.compile(cell, backend="eager")(h),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
@pytest.mark.parametrize("earlier_steps", [0, 1])
@pytest.mark.parametrize("through_data", [True, False])
@pytest.mark.parametrize("is_pushed", [True, False])
def test_an_update_between_a_step_and_its_push(call, earlier_steps, through_data, is_pushed):
    cell, h = nn.Linear(3, 3), torch.ones(3, requires_grad=True)
    with retape.Window(3) as window:
        for _ in range(earlier_steps):
            h = window.push(call(cell, h))
            window.backward(h.sum())
        h = call(cell, h)
        with torch.no_grad():
            (cell.weight.data if through_data else cell.weight).mul_(2)
        h = window.push(h) if is_pushed else h
        message = r"through `\.data`" if through_data else "were not kept|modified by an inplace"
        with pytest.raises(RuntimeError, match=message):
            window.backward(h.sum())


def test_a_module_may_write_to_its_weight_before_it_uses_it():
    class Clamped(nn.Linear):
        def forward(self, h):
            self.weight.data.clamp_(max=2)
            return super().forward(h)

    cell, start = Clamped(1, 1, bias=False), torch.ones(1, requires_grad=True)
    h = start
    with retape.Window(3) as window:
        for _ in range(3):
            cell.weight.data.fill_(5)
            h, start.grad = window.push(cell(h)), None
            window.backward(h.sum())
    assert start.grad == 2**3


def test_a_failed_call_leaves_no_hook_on_its_module():
    cell = nn.Linear(3, 3)
    with retape.Window(2), pytest.raises(RuntimeError, match="shapes"):
        cell(torch.ones(2, 4))
    assert not cell._forward_hooks


def under_own_hooks(module, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda packed: packed):
        return module(x)


def in_own_tape(module, x):
    with retape.Tape():
        return module(x)


@pytest.mark.parametrize("call", [recomputed, under_own_hooks, in_own_tape])
def test_a_hidden_loss_that_waits_through_an_update_by_data(call):
    head, (h,) = nn.Linear(1, 1, bias=False), leaves(1)
    nn.init.constant_(head.weight, 2)
    with retape.Window(3) as window:
        state = window.push(h + 0)
        waiting = call(head, state[None])
        window.backward(state)
        head.weight.data += 1
        h.grad = None
        window.backward(waiting.sum())
    assert h.grad == 2


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_compiled_module_under_a_checkpoint():
    def make_step(model):
        cell = torch.compile(model.cell, backend="aot_eager")
        return lambda x, state: {"hc": tuple(recomputed(cell, x, state["hc"])), "t": 0}

    window_matches_oracle(2, 5, sgd, make_step)


class SquareInPlace(torch.autograd.Function):
    """Like a fused kernel, it makes its result in the memory of what it saved."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(2 * x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].data.mul_(grad).clone()


def test_a_function_that_overwrites_what_it_saved(mode):
    def run(steps, square):
        start = torch.full((2,), 1.5, requires_grad=True)
        h = start
        with retape.Window(steps) as window:
            for _ in range(2):
                h = window.push(square(h))
                window.backward(3 * h.sum())
        return start.grad.tolist()

    assert run(1, SquareInPlace.apply) == run(1, torch.square)
    assert run(2, partial(recomputed, SquareInPlace.apply)) == run(2, torch.square)
    if mode != "under hooks":  # Where the tensor is the outer hooks' to keep.
        with pytest.raises(retape.RetapeError, match="SquareInPlaceBackward again"):
            run(2, SquareInPlace.apply)
