"""Reference counting alone frees everything, and a failure leaves nothing behind."""

import gc
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import retape
from retape import Keep, Offload, Recompute, Rule, Tape
from retape._core.tags import active
from retape._torch import modes
from retape.saved.memory import checksum
from retape.saved.plan.segments import Segments
from tests.saved.oracle import InReplays, assert_identical, evict_all, same

pytestmark = pytest.mark.usefixtures("no_gc")


class Clone:
    def pack(self, tensor, info):
        return tensor.clone()

    def unpack(self, packed):
        return packed


CONTEXTS = {
    "no rules": Tape,
    "keep": lambda: Tape(Rule(Keep())),
    "recompute": evict_all,
    "budget": lambda: Tape(budget=3000),
    "policy": lambda: Tape(Rule(Clone())),
    "hooks": lambda: retape.saved_tensors_hooks(lambda x, info: x, lambda x: x),
}


def census():
    return sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())


@pytest.fixture
def leftovers():
    """Return how many tensors have been made since, and are still alive."""
    gc.freeze()
    yield census
    gc.unfreeze()


def forward(w, storages):
    x = w
    for _ in range(4):
        x = F.dropout((x + torch.rand_like(w)).relu_().exp().sin(), 0.2).tanh()
        storages.append(weakref.ref(x.untyped_storage()))
    return x.sum()


@pytest.fixture
def w(device):
    w = torch.randn(256, device=device, requires_grad=True)
    for name in ("recompute", "hooks"):  # these fill the caches of constants
        with CONTEXTS[name]():
            loss = forward(w, [])
        torch.autograd.grad(loss, w)
    return w


def assert_nothing_is_active():
    assert modes.top_pack_hook() is None and active.listener is None
    assert torch._C._len_torch_dispatch_stack() == 0
    assert not torch._C._dispatch_tls_is_dispatch_key_included(modes.WATCH_KEY)
    assert torch.is_grad_enabled() and torch.get_default_dtype() is torch.float32


@pytest.mark.parametrize("end", ["dropped", "backward", "retained", "create_graph"])
@pytest.mark.parametrize("name", CONTEXTS)
def test_a_graph_takes_everything_with_it(name, end, w, leftovers):
    context, storages = CONTEXTS[name](), []
    with context:
        loss = forward(w, storages)
    if end != "dropped":
        torch.autograd.grad(loss, w, retain_graph=end != "backward", create_graph="create" in end)
    if end != "backward":
        del loss
    assert not any(reference() for reference in storages)
    assert leftovers() == (end == "backward")
    assert getattr(context, "held_bytes", 0) == 0
    assert not isinstance(context, Tape) or len(context._backend.store) == 0


def test_a_tape_and_its_model_are_freed(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU()).to(device)
    tape = Tape(budget=0, model=model)
    with tape:
        loss = model(torch.ones(4, device=device)).sum()
    references = [weakref.ref(item) for item in (tape, tape._backend, model, model[0].weight)]
    del tape
    loss.backward()
    del loss, model
    assert not any(reference() is not None for reference in references)


class Failing(Clone):
    lossless = True

    def __init__(self, where, error):
        self.where, self.error, self.calls = where, error, 0

    def maybe(self, where):
        self.calls += where == self.where
        if self.calls == 2:
            self.calls += 1
            raise self.error

    def pack(self, tensor, info):
        self.maybe("pack")
        return super().pack(tensor, info)

    def unpack(self, packed):
        self.maybe("unpack")
        return packed


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward", "where", "pack", "unpack", "replay"])
def test_an_exception_leaves_nothing_behind(where, error, w, leftovers, tmp_path, open_files):
    policy, storages = Failing(where, error), []
    tape = Tape(
        Rule(Offload("disk", directory=tmp_path), producer="aten.tanh"),
        Rule(policy, producer="aten.relu", where=lambda info: not policy.maybe("where")),
        Rule(Recompute()),
    )

    def step(context):
        torch.manual_seed(0)
        with context:
            loss = forward(w, storages)
            for _ in range(2 * (context is tape)):
                policy.maybe("forward")
        state = torch.get_rng_state()
        try:
            with InReplays(lambda func, out: policy.maybe("replay") or out):
                return torch.autograd.grad(loss, w)
        finally:
            assert torch.equal(torch.get_rng_state(), state)

    with pytest.raises(error):
        step(tape)
    # torch's engine keeps the nodes of a failed pass in its queue until it next runs.
    torch.autograd.grad(w.sum(), w)
    assert_nothing_is_active()
    assert tape.held_bytes == 0 and not any(reference() for reference in storages)
    assert not open_files()
    checksum.finish_all()  # on a device, the answers wait for the next optimizer step
    assert leftovers() == 0
    assert_identical(step(tape), step(nullcontext()))


