"""SR against the dense system in the space of the parameters."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from retape import RetapeError, capture_layers
from retape.optim import SR, NonFiniteError
from tests.layers.oracle import flat, in_double, jacobian
from tests.optim.helpers import feed, same, saved, train, twins
from tests.zoo import ZOO, Net


def covariance(model, losses, center=True):
    parts = (losses.real, losses.imag) if losses.is_complex() else (losses,)
    rows = [jacobian(model, part) for part in parts]
    rows = torch.cat([part - center * part.mean(0) for part in rows])
    return rows.T @ rows / len(losses)


def follow(model, run, lr=0.1, damping=0.01, momentum=0.5, bound=None, center=True, **tolerance):
    """Take three steps with two losses, each checked against dense algebra."""
    opt = SR(model, lr, damping, momentum, norm_constraint=bound, center=center)
    trainable = [p for p in model.parameters() if p.requires_grad]
    previous, factors = 0, []
    for _ in range(3):
        opt.zero_grad()
        with capture_layers(model) as layers:
            losses = run()
        opt.update_curvature(layers, losses)
        assert all(p.grad is None for p in trainable)
        matrix = covariance(model, losses, center)
        matrix.diagonal().add_(damping)
        (losses * torch.randn_like(losses)).real.sin().mean().backward()
        gradient = flat([torch.zeros_like(p) if p.grad is None else p.grad for p in trainable])
        previous = torch.linalg.solve(matrix, gradient + damping * momentum * previous)
        length = lr**2 * previous @ matrix @ previous
        factors.append(1 if bound is None else min(1, math.sqrt(bound / length)))
        expected = flat(trainable) - lr * factors[-1] * previous
        opt.step()
        assert_close(flat(trainable), expected, **tolerance)
    return factors


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("name", ZOO)
def test_zoo(name, center, device):
    case = in_double(name, device)
    follow(case.model, case.per_example, bound=0.1, center=center)


@pytest.mark.parametrize("bound", [1e-6, 10.0])
def test_factored_layers_and_the_norm_constraint(bound, device):
    model = nn.Sequential(nn.Embedding(12, 14), nn.Linear(14, 14), nn.Tanh(), nn.Linear(14, 1))
    model.to(device, torch.float64)
    tokens = torch.randint(12, (9, 2), device=device)
    factors = follow(model, lambda: model(tokens).sum((1, 2)), bound=bound)
    assert (max(factors) < 1) == (bound < 1)


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_complex_log_psi(dtype, center, device):
    model = nn.Linear(3, 4).to(device) if dtype == torch.float64 else nn.Linear(3, 4, dtype=dtype)
    x = torch.randn(12, 3, device=device).to(dtype)
    model = model.to(device) if dtype.is_complex else model.double()

    def log_psi():
        out = model(x)
        return (out if dtype.is_complex else torch.complex(*out.chunk(2, 1))).cosh().log().sum(1)

    follow(model, log_psi, center=center)


def test_single_precision_survives_a_small_damping(device):
    layer, x = nn.Linear(20, 1).to(device), 30 * torch.randn(64, 20, device=device)
    follow(layer, lambda: layer(x)[:, 0], damping=1e-6, momentum=0, center=False, rtol=0, atol=1e-6)


def test_it_finds_the_ground_state_of_a_ring_of_spins(device):
    """Two Ising spins in a transverse field have the energy -sqrt(1 + 4 h^2)."""
    states = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]], device=device).double()
    flips = (states @ states.T == 0).double()
    hamiltonian = (-states.prod(1).diag() - 0.7 * flips).to(torch.complex128)
    model = nn.Linear(2, 3, dtype=torch.complex128).to(device)
    opt = SR(model, momentum=0.5, norm_constraint=1e-2)
    for _ in range(120):
        opt.zero_grad()
        with capture_layers(model) as layers:
            table = model(states.to(torch.complex128)).cosh().log().sum(1)
        psi = table.detach().exp()
        drawn = torch.multinomial(psi.abs().square(), 64, replacement=True)
        with capture_layers(model) as layers:
            log_psi = model(states[drawn].to(torch.complex128)).cosh().log().sum(1)
        energy = (hamiltonian @ psi / psi)[drawn]
        opt.update_curvature(layers, log_psi)
        (2 * ((energy - energy.mean()).conj() * log_psi).real.mean()).backward()
        opt.step()
    exact = (psi.conj() @ hamiltonian @ psi / psi.abs().square().sum()).real
    assert abs(exact + math.sqrt(1 + 4 * 0.7**2)) < 1e-4


@pytest.mark.parametrize("name", ["mlp", "tied_embedding", "einsum_envelope"])
def test_accumulation_equals_one_large_batch(name, device):
    whole, parts = twins(name, device)
    opt = SR(whole.model, damping=0.1)
    feed(whole.model, opt, whole.inputs[0])
    opt.step()
    opt = SR(parts.model, damping=0.1)
    for x in parts.inputs[0].split([3, 1]):
        feed(parts.model, opt, x, loss_weight=len(x) / 4)
    opt.step()
    same(whole.model, parts.model, rtol=1e-3, atol=1e-4)


def test_groups_have_their_own_rates_and_dampings(device):
    layer = nn.Linear(3, 2).to(device, torch.float64)
    groups = [{"params": [layer.weight]}, {"params": [layer.bias], "damping": 0.5, "lr": 0.2}]
    opt = SR(layer, 0.1, 0.01, params=groups, norm_constraint=None)
    with capture_layers(layer) as layers:
        losses = layer(torch.randn(5, 3).to(layer.weight)).sin().sum(1)
    matrix, start = covariance(layer, losses), flat(layer.parameters())
    opt.backward(layers, losses)
    opt.step()
    dampings, rates = start.new_tensor([[0.01, 0.1]] * 6 + [[0.5, 0.2]] * 2).T
    gradient = flat([p.grad for p in layer.parameters()])
    expected = start - rates * torch.linalg.solve(matrix + dampings.diag(), gradient)
    assert_close(flat(layer.parameters()), expected)


def test_an_input_that_is_overwritten_before_the_step(device):
    first = Net(lambda net, x: x @ net.weight, weight=nn.Parameter(torch.randn(9, 9))).to(device)
    second, x = copy.deepcopy(first), torch.randn(4, 9, device=device)
    for model in (first, second):
        feed(model, opt := SR(model), x)
        if model is second:
            x.zero_()
        opt.step()
    same(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_batch_changes_nothing(poison, device):
    case = ZOO["einsum_envelope"](device)
    opt = SR(case.model)
    train(case, opt)
    for pending in (False, True):
        if pending:
            feed(case.model, opt, case.inputs[0])
        state, model = saved(opt), copy.deepcopy(case.model)
        bad = case.inputs[0].repeat(3, 1, 1)
        bad[1, 0, 0] = poison
        with pytest.raises(NonFiniteError, match="curvature that is not finite"):
            feed(case.model, opt, bad)
        with pytest.raises(NonFiniteError, match="gradient that is not finite"):
            opt.step()
        assert saved(opt) == state
        same(case.model, model, rtol=0, atol=0)
    assert math.isfinite(train(case, opt, 2))


@pytest.mark.parametrize("scale", [2.0**10, 2.0**100])
def test_a_grad_scaler(scale, device):
    plain, scaled = twins("einsum_envelope", device)
    train(plain, SR(plain.model, damping=0.1))
    opt, scaler = SR(scaled.model, damping=0.1), torch.amp.GradScaler(device.type, scale)
    with capture_layers(scaled.model) as layers:
        losses = scaled.per_example()
    opt.backward(layers, losses, scaler=scaler)
    scaler.step(opt)
    same(scaled.model, plain.model)


def test_overflow_under_a_scaler_is_skipped(device):
    case, start = twins("mlp", device)
    opt, scaler = SR(case.model), torch.amp.GradScaler(device.type, 2.0**40)
    for _ in range(3):
        opt.zero_grad()
        with torch.autocast(device.type, torch.float16), capture_layers(case.model) as layers:
            losses = case.per_example().float()
        opt.backward(layers, losses, scaler=scaler)
        scaler.step(opt)
        scaler.update()
    assert scaler.get_scale() == 2.0**37
    same(case.model, start.model, rtol=0, atol=0)


def test_mistakes_are_named(device):
    model = nn.Linear(3, 2).to(device)
    with capture_layers(model) as layers:
        out = model(torch.randn(4, 3, device=device))
    out.sum().backward(retain_graph=True)
    groups = [{"params": [model.bias], "center": False}, {"params": [model.weight]}]

    def step(losses, **options):
        (opt := SR(model, **options)).update_curvature(layers, losses)
        opt.step()

    for mistake, message in [
        (lambda: SR(model.parameters()), "SR takes the model itself"),
        (lambda: SR(model, damping=0), "`damping` must be a positive"),
        (lambda: SR(model, center=None), "`center` must be"),
        (lambda: SR(model).step(), "no examples for this step"),
        (lambda: step(out.sum(1), params=groups), "disagree about `center`"),
        (lambda: step(out.sum()), r"shape \(B,\)"),
        (lambda: step(out[:1, 0], damping=1.0), "a single example"),
        (lambda: step(1e9 * out[:, 0].repeat(2), damping=1e-30), "lost in the rounding"),
        (lambda: SR(model).backward(layers, 1j * out.sum(1)), "complex loss"),
        (lambda: SR(nn.Linear(3, 2)).update_curvature(layers, out.sum(1)), "same model"),
    ]:
        with pytest.raises(RetapeError, match=message):
            mistake()
