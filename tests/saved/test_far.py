"""Far memory on the CPU: one limit over the whole step, the same bits, and nothing lost."""

import copy
import ctypes
import gc
import io
import os
import random
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import retape
from retape import Offload, RetapeWarning, Tape
from retape._torch.memory_events import cpu_peak
from retape._torch.operator_events import no_operator_events
from tests.saved.oracle import assert_identical
from tests.saved.training import MIB, OPTIMIZERS, everything, far_bytes, network, traffic, train
from tests.support import LONG, ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="far memory on the CPU needs Linux")
LIMIT = 3 * MIB


@pytest.fixture(autouse=True)
def no_earlier_optimizers():
    gc.collect()  # their state would count toward the peak


def trained(make=OPTIMIZERS["AdamW, foreach"], steps=2, **options):
    model = network()
    optimizer = make(model.parameters())
    tape = Tape(model=model, **options) if options else None
    train(model, optimizer, tape, steps)
    return model, optimizer, tape


def expected_state(make=OPTIMIZERS["AdamW, foreach"], steps=2):
    return [tensor.clone() for tensor in everything(*trained(make, steps)[:2])]


def eight_bit_adam(weights):
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(weights)


@pytest.mark.parametrize("make", [*OPTIMIZERS.values(), eight_bit_adam], ids=[*OPTIMIZERS, "8-bit"])
def test_a_peak_below_the_weights_holds_for_any_optimizer(make):
    expected, found = expected_state(make), []
    gc.collect()
    model = network()
    optimizer, tape = make(model.parameters()), Tape(peak=LIMIT, model=model)
    weights = sum(weight.nbytes for weight in model.parameters())

    def run():
        with tape:
            pass  # the weights alone are over the limit, until a block begins
        found.append(far_bytes(model.parameters()))
        found.append(cpu_peak(no_operator_events()(lambda: train(model, optimizer, tape))))

    run()
    moved_at_once, added = found
    assert weights - moved_at_once + added <= LIMIT < weights
    assert tape.report().memory_peak <= LIMIT
    assert_identical(everything(model, optimizer), expected)


def test_the_report_says_where_everything_is_and_what_moved():
    model, optimizer, tape = trained(steps=1, peak=LIMIT)
    before = traffic("cpu")
    train(model, optimizer, tape, steps=1)
    report, weights = tape.report(), sum(weight.nbytes for weight in model.parameters())
    sizes = {part.kind: part.near_bytes + part.far_bytes for part in report.residents}
    assert sizes["weights"] == sizes["gradients"] == weights
    assert sizes["optimizer state"] // weights == 3 and sizes["activations"] > 0
    assert report.residents[0].far_bytes == far_bytes(model.parameters()) > 0
    assert report.moves.out_bytes == traffic("cpu")[0] - before[0]
    for shown in (str(report), report.to_html()):
        assert "optimizer state" in shown and "to a file in" in shown
    assert trained(peak="1GiB")[2].report().moves is None


