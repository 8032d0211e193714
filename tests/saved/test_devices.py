"""What an accelerator does differently. These also run on a card, beside those of tests/card."""

import threading
from contextlib import nullcontext, suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from retape import RetapeError, Tape
from tests.saved.oracle import evict_all, same
from tests.support import DEVICE

checked_late = pytest.mark.skipif(
    DEVICE.type == "cpu", reason="on the CPU a checksum is compared at once"
)


def spoilt_loss(model, context, x):
    """Return a loss whose saved tensors will come back changed."""
    with context:
        loss = model(x + 1).sin().sum()
    x.data.add_(1)
    return loss


@checked_late
@pytest.mark.parametrize("way", ["after", "in a hook", "by hand", "after another error"])
def test_no_step_is_taken_on_a_gradient_whose_check_failed(way, device):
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


@checked_late
def test_a_failure_that_a_hook_swallows_still_ends_the_pass(device):
    model, x = nn.Linear(8, 8).to(device), torch.randn(64, 8, device=device)
    optimizer = torch.optim.SGD(model.parameters())

    def step(_):
        with suppress(RetapeError):
            optimizer.step()

    model.weight.register_post_accumulate_grad_hook(step)
    with pytest.raises(RetapeError, match="checksum"):
        spoilt_loss(model, Tape(budget=0), x).backward()


@pytest.mark.parametrize("spoilt", range(4))
def test_a_change_is_found_among_tensors_of_every_size_and_type(spoilt, device):
    kinds = (3, torch.float16), (1031, torch.bfloat16), (8, torch.float64), (2**16, torch.float32)
    inputs = [torch.ones(size, dtype=dtype, device=device) for size, dtype in kinds]
    w = torch.ones((), device=device, requires_grad=True)
    with evict_all():
        loss = sum(((x + 1) * w).sum().float() for x in inputs)
    inputs[spoilt].data[-1] += 1
    with pytest.raises(RetapeError, match="checksum"):
        loss.backward()


@pytest.mark.parametrize("benchmark", [False, True])
def test_default_flags_give_no_false_error(benchmark, device):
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
