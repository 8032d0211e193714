"""What an accelerator does differently, tested without one. With one, the same tests run on it."""

import threading
from collections import Counter
from contextlib import nullcontext, suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from retape import RetapeError, RetapeWarning, Tape
from retape._torch import modes
from retape._torch.operators import describe
from retape._torch.repeatability import is_repeatable
from retape.saved.runtime import checksum
from tests.saved.oracle import evict_all, same
from tests.threads import as_on_a_device


@pytest.fixture
def accelerator():
    with as_on_a_device():
        yield


def test_the_simulation_has_another_thread_with_torchs_state(accelerator, device):
    w, seen = torch.ones(2, device=device, requires_grad=True), []
    w.register_hook(lambda _: seen.append((threading.get_ident(), modes.top_pack_hook())))
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
        w.sin().sum().backward()
    assert seen[0][0] != threading.get_ident() and seen[0][1] is torch.detach


class Traffic(TorchDispatchMode):
    """Counts the operators that would launch a kernel, and those that would wait for the device."""

    WAITS = "_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "tolist"

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, out = func.overloadpacket.__name__, func(*args, **kwargs or {})
        if name == "_to_copy" and out.is_cpu and not args[0].is_cpu:
            name = "tolist"
        on_the_host = "set_", "_unsafe_view", "_has_compatible_shallow_copy_type"
        if not (func.is_view or "empty" in name or name in on_the_host):
            self.calls[name] += 1
        return out

    @property
    def waits(self):
        return sum(self.calls[name] for name in self.WAITS)


@pytest.mark.parametrize("limit", ["none", "budget", "peak"])
def test_a_step_waits_once_and_launches_four_kernels_for_a_dropped_tensor(
    limit, accelerator, device, monkeypatch
):
    layers = (nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU()) for _ in range(6))
    net, x = nn.Sequential(*layers).to(device), torch.randn(256, 32, device=device)
    options = {"none": {"budget": "1GiB"}, "budget": {"budget": 5 * x.nbytes}}
    tape = Tape(**options.get(limit, {"peak": "1B"}), model=net)

    def step(context):
        with Traffic() as traffic, monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "tolist", lambda _: traffic.calls.update(["tolist"]))
            with context:
                loss = net(x).sum()
            torch.autograd.grad(loss, list(net.parameters()))
        return traffic

    with pytest.warns(RetapeWarning, match="peak") if limit == "peak" else nullcontext():
        step(tape)
    plain, taped, report = step(nullcontext()), step(tape), tape.report()
    extra = taped.calls.total() - plain.calls.total() - report.replayed_ops
    saved = sum(row.count for row in report.rows) * (limit != "none")
    print(f"{limit}: {taped.waits} waits, {extra} more kernels, {saved} tensors that may go")
    assert plain.waits == 0 and taped.waits == bool(report.replayed_ops) == bool(saved)
    assert set(taped.calls - plain.calls) <= {*plain.calls, "clone", "cat", "equal"}
    # Two for each checksum, when it goes and when it is back. Then two joins and the comparison.
    assert extra <= 4 * saved + 3 * bool(saved)


@pytest.mark.parametrize(("nbytes", "kernels"), [(8, 1), (1024, 1), (1031, 2), (2**20 + 2, 2)])
def test_a_checksum_takes_two_kernels_at_most(nbytes, kernels, device):
    storage = torch.ones(nbytes, dtype=torch.uint8, device=device).untyped_storage()
    with Traffic() as traffic:
        checksum.on_device(storage)
    assert (traffic.calls.total(), traffic.waits) == (kernels, 0)


def spoilt_loss(model, context, x):
    """Return a loss whose saved tensors will come back changed."""
    with context:
        loss = model(x + 1).sin().sum()
    x.data.add_(1)
    return loss


@pytest.mark.parametrize("way", ["after", "in a hook", "by hand", "after another error"])
def test_no_step_is_taken_on_a_gradient_whose_check_failed(way, accelerator, device):
    model, x = nn.Linear(8, 8).to(device), torch.randn(64, 8, device=device)
    before, optimizer = model.weight.detach().clone(), torch.optim.SGD([model.weight], lr=1)
    hooks = {
        "in a hook": lambda _: optimizer.step(),
        "by hand": lambda weight: setattr(weight, "data", weight.data - weight.grad),
        "after another error": lambda _: 1 / 0,
    }
    if way in hooks:
        model.weight.register_post_accumulate_grad_hook(hooks[way])
    loss = spoilt_loss(model, Tape(budget=0, model=model if way == "by hand" else None), x)
    with pytest.raises(RetapeError, match="checksum"):
        with pytest.raises(ZeroDivisionError) if way == "after another error" else nullcontext():
            loss.backward()
        optimizer.step()
    assert torch.equal(model.weight, before)


