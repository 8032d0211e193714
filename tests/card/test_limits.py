"""A peak on a card holds, and is judged by the allocator's own figures."""

import warnings

import pytest
import torch
from torch import nn

from retape import RetapeWarning, Tape
from tests import card
from tests.card import MiB
from tests.card.workloads import Workload, batch, blocks, llama, mlp, run_apart
from tests.saved.oracle import assert_identical

workspaces = []
"""Sizes, of which each call of `tuned` takes one while they last."""


@torch.library.custom_op("card_tests::tuned", mutates_args=())
def tuned(x: torch.Tensor) -> torch.Tensor:
    if workspaces:
        torch.empty(workspaces.pop(), dtype=torch.uint8, device=x.device)
    return x * 2


tuned.register_autograd(lambda ctx, grad: grad * 2)
tuned.register_fake(torch.empty_like)


def with_tuned_kernels():
    model, x = blocks(), batch()

    def loss():
        h = x
        for block in model:
            h = tuned(block(h))
        return h.square().mean()

    workspaces.clear()
    return Workload(model, loss)


@pytest.mark.parametrize("make", [mlp, llama])
def test_a_peak_holds_with_the_same_bits(make):
    workload = make()
    expected, limit = workload.step(), workload.limit(0.5)
    tape = Tape(peak=limit, model=workload.model)
    for _ in range(3):
        assert workload.peak(tape) <= limit
        assert_identical(workload.state(), expected)


@pytest.mark.parametrize("make", [mlp, lambda: llama(vocabulary=8192)], ids=["mlp", "llama"])
def test_an_earlier_higher_peak_changes_nothing(make, device):
    workload = make()
    limit = workload.limit(0.6)

    def report(earlier):
        tape = Tape(peak=limit, model=workload.model)
        for _ in range(3):
            workload.rewind()
            torch.accelerator.reset_peak_memory_stats()
            torch.empty(earlier, dtype=torch.uint8, device=device)
            workload.run(tape)
        return tape.report()

    clean, stale = report(0), report(4 * limit)
    assert stale.memory_peak == pytest.approx(clean.memory_peak, rel=0.05)
    assert stale.replayed_ops <= 1.1 * clean.replayed_ops


def test_a_workspace_that_is_taken_once_is_forgotten():
    workload = with_tuned_kernels()
    limit = workload.limit(0.8)

    def last_peak():
        tape = Tape(peak=limit, model=workload.model)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RetapeWarning)  # it is over the limit, this once
            workload.peak(tape)
        return [workload.peak(tape) for _ in range(4)][-1]

    usual = last_peak()
    workspaces.append(2 * limit)
    assert 0.9 * usual <= last_peak() <= limit


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_a_workspace_of_every_call_is_counted(backend, simulated):
    card.set_malloc_async_statistics(backend == "cudaMallocAsync")
    workload = with_tuned_kernels()
    workspaces.extend([3 * MiB] * 100)
    limit = workload.limit(0.7)
    tape = Tape(peak=limit, model=workload.model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RetapeWarning)  # the first call cannot be foreseen
        workload.peak(tape)
    torch.accelerator.reset_peak_memory_stats()
    for _ in range(3):
        workload.step(tape)
    peak = torch.accelerator.max_memory_allocated()
    assert peak <= limit and tape.report().memory_peak >= 0.95 * peak


@pytest.mark.parametrize("index", [0, 1])
def test_each_of_two_cards_is_bounded(index, device, second_device):
    depths = (1, 8) if index else (8, 1)
    model = nn.ModuleList([blocks(depths[0]), blocks(depths[1], device=second_device)])
    x, watched = batch(), torch.device(device.type, index)
    workload = Workload(model, lambda: model[1](model[0](x).to(second_device)).square().mean())
    expected, limit = workload.step(), workload.limit(0.6, watched)
    tape = Tape(peak=limit, model=model)
    for _ in range(2):
        assert workload.peak(tape, watched) <= limit
        assert_identical(workload.state(), expected)


def test_the_card_is_bounded_when_the_weights_are_on_the_host(device):
    model, x = blocks(device="cpu"), batch()

    def loss():
        weights = {name: weight.to(device) for name, weight in model.named_parameters()}
        return torch.func.functional_call(model, weights, (x,)).square().mean()

    workload = Workload(model, loss)
    expected, limit = workload.step(), workload.limit(0.6)
    assert workload.peak(Tape(peak=limit, model=model)) <= limit
    assert_identical(workload.state(), expected)


ON_ANOTHER_BACKEND = """
import warnings, torch, retape
from torch import nn
warnings.simplefilter("error", retape.RetapeWarning)
layers = (nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1)) for _ in range(12))
model, x = nn.Sequential(*layers).to("toy"), torch.randn(1024, 64).to("toy")

def step(context):
    torch.manual_seed(0)
    torch.accelerator.reset_peak_memory_stats()
    with context:
        loss = model(x).sum()
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return [gradient.cpu() for gradient in gradients], torch.accelerator.max_memory_allocated()

expected, plain = step(torch.enable_grad())
offload = retape.Rule(retape.Offload("cpu"))
for tape in retape.Tape(budget=plain // 4), retape.Tape(peak=plain * 2 // 3), retape.Tape(offload):
    found, peak = step(tape)
    assert all(map(torch.equal, found, expected))
    assert tape.report().held_bytes < tape.report().saved_bytes * 2 / 3, tape
    assert peak <= (tape.report().memory_limit or peak), tape
assert not card.take_races()
"""


def test_an_out_of_tree_backend_is_managed(simulated):
    run_apart(ON_ANOTHER_BACKEND, backend="toy")
