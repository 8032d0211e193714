"""A reversible residual network, whose activation memory does not grow with depth.

Each block computes `new = old + f(current)`, so `old = new - f(current)`. `rebuild` tells the tape
that, and a rule has it recompute what lies inside `f`. A float subtraction does not undo an
addition to the last bit, hence `exact=False`; the table shows what that does to the gradient.
"""

import argparse

import torch
from torch import nn

import retape


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.f = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, old, current):
        new = old + self.f(current)
        retape.rebuild(old, self.inverse, new, current, exact=False)
        return current, new

    def inverse(self, new, current):
        return new - self.f(current)


class Reversible(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, x):
        old, current = (half.clone() for half in x.chunk(2, dim=-1))
        for block in self.blocks:
            old, current = block(old, current)
        return torch.cat([old, current], dim=-1)


def gradient(loss, model):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a small run, to see that it works")
    args = parser.parse_args()
    rows, width, depths = (256, 32, (4, 16)) if args.quick else (1024, 128, (4, 16, 64))
    torch.manual_seed(0)
    x = torch.randn(rows, 2 * width)

    print("depth  plain MiB  tape's peak MiB  gradient error")
    for depth in depths:
        model = Reversible(width, depth)
        expected = gradient(model(x).square().mean(), model)

        tape = retape.Tape(retape.Rule(retape.Recompute(), module="blocks.*"), model=model)
        with tape:
            loss = model(x).square().mean()
        error = (gradient(loss, model) - expected).norm() / expected.norm()

        report = tape.report()
        saved, peak = report.saved_bytes / 2**20, report.peak_bytes / 2**20
        print(f"{depth:5}{saved:11.1f}{peak:17.1f}{error:16.1e}")


if __name__ == "__main__":
    main()
