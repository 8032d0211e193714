import argparse
import runpy

import torch
from torch.testing import assert_close

from tests.support import ROOT

vmc = runpy.run_path(str(ROOT / "examples" / "vmc.py"))


def test_local_energy_of_the_exact_free_state():
    x = torch.randn(6, 3, dtype=torch.float64, requires_grad=True)
    log_psi = torch.linalg.vander(x).det().abs().log() - x.square().sum(1) / 2
    assert_close(vmc["local_energy"](log_psi, x, 0.0), torch.full_like(log_psi, 4.5))


def test_a_short_run_nears_the_known_energy():
    args = argparse.Namespace(optimizer="kfac", lr=None, steps=80, moves=3, rounds=10, v0=10.0)
    model = vmc["WaveFunction"](2)
    sampler = vmc["Sampler"](model, 128, 2)
    sampler.advance(30)
    vmc["train"](model, sampler, args, lambda _: None)
    energy, error = vmc["evaluate"](model, sampler, args, lambda _: None)
    assert abs(energy - 2.425619) < 0.02 and 0 < error < 0.01
