"""What K-FAC's choices cost and gain: parameters without a rule, a PDE's curvature, and damping.

python benchmarks/curvature.py cliffs
python benchmarks/curvature.py poisson
python benchmarks/curvature.py damping
"""

import argparse
import math
import statistics
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import retape
from retape.cli.timing import interleave, ratio


class Encoder(nn.Module):
    def __init__(self, learned):
        super().__init__()
        self.stem, self.head = nn.Linear(16, 64), nn.Linear(64, 10)
        self.position = nn.Parameter(torch.randn(1, 16, 64), requires_grad=learned)
        self.block = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.1, batch_first=True)

    def forward(self, x):
        return self.head(self.block(F.dropout(self.stem(x) + self.position, 0.1)).mean(1))


def classifier_step(model, opt, x, y, adapt=False):
    opt.zero_grad()
    with retape.capture_layers(model) as layers:
        logits = model(x)
    opt.update_curvature(layers, retape.optim.sampled_cross_entropy(logits))
    F.cross_entropy(logits, y).backward()
    if adapt:
        opt.step(adapt_to=lambda: F.cross_entropy(model(x), y))
    else:
        opt.step()


class Solution(nn.Module):
    """A function on the unit square that is zero on its boundary."""

    def __init__(self):
        super().__init__()
        hidden = nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh()
        self.body = nn.Sequential(*hidden, nn.Linear(32, 1))

    def forward(self, x):
        return self.body(2 * x - 1)[:, 0] * (4 * x * (1 - x)).prod(1)


def exact(x):
    return (math.pi * x).sin().prod(1)


def poisson_step(model, opt, curvature):
    """A step on the residual of `-laplacian(u) = 2 pi^2 sin(pi x) sin(pi y)` at 256 new points."""
    x = torch.rand(256, 2, requires_grad=True)
    opt.zero_grad()
    with retape.capture_layers(model) as layers:
        u = model(x)
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    rows = [torch.autograd.grad(part.sum(), x, create_graph=True)[0] for part in slope.T]
    residual = rows[0][:, 0] + rows[1][:, 1] + 2 * math.pi**2 * exact(x.detach())
    if curvature is not None:
        opt.update_curvature(layers, residual if curvature == "residual" else 100 * u)
    (residual.square().mean() / 2).backward()
    opt.step()


def cliffs():
    def encoder(learned):
        model, x, y = Encoder(learned), torch.randn(64, 16, 16), torch.randint(10, (64,))
        opt = retape.optim.KFAC(model)
        return lambda: classifier_step(model, opt, x, y)

    def pde(curvature):
        opt = retape.optim.KFAC(model := Solution())
        return lambda: poisson_step(model, opt, curvature)

    for title, base, other in [
        ("learned positions, against frozen ones", encoder(False), encoder(True)),
        ("curvature from the residual, against the output", pde("output"), pde("residual")),
    ]:
        seconds = interleave({"base": base, "other": other}, 10)
        print(
            title,
            "{:.2f}x (interval {:.2f} to {:.2f})".format(*ratio(seconds["other"], seconds["base"])),
        )


def poisson(seconds=6):
    def error(make, rate, curvature, seed):
        torch.manual_seed(seed)
        opt = make((model := Solution()), rate)
        start = time.process_time()
        while (spent := time.process_time() - start) < seconds:
            opt.param_groups[0]["lr"] = rate * (1 - spent / seconds)
            poisson_step(model, opt, curvature)
        x = torch.rand(10_000, 2)
        return ((model(x) - exact(x)).norm() / exact(x).norm()).item()

    def adam(model, rate):
        return torch.optim.Adam(model.parameters(), rate)

    def kfac(model, rate):
        return retape.optim.KFAC(model, rate, 1e-4, momentum=0.9, norm_constraint=1e-2)

    def sr(model, rate):
        return retape.optim.SR(model, rate, 1e-4, center=False, norm_constraint=1e-1)

    print(f"relative error after {seconds} s, median of three seeds at the best rate for the first")
    for title, make, rates, curvature in [
        ("Adam", adam, (0.03, 0.1, 0.3), None),
        ("K-FAC, scaled output", kfac, (0.1, 0.3, 1.0), "output"),
        ("K-FAC, residual", kfac, (0.01, 0.03, 0.1), "residual"),
        ("SR, residual", sr, (0.3, 1.0, 3.0), "residual"),
    ]:
        tried = {rate: error(make, rate, curvature, 0) for rate in rates}
        rate = min(tried, key=tried.get)
        errors = [tried[rate], *(error(make, rate, curvature, seed) for seed in (1, 2))]
        print(
            f"  {title:21} {statistics.median(errors):.1e}; by rate",
            *(f"{r:g}: {e:.1e}" for r, e in tried.items()),
        )


def damping():
    digits = load_digits()
    x, y = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)

    def loss(start, adapt, corrected, seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
        options = {"norm_constraint": None, "eigenvalue_correction": corrected}
        opt = retape.optim.KFAC(model, 0.3, start, **options)
        try:
            for batch in torch.randint(len(x), (60, 512)):
                classifier_step(model, opt, x[batch], y[batch], adapt)
        except retape.optim.NonFiniteError:
            return math.inf
        return F.cross_entropy(model(x), y).item()

    starts = (1e-8, 1e-5, 1e-2, 1e1)
    print(f"{'training loss, by initial damping':34}", *(f"{start:8g}" for start in starts))
    for corrected in (False, True):
        for adapt in (False, True):
            title = f"{'EKFAC' if corrected else 'K-FAC'}, {'adaptive' if adapt else 'fixed'}"
            found = [[loss(s, adapt, corrected, seed) for seed in range(3)] for s in starts]
            print(f"{title:34}", *(f"{statistics.median(losses):8.2g}" for losses in found))


def main():
    parts = {part.__name__: part for part in (cliffs, poisson, damping)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    parts[parser.parse_args().part]()


if __name__ == "__main__":
    main()
