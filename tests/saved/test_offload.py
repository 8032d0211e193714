import contextlib
import copy
import errno
import os
import pickle
import shutil
import subprocess
import sys
import threading
import types

import pytest
import torch
from torch import nn

from retape import Offload, RetapeError, RetapeWarning, Rule, SavedInfo, Tape, saved_tensors_hooks
from retape._core.errors import UsageError
from retape._torch.memory_events import cpu_peak
from retape.saved.policies import disk, offload
from tests.zoo import ZOO

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits and fork")


@pytest.fixture
def policy(tmp_path):
    return Offload("disk", directory=tmp_path)


STREAM = disk._Stream


def before_each_write(monkeypatch, action):
    transfer = STREAM.transfer

    def delayed(stream, start, loan, writes):
        if writes:
            action()
        return transfer(stream, start, loan, writes)

    monkeypatch.setattr(STREAM, "transfer", delayed)


def chain(x, length=6):
    for _ in range(length):
        x = (x + 1).sin()
    return x.sum()


def gradients(case, tape):
    torch.manual_seed(1)
    with tape:
        loss = case.per_example().sum()
    wanted = [p for p in case.model.parameters() if p.requires_grad]
    return torch.autograd.grad(loss, wanted, materialize_grads=True)


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("to", ["disk", pytest.param("cpu", marks=cuda)])
def test_gradients_are_identical(name, to, device, policy, open_files, no_gc):
    case = ZOO[name](torch.device("cuda") if to == "cpu" else device)
    tape = Tape(Rule(policy if to == "disk" else Offload("cpu")))
    found = gradients(case, tape)
    torch.testing.assert_close(found, gradients(case, contextlib.nullcontext()), rtol=0, atol=0)
    assert tape.report().by("action")["Offload"].held_bytes == 0
    assert not open_files()


def test_cpu_leaves_cpu_tensors_alone():
    with Tape(Rule(Offload("cpu"))) as tape:
        loss = chain(torch.randn(8, requires_grad=True))
    loss.backward()
    assert {row.reason for row in tape.report().rows} == {"Offload does not apply"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_views_move_once_and_keep_their_layout(dtype, policy, open_files, device):
    x = torch.randn(4, 6, 8, dtype=dtype, device=device, requires_grad=True)

    def views(y):
        return [y, y.mT, y[1:, ::2], y[2, 3, 4], y[:, :1].expand(4, 6, 8), y.conj(), y[:0]]

    with Tape(Rule(policy)):
        outputs = [view.sin() for view in views(x + 1)]
    assert [os.fstat(file).st_size for file in open_files()] == [x.nbytes]
    for out, view in zip(outputs, views(x + 1), strict=True):
        back = out.grad_fn._saved_self
        assert torch.equal(back, view)
        assert (back.stride(), back.storage_offset()) == (view.stride(), view.storage_offset())


def test_retained_graph_and_second_derivative(policy, device):
    x = torch.randn(50, device=device, requires_grad=True)

    def derivatives(loss):
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum() + loss, x)

    with Tape(Rule(policy)):
        loss = chain(x)
    torch.testing.assert_close(derivatives(loss), derivatives(chain(x)), rtol=0, atol=0)


def test_peak_memory_falls(policy, monkeypatch):
    monkeypatch.setattr("retape.saved.memory.packing._USUAL_WINDOW", 2**19)
    x = torch.randn(2**16, requires_grad=True)

    def step(tape):
        with tape:
            loss = chain(x, 40)
        loss.backward()

    plain = cpu_peak(lambda: step(contextlib.nullcontext()))
    assert cpu_peak(lambda: step(Tape(Rule(policy)))) < 0.25 * plain


def test_writes_are_in_the_background_and_the_queue_is_bounded(policy, monkeypatch):
    gate, x = threading.Event(), torch.randn(256)
    before_each_write(monkeypatch, lambda: gate.wait(30))
    monkeypatch.setattr(offload, "_LONGEST_QUEUE", 2 * x.nbytes)
    packed = [policy.pack(x + i, SavedInfo()) for i in range(3)]
    producer = threading.Thread(target=lambda: packed.append(policy.pack(x + 3, SavedInfo())))
    producer.start()
    producer.join(0.2)
    blocked = len(packed) == 3
    gate.set()
    producer.join()
    assert blocked
    assert all(torch.equal(policy.unpack(packed[i]), x + i) for i in range(4))


