"""`peak=`, held against the profiler's record of the allocator."""

import copy
import gc
import random
import re
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import stack_models
from retape import RetapeError, RetapeWarning, Tape
from retape._torch.memory_events import cpu_peak
from retape._torch.operator_events import no_operator_events
from retape.saved import process
from tests.saved.oracle import assert_identical
from tests.saved.test_plan_quality import llama, resnet, vit
from tests.saved.training import far_bytes
from tests.support import ROOT

MIB = 2**20


def size(tensors):
    return sum(
        {t.untyped_storage().data_ptr(): t.nbytes for t in tensors if t is not None}.values()
    )


def true_peak(model, loss, context, accumulate=False, optimizer=None):
    """Return the peak of one step, with all that was there before it."""
    model.zero_grad(set_to_none=not accumulate)
    weights = [*model.parameters(), *model.buffers()]
    state = [t for s in optimizer.state.values() for t in s.values()] if optimizer else []
    fixed = size([*weights, *(w.grad for w in weights), *state])

    def step():
        torch.manual_seed(0)
        with context:
            value = loss()
        value.backward()

    return fixed + cpu_peak(no_operator_events()(step))


def floor_of(model, loss, accumulate):
    with pytest.warns(RetapeWarning, match="cannot be met"):
        return true_peak(model, loss, Tape(peak="1KiB", model=model, spill=False), accumulate)


@pytest.mark.parametrize("accumulate", [False, True], ids=["from none", "accumulating"])
@pytest.mark.parametrize("build", [llama, vit, resnet])
def test_no_step_exceeds_the_peak_and_the_room_is_used(build, accumulate):
    model, loss = build()
    true_peak(model, loss, nullcontext())
    plain = true_peak(model, loss, nullcontext(), accumulate)
    expected, fixed = [p.grad.clone() for p in model.parameters()], size(model.parameters())
    fixed *= 1 + accumulate
    floor = floor_of(model, loss, accumulate)
    for share in (0.25, 0.7):
        limit = int(floor + share * (plain - floor))
        tape = Tape(peak=limit, model=model, spill=False)
        peaks = [true_peak(model, loss, tape, accumulate) for _ in range(3)]
        assert_identical([p.grad for p in model.parameters()], expected)
        assert max(peaks) <= limit
        assert peaks[2] - fixed >= 0.9 * (limit - fixed)
        assert abs(tape.report().memory_peak - peaks[2]) < 0.01 * limit


def test_the_peak_holds_when_lengths_change_and_an_optimizer_makes_its_state():
    model = stack_models._llama(64, 6)
    optimizer, lengths = torch.optim.Adam(model.parameters()), random.Random(0)
    limit = 4 * size(model.parameters()) + 5 * MIB
    tape, replays = Tape(peak=limit, model=model, spill=False), 0
    for _ in range(12):
        ids = torch.randint(256, (2, lengths.randrange(16, 200)))

        def loss(ids=ids):
            return model(ids, labels=ids, use_cache=False).loss

        assert true_peak(model, loss, tape, optimizer=optimizer) <= limit
        replays += tape.report().replayed_ops
        optimizer.step()
    assert replays


def test_nothing_is_dropped_that_would_have_fitted():
    model, loss = llama()
    plain = true_peak(model, loss, nullcontext())
    tape = Tape(peak=int(plain * 1.02), model=model)
    for _ in range(2):
        true_peak(model, loss, tape)
    assert tape.report().replayed_ops == 0


def test_a_peak_that_cannot_be_met_is_one_warning_and_no_thrashing():
    model, loss = llama()
    tape = Tape(peak="1MiB", model=model, spill=False)
    with pytest.warns(RetapeWarning, match="1.0 MiB cannot be met.*weights 16.*saved tensors"):
        true_peak(model, loss, tape)
    true_peak(model, loss, tape)
    assert 0 < tape.report().replayed_ops <= tape.report().forward_ops


def test_a_budget_holds_beside_a_peak():
    model, loss = llama()
    true_peak(model, loss, tape := Tape(peak="auto", budget="8MiB", model=model))
    assert tape.report().peak_bytes <= 8 * MIB < tape.report().saved_bytes


