"""The physics of examples/atoms.py, against known values."""

import math
import runpy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support import ROOT

atoms = runpy.run_path(str(ROOT / "examples" / "atoms.py"))


class Screened(nn.Module):
    """Helium's best product of two exponentials, whose energy is -(27/16)^2."""

    nuclei, charges, spins = torch.zeros(1, 3), torch.tensor([2.0]), (1, 1)

    def forward(self, x):
        return -27 / 16 * x.norm(dim=2).sum(1)


def test_sampler_energy_and_error_bar():
    energy, error, variance = atoms["evaluate"](Screened(), range(30), 512)
    assert abs(energy + (27 / 16) ** 2) < 3 * error < 0.05
    assert error > 0.9 * math.sqrt(variance / (30 * 512))  # no less than for independent samples


def test_the_nuclei_repel_each_other():
    model = atoms["WaveFunction"](atoms["SYSTEMS"]["h2"])
    model.forward = lambda x: -x.square().sum((1, 2)) / 2
    x = torch.randn(5, 2, 3)
    potential = 1 / 1.4 + 1 / (x[:, 0] - x[:, 1]).norm(dim=1)
    potential -= (1 / torch.cdist(x, model.nuclei[None])).sum((1, 2))
    assert_close(atoms["local_energy"](model, x), 3 - x.square().sum((1, 2)) / 2 + potential)


@pytest.mark.parametrize("n", [1, 2, 3])
def test_determinants(n):
    matrices = torch.randn(4, n, 5, n)
    assert_close(atoms["determinant"](matrices), matrices.transpose(1, 2).det())


def test_lithium_is_antisymmetric_and_has_its_cusps():
    model = atoms["WaveFunction"](atoms["SYSTEMS"]["lithium"]).double()
    x, near = torch.randn(6, 3, 3).double(), 1e-7 * torch.randn(6, 3).double()
    assert_close(model(x), model(x[:, [1, 0, 2]]))
    assert model(torch.stack([x[:, 1] + near, x[:, 1], x[:, 2]], 1)).max() < -12
    for place in (near, x[:, 0] + near):
        met = torch.stack([x[:, 0], x[:, 1], place], 1)
        assert atoms["local_energy"](model, met).abs().max() < 1e3


def test_a_short_run_nears_the_known_energy():
    model = atoms["WaveFunction"](system := atoms["SYSTEMS"]["helium"])
    opt = atoms["make_optimizer"]("sr", model)
    list(atoms["train"](model, atoms["Sampler"](model, 96), opt, torch.arange(60).div(60).tolist()))
    energy, _, variance = atoms["evaluate"](model, range(8), 256)
    assert abs(energy - system.exact) < 0.01 and variance < 0.02