def test_our_own_optimizer():
    def run(limit):
        model, x = network(8), torch.randn(64, 256)
        optimizer = retape.optim.KFAC(model, lr=0.01)
        tape = Tape(peak=limit, model=model)
        for _ in range(2):
            with tape, retape.capture_layers(model) as layers:
                losses = (model(x) - x).square().mean(1)
            optimizer.update_curvature(layers, losses)
            losses.mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return list(model.parameters()), tape.report().memory_peak

    expected, plain = run("1GiB")
    expected = [weight.detach().clone() for weight in expected]
    gc.collect()
    found, peak = run(plain // 2)
    assert_identical(found, expected)
    assert peak <= plain // 2


RESIDENT = """
import ctypes, re, sys, torch, retape
from tests.saved.training import OPTIMIZERS, network, train

def status(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

ctypes.CDLL(None).mallopt(-3, 2**16)  # so that the heap keeps no freed tensor
torch.set_num_threads(1)
small = network(2)
tape = retape.Tape(peak="1GiB", model=small)
train(small, OPTIMIZERS["AdamW, foreach"](small.parameters()), tape)
before, model = status("VmRSS"), network(12, 1024)
tape = retape.Tape(peak="48MiB", model=model)
open("/proc/self/clear_refs", "w").write("5")
train(model, OPTIMIZERS["AdamW, foreach"](model.parameters()), tape)
print(status("VmHWM") - before)
"""


def test_the_kernel_agrees():
    """Weights, gradients and state take 240 MiB. The kernel's figure includes mapped files."""
    output = subprocess.run([sys.executable, "-c", RESIDENT], cwd=ROOT, capture_output=True)
    assert int(output.stdout) <= (48 + 8) * MIB, output.stderr
    assert output.stderr.count(b"the tape is moving") == 1


def test_nothing_moves_in_a_step_that_fits(caplog):
    before = traffic("cpu")
    _, _, tape = trained(peak="64MiB")
    assert traffic("cpu") == before and not tape.report().replayed_ops and not caplog.records


def test_a_cheap_replay_comes_before_any_move():
    model, before = nn.ParameterList([torch.randn(2**16)]), traffic("cpu")
    with Tape(peak="6MiB", model=model) as tape:
        h = model[0]
        for _ in range(32):
            h = (h + 1) * h.detach().sign() * model[0]
    h.sum().backward()
    assert tape.report().replayed_ops and traffic("cpu") == before


def test_spill_false_forbids_moves():
    before = traffic("cpu")
    with pytest.warns(RetapeWarning, match="cannot be met.*spill=False"):
        _, _, tape = trained(peak=LIMIT, spill=False)
    assert traffic("cpu") == before
    assert repr(copy.deepcopy(tape)) == f"Tape(spill=False, peak={LIMIT})"


def test_steady_steps_move_little_and_prefetch():
    model, optimizer, tape = trained(OPTIMIZERS["AdamW, fused"], peak=LIMIT)
    before = traffic("cpu")
    train(model, optimizer, tape, steps=1)
    out, back, prefetched = (b - a for a, b in zip(before, traffic("cpu"), strict=True))
    # Two batches of forward and backward, each with its gradients, then clipping and the step.
    assert back <= 13 * 4 * MIB and prefetched >= 0.9 * back > 0 and out


def test_code_outside_the_tape_reads_and_writes_far_tensors():
    expected = expected_state()
    model = network()
    arrays = [layer.weight.detach().numpy() for layer in model[::3]]
    optimizer = OPTIMIZERS["AdamW, foreach"](model.parameters())
    train(model, optimizer, Tape(peak=LIMIT, model=model))
    gc.collect()  # the tape is gone
    assert far_bytes(everything(model, optimizer)) > 12 * MIB
    assert_identical(list(map(torch.from_numpy, arrays)), expected[:32:2])

    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    file.seek(0)
    weights, state = torch.load(file)
    assert_identical([weights, state["state"]], expected)
    assert_identical(everything(*copy.deepcopy((model, optimizer))), expected)

    far = next(weight for weight in model.parameters() if far_bytes([weight]))
    ctypes.memset(far.data_ptr(), 0, far.nbytes)
    with Tape(peak=LIMIT, model=model):
        model(torch.ones(256))
    assert not far.any()


def test_weights_that_view_a_checkpoint_move_and_leave_it_unchanged(tmp_path):
    expected, model = expected_state(), network()
    torch.save(model.state_dict(), path := tmp_path / "weights.pt")
    original = path.read_bytes()
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    optimizer = OPTIMIZERS["AdamW, foreach"](model.parameters())
    train(model, optimizer, Tape(peak=LIMIT, model=model))
    assert far_bytes(model.parameters()) and path.read_bytes() == original
    assert_identical(everything(model, optimizer), expected)


def test_shared_memory_stays_shared():
    model = network()
    model[0].share_memory()
    train(model, torch.optim.SGD(model.parameters(), 0.1), Tape(peak=LIMIT, model=model))
    assert model[0].weight.is_shared() and not far_bytes([model[0].weight])


def test_after_a_fork_each_process_keeps_its_own_weights():
    at_fork = expected_state()
    model, optimizer, tape = trained(peak=LIMIT)
    (to_child, from_parent), (to_parent, from_child) = os.pipe()[::-1], os.pipe()
    child = os.fork()
    if not child:
        os.read(from_parent, 1)
        unchanged = all(map(torch.equal, everything(model, optimizer), at_fork))
        for weight in model.parameters():
            ctypes.memset(weight.data_ptr(), 0, weight.nbytes)
        os.write(from_child, bytes([unchanged]))
        os._exit(0)
    train(model, optimizer, tape)
    later = [tensor.clone() for tensor in everything(model, optimizer)]
    os.write(to_child, b"1")
    assert os.read(to_parent, 1) == b"\x01" and os.waitpid(child, 0)[1] == 0
    assert_identical(everything(model, optimizer), later)
    assert tape.report().memory_peak <= LIMIT
    del model, optimizer, tape
    reference = trained()[:2]
    train(*reference)
    assert_identical(later, everything(*reference))


def test_a_full_disk_is_one_warning_and_loses_nothing():
    expected, limits = expected_state(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MIB + 1000, limits[1]))
    try:
        with pytest.warns(RetapeWarning) as caught:
            model, optimizer, _ = trained(peak=LIMIT)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sum("cannot move to" in str(warning.message) for warning in caught) == 1
    assert_identical(everything(model, optimizer), expected)


