"""A tape beside the program's own streams, and its copies to pinned memory. Any race fails."""

import gc
from contextlib import suppress

import pytest
import torch
from torch import nn

from retape import Offload, RetapeError, Rule, Tape
from tests import card
from tests.card.workloads import Workload, batch, blocks, mlp
from tests.saved.oracle import assert_identical
from tests.zoo import ZOO

TAPES = {
    "budget": lambda workload: Tape(budget="3MiB", model=workload.model),
    "peak": lambda workload: Tape(peak=workload.limit(0.7), model=workload.model),
    "spill": lambda workload: Tape(budget="3MiB", spill="cpu", model=workload.model),
    "offload": lambda workload: Tape(Rule(Offload("cpu"))),
}


@pytest.mark.filterwarnings("ignore::retape.RetapeWarning")  # the limit may have to give way
@pytest.mark.parametrize("kind", TAPES)
@pytest.mark.parametrize("joined", ["at once", "later"])
def test_a_branch_on_a_side_stream(joined, kind, device):
    model = nn.ModuleList(blocks(2) for _ in range(4))
    x, side = batch(), torch.Stream(device)

    def loss():
        main, h = torch.accelerator.current_stream(), model[0](x)
        side.wait_stream(main)
        with side:
            branch = model[1](h)
        h.record_stream(side)
        if joined == "at once":
            main.wait_stream(side)
        trunk = model[2](h)
        main.wait_stream(side)
        branch.record_stream(main)
        return model[3](trunk * branch).square().mean()

    workload = Workload(model, loss)
    expected, tape = workload.step(), TAPES[kind](workload)
    for _ in range(2):
        assert_identical(workload.step(tape), expected)


@pytest.mark.parametrize("kind", TAPES)
def test_a_whole_step_on_a_side_stream(kind, device):
    workload = mlp()
    expected, tape = workload.step(), TAPES[kind](workload)
    with torch.Stream(device):
        assert_identical(workload.step(tape), expected)
    assert tape.report().held_bytes < tape.report().saved_bytes


@pytest.mark.parametrize("name", ["transformer", "conv_batchnorm", "lstm"])
@pytest.mark.parametrize("spills", [False, True])
def test_offloading_keeps_the_bits(name, spills, device):
    case = ZOO[name](device)
    workload = Workload(case.model, lambda: case.per_example().sum())
    tape = Tape(budget=256, spill="cpu") if spills else Tape(Rule(Offload("cpu")))
    for _ in range(2):
        assert_identical(workload.step(tape), workload.step())
    assert spills or "Offload" in tape.report().by("action")


def test_a_graph_may_be_dropped_while_its_copies_are_under_way():
    workload, tape = mlp(), Tape(Rule(Offload("cpu")))
    expected = workload.step()
    with tape:
        workload.loss()
    with tape:
        loss = workload.loss()
    torch.autograd.grad(loss, workload.model[-2][1].weight)  # what comes next has been prefetched
    del loss
    assert_identical(workload.step(tape), expected)


@pytest.mark.parametrize("spills", [False, True])
def test_large_transfers_lower_the_peak(spills, device):
    if card.is_installed():
        card.set_dry()
    model = nn.ParameterList([torch.randn(2**22, device=device)])

    def loss():
        y = model[0]
        for _ in range(128):
            y = (y + model[0]).sin()
        return y.sum()

    workload = Workload(model, loss)
    expected, plain = workload.step(), workload.peak()
    tape = Tape(budget="256MiB", spill="cpu") if spills else Tape(Rule(Offload("cpu")))
    for _ in range(3):
        assert workload.peak(tape) < plain / 2
        assert_identical(workload.state(), expected)


def test_offloading_without_its_waits_is_caught(simulated):
    """A planted fault, which shows that the tests above could fail."""
    workload = mlp()
    card.set_ignoring_stream_waits()
    with suppress(RetapeError):  # the late copies may spoil a checksum too
        workload.run(Tape(Rule(Offload("cpu"))))
    assert any("copy to host" in race for race in card.take_races())


def test_pinned_memory_stays_near_what_is_saved_as_batches_vary(simulated):
    card.set_dry()
    gc.collect()
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    model, tape = blocks(width=256), Tape(Rule(Offload("cpu"), min_bytes="64KiB"))
    before, most_saved = card.pinned_bytes(), 0
    for rows in (2100, 1050, 530, 4200, 3000):
        with tape:
            loss = model(batch(rows, 256)).sum()
        loss.backward()
        loss.item()
        most_saved = max(most_saved, tape.report().saved_bytes)
    assert most_saved / 2 <= card.pinned_bytes() - before <= 1.25 * most_saved
