"""Rare programs that must give the same gradients as plain PyTorch, or an error that says why."""

import functools
import itertools
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.heap import heap_in_use
from retape import (
    Keep,
    Quantize,
    Recompute,
    RetapeError,
    RetapeWarning,
    Rule,
    Tape,
    saved_tensors_hooks,
)
from retape.saved import backends, store
from tests.saved.oracle import assert_identical, evict_all, same


def test_a_refilled_index_buffer_is_an_error_every_time():
    layer = nn.Linear(1024, 2)
    for seed in range(20):
        ids = np.random.default_rng(seed).integers(1024, size=512)
        with evict_all():
            loss = layer(F.one_hot(torch.from_numpy(ids), 1024).float()).sum()
        ids[:] = np.roll(ids, 1)
        with pytest.raises(RetapeError, match="checksum"):
            loss.backward()


@pytest.mark.parametrize("when", ["inside", "inside, then dropped", "after"])
@pytest.mark.parametrize("make", [Tape, evict_all])
def test_replacing_the_data_of_a_saved_tensor(make, when):
    w = torch.tensor([0.5, -2], requires_grad=True)
    with make():
        h = w * 1
        y = h.square()
        if when != "after":
            h.data = h.data.sign()
        if "dropped" in when:
            del h
        loss = y.sum()
    if when == "after":
        h.data = h.data.sign()
    assert torch.autograd.grad(loss, w)[0].tolist() == [2, -2]


@pytest.mark.parametrize("history", ["written first", "from outside", "from two blocks"])
def test_replacing_the_data_of_a_saved_tensor_and_dropping_it(history):
    w, tape = torch.tensor([0.5, -2], requires_grad=True), Tape()
    h = w * 1
    if history == "from two blocks":
        with tape:
            earlier = h.sin()
    with tape:
        h = w * 1 if history == "written first" else h
        loss = h.square().sum()
        if history == "written first":
            h.data.mul_(3)
        h.data = h.data.sign()
        del h
    assert torch.autograd.grad(loss, w)[0].tolist() == [2, -2]
    assert history != "from two blocks" or earlier.requires_grad


def test_replacing_the_data_of_a_tensor_that_a_function_saved():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    w = torch.tensor([0.5, -2], requires_grad=True)
    with Tape():
        y = Square.apply(h := w * 1)
        h.data = h.data.sign()
    assert torch.autograd.grad(y.sum(), w)[0].tolist() == [2, -2]


def test_replacing_the_data_of_a_tensor_that_hooks_saved_too():
    w = torch.tensor([0.5, -2], requires_grad=True)
    with Tape():
        loss = (h := w * 1).square().sum()
        with saved_tensors_hooks(lambda tensor, info: tensor, lambda tensor: tensor):
            other = h.sin()
        h.data = h.data.sign()
        del h
    assert torch.autograd.grad(loss, w)[0].tolist() == [2, -2] and other.requires_grad


@pytest.mark.parametrize("make", [Tape, evict_all])
def test_replacing_the_data_of_the_input_of_a_checkpoint(make):
    def scenario(context):
        w = torch.tensor([0.5, -2], requires_grad=True)
        with context:
            y = checkpoint(torch.square, h := w * 1, use_reentrant=False)
            h.data = h.data.sign()
        return torch.autograd.grad(y.sum(), w)

    same(scenario, make(), replays=False)


def test_a_write_to_an_input_that_was_read_only_without_gradients():
    def scenario(context):
        w, x = torch.randn(8, requires_grad=True), torch.randn(8)
        with context:
            with torch.no_grad():
                scale = (x * 2).cos()
            loss = (w * scale).sin().sum() + x.add_(w).sin().sum()
        return torch.autograd.grad(loss, w)

    same(scenario, replays=False)


def test_a_weight_that_is_a_plain_leaf_is_not_quantized():
    def scenario(context):
        w, x = torch.randn(64, 64, requires_grad=True), torch.randn(1, 64, requires_grad=True)
        with context:
            loss = (x @ w).sum()
        return torch.autograd.grad(loss, x)

    assert not same(scenario, Tape(Rule(Quantize(8))), replays=False).report().lossy


def test_an_unaligned_input_comes_back_as_unaligned():
    data, layer = np.random.default_rng(0).random((99, 129), np.float32), nn.Linear(129, 129)
    with Tape(budget=0, spill="disk"):
        y = layer(torch.from_numpy(data[33:66]))
        node, loss = y.grad_fn, y.sum()
        del y
    assert node._saved_mat1.data_ptr() % 64 == data[33:].ctypes.data % 64
    assert_identical(
        *(
            torch.autograd.grad(x, layer.weight)
            for x in (loss, layer(torch.from_numpy(data[33:66])).sum())
        )
    )


def test_batch_norm_in_evaluation_and_then_in_training_outside_the_block():
    def scenario(context):
        norm, x = nn.BatchNorm1d(8), torch.randn(16, 8, requires_grad=True)
        with context:
            loss = norm.eval()(x + 1).sin().sum()
        return torch.autograd.grad(loss + norm.train()(x * 2).sin().sum(), x)

    same(scenario)


def test_a_random_tensor_without_data():
    with evict_all():
        assert torch.randn(3, device="meta").is_meta


def test_draws_of_any_length_are_repeated_exactly():
    def scenario(context):
        w = torch.ones((), requires_grad=True)
        with context:
            counts = [3, 700, 0, 1, 623, 624, 5000, 17, 20_000] * 3
            draws = (torch.randn(n, dtype=torch.float64 if n % 2 else None) for n in counts)
            loss = sum((w * noise).sum() for noise in draws)
        return torch.autograd.grad(loss, w), torch.get_rng_state()

    assert same(scenario).report().held_bytes == 0