def files_open_in(folder):
    links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return [link for link in links if link.startswith(str(folder))]


def test_the_file_has_no_name_and_goes_with_its_tensors(tmp_path):
    """So not even `kill -9` can leave it behind."""
    model, optimizer, tape = trained(peak=LIMIT, spill=Offload("disk", directory=tmp_path))
    assert len(files_open_in(tmp_path)) == 1 and not list(tmp_path.iterdir())
    del model, optimizer, tape
    gc.collect()
    assert not files_open_in(tmp_path)


def test_an_interrupt_leaves_every_weight_whole(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)  # Python drops one in a finalizer
    model, x, draw = network(), torch.randn(64, 256), random.Random(0)
    expected, tape = copy.deepcopy(model.state_dict()), Tape(peak=LIMIT, model=model)
    handler, delivered = signal.signal(signal.SIGALRM, signal.default_int_handler), 0
    for _ in range(400 if LONG else 30):
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, draw.uniform(1e-5, 0.03))
                with tape:
                    loss = model(x).sum()
                loss.backward()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            delivered += 1
    signal.signal(signal.SIGALRM, handler)
    assert delivered
    assert_identical(model.state_dict(), expected)
    train(model, torch.optim.SGD(model.parameters(), 0.1), tape)
    assert tape.report().memory_peak <= LIMIT


def test_many_steps_show_no_growth(tmp_path):
    model = network(4, 192)
    optimizer = OPTIMIZERS["AdamW, fused"](model.parameters())
    tape = Tape(peak="1.5MiB", model=model, spill=Offload("disk", directory=tmp_path))

    def sizes():
        descriptors = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
        files = [link for link in descriptors if os.path.realpath(link).startswith(str(tmp_path))]
        mappings = len(Path("/proc/self/maps").read_text().splitlines())
        return psutil.Process().memory_info().rss, files[0].stat().st_size, mappings

    train(model, optimizer, tape, steps=30, rows=16)
    before = sizes()
    train(model, optimizer, tape, steps=2000 if LONG else 100, rows=16)
    resident, file, mappings = (b - a for a, b in zip(before, sizes(), strict=True))
    print(f"{resident:+} bytes resident, {file:+} in the file, {mappings:+} mappings")
    assert resident < 4 * MIB and file <= MIB and mappings < 32


