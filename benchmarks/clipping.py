"""Norms of per-example gradients, and a whole clipped gradient, against Opacus's ghost clipping.

Each figure includes the forward pass, and is a multiple of a plain forward and backward pass.

    pip install opacus
    python benchmarks/clipping.py
"""

import argparse
import copy
import statistics
import warnings

import torch
import torch.nn.functional as F
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import nn

import retape
from retape.cli.timing import interleave, ratio


def mlp():
    layers = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    return nn.Sequential(*layers), torch.randn(128, 784), torch.randint(10, (128,))


class Block(nn.Module):
    """Attention made of `Linear` layers, since Opacus refuses `MultiheadAttention`."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        hidden = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *hidden)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, vocabulary, length, width):
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        head = nn.LayerNorm(width), nn.Linear(width, vocabulary)
        self.body = nn.Sequential(Block(width), Block(width), *head)

    def forward(self, tokens):
        # Opacus needs the positions once for each example.
        places = torch.arange(tokens.shape[1]).repeat(len(tokens), 1)
        return self.body(self.words(tokens) + self.places(places))


def transformer():
    return Transformer(1000, 64, 128), *torch.randint(1000, (2, 16, 64))


def losses_of(model, x, y):
    losses = F.cross_entropy(model(x).flatten(0, -2), y.flatten(), reduction="none")
    return losses.view(len(x), -1).mean(1)


def clip(losses, norms):
    (losses * (1 / norms).clamp(max=1)).sum().backward()


def with_retape(model, x, y):
    def step(whole):
        model.zero_grad()
        with retape.capture_layers(model) as layers:
            losses = losses_of(model, x, y)
        norms = layers.per_example_norms(losses)
        if whole:
            clip(losses, norms)
        return norms

    return step


def with_opacus(model, x, y):
    """The passes of Opacus's own `DPTensorFastGradientClipping.backward`."""
    wrapped = GradSampleModuleFastGradientClipping(model, loss_reduction="sum")

    def step(whole):
        model.zero_grad()
        losses = losses_of(wrapped, x, y)
        losses.sum().backward(retain_graph=whole)
        norms = wrapped.get_norm_sample()
        if whole:
            model.zero_grad()
            wrapped.disable_hooks()
            clip(losses, norms)
            wrapped.enable_hooks()
        return norms

    return step


def compare(build, rounds):
    torch.manual_seed(0)
    model, x, y = build()
    ours, theirs = (make(copy.deepcopy(model), x, y) for make in (with_retape, with_opacus))
    torch.testing.assert_close(ours(False), theirs(False), rtol=1e-4, atol=0)

    def plain():
        model.zero_grad()
        losses_of(model, x, y).sum().backward()

    steps = {"plain": plain}
    for task, whole in (("norms", False), ("clipped gradient", True)):
        steps[f"{task}, retape"] = lambda whole=whole: ours(whole)
        steps[f"{task}, Opacus"] = lambda whole=whole: theirs(whole)
    seconds = interleave(steps, rounds, 3)
    print(f"\n{build.__name__}: plain step {statistics.median(seconds['plain']) * 1e3:.1f} ms")
    for task in ("norms", "clipped gradient"):
        own, other = seconds[f"{task}, retape"], seconds[f"{task}, Opacus"]
        costs = [ratio(times, seconds["plain"])[0] for times in (own, other)]
        print(f"  {task:17} retape {costs[0]:.2f}x, Opacus {costs[1]:.2f}x;", end=" ")
        print(
            "retape takes {:.2f} of its time (interval {:.2f} to {:.2f})".format(*ratio(own, other))
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Full backward hook is firing")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {args.rounds} rounds")
    for build in (mlp, transformer):
        compare(build, args.rounds)


if __name__ == "__main__":
    main()
