"""Real tokens a second for GRUCell(256, 256), batch 32, on sequences of log-normal length."""

import argparse
import statistics
from functools import partial

import torch
from timing import interleave, ratio
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence

import retape

SIZE, ROWS = 256, 32


def make_sequences(count):
    """Lengths have median 40, sigma 1 and a cap of 600."""
    lengths = (40 * torch.randn(count).exp()).round().clamp(1, 600).long()
    return [torch.randn(length, SIZE) for length in lengths.tolist()]


def batches(sequences):
    return [sequences[first : first + ROWS] for first in range(0, len(sequences), ROWS)]


def step(cell, x, h):
    h = cell(x, h)
    return h, h.square().mean(1)


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def padded(cell, optimizer, sequences):
    for batch in batches(sequences):
        lengths = torch.tensor([len(sequence) for sequence in batch])
        h, losses = torch.zeros(len(batch), SIZE), []
        for x in pad_sequence(batch):
            h, loss = step(cell, x, h)
            losses.append(loss)
        (torch.stack(losses) * (torch.arange(len(losses))[:, None] < lengths)).sum().backward()
        update(optimizer)


def shrinking(cell, optimizer, sequences):
    for batch in batches(sequences):
        packed = pack_sequence(batch, enforce_sorted=False)
        h, losses = torch.zeros(len(batch), SIZE), []
        for x in packed.data.split(packed.batch_sizes.tolist()):
            h, loss = step(cell, x, h if len(x) == len(h) else h[: len(x)])
            losses.append(loss)
        torch.cat(losses).sum().backward()
        update(optimizer)


def sorted_and_shrinking(cell, optimizer, sequences):
    shrinking(cell, optimizer, sorted(sequences, key=len))


def always_full(cell, optimizer, sequences):
    """The ceiling: as many tokens, regrouped into sequences of one length."""
    shrinking(cell, optimizer, torch.cat(sequences).split(64))


def continuous(cell, optimizer, sequences, merge):
    initial = torch.zeros(SIZE)
    for _ in retape.ContinuousBatch(
        partial(step, cell), sequences, initial, rows=ROWS, merge=merge
    ):
        update(optimizer)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--merge", type=int, nargs="+", default=[8 * ROWS])
    args = parser.parse_args()

    torch.manual_seed(0)
    sequences, cell = make_sequences(args.sequences), nn.GRUCell(SIZE, SIZE)
    optimizer = torch.optim.SGD(cell.parameters(), lr=1e-6)
    trainers = {f.__name__: f for f in (padded, shrinking, sorted_and_shrinking, always_full)}
    trainers |= {f"continuous, merge={n}": partial(continuous, merge=n) for n in args.merge}
    continuous(cell, optimizer, sequences[: 2 * ROWS], ROWS)  # Warms up, and loads the extension.
    contenders = {name: partial(f, cell, optimizer, sequences) for name, f in trainers.items()}
    seconds = interleave(contenders, args.rounds, warmup=0)

    tokens = sum(map(len, sequences))
    print(f"{len(sequences)} sequences, {tokens:,} tokens, {torch.get_num_threads()} threads")
    print(f"{'':24}{'tokens/s':>9}{'x padded':>10}{'x shrinking':>13}")
    for name, times in seconds.items():
        over = [ratio(seconds[baseline], times)[0] for baseline in ("padded", "shrinking")]
        print(f"{name:24}{tokens / statistics.median(times):9,.0f}{over[0]:10.2f}{over[1]:13.2f}")


if __name__ == "__main__":
    main()