def test_no_gradient_leaves_for_other_ranks_before_its_check(accelerator, device, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    model, x = nn.Linear(8, 8).to(device), torch.randn(64, 8, device=device)
    with pytest.raises(RetapeError, match="checksum"):
        spoilt_loss(model, Tape(budget=0), x).backward()
    assert model.weight.grad is None


def test_a_failure_that_a_hook_swallows_still_ends_the_pass(accelerator, device):
    model, x = nn.Linear(8, 8).to(device), torch.randn(64, 8, device=device)
    optimizer = torch.optim.SGD(model.parameters())

    def step(_):
        with suppress(RetapeError):
            optimizer.step()

    model.weight.register_post_accumulate_grad_hook(step)
    with pytest.raises(RetapeError, match="checksum"):
        spoilt_loss(model, Tape(budget=0), x).backward()


def test_checks_of_every_shape_and_type_are_compared_together(device):
    shapes = {torch.uint8: [(3,), (2, 4)], torch.int64: [(5,)], torch.int16: [(1,)]}
    parts = [torch.ones(s, dtype=t, device=device) for t, sizes in shapes.items() for s in sizes]
    for wrong in range(-1, len(parts)):
        checker = checksum.Checker()
        for index, part in enumerate(parts):
            checker.check(part, part + (index == wrong), lambda index=index: f"part {index}.")
        with pytest.raises(RetapeError, match=f"part {wrong}") if wrong >= 0 else nullcontext():
            checker.finish()
        assert not checker.is_waiting()


@pytest.mark.parametrize("benchmark", [False, True])
def test_default_flags_give_no_false_error(benchmark, accelerator, device):
    """The other tests ask for deterministic kernels, in order to compare bits. Users do not."""
    convolutions = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.ConvTranspose2d(16, 8, 3)
    net, x = nn.Sequential(*convolutions).to(device), torch.randn(4, 8, 16, 16, device=device)
    index = torch.randint(4, (4,), device=device)

    def gradient(context):
        torch.manual_seed(0)
        with context:
            h = F.dropout(net(x).tanh(), 0.1).cumsum(-1)
            h = torch.zeros_like(h).index_add(0, index, h).sin()
            loss = F.scaled_dot_product_attention(h, h, h, dropout_p=0.1).square().mean()
        return torch.autograd.grad(loss, net[0].weight)

    strict = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=False):
            expected, found = gradient(nullcontext()), gradient(tape := evict_all())
    finally:
        torch.use_deterministic_algorithms(strict, warn_only=True)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    assert tape.report().replayed_ops


def test_backward_on_another_thread():
    def scenario(context):
        net, found = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in "12")), []
        with context:
            loss = net(torch.randn(8, 4, 8)).sin().sum()
        thread = threading.Thread(
            target=lambda: found.extend(torch.autograd.grad(loss, list(net.parameters())))
        )
        thread.start()
        thread.join()
        return found

    same(scenario, Tape(budget=8000))


def test_nothing_is_evicted_from_a_side_stream():
    with pytest.warns(RetapeWarning, match="another stream"), Tape(budget=0) as tape:
        x = torch.ones(256, requires_grad=True)
        with torch.cpu.stream(torch.cpu.Stream()):
            loss = x.sin().sin().sin().sin().sum()
            assert tape.held_bytes > 0
    assert tape.held_bytes == 0 and loss.requires_grad


def test_a_limit_is_refused_while_a_cuda_graph_is_captured(monkeypatch):
    monkeypatch.setattr(modes, "is_capturing", lambda: True)
    with pytest.raises(RetapeError, match="CUDA graph"), Tape(budget=0):
        pass


@pytest.mark.parametrize("when", ["in the block", "in backward"])
def test_a_capture_that_starts_later_is_refused_too(when, monkeypatch):
    x = torch.ones(256, requires_grad=True)
    with pytest.raises(RetapeError, match="CUDA graph"):
        with Tape(budget=0):
            monkeypatch.setattr(modes, "is_capturing", lambda: True)
            with torch.cpu.stream(torch.cpu.Stream()) if when == "in the block" else nullcontext():
                loss = x.sin().sin().sin().sum()
        assert when == "in backward"
        loss.backward()


@pytest.mark.parametrize(
    ("flags", "transposed", "expected"),
    [
        ({}, False, True),
        ({}, True, False),
        ({"deterministic": True}, True, True),
        ({"benchmark": True}, False, False),
    ],
)
def test_a_convolution_on_a_gpu_is_replayed_only_under_flags_that_fix_it(
    flags, transposed, expected
):
    op, x = describe(torch.ops.aten.convolution.default), torch.ones(1)
    with torch.backends.cudnn.flags(**flags):
        args = (x, x, None, [1], [0], [1], transposed, [0], 1)
        assert is_repeatable(op, torch.device("cuda"), args, {}) == expected


@pytest.mark.parametrize(("hip", "expected"), [(None, True), ("7.0", False)])
def test_rocm_does_not_repeat_a_convolution_in_float16(hip, expected, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    op, x = describe(torch.ops.aten.convolution.default), torch.ones(1).half()
    args = (x, x, None, [1], [0], [1], False, [0], 1)
    assert is_repeatable(op, torch.device("cuda"), args, {}) == expected