def test_a_float_that_arithmetic_made_is_rounded_down():
    assert Tape(budget=0.3 * 16 * 2**30).budget == int(0.3 * 16 * 2**30)
    with pytest.raises(RetapeError, match="peak="):
        Tape(budget="50%")


def test_an_input_counts_once_its_owner_lets_go():
    w, x = torch.ones(1, requires_grad=True), torch.ones(1000)
    with Tape(budget=100) as tape:
        loss = (w * x).sum()
    assert tape.held_bytes == 0
    del x
    assert tape.held_bytes == 4000
    with pytest.warns(RetapeWarning, match="holds 3.9 KiB, over its budget"):
        loss.backward()


def test_a_graph_that_backward_builds_after_the_block_is_a_warning():
    w = torch.ones(8, requires_grad=True)
    with Tape(budget=1000):
        loss = w.sin().sin().sum()
        torch.autograd.grad(loss, w, create_graph=True)
    with pytest.warns(RetapeWarning, match="create_graph=True.*outside the tape's limit"):
        torch.autograd.grad(loss, w, create_graph=True)


def test_a_weight_that_was_freed_before_a_rule_saw_it_is_a_warning():
    layer, x = nn.Linear(8, 8), torch.ones(2, 8, requires_grad=True)
    tape = Tape(Rule(Quantize(8), parameters=True))
    with pytest.warns(RetapeWarning, match="storage had been freed"), tape:
        loss = layer(x + 1).sum()
        layer.weight.untyped_storage().resize_(0)
    assert loss.requires_grad


def _product_under_other_hooks(w):
    with torch.autograd.graph.save_on_cpu():
        product = w.prod()
    return torch.autograd.grad(product, w)[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda w: torch.linalg.svdvals(w.detach()),
        lambda w: torch.linalg.eigvalsh(w.detach()),
        _product_under_other_hooks,
        lambda w: torch.autocast("cpu")(torch.pinverse)(w.detach()),
    ],
    ids=["svdvals", "eigvalsh", "prod", "pinverse"],
)
@pytest.mark.parametrize("engine", [True, False], ids=["engine", "fallback"])
def test_a_function_that_a_dispatch_mode_would_divert_keeps_its_bits(function, engine, request):
    if not engine:
        request.getfixturevalue("without_engine")
    w = torch.randn(6, 6, requires_grad=True)
    expected = function(w)
    for context in evict_all(), saved_tensors_hooks(lambda x, info: x, lambda x: x):
        with context:
            found = function(w)
        assert_identical(found, expected)


def test_a_thousand_random_draws_keep_little_beside_the_budget():
    w = torch.ones(64, requires_grad=True)

    def rollout(context, noise):
        with context:
            h = w
            for _ in range(1000):
                h = (h + noise(64)).tanh()
        return h

    def heap_taken(noise):
        before = heap_in_use()
        graph = rollout(Tape(budget="64KiB"), noise)
        return heap_in_use() - before + 0 * graph.numel()

    heap_taken(torch.ones)  # this fills the pools of small objects
    # Whole states of the generator would take 2.4 MiB.
    assert heap_taken(torch.randn) - heap_taken(torch.ones) < 2**19
    tape = Tape(budget="64KiB")
    same(lambda context: torch.autograd.grad(rollout(context, torch.randn).sum(), w), tape)
    assert tape.report().peak_bytes <= 2**16


def test_an_attached_cell_takes_the_same_work_for_each_call():
    def calls_made(steps):
        cell, inputs, calls = nn.RNNCell(4, 4), list(torch.randn(steps, 1, 4)), itertools.count()
        inputs = [x.clone() for x in inputs]
        with Tape(Rule(Keep()), budget="1MiB").attach(cell):
            h = None
            for x in inputs[:-10]:
                h = cell(x, h)
            sys.setprofile(lambda *_: next(calls))
            try:
                for x in inputs[-10:]:
                    h = cell(x, h)
            finally:
                sys.setprofile(None)
        return next(calls)

    assert calls_made(300) < 1.5 * calls_made(30)


def test_a_higher_order_operator_inside_a_block():
    def scenario(context):
        w = torch.randn(8, requires_grad=True)
        with context:
            loss = torch.cond(w.sum() > 0, torch.sin, torch.cos, (w + 1,)).sin().sin().sum()
        return torch.autograd.grad(loss, w)

    same(scenario)


def test_without_the_extension_there_is_one_warning(monkeypatch):
    monkeypatch.setenv("RETAPE_NO_EXTENSION", "1")
    monkeypatch.setattr(store, "load_engine", functools.cache(store.load_engine.__wrapped__))
    with pytest.warns(RetapeWarning, match="slower.*Unset it") as caught:
        Tape(Rule(Recompute()))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Tape()
    assert caught[0].filename == __file__ and not backends.has_engine()


def test_a_step_like_the_last_needs_no_planning(monkeypatch):
    from retape.saved.plan import Planner

    net, x = (
        nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16, 0) for _ in "123")),
        torch.ones(8, 4, 8),
    )
    tape, choices, choose = Tape(budget=12000), [], Planner.choose
    monkeypatch.setattr(Planner, "choose", lambda *args: choices.append(1) or choose(*args))
    counts = []
    for _ in range(3):
        with tape:
            loss = net(x).sum()
        loss.backward()
        counts.append(len(choices))
    assert 0 < counts[0] == counts[2] and tape.report().replayed_ops
