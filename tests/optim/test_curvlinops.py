"""The curvature operator against what curvlinops computes for the same model and data.

curvlinops needs torchvision, so its results are stored. To compute them again:

    pip install curvlinops-for-pytorch==3.0.1
    python -m tests.optim.test_curvlinops
"""

import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from retape import capture_layers
from retape.optim import KFAC
from tests.layers.oracle import flat

FIXTURE = Path(__file__).parent / "fixtures" / "curvlinops.pt"
CASES = list(itertools.product(["expand", "reduce"], [False, True]))
DAMPING, SIZES = 0.1, [27, 13]


def build():
    first = nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*first, nn.Linear(12, 4), nn.Tanh(), nn.Linear(4, 3)).double()


def batches(stored):
    return list(zip(stored["x"].split(SIZES), stored["y"].split(SIZES), strict=True))


def plain(model, x, y):
    return F.cross_entropy(model(x), y, reduction="none"), None


def padded(model, x, y):
    hidden = model[0](F.pad(x, (0, 2, 0, 1), value=7.0))[..., :2, :2]
    return plain(model[1:], hidden, y)


def packed(model, x, y):
    """The images lie side by side in one, and the windows across two of them go unused."""
    hidden = model[0](torch.cat(list(x), 2)[None])[0]
    return plain(model[1:], F.pad(hidden, (0, 1)).unflatten(2, (-1, 3))[..., :2].movedim(2, 0), y)


def weighted(model, x, y):
    """Each example's weight is split between two copies, and other examples have none."""
    shares = torch.rand_like(x[:, 0, 0, 0])
    weights = 5 * torch.cat([shares, 0 * shares, 1 - shares])
    return plain(model, torch.cat([x, 9 * x, x]), y.repeat(3))[0], weights


def functional(model, x, y):
    return plain(model[1:], F.conv2d(x, model[0].weight, model[0].bias), y)


@pytest.mark.parametrize("run", [plain, padded, packed, weighted, functional])
@pytest.mark.parametrize(("sharing", "corrected"), CASES)
def test_products_solutions_and_determinant(sharing, corrected, run, device):
    stored, model = torch.load(FIXTURE, device, weights_only=True), build().to(device)
    model.load_state_dict(stored["model"])
    opt = KFAC(model, sharing=sharing, eigenvalue_correction=corrected)
    for again in range(1 + corrected):
        if again:
            opt.step()
        for x, y in batches(stored):
            with capture_layers(model) as layers:
                losses, weights = run(model, x, y)
            opt.update_curvature(layers, losses, weights=weights)

    def applied(method):
        named, results = dict(model.named_parameters()), []
        for column in stored["vectors"].T:
            parts = zip(
                named.items(), column.split([p.numel() for p in named.values()]), strict=True
            )
            results.append(flat(method({name: x.view_as(p) for (name, p), x in parts}).values()))
        return torch.stack(results, 1)

    actual = {
        "multiply": applied(opt.curvature().multiply),
        "solve": applied(opt.curvature(DAMPING).solve),
        "logdet": opt.curvature(DAMPING).logdet(),
    }
    assert_close(actual, stored["results"][sharing, corrected])


def write_fixture():
    import curvlinops

    torch.manual_seed(0)
    model = build()
    identity = torch.eye(sum(p.numel() for p in model.parameters())).double()
    stored = {
        "model": model.state_dict(),
        "x": torch.randn(sum(SIZES), 2, 3, 3).double(),
        "y": torch.randint(3, (sum(SIZES),)),
        "vectors": torch.randn(len(identity), 3).double(),
        "results": {},
    }
    for sharing, corrected in CASES:
        kind = curvlinops.EKFACLinearOperator if corrected else curvlinops.KFACLinearOperator
        options = {"fisher_type": "empirical", "separate_weight_and_bias": False}
        arguments = model, nn.CrossEntropyLoss(), list(model.parameters()), batches(stored)
        matrix = kind(*arguments, kfac_approx=sharing, **options)
        inverse = curvlinops.KFACInverseLinearOperator(matrix, DAMPING, use_exact_damping=True)
        stored["results"][sharing, corrected] = {
            "multiply": (matrix @ stored["vectors"]).detach(),
            "solve": (inverse @ stored["vectors"]).detach(),
            "logdet": (matrix @ identity + DAMPING * identity).logdet().detach(),
        }
    torch.save(stored, FIXTURE)


if __name__ == "__main__":
    write_fixture()
