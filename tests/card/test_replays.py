"""Replays on a card give plain PyTorch's bits, or do not happen."""

import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from retape import RetapeError, Tape
from tests import card
from tests.card import MiB
from tests.card.workloads import Workload, batch, blocks, run_apart
from tests.saved.oracle import assert_identical, evict_all

pytestmark = pytest.mark.filterwarnings("ignore:.*Recompute:retape.RetapeWarning")


def check(workload, tape=None):
    expected, tape = workload.step(), tape or evict_all()
    assert_identical(workload.step(tape), expected)
    return tape.report()


AUTOGRAD_IN_AN_OPERATOR = """
import faulthandler, torch, retape

def force(x):
    keys, key = torch._C._dispatch_tls_local_exclude_set(), torch._C.DispatchKey
    keys = keys.remove(key.AutogradFunctionality).remove(key.ADInplaceOrView)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), keys):
        with torch.enable_grad():
            position = x.detach().requires_grad_()
            return torch.autograd.grad(position.sin().sum(), position)[0]

library = torch.library.Library("card_tests", "DEF")
library.define("force(Tensor x) -> Tensor")
library.impl("force", force, "CompositeExplicitAutograd")
w = torch.randn(4096, device=torch.accelerator.current_accelerator(), requires_grad=True)

def gradient(context):
    with context:
        loss = (torch.ops.card_tests.force(w.detach() * 2) * w).sin().sum()
    return torch.autograd.grad(loss, w)[0]

expected, tape = gradient(torch.enable_grad()), retape.Tape(budget=0)
faulthandler.dump_traceback_later(15, exit=True)
assert torch.equal(gradient(tape), expected)
"""


def test_a_custom_operator_may_run_autograd_inside():
    """The inner backward runs on the device's thread. A deadlock would take this process along."""
    run_apart(AUTOGRAD_IN_AN_OPERATOR)


@pytest.mark.parametrize("then", ["stays", "returns"])
def test_an_asynchronous_download(then, device):
    model, x = blocks(1), batch()

    def loss():
        h = model(x).to("cpu", non_blocking=True)
        torch.accelerator.synchronize()
        return (h.sin() if then == "stays" else (h + 1).to(device)).sin().sum()

    assert check(Workload(model, loss)).replayed_ops


def test_an_upload_from_a_buffer_that_is_filled_again(device):
    model, staging = blocks(1), torch.empty(1024, 64, pin_memory=True)

    def loss():
        total = 0
        for _ in range(2):
            total = total + model(staging.normal_().to(device, non_blocking=True)).sin().sum()
            torch.accelerator.synchronize()
        return total

    assert check(Workload(model, loss)).replayed_ops


@pytest.mark.parametrize("current", [0, 1])
@pytest.mark.parametrize("factory", [torch.ones, torch.rand])
def test_a_factory_without_an_index_is_replayed_on_its_own_card(
    factory, current, device, second_device
):
    here, there = (torch.device(device.type, index) for index in (current, 1 - current))
    model = nn.ModuleList([blocks(1, device=here), blocks(1, device=there)])
    x = batch(device=here)

    def loss():
        with torch.accelerator.device_index(current):
            h = model[0](x) + factory(1024, 64, device=device.type)
        return model[1](h.to(there)).square().mean()

    assert check(Workload(model, loss)).replayed_ops


def test_another_thread_may_draw_on_the_device(device):
    """The two threads share the numbers at random, so the result tells which mask was drawn."""
    x, drawn, stop = torch.ones(256, device=device, requires_grad=True), [], threading.Event()

    def draw():
        while not stop.is_set():
            drawn.append(torch.rand(4, device=device))

    interval, thread = sys.getswitchinterval(), threading.Thread(target=draw)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(20):
            with evict_all():
                parts = [F.dropout(x, 0.5) * 1 for _ in range(16)]
            total = torch.stack(parts).sum(0)
            assert torch.equal(torch.autograd.grad(total.sum(), x)[0], total)
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert len(torch.stack(drawn).cpu().unique(dim=0)) == len(drawn)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        (SDPBackend.FLASH_ATTENTION, torch.bfloat16),
        (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
        (SDPBackend.OVERRIDEABLE, torch.float32),
    ],
    ids=["flash", "efficient", "overrideable"],
)
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_is_dropped_with_its_log_sum_exp(backend, dtype, dropout, device, request):
    if backend is SDPBackend.OVERRIDEABLE:
        request.getfixturevalue("simulated")
    model = nn.ParameterList([torch.randn(8, 4, 100, 16)]).to(device, dtype)

    def loss():
        h = model[0].sin()
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(h, h, h, dropout_p=dropout).sin().sum()

    assert check(Workload(model, loss)).held_bytes <= 64  # the seed and the offset may stay


def convolutions(device, kind=nn.Conv2d, dtype=torch.float32):
    model = nn.Sequential(kind(4, 4, 3), nn.Tanh(), kind(4, 4, 3), nn.GELU()).to(device, dtype)
    x = torch.randn(4, 4, 32, 32).to(device, dtype)
    return Workload(model, lambda: model(x).sum())


@pytest.fixture
def default_flags():
    """The other tests ask for deterministic kernels, in order to compare bits. Users do not."""
    torch.use_deterministic_algorithms(False)
    yield
    torch.use_deterministic_algorithms(True, warn_only=True)


@pytest.mark.parametrize("cause", ["benchmark", "transposed", "float16 on ROCm"])
def test_a_convolution_that_may_not_repeat_is_not_replayed(
    cause, device, simulated, default_flags, monkeypatch
):
    kind = nn.ConvTranspose2d if cause == "transposed" else nn.Conv2d
    workload = convolutions(device, kind, torch.float16 if "ROCm" in cause else torch.float32)
    monkeypatch.setattr(torch.version, "hip", "7.0" if "ROCm" in cause else None)
    with torch.backends.cudnn.flags(benchmark=cause == "benchmark"), card.counting() as counts:
        workload.run(evict_all())
    assert counts.kernels["convolution"] == 2


def test_a_convolution_whose_workspace_no_longer_fits(device, simulated, default_flags):
    card.set_convolution_workspace(64 * MiB)
    workload = convolutions(device)
    expected = workload.step()
    workload.rewind()
    with evict_all():
        loss = workload.loss()
    torch.cuda.empty_cache()
    card.set_capacity(torch.cuda.memory_reserved() + 32 * MiB)
    loss.backward()
    assert_identical(workload.state(), expected)


@pytest.mark.parametrize("when", ["before the block", "in the block", "before backward"])
def test_a_limit_is_refused_while_a_cuda_graph_is_captured(when, device, simulated):
    x = torch.ones(256, device=device, requires_grad=True)
    torch.cuda.synchronize()
    card.set_capturing(when == "before the block")
    with pytest.raises(RetapeError, match="CUDA graph"):
        with Tape(budget=0):
            card.set_capturing(when == "in the block")
            # A capture always has a stream of its own.
            with torch.cuda.stream(torch.cuda.Stream() if when == "in the block" else None):
                loss = x.sin().sin().sin().sum()
        assert when == "before backward"
        card.set_capturing()
        loss.backward()
