"""Weighted examples, against repeated ones and against dense algebra."""

import math
import runpy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from retape import RetapeError, capture_layers
from retape.optim import KFAC, SR, NonFiniteError
from tests.layers.oracle import example_gradients, flat, in_double, jacobian
from tests.optim.helpers import dense, saved
from tests.support import ROOT

CASES = ["sequence_mlp", "tied_embedding", "frozen", "grouped_conv", "einsum_envelope", "embedding"]


def update(model, opt, x, weights=None):
    with capture_layers(model) as layers:
        losses = model(x).sin().flatten(1).sum(1)
    opt.update_curvature(layers, losses, weights=weights)


def matrices(opt):
    return [b.diagonal if b.kind == "diagonal" else dense(b) for b in opt.blocks().values()]


@pytest.mark.parametrize("options", [{}, {"sharing": "reduce"}, {"max_factor_size": 0}])
@pytest.mark.parametrize("name", [*CASES, "attention", "lstm"])
def test_whole_weights_equal_repeated_examples(name, options, device):
    case = in_double(name, device)
    model, (x,), counts = case.model, case.inputs, torch.tensor([3, 0, 1, 2], device=device)
    repeated, weighted = (KFAC(model, eigenvalue_correction=True, **options) for _ in range(2))
    vector = {name: torch.randn_like(p) for name, p in model.named_parameters() if p.requires_grad}
    for again in (False, True):
        update(model, repeated, x.repeat_interleave(counts, 0))
        update(model, weighted, x[:2], counts[:2])
        update(model, weighted, x[2:])
        update(model, weighted, x[2:], counts[2:] - 1)
        assert_close(matrices(weighted), matrices(repeated))
        if not again:
            repeated.step()
            weighted.load_state_dict(repeated.state_dict())  # the same eigenvectors
    assert_close(weighted.curvature().multiply(vector), repeated.curvature().multiply(vector))


@pytest.mark.parametrize("size", [1e-200, 1.0, 1e200])
def test_only_ratios_matter(size, device):
    """A linear model's block is exact, and its factors have single precision."""
    layer, x = nn.Linear(3, 1, bias=False).to(device), torch.randn(9, 3, device=device)
    weights = torch.rand(9).double() * torch.tensor(
        [1e-60, 1, 5], dtype=torch.float64
    ).repeat_interleave(3)
    opt = KFAC(layer)
    for rows, own in zip(x.split(3), weights.split(3), strict=True):
        with capture_layers(layer) as layers:
            opt.update_curvature(layers, layer(rows)[:, 0], weights=size * own)
        opt.load_state_dict(opt.state_dict())
    assert_close(matrices(opt)[0], x.T * (weights / weights.sum()).to(x) @ x)


def test_shared_rows_are_unbiased(device):
    layer, weights = nn.Linear(2, 2).to(device), torch.tensor([0.1, 0, 3, 1], device=device)
    slopes = torch.tensor([[4.0, 3], [9, 9], [1, 0.5], [1, 2]], device=device)
    opt = KFAC(layer)
    with capture_layers(layer) as layers:
        losses = (layer(torch.ones(1, 2, device=device)) * slopes).sum(1)
    for _ in range(300):
        opt.update_curvature(layers, losses, weights=weights)
    rows = example_gradients(layer, losses)["bias"]
    expected = torch.kron(rows.T * weights @ rows / weights.sum(), rows.new_ones(3, 3))
    assert_close(matrices(opt)[0], expected, rtol=0.2, atol=0)


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("kinds", ["real real", "complex complex", "real complex"])
def test_sr_against_the_dense_system(kinds, center, device):
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2)).to(device, torch.float64)
    opt = SR(model, 1.0, 0.01, norm_constraint=None, center=center)
    weights = torch.rand(10, dtype=torch.float64, device=device) ** 4 * (torch.arange(10) != 3).to(
        device
    )
    rows = []
    for kind, own in zip(kinds.split(), weights.split([4, 6]), strict=True):
        with capture_layers(model) as layers:
            real, imaginary = model(torch.randn(len(own), 3).to(own)).T
        log_psi = real if kind == "real" else torch.complex(real, imaginary)
        opt.update_curvature(layers, log_psi, weights=1e-80 * own)
        rows.append(jacobian(model, real) + 1j * (kind != "real") * jacobian(model, imaginary))
    opt.load_state_dict(opt.state_dict())
    rows, shares = torch.cat(rows), (weights / weights.sum())[:, None]
    rows = rows - center * (shares * rows).sum(0)
    matrix = (rows.mH @ (shares * rows)).real + 0.01 * torch.eye(rows.shape[1]).to(shares)
    for p in model.parameters():
        p.grad = torch.randn_like(p)
    direction = torch.linalg.solve(matrix, flat([p.grad for p in model.parameters()]))
    expected = flat(model.parameters()) - direction
    opt.step()
    assert_close(flat(model.parameters()), expected)


@pytest.mark.parametrize("kind", [KFAC, SR])
def test_weights_that_cannot_be_used_change_nothing(kind, device):
    layer, x = nn.Linear(3, 2).to(device), torch.randn(2, 3, device=device)
    opt, weights = kind(layer), torch.ones(2, dtype=torch.float64, requires_grad=True)
    update(layer, opt, x, weights)
    before = saved(opt)
    weights.data.zero_()  # the optimizer has a copy
    update(layer, opt, x, weights)
    for bad, error, message in [
        ([1, 1], RetapeError, "got list"),
        (torch.ones(2, 1), RetapeError, r"one entry for each example, \(2,\)"),
        (torch.ones(2, dtype=torch.cfloat), RetapeError, "real tensor"),
        (torch.tensor([1, -0.5]), RetapeError, "negative entry, -0.5"),
        (torch.tensor([1, math.nan]), NonFiniteError, "`weights` holds NaN"),
        (torch.tensor([1, math.inf]), NonFiniteError, "`weights` holds NaN"),
    ]:
        with pytest.raises(error, match=message):
            update(layer, opt, x, bad)
    with capture_layers(layer) as layers:
        scaler = torch.amp.GradScaler(device.type)
        opt.update_curvature(layers, layer(x).sum(1), weights=bad, scaler=scaler)
    assert saved(opt) == before


def test_full_sums_reach_the_ground_state_of_ten_spins():
    ising = runpy.run_path(str(ROOT / "examples" / "ising.py"))
    _, hamiltonian = ising["problem"](10, 1.0)
    exact = -2 / math.sin(math.pi / 20)  # of the free fermions that the ring maps to
    assert_close(torch.linalg.eigvalsh(hamiltonian.to_dense())[0].item(), exact)
    assert -1e-12 < ising["solve"](10, 1.0, 1e-6) - exact < 1e-6