def test_backward_prefetches_in_its_own_order(policy, monkeypatch):
    events = []
    for name in ("prefetch", "receive"):

        def spy(file, name=name, method=getattr(disk.OnDisk, name)):  # noqa: B008
            events.append((name, file.start // 32))
            return method(file)

        monkeypatch.setattr(disk.OnDisk, name, spy)
    with Tape(Rule(policy)):
        loss = chain(torch.randn(8, requires_grad=True), 4)
    loss.backward()
    assert [file for name, file in events if name == "prefetch"] == [2, 1, 0]
    assert events.index(("prefetch", 0)) < events.index(("receive", 2))


def flip_a_bit(file):
    os.pwrite(file, bytes([os.pread(file, 1, 999)[0] ^ 1]), 999)


def swap_two_words(file):
    os.pwrite(file, os.pread(file, 8, 16) + os.pread(file, 8, 8), 8)


@posix
@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, swap_two_words, lambda f: os.ftruncate(f, 0), lambda f: os.ftruncate(f, 9)],
)
@pytest.mark.parametrize("way", ["rule", "parameters", "hooks"])
def test_a_damaged_file_is_an_error(damage, way, policy, open_files, device, no_gc):
    model = nn.Linear(128, 128).to(device)
    x = torch.randn(64, 128, device=device, requires_grad=True)
    blocks = {
        "rule": Tape(Rule(policy)),
        "parameters": Tape(Rule(policy, parameters=True, where=lambda info: info.is_parameter)),
        "hooks": saved_tensors_hooks(policy.pack, policy.unpack),
    }
    with blocks[way]:
        loss = chain(model(x + 1))
    policy.wait(0)
    damage(*open_files())
    with pytest.raises(RetapeError, match=r"Cannot restore the saved tensor.*is damaged"):
        loss.backward()
    del loss
    assert not open_files()


def test_a_buffer_refilled_before_it_reaches_the_disk_is_an_error(policy, monkeypatch):
    refilled = threading.Event()
    before_each_write(monkeypatch, refilled.wait)
    buffer, w = torch.ones(64).numpy(), torch.ones(64, requires_grad=True)
    with Tape(Rule(policy)):
        y = torch.from_numpy(buffer) * w
        loss = y.sum()
        buffer[:32] = 2
        refilled.set()
    with pytest.raises(RetapeError, match="NumPy"):
        loss.backward()


@posix
def test_a_failed_write_is_an_error_and_the_tape_recovers(policy, tmp_path):
    import resource

    x, tape = torch.randn(2**16, requires_grad=True), Tape(Rule(policy))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (x.nbytes // 2, limits[1]))
    try:
        with pytest.raises(RetapeError, match="Free some space") as caught, tape:
            loss = chain(x)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.__cause__.errno == errno.EFBIG
    with tape:
        loss = chain(x)
    assert torch.equal(torch.autograd.grad(loss, x)[0], torch.autograd.grad(chain(x), x)[0])


def test_a_full_disk_leaves_nothing_behind(policy, open_files, monkeypatch, no_gc):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    def step():
        with Tape(Rule(policy)):
            loss = chain(torch.randn(8, requires_grad=True))
        loss.backward()

    before_each_write(monkeypatch, full)
    with pytest.raises(RetapeError, match=r"Cannot write.*No space left"):
        step()
    assert not open_files()


@posix
@pytest.mark.parametrize("way", ["rule", "spill", "hooks"])
def test_a_folder_removed_under_a_live_graph_does_no_harm(way, policy, tmp_path):
    x = torch.randn(64, 4, requires_grad=True)
    tapes = {"rule": Tape(Rule(policy)), "spill": Tape(budget=0, spill=policy)}

    def forward(block=None):
        with block or tapes.get(way) or saved_tensors_hooks(policy.pack, policy.unpack):
            return x.logcumsumexp(1).logcumsumexp(1).logcumsumexp(1).sum()

    old = forward()
    policy.wait(0)
    shutil.rmtree(tmp_path)
    (expected,) = torch.autograd.grad(forward(contextlib.nullcontext()), x)
    for loss in (forward(), forward(), old):
        assert torch.equal(torch.autograd.grad(loss, x)[0], expected)


def test_the_space_of_a_freed_graph_is_used_again(policy, open_files):
    tape, x, losses = Tape(Rule(policy)), torch.randn(256, requires_grad=True), []
    for length in (1, 6, 3, 6, 5):
        with tape:
            losses.append(chain(x, length))
        if length > 1:
            found = torch.autograd.grad(losses.pop(), x)
            assert torch.equal(*found, *torch.autograd.grad(chain(x, length), x))
    assert [os.fstat(file).st_size for file in open_files()] == [7 * x.nbytes]
    assert torch.equal(*torch.autograd.grad(losses[0], x), (x + 1).cos())


def test_a_folder_in_memory_is_a_warning(policy, tmp_path, monkeypatch):
    def mounted(**kinds):
        places = {"root": tmp_path.anchor, "here": str(tmp_path.resolve())}
        mounts = [types.SimpleNamespace(mountpoint=places[k], fstype=v) for k, v in kinds.items()]
        monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)

    mounted(here="ext4", root="tmpfs")
    copy.copy(policy).pack(torch.ones(4), SavedInfo())
    mounted(here="tmpfs", root="ext4")
    with pytest.warns(RetapeWarning, match="file system in memory"):
        policy.pack(torch.ones(4), SavedInfo())
    policy.pack(torch.ones(4), SavedInfo())


