"""What `cut` and `Window` cost on a stream."""

import argparse
import time
from collections import deque
from functools import partial

import psutil
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import retape
from retape.cli.timing import interleave, ratio


def with_window(cell, optimizer, inputs, k1, k2):
    """Yield after each update. Every trainer here has this form."""
    h, loss = torch.zeros(inputs.shape[1], cell.hidden_size), 0
    window = retape.Window(k2)
    while True:
        with window:
            for x in inputs[:k1]:
                h = window.push(cell(x, h))
                loss = loss + h.square().mean()
            window.backward(loss)
            update(optimizer)
            loss = 0
        yield


def with_cut(cell, optimizer, inputs, k1, k2):
    """Weights stay fixed here, since only a `Window` keeps the old ones."""
    states = deque([torch.zeros(inputs.shape[1], cell.hidden_size)])
    while True:
        for x in inputs[:k1]:
            states.append(cell(x, states[-1]))
            if len(states) > k2:
                retape.cut(states.popleft())
        states[-1].square().mean().backward(retain_graph=True)
        optimizer.zero_grad()
        yield


def running_again(cell, optimizer, inputs, k1, k2):
    """Plain PyTorch: run all k2 steps forward for each update. With k1 = k2, the detach loop."""
    start = torch.zeros(inputs.shape[1], cell.hidden_size)
    while True:
        h, loss = start, 0
        for t, x in enumerate(inputs[:k2], 1):
            h = cell(x, h)
            if t == k1:
                start = h.detach()
            if t > k2 - k1:
                loss = loss + h.square().mean()
        loss.backward()
        update(optimizer)
        yield


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


class Checkpointed(nn.GRUCell):
    def forward(self, x, h):
        return checkpoint(super().forward, x, h, use_reentrant=False)


def start(trainer, size, rows, k1, k2, kind=nn.GRUCell):
    torch.manual_seed(0)
    cell = kind(size, size)
    optimizer = torch.optim.SGD(cell.parameters(), lr=1e-3)
    return trainer(cell, optimizer, torch.randn(k2, rows, size), k1, k2)


def advance(run, updates):
    for _ in range(updates):
        next(run)


def flat(steps):
    print(f"{steps:,} steps, GRUCell(16, 16), batch 4, backward every 10 steps through 20")
    for trainer in (with_window, with_cut):
        run, seconds, rss = start(trainer, 16, 4, 10, 20), [], []
        for _ in range(10):
            began = time.process_time()
            advance(run, steps // 100)
            seconds.append(time.process_time() - began)
            rss.append(psutil.Process().memory_info().rss / 2**20)
        print(f"  {trainer.__name__}: last tenth / second tenth = {seconds[9] / seconds[1]:.2f}")
        print("    seconds", *(f"{value:.2f}" for value in seconds))
        print("    RSS MiB", *(f"{value:.1f}" for value in rss))


def window(rounds, kind):
    print("Window's time over plain PyTorch's: median (interval)")
    for size, rows in ((256, 32), (64, 16), (16, 4)):
        for k1, k2 in ((50, 50), (25, 50), (10, 50)):
            contenders = {
                trainer.__name__: partial(advance, start(trainer, size, rows, k1, k2, kind), 2)
                for trainer in (with_window, running_again)
            }
            seconds = interleave(contenders, rounds, warmup=3)
            median, low, high = ratio(seconds["with_window"], seconds["running_again"])
            baseline = "the detach loop" if k1 == k2 else "running the window again"
            print(
                f"  GRUCell({size}, {size}), batch {rows}, k1={k1}, k2={k2}: "
                f"{median:.2f} ({low:.2f} to {high:.2f}) of {baseline}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["flat", "window"])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--checkpoint", action="store_true", help="every step, on both sides")
    args = parser.parse_args()
    if args.part != "window":
        flat(args.steps)
    if args.part != "flat":
        window(args.rounds, Checkpointed if args.checkpoint else nn.GRUCell)