def test_place_on_the_cpu_and_its_bad_arguments():
    model = network(1)
    assert retape.place(model, "cpu") is model
    with pytest.raises(retape.RetapeError, match="takes a torch"):
        retape.place(model.state_dict(), "cpu")
    with pytest.raises(retape.RetapeError, match="cannot use the device 'gpu'"):
        retape.place(model, "gpu")


def test_a_write_by_another_thread_during_a_move_is_not_lost():
    model, places, ones = network(), torch.randperm(MIB), torch.ones(MIB)
    model.counts, added, stop = nn.Buffer(torch.zeros(MIB)), [], threading.Event()

    def count():
        while not stop.is_set():
            added.append(model.counts.index_add_(0, places, ones))

    (thread := threading.Thread(target=count)).start()
    try:
        while not added:
            pass
        train(model, torch.optim.SGD(model.parameters()), Tape(peak=LIMIT, model=model), steps=1)
    finally:
        stop.set()
        thread.join()
    assert far_bytes([model.counts]) and model.counts.eq(len(added)).all()


def test_a_crash_after_a_move_is_still_a_crash():
    script = (
        "import ctypes; from tests.saved.test_far import *; "
        "trained(steps=1, peak=LIMIT); ctypes.string_at(0)"
    )
    command = [sys.executable, "-X", "faulthandler", "-c", script]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == -signal.SIGSEGV and "string_at" in done.stderr


def train_on_both_sides_of_a_fork():
    model = network().eval().share_memory()
    tape = Tape(peak=2 * LIMIT, model=model)

    def gradients(value):
        model.zero_grad()
        with tape:
            loss = model(torch.full((8, 256), value)).square().mean()
        loss.backward()
        return [weight.grad for weight in model.parameters()]

    expected = [gradient.clone() for gradient in gradients(1.0)]
    assert far_bytes(gradients(1.0))
    model.zero_grad()
    child = os.fork()
    if not child:
        try:
            found = gradients(1.0)
            os.kill(os.getpid(), signal.SIGSTOP)
            os._exit(not all(map(torch.equal, found, expected)))
        finally:
            os._exit(2)
    os.waitpid(child, os.WUNTRACED)
    gradients(2.0)
    os.kill(child, signal.SIGCONT)
    assert os.waitpid(child, 0)[1] == 0


def test_a_fork_with_nothing_far_shares_no_file():
    """In a fresh process, since autograd refuses to run after some forks."""
    script = "from tests.saved.test_far import *; train_on_both_sides_of_a_fork()"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=300)


def test_a_tape_that_is_gone_before_the_step_is_said():
    model = network()
    with Tape(peak=LIMIT, model=model):
        loss = model(torch.ones(256)).sum()
    loss.backward()
    del loss
    with pytest.warns(RetapeWarning, match="Make one Tape before the loop"):
        torch.optim.SGD(model.parameters()).step()


def test_an_earlier_tape_leaves_a_closure_to_the_open_block():
    earlier = trained(steps=1, peak=LIMIT)
    weight = torch.ones(1024, requires_grad=True)
    with Tape(budget="8KiB") as tape:
        torch.optim.SGD([weight]).step(lambda: weight.sin().sin().sin().sin().sum().backward())
    assert tape.report().replayed_ops and earlier[2].report().moves


@pytest.mark.filterwarnings("ignore::retape.RetapeWarning")
@pytest.mark.parametrize("count", [9, 2])
def test_lists_of_unequal_length_are_refused_as_without_a_tape(count):
    with Tape(peak=MIB, model=nn.Identity()):
        tensors = [torch.zeros(MIB // 4) for _ in range(8)]
        with pytest.raises(RuntimeError, match="same number of elements"):
            torch._foreach_add_(tensors, [1.0] * count)
    assert not any(tensor.any() for tensor in tensors)
