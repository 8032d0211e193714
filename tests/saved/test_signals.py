"""Real signals, at random moments of a step, leave the thread as it was and the tape usable.

RETAPE_LONG_TESTS=1 sends 2,000.
"""

import random
import signal
import sys
import threading
import time
import traceback
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import retape
from retape import Recompute, Rule, Tape
from retape._core.tags import active
from retape.saved.memory import peak
from retape.saved.plan.planner import Planner
from tests.saved.oracle import assert_identical, reseed
from tests.support import LONG

SIGNALS = 400 if LONG else 15


@retape.repeatable
class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.sin() + torch.rand_like(x))
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Boxed:
    lossless = True

    def pack(self, tensor, info):
        return [tensor.clone()]

    def unpack(self, box):
        return box[0].clone()


class Model(nn.Module):
    """It enters no context of torch's, since Ctrl-C can leave those open too."""

    def __init__(self):
        super().__init__()
        self.layers, self.hooks = nn.ModuleList(nn.Linear(16, 16) for _ in "12"), nullcontext()

    def forward(self, x):
        for layer in self.layers:
            x = Noisy.apply(F.dropout(layer(x).relu_(), 0.5) + x)
            with self.hooks:
                x = retape.tag(x.tanh(), "hidden")
        return x.sin().sum()


def thread_state():
    return {
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "saved-tensor hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "included keys": repr(torch._C._dispatch_tls_local_include_set()),
        "excluded keys": repr(torch._C._dispatch_tls_local_exclude_set()),
        "grad mode": (torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()),
        "autocast cache": torch.is_autocast_cache_enabled(),
        "listener": active.listener,
        "patch on Function": "apply" in vars(torch.autograd.function._SingleLevelFunction),
        "patch on the loss": torch._C._nn.cross_entropy_loss,
    }


def is_unlocked(tape):
    thread = threading.Thread(target=lambda: tape.held_bytes, daemon=True)
    thread.start()
    thread.join(10)
    return not thread.is_alive()


@pytest.fixture
def alarm(monkeypatch):
    if not hasattr(signal, "setitimer") or threading.current_thread() != threading.main_thread():
        pytest.skip("needs a timer, and the main thread")
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)  # Python drops one in a finalizer
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    signal.signal(signal.SIGALRM, before)


@pytest.mark.filterwarnings("ignore:The peak of")
@pytest.mark.parametrize("way", ["budget", "peak", "rules", "attached", "hooks"])
def test_interrupts_at_random_moments(way, alarm, device, monkeypatch):
    # With large tensors of earlier tests to move, a peak would go on watching after the block.
    monkeypatch.setattr(peak, "_needs_every_call", lambda found: found.device.type != "cpu")
    model, x, rng = Model().to(device), torch.randn(8, 16, device=device), random.Random(0)
    weights = list(model.parameters())

    def step(context, losses):
        reseed()
        with context:
            losses.append(model(x))
        return torch.autograd.grad(losses[0], weights, retain_graph=True)

    expected = step(nullcontext(), [])
    context = tape = {
        "peak": lambda: Tape(peak="1B", model=model),
        "rules": lambda: Tape(Rule(Boxed(), tag="hidden"), Rule(Recompute())),
    }.get(way, lambda: Tape(budget=2200))()  # with room for what a traceback keeps half recorded
    if way == "attached":
        context, _ = nullcontext(), tape.attach(model)
    elif way == "hooks":
        model.hooks = retape.saved_tensors_hooks(lambda tensor, info: tensor, lambda x: x)

    before, seconds, delivered = thread_state(), 1.0, 0
    for _ in range(2):
        step(context, [])
    while delivered < SIGNALS:
        losses, kept = [], None
        try:
            try:
                alarm(rng.uniform(1e-6, seconds))
                step(context, losses)
            finally:
                alarm(0)
        except KeyboardInterrupt as error:
            kept = error  # as a notebook does, along with every frame of its traceback
            delivered += 1
        where = "".join(traceback.format_tb(kept.__traceback__)[-3:]) if kept else ""
        assert thread_state() == before and is_unlocked(tape), where
        if losses:
            assert_identical(torch.autograd.grad(losses.pop(), weights), expected, where)
        start = time.perf_counter()
        found = step(context, [])
        seconds = min(2 * seconds, time.perf_counter() - start)
        assert_identical(found, expected, where)
        assert tape.report().replayed_ops and thread_state() == before, where
    del kept
    step(context, [])
    assert tape.held_bytes == 0


def test_an_interrupted_plan_does_not_use_up_the_budget(monkeypatch):
    tape, w, kept = Tape(budget=1024), torch.randn(64, requires_grad=True), []

    def forward():
        kept.append(w)
        with tape:
            for _ in range(12):
                kept[-1] = (kept[-1] + 1).sin()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Planner, "learn", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        forward()
    forward()
    assert tape.report().held_bytes > 512
