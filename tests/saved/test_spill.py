import contextlib

import pytest
import torch
from torch import nn

from retape import BudgetError, Offload, Tape
from retape._core.errors import UsageError
from retape._torch.memory_events import cpu_peak
from tests.saved.oracle import assert_identical
from tests.zoo import ZOO


@pytest.fixture
def disk(tmp_path):
    return Offload("disk", directory=tmp_path)


def assert_same(loss, parameters, tape):
    results = []
    for block in (tape, contextlib.nullcontext()):
        torch.manual_seed(1)
        with block:
            value = loss()
        results.append(torch.autograd.grad(value, parameters, materialize_grads=True))
    assert_identical(*results)


def opaque_chain(x):
    """Nothing that this saves can be recomputed."""
    for _ in range(32):
        x = x.logcumsumexp(1)
    return x.sum()


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("budget", [0, 2048])
def test_gradients_are_identical(name, budget, disk, open_files, device, no_gc):
    case, tape = ZOO[name](device), Tape(budget=budget, spill=disk)
    parameters = [p for p in case.model.parameters() if p.requires_grad]
    assert_same(lambda: case.per_example().sum(), parameters, tape)
    assert tape.report().held_bytes <= budget
    assert not open_files()


def test_spilling_meets_a_budget_that_recomputing_cannot(disk, device):
    x = torch.randn(64, 64, device=device, requires_grad=True)
    with pytest.raises(BudgetError, match="spill="), Tape(budget=4 * x.nbytes):
        loss = opaque_chain(x)  # noqa: F841
    tape = Tape(budget=4 * x.nbytes, spill=disk)
    assert_same(lambda: opaque_chain(x), [x], tape)
    assert tape.report().peak_bytes <= 4 * x.nbytes


def test_transfers_in_flight_count_toward_the_budget(disk):
    x = torch.randn(4096, 4, requires_grad=True)

    def step(block):
        with block:
            loss = opaque_chain(x)
        torch.autograd.grad(loss, x)

    # What one node needs comes on top: its scratch, two saved tensors and the incoming gradient.
    working = cpu_peak(lambda: torch.autograd.grad(x.logcumsumexp(1).sum(), x)) + 3 * x.nbytes
    assert cpu_peak(lambda: step(contextlib.nullcontext())) > 32 * x.nbytes
    budget = 8 * x.nbytes
    assert cpu_peak(lambda: step(Tape(budget=budget, spill=disk))) <= budget + working


def test_cheap_tensors_are_recomputed_and_costly_ones_moved(disk):
    layers = [layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.GELU())]
    model, x = nn.Sequential(*layers), torch.randn(128, 512)
    tape = Tape(budget=x.nbytes, spill=disk)
    assert_same(lambda: model(x).sum(), list(model.parameters()), tape)
    actions = {(row.producer, row.action) for row in tape.report().rows}
    assert {("aten.addmm", "Offload"), ("aten.gelu", "Recompute")} <= actions
    assert tape.report().replayed_flops == 0


def test_nothing_moves_while_it_fits(disk, open_files):
    with Tape(budget="1GiB", spill=disk) as tape:
        loss = opaque_chain(torch.randn(4, 4, requires_grad=True))
    assert not open_files()
    loss.backward()
    assert set(tape.report().by("action")) == {"Keep"}


def test_spilling_to_the_cpu_cannot_help_on_the_cpu():
    with pytest.raises(BudgetError, match='spill="disk"'), Tape(budget=64, spill="cpu"):
        loss = opaque_chain(torch.randn(8, 8, requires_grad=True))  # noqa: F841


def test_a_spill_that_cannot_help_does_no_harm():
    w = torch.randn(64, 32, requires_grad=True)
    tape = Tape(budget=1000, spill="cpu")
    assert_same(lambda: nn.functional.dropout(w).sum(), [w], tape)
    assert set(tape.report().by("action")) == {"Bits"}


def test_a_spill_that_declines_ends_in_a_budget_error():
    class Declines(Offload):
        def pack(self, tensor, info):
            return NotImplemented

    tape = Tape(budget=64, spill=Declines("disk"))
    with pytest.raises(BudgetError, match="does not apply"), tape:
        loss = opaque_chain(torch.randn(8, 8, requires_grad=True))  # noqa: F841


def test_bad_arguments():
    with pytest.raises(UsageError, match="give budget="):
        Tape(spill="disk")
    with pytest.raises(UsageError, match='"cpu" or "disk"'):
        Tape(budget=1, spill="nvme")
