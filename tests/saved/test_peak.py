"""`peak=`, held against the profiler's record of the allocator."""

import copy
import os
import random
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
from retape.saved.runtime.peak import meters, process
from tests.saved.oracle import assert_identical, same
from tests.saved.test_plan_quality import llama, resnet, vit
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

    return fixed + cpu_peak(step)


def floor_of(model, loss, accumulate):
    with pytest.warns(RetapeWarning, match="cannot be met"):
        return true_peak(model, loss, Tape(peak=1, model=model), accumulate)


@pytest.mark.parametrize("accumulate", [False, True], ids=["from none", "accumulating"])
@pytest.mark.parametrize("build", [llama, vit, resnet])
def test_no_step_exceeds_the_peak_and_the_room_is_used(build, accumulate, recorder):
    if recorder == "portable" and accumulate and not os.environ.get("RETAPE_LONG_TESTS"):
        pytest.skip("slow under the profiler; make test-long runs it")
    model, loss = build()
    true_peak(model, loss, nullcontext())
    plain = true_peak(model, loss, nullcontext(), accumulate)
    expected, fixed = [p.grad.clone() for p in model.parameters()], size(model.parameters())
    fixed *= 1 + accumulate
    floor = floor_of(model, loss, accumulate)
    for share in (0.25, 0.7):
        limit = int(floor + share * (plain - floor))
        tape = Tape(peak=limit, model=model)
        peaks = [true_peak(model, loss, tape, accumulate) for _ in range(3)]
        assert_identical([p.grad for p in model.parameters()], expected)
        assert max(peaks) <= limit
        assert peaks[2] - fixed >= (0.9 if recorder == "native" else 0.4) * (limit - fixed)
        assert recorder != "native" or abs(tape.report().memory_peak - peaks[2]) < 0.01 * limit


def test_the_peak_holds_when_lengths_change_and_an_optimizer_makes_its_state(recorder):
    model = stack_models._llama(64, 6)
    optimizer, lengths = torch.optim.Adam(model.parameters()), random.Random(0)
    limit = 4 * size(model.parameters()) + 5 * MIB
    tape, replays = Tape(peak=limit, model=model), 0
    for _ in range(12):
        ids = torch.randint(256, (2, lengths.randrange(16, 200)))

        def loss(ids=ids):
            return model(ids, labels=ids, use_cache=False).loss

        assert true_peak(model, loss, tape, optimizer=optimizer) <= limit
        replays += tape.report().replayed_ops
        optimizer.step()
    assert replays


def test_nothing_is_dropped_that_would_have_fitted(recorder):
    model, loss = llama()
    plain = true_peak(model, loss, nullcontext())
    tape = Tape(peak=int(plain * (1.02 if recorder == "native" else 1.6)), model=model)
    for _ in range(2):
        true_peak(model, loss, tape)
    assert tape.report().replayed_ops == 0


def test_a_peak_that_cannot_be_met_is_one_warning_and_no_thrashing():
    model, loss = llama()
    tape = Tape(peak="1MiB", model=model)
    with pytest.warns(RetapeWarning, match="1.0 MiB cannot be met.*weights 16.*saved tensors"):
        true_peak(model, loss, tape)
    true_peak(model, loss, tape)
    assert 0 < tape.report().replayed_ops <= tape.report().forward_ops


def test_a_budget_holds_beside_a_peak():
    model, loss = llama()
    true_peak(model, loss, tape := Tape(peak="auto", budget="8MiB", model=model))
    assert tape.report().peak_bytes <= 8 * MIB < tape.report().saved_bytes


ROWS, CLASSES = 512, 4096
LOGITS = ROWS * CLASSES * 4
head = nn.Linear(8, CLASSES)


def classify(finish=torch.autograd.grad, dtype=torch.float32, **options):
    def scenario(context):
        x, target = torch.randn(ROWS, 8, requires_grad=True), torch.randint(CLASSES, (ROWS,))
        target[::7] = options.get("ignore_index", -100)
        with context:
            loss = F.cross_entropy(head(x).to(dtype), target, **options)
        return loss, finish((loss * 3).sum(), [x, head.weight])

    return scenario


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "sum"}, {"reduction": "none", "ignore_index": 3}, {"label_smoothing": 0.1}],
    ids=str,
)
def test_a_sliced_cross_entropy_has_the_same_bits(options, dtype):
    same(classify(dtype=dtype, **options), Tape(peak="auto", model=head), replays=False)


def test_a_cross_entropy_takes_about_one_buffer_in_place_of_three():
    assert cpu_peak(lambda: classify()(nullcontext())) >= 3 * LOGITS
    assert cpu_peak(lambda: classify()(Tape(peak="auto", model=head))) <= 1.25 * LOGITS


@pytest.mark.parametrize("kept", ["by the caller", "by another node", "for a second pass"])
def test_logits_that_somebody_needs_are_not_overwritten(kept):
    def scenario(context):
        x, target = torch.randn(ROWS, 8, requires_grad=True), torch.randint(CLASSES, (ROWS,))
        with context:
            logits = head(x)
            extra = logits.sin().mean() if kept == "by another node" else 0
            loss = F.cross_entropy(logits, target) + extra
        logits = logits.detach() if kept == "by the caller" else None
        passes = [True, False] if kept == "for a second pass" else [False]
        return [torch.autograd.grad(loss, x, retain_graph=keep) for keep in passes], logits

    same(scenario, Tape(peak="auto", model=head), replays=False)


def test_an_unseen_write_to_the_logits_is_an_error():
    with Tape(peak="auto", model=head):
        logits = head(torch.randn(ROWS, 8))
        loss = F.cross_entropy(logits, torch.randint(CLASSES, (ROWS,)))
    logits.data.div_(2)
    with pytest.raises(RetapeError, match="logits were changed"):
        torch.autograd.grad(loss, head.weight)


def test_a_block_inside_a_compiled_function():
    def step(context):
        with context:
            return head(torch.ones(8)).sin().sum()

    losses = (
        torch.compile(step, backend="eager")(Tape(peak="auto", model=head)),
        step(nullcontext()),
    )
    assert_identical(*(torch.autograd.grad(loss, head.weight) for loss in losses))


def test_a_sliced_cross_entropy_has_a_second_derivative():
    def twice(loss, leaves):
        (slope, _) = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), leaves)

    contexts = Tape(peak="auto", model=head), nullcontext()
    torch.testing.assert_close(*((torch.manual_seed(0), classify(twice)(c))[1] for c in contexts))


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


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_auto_trains_where_plain_pytorch_runs_out_of_memory(recorder):
    if recorder == "native":
        command = [sys.executable, str(ROOT / "examples/memory_cap.py"), "--quick"]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert "plain PyTorch: out of memory" in output and 'peak="auto": trained' in output


def test_an_accelerators_high_water_mark_is_bounded_without_a_reset(monkeypatch):
    readings = iter([(100, 500, 1000), (120, 500, 1060), (130, 700, 1700), (90, 700, 2900)])

    def stats(device):
        figures = zip(("current", "peak", "allocated"), next(readings), strict=True)
        return {"allocated_bytes": {"all": dict(figures)}}

    monkeypatch.setattr(torch.cpu, "memory_stats_as_nested_dict", stats, raising=False)
    counter = meters.DeviceCounter(torch.device("cpu"))
    assert [counter.read() for _ in range(4)][1:] == [(120, 160), (130, 700), (90, 700)]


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
