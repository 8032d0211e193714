import pytest
import torch
from torch.testing import assert_close

from retape import capture_layers
from retape.optim import KFAC
from tests.optim.helpers import dense, same, train, twins
from tests.zoo import ZOO


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["sequence_mlp", "attention", "einsum_envelope"])
def test_autocast_and_grad_scaler(name, fused, dtype, device):
    full, mixed = twins(name, device)
    reference, opt = KFAC(full.model), KFAC(mixed.model)
    train(full, reference)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10)
    with torch.autocast(device.type, dtype), capture_layers(mixed.model) as layers:
        losses = mixed.per_example().float()
    if fused:
        opt.backward(layers, losses, scaler=scaler)
    else:
        opt.update_curvature(layers, losses, scaler=scaler)
        scaler.scale(losses.mean()).backward()
    scaler.step(opt)
    assert opt.summary() == reference.summary()
    for blocks in zip(opt.blocks().values(), reference.blocks().values(), strict=True):
        actual, expected = (b.diagonal if b.kind == "diagonal" else dense(b) for b in blocks)
        assert (actual - expected).norm() < 0.08 * expected.norm()
    same(mixed.model, full.model, rtol=0, atol=0.01)


def test_overflow_under_a_scaler_is_skipped(device):
    case = ZOO["mlp"](device)
    opt, scaler = KFAC(case.model), torch.amp.GradScaler(device.type, init_scale=2.0**40)
    with torch.autocast(device.type, torch.float16), capture_layers(case.model) as layers:
        losses = case.per_example().float()
    other = KFAC(case.model)
    other.update_curvature(layers, losses, scaler=scaler)
    assert len(other.blocks()) == 3
    opt.backward(layers, losses, scaler=scaler)
    scaler.step(opt)
    scaler.update()
    assert not opt.blocks() and scaler.get_scale() == 2.0**39


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["sequence_mlp", "cross_attention", "einsum_envelope"])
def test_a_scale_that_has_grown_for_a_long_time(name, fused, device):
    plain, scaled = twins(name, device)
    reference, opt = KFAC(plain.model), KFAC(scaled.model)
    train(plain, reference)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**100)
    with capture_layers(scaled.model) as layers:
        losses = scaled.per_example()
    if fused:
        opt.backward(layers, losses, scaler=scaler)
    else:
        opt.update_curvature(layers, losses, scaler=scaler)
        scaler.scale(losses.mean()).backward()
    scaler.step(opt)
    assert opt.summary() == reference.summary()
    same(scaled.model, plain.model)


@pytest.mark.parametrize("name", ["mlp", "einsum_envelope", "lstm"])
def test_a_scale_beyond_the_range_of_a_half_precision_loss(name, device):
    case = ZOO[name](device)
    reference, opt = KFAC(case.model), KFAC(case.model)
    with capture_layers(case.model) as layers:
        losses = case.per_example().half()
    reference.update_curvature(layers, losses)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**20)
    opt.update_curvature(layers, losses, scaler=scaler)
    for blocks in zip(opt.blocks().values(), reference.blocks().values(), strict=True):
        assert_close(*(b.diagonal if b.kind == "diagonal" else dense(b) for b in blocks))