@pytest.mark.parametrize("one_block", [False, True])
@pytest.mark.parametrize("name", ["recompute", "budget"])
def test_a_carried_state_does_not_chain_old_steps(name, one_block, w, leftovers):
    cell, tape, sizes = nn.Linear(16, 16).to(w.device), CONTEXTS[name](), []
    h = w.new_zeros(32, 16)
    with tape if one_block else nullcontext():
        for step in range(200):
            with nullcontext() if one_block else tape:
                h = (cell(h.detach()) + torch.randn_like(h)).sin()
            h.sum().backward()
            if step in (49, 199):
                sizes.append((leftovers(), tape.held_bytes, len(tape._backend.store)))
    assert all(late <= early + 8 for early, late in zip(*sizes, strict=True))
    assert tape.report().replayed_ops


def chain(length, device):
    def scenario(context):
        w = torch.randn(16, device=device, requires_grad=True)
        with context:
            x = w
            for _ in range(length):
                x = x.sin()
        return torch.autograd.grad(x.sum(), w)

    return scenario


@pytest.mark.parametrize("budget", [None, 500 * 64])
def test_a_chain_of_5000_steps_takes_linear_work(budget, device, monkeypatch):
    surveyed, survey = [], Segments.survey

    def counting(*args):
        found = survey(*args)
        surveyed.append(len(found.ops) + 1)
        return found

    monkeypatch.setattr(Segments, "survey", counting)
    tape = same(chain(5000, device), budget and Tape(budget=budget))
    assert tape.report().replayed_ops <= 2 * 5000
    assert sum(surveyed) <= 60 * 5000


def test_a_long_chain_is_dropped_without_recursion(device, leftovers):
    w, tape = torch.randn(4, device=device, requires_grad=True), evict_all()
    with tape:
        x = w.detach()
        for _ in range(10_000):
            x = x + 1
        loss = (w * x).sum()
    del x, loss
    assert leftovers() < 4


@pytest.mark.parametrize("saves", [1, 4, 9])
@pytest.mark.parametrize("evicted", [False, True])
def test_a_storage_goes_when_it_is_evicted_however_often_it_was_saved(saves, evicted, no_gc):
    def forward(w):
        x = w + 1
        return sum(x.sin().sum() for _ in range(saves)), weakref.ref(x.untyped_storage())

    w = torch.randn(256, requires_grad=True)
    with Tape(budget=0 if evicted else "1MiB") as tape:
        loss, storage = forward(w)
    assert (storage() is None) == evicted
    assert tape.held_bytes == (0 if evicted else w.nbytes)
    assert torch.equal(*(torch.autograd.grad(y, w)[0] for y in (loss, forward(w)[0])))
    assert storage() is None


def bytes_alive(storages):
    return sum(storage().nbytes() for storage in storages if storage() is not None)


def test_two_tapes_evict_an_input_that_both_saved():
    tapes = [Tape(budget=10_000, spill="disk") for _ in range(2)]
    w, losses, storages = nn.Parameter(torch.ones(1)), [], []
    for _ in range(10):
        x = torch.ones(1000)
        storages.append(weakref.ref(x.untyped_storage()))
        for tape in tapes:
            with tape:
                losses.append((x * w).sum())
    del x
    for tape in tapes:
        with tape:
            losses.append((w * 2).sum())
    assert bytes_alive(storages) <= 20_000
    sum(losses).backward()
    assert w.grad == 20_004


def test_a_saved_subclass_is_really_evicted():
    class Marked(torch.Tensor):
        pass

    w, storages = torch.ones(1000, requires_grad=True), []
    with Tape(budget=10_000, spill="disk"):
        x = w.as_subclass(Marked)
        for _ in range(10):
            x = x.square() * 1
            storages.append(weakref.ref(x.untyped_storage()))
        loss = x.sum()
        del x
    assert bytes_alive(storages) <= 10_000
    loss.backward()
    assert w.grad.eq(2**10).all()


def test_an_unpacked_tensor_outlasts_an_eviction_by_another_thread():
    tape, w, kept = Tape(budget=4096), torch.randn(256, requires_grad=True), []
    with tape:
        loss = (w * 2).sin().sum()

    def fill_the_budget():
        with tape:
            x = torch.randn(256, requires_grad=True)
            for _ in range(30):
                x = x.sin()
            kept.append(x.sum())

    def unpack_and_switch_threads(grad):
        saved = node._saved_self
        thread = threading.Thread(target=fill_the_budget)
        thread.start()
        thread.join()
        assert torch.equal(saved, 2 * w)

    node = loss.grad_fn.next_functions[0][0]
    node.register_prehook(unpack_and_switch_threads)
    loss.backward()
    assert kept and torch.equal(w.grad, 2 * (2 * w).cos())


@pytest.mark.parametrize("between", ["a view's new node", "a tangent's nodes"])
def test_a_result_that_outlives_the_block_does_not_hold_itself(between, w):
    with Tape(), forward_ad.dual_level():
        if between == "a view's new node":
            x = (base := w * 2)[:8]
            base.add_(1)
        else:
            x = forward_ad.make_dual(w * 2, w * 3)
        result = x.tanh()
    storage = weakref.ref(result.untyped_storage())
    del result
    assert storage() is None
