"""Running out of memory is recovered from, or ends in torch's own error with nothing damaged."""

import functools
import gc
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import retape
from benchmarks import card as dry_runs
from retape import Tape
from tests import card
from tests.card import MiB
from tests.card.workloads import Workload, batch, blocks, mlp, settle
from tests.saved.oracle import assert_identical
from tests.support import LONG

pytestmark = pytest.mark.usefixtures("simulated")


def with_dropout(device):
    model, x = blocks(2, device=device), batch(256, device=device)
    return Workload(model, lambda: model(x).square().mean())


def with_batch_norm(device):
    layers = ([nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh()] for _ in range(3))
    model = nn.Sequential(*itertools.chain(*layers)).to(device)
    x = torch.randn(4, 4, 32, 32).to(device)
    return Workload(model, lambda: model(x).square().mean())


def with_writes(device):
    model = nn.ModuleList(nn.Linear(64, 64) for _ in range(3)).to(device)
    model.register_buffer("sums", torch.zeros(2, 64, device=device))
    x = batch(256, device=device)

    def loss():
        h = x
        for layer in model:
            h = F.dropout(layer(h).add_(h).mul_(0.5), 0.1, inplace=True).relu_().sin()
            torch._foreach_add_(list(model.sums), [h.detach().sum(0)] * 2)
        return h.square().mean()

    return Workload(model, loss)


@retape.repeatable
class NoisyGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        gate = (x + torch.randn_like(x)).sigmoid()
        ctx.save_for_backward(x, gate)
        return x * gate

    @staticmethod
    def backward(ctx, grad):
        x, gate = ctx.saved_tensors
        return grad * gate * (1 + x * (1 - gate))


def with_functions(device):
    model = nn.ModuleList(nn.Linear(64, 64) for _ in range(3)).to(device)
    x = batch(256, device=device)

    def loss():
        return functools.reduce(lambda h, layer: NoisyGate.apply(layer(h)), model, x).sum()

    return Workload(model, loss)


def is_torchs_own(error, device):
    if device == "cpu":
        return type(error) is RuntimeError and "can't allocate memory" in str(error)
    return type(error) is torch.OutOfMemoryError


@functools.cache
def fail_each_allocation(make, device, replays):
    """Return, for each allocation of a step, whether the step survived its failure."""
    workload = make(device)
    expected = workload.step()
    workload.step(roomy := Tape(budget="1GiB"))
    budget = roomy.report().saved_bytes // 2 if replays else None

    survived = []
    for index in itertools.count():
        # A new tape, since what one failure teaches it changes the allocations of the next step.
        tape = Tape(peak="auto", budget=budget, model=workload.model)
        workload.rewind()
        try:
            with card.failing_allocation(index, on_host=device == "cpu") as failure:
                workload.run(tape)
        except Exception as error:
            assert is_torchs_own(error, device), f"allocation {index}: {error!r}"
            survived.append(False)
        else:
            assert_identical(workload.state(), expected, f"after allocation {index} failed")
            if not failure.happened:
                assert bool(tape.report().replayed_ops) == replays
                return survived
            survived.append(True)
        settle()  # or the failed pass's graph may still count toward the budget
        assert_identical(workload.step(tape), expected, f"a step after allocation {index} failed")


every_sweep = pytest.mark.parametrize(
    ("make", "where", "replays"),
    [
        (make, where, replays)
        for make in (with_dropout, with_batch_norm, with_writes, with_functions)
        for where in ("cuda", "cpu")
        for replays in (False, True)
        if replays or LONG or make is with_dropout
    ],
)


@every_sweep
def test_a_failed_allocation_gives_the_same_bits_or_torchs_error(make, where, replays):
    assert len(fail_each_allocation(make, where, replays)) > 20


@every_sweep
def test_most_failed_allocations_are_survived(make, where, replays):
    """Not all can be: at first nothing can be freed, and a call that has written cannot repeat."""
    survived = fail_each_allocation(make, where, replays)
    lost = [index for index, outcome in enumerate(survived) if not outcome]
    assert len(lost) <= len(survived) / 5, f"of {len(survived)} allocations, these failed: {lost}"


def leave_free(nbytes):
    """Let another process take all but this much."""
    card.set_taken_by_others(card.DEFAULT_CAPACITY - torch.cuda.memory_reserved() - nbytes)


def room_for(workload, share):
    """Return that share of what a plain step adds to the reserved bytes."""
    workload.rewind()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    workload.run()
    added = torch.cuda.memory_reserved() - before
    workload.rewind()
    settle()
    torch.cuda.empty_cache()
    return int(share * added)


@pytest.mark.parametrize("when", ["between steps", "in the block", "before backward"])
def test_auto_survives_another_process_taking_memory(when):
    workload = mlp(depth=12)
    expected, room = workload.step(), room_for(workload, 0.5)
    taken = card.DEFAULT_CAPACITY - torch.cuda.memory_reserved() - room
    tape = Tape(peak="auto", model=workload.model)
    workload.step(tape)
    workload.rewind()
    settle()
    torch.cuda.empty_cache()

    if when == "between steps":
        card.set_taken_by_others(taken)
    with tape:
        if when == "in the block":
            card.set_taken_by_others(taken)
        loss = workload.loss()
    if when == "before backward":
        torch.cuda.empty_cache()
        leave_free(0)
    loss.backward()
    assert_identical(workload.state(), expected)


def test_steady_steps_neither_fail_nor_flush():
    """Tensors above 1 MiB share segments of 20 MiB, so that these sizes fragment."""
    card.set_dry()
    model, x = blocks(depth=12, width=512), batch(3300, 512)
    workload = Workload(model, lambda: model(x).square().mean())
    leave_free(room_for(workload, 0.4))
    tape = Tape(peak="auto", model=model)
    for _ in range(4):
        workload.peak(tape)
    with card.counting() as counts:
        for _ in range(4):
            workload.peak(tape)
    assert counts.flushes == 0


@pytest.mark.filterwarnings("ignore::retape.RetapeWarning")
def test_with_nothing_left_to_free_accelerate_finds_a_batch_size():
    accelerate = pytest.importorskip("accelerate")
    model, tried = blocks(2), []
    workload = Workload(model, lambda: model(torch.randn(tried[-1], 64, device="cuda")).sum())
    tape = Tape(peak="auto", model=model)
    leave_free(8 * MiB)

    @accelerate.find_executable_batch_size(starting_batch_size=2**15)
    def train(rows):
        tried.append(rows)
        return workload.step(tape)

    found = train()
    card.reset()
    assert len(tried) > 1
    assert_identical(found, workload.step())


def test_a_failed_step_leaves_nothing_allocated():
    workload = mlp()
    tape = Tape(peak="auto", model=workload.model)
    before = torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError), tape:
        workload.loss() + torch.empty(2 * card.DEFAULT_CAPACITY, device="cuda")
    gc.collect()
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize(
    "row",
    [("1B", "LoRA", 23, "128k", "varying"), *[("8B", "LoRA", 23, "128k", "varying")] * LONG],
    ids=lambda row: row[0],
)
def test_auto_trains_at_real_sizes(row):
    """benchmarks/card.py has all the rows, and shows that checkpointing trains in each."""
    pytest.importorskip("peft")
    run = dry_runs.measure(dry_runs.Row(*row), "auto", steps=4)
    assert run.failure is None and not run.races