head = nn.Linear(8, 16)


def test_a_block_inside_a_compiled_function():
    def step(context):
        with context:
            return head(torch.ones(8)).sin().sum()

    losses = (
        torch.compile(step, backend="eager")(Tape(peak="auto", model=head)),
        step(nullcontext()),
    )
    assert_identical(*(torch.autograd.grad(loss, head.weight) for loss in losses))


def wide_chain():
    return nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.GELU()) for _ in range(8)))


def test_a_block_that_misses_the_peak_is_not_forgotten_at_the_next():
    model = wide_chain()
    tape = Tape(peak="12MiB", model=model, spill=False)
    with tape:
        h = model(torch.randn(2048, 128))
        loss = h.mean() + (h.detach() @ h.detach().T).max()
    with tape:
        loss = loss + model(torch.randn(8, 128)).mean()
    del h
    with pytest.warns(RetapeWarning, match="cannot be met"):
        loss.backward()


def test_the_peak_holds_through_a_loss_after_the_block():
    model = nn.Sequential(wide_chain(), nn.Linear(128, 500))
    x, y = torch.randn(2048, 128), torch.zeros(2048, dtype=torch.long)

    def peak():
        return true_peak(model, lambda: F.cross_entropy(model(x), y), nullcontext())

    assert peak() > 27 * MIB
    with Tape(peak="22MiB", model=model).attach(model):
        assert max(peak() for _ in range(3)) <= 22 * MIB


def test_shares_and_auto_respect_a_container(tmp_path, monkeypatch):
    (group := tmp_path / "jobs/7").mkdir(parents=True)
    files = {"memory.max": 1000 * MIB, "memory.current": 900 * MIB}
    for name, number in files.items():
        (group.parent / name).write_text(f"{number}\n")
    (group.parent / "memory.stat").write_text(f"anon 5\ninactive_file {300 * MIB}\n")
    (group / "memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text("0::/jobs/7\n")
    monkeypatch.setattr(process, "_ROOT", tmp_path)
    monkeypatch.setattr(process, "_MEMBERSHIP", tmp_path / "cgroup")
    limits = {}
    for peak in (" 80 % ", "Auto"):
        with Tape(peak=peak, model=head) as tape:
            limits[peak] = tape.report().memory_limit
    assert limits[" 80 % "] == 800 * MIB and 280 * MIB <= limits["Auto"] < 400 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's cap on memory")
def test_auto_trains_where_plain_pytorch_runs_out_of_memory():
    command = [sys.executable, str(ROOT / "examples/memory_cap.py"), "--quick"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.count("out of memory") == 2
    plain, taped = re.findall("weights ([0-9a-f]{16})", output)
    assert plain == taped


@pytest.mark.parametrize(
    ("peak", "cause"),
    [("0%", "share"), ("120%", "share"), (0.8, 'peak="80%"'), ("lots", "not a size"), (-1, "neg")],
)
def test_bad_peaks(peak, cause):
    with pytest.raises(RetapeError, match=cause):
        Tape(peak=peak)


def test_on_the_cpu_a_size_needs_the_model():
    tape = Tape(peak="1GiB")
    for _ in range(2):
        with pytest.raises(RetapeError, match="model=model"), tape:
            pass


def test_a_copy_has_the_peak():
    assert repr(copy.deepcopy(Tape(peak="80%"))) == "Tape(peak='80%')"


@pytest.mark.parametrize("is_training", [False, True])
def test_another_models_optimizer_does_not_belong_to_the_step(is_training):
    gc.collect()  # earlier optimizers' state would count
    model, other = nn.Linear(8, 8), nn.Linear(2048, 2048)
    tape = Tape(peak="8MiB", model=model)
    with torch.set_grad_enabled(is_training), tape:
        loss = model(torch.ones(8)).sum()
    if is_training:
        loss.backward()
        torch.optim.SGD(model.parameters()).step()
    other(torch.ones(2048)).sum().backward()
    torch.optim.Adam(other.parameters()).step()
    assert not far_bytes([other.weight, other.weight.grad])