def test_a_directory_that_has_gone_is_an_error(policy, tmp_path):
    tmp_path.rmdir()
    with pytest.raises(RetapeError, match="Cannot write"), Tape(Rule(policy)):
        chain(torch.randn(8, requires_grad=True))


@pytest.mark.parametrize("fails", [False, True])
def test_the_file_is_private_and_goes_with_the_graph(fails, policy, open_files, no_gc):
    tape, threads = Tape(Rule(policy)), threading.active_count()

    def step():
        with tape:
            loss = chain(torch.randn(8, requires_grad=True))
            (file,) = open_files()
            assert sys.platform == "win32" or os.fstat(file).st_mode & 0o777 == 0o600
            if fails:
                raise KeyError
        return loss

    with contextlib.suppress(KeyError):
        step()
    assert not open_files()
    assert threading.active_count() <= threads


CHILD = """
import os, sys, torch, retape
policy = retape.Offload("disk", directory=sys.argv[1])
def forward():
    with retape.Tape(retape.Rule(policy)):
        return (torch.ones(8, requires_grad=True) + 1).sin().sum()
loss = forward()
if sys.argv[2] == "fork":
    if not os.fork():
        forward().grad_fn.next_functions[0][0]._saved_self
        try:
            loss.grad_fn.next_functions[0][0]._saved_self
        except retape.RetapeError as error:
            del loss
            os._exit("before a fork" not in str(error))
        os._exit(1)
    assert os.wait()[1] == 0
    loss.backward(retain_graph=True)
    raise KeyError("the end")
print("ready", flush=True)
sys.stdin.read()
"""


@posix
def test_a_killed_run_leaves_nothing(tmp_path):
    command = [sys.executable, "-c", CHILD, str(tmp_path), "wait"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline().strip() == b"ready"
        finally:
            child.kill()
    assert not list(tmp_path.iterdir())


@posix
def test_the_file_survives_a_fork_and_is_removed_on_exit(tmp_path):
    command = [sys.executable, "-c", CHILD, str(tmp_path), "fork"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.stderr.strip().endswith("KeyError: 'the end'"), result.stderr
    assert not list(tmp_path.iterdir())


def test_copies_have_the_settings_and_none_of_the_files(policy):
    packed = policy.pack(torch.ones(4), SavedInfo())
    for twin in (copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
        assert repr(twin) == repr(policy)
        assert twin.pack(torch.ones(4), SavedInfo()).file is not packed.file


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda path: Offload("cuda"), '"cpu" or "disk"'),
        (lambda path: Offload("cpu", directory=path), "goes with"),
        (lambda path: Offload("disk", directory=3), "takes a path"),
        (lambda path: Offload("disk", directory=path / "absent"), "no such folder"),
    ],
)
def test_bad_arguments(build, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        build(tmp_path)
