"""Real tokens a second for a fused recurrent layer, on sequences of log-normal length.

Every contender updates the weights after the same number of sequences.
"""

import argparse
import statistics
from functools import partial

import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence

import retape
from retape.cli.timing import interleave, ratio


def make_sequences(count, size):
    """Lengths have median 40, sigma 1 and a cap of 600."""
    lengths = (40 * torch.randn(count).exp()).round().clamp(1, 600).long()
    return [torch.randn(length, size) for length in lengths.tolist()]


def batches(sequences, size):
    return [sequences[first : first + size] for first in range(0, len(sequences), size)]


def padded(layer, sequences, merge, rows=None):
    """Yield once for each update, as all trainers here do. `rows` sorts and splits each batch."""
    for batch in batches(sequences, merge):
        for part in batches(sorted(batch, key=len), rows) if rows else [batch]:
            lengths = torch.tensor([len(sequence) for sequence in part])
            losses = layer(pad_sequence(part, batch_first=True))[0].square().mean(2)
            (losses * (torch.arange(losses.shape[1]) < lengths[:, None])).sum().backward()
        yield


def packed(layer, sequences, merge):
    for batch in batches(sequences, merge):
        layer(pack_sequence(batch, enforce_sorted=False))[0].data.square().mean(1).sum().backward()
        yield


def all_sorted(layer, sequences, merge):
    return padded(layer, sorted(sequences, key=len), merge)


def continuous(layer, sequences, merge, rows, chunk):
    def step(x, state):
        out, state = layer(x, state)
        return state, out.square().mean(2)

    zeros = torch.zeros(1, layer.hidden_size)
    initial = (zeros, zeros) if isinstance(layer, nn.LSTM) else zeros
    options = {"rows": rows, "merge": merge, "chunk": chunk, "state_dim": 1}
    return retape.ContinuousBatch(step, sequences, initial, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", choices=["LSTM", "GRU"], default="LSTM")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--merge", type=int, nargs="+", default=[32], help="sequences an update")
    parser.add_argument("--rows", type=int, nargs="+", default=[8])
    parser.add_argument("--chunk", type=int, nargs="+", default=[32])
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    sequences = make_sequences(args.sequences, args.size)
    layer = getattr(nn, args.layer)(args.size, args.size, batch_first=True)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-6)
    trainers = {"padded": padded, "packed": packed, "all sorted": all_sorted}
    for rows in args.rows:
        trainers[f"each batch sorted, rows={rows}"] = partial(padded, rows=rows)
        for chunk in args.chunk:
            name = f"continuous, rows={rows}, chunk={chunk}"
            trainers[name] = partial(continuous, rows=rows, chunk=chunk)

    tokens = sum(map(len, sequences))
    for merge in args.merge:

        def train(trainer, data, merge=merge):
            for _ in trainer(layer, data, merge):
                optimizer.step()
                optimizer.zero_grad()

        for trainer in trainers.values():
            train(trainer, sequences[:merge])
        runs = {name: partial(train, trainer, sequences) for name, trainer in trainers.items()}
        seconds = interleave(runs, args.rounds, warmup=0)
        print(f"{layer}, {len(sequences)} sequences, {tokens:,} tokens, {merge} an update")
        print(f"{'':34}{'tokens/s':>9}  over padded (interval)")
        for name, times in seconds.items():
            speed, over = tokens / statistics.median(times), ratio(seconds["padded"], times)
            print(f"{name:34}{speed:9,.0f}  {over[0]:.2f} ({over[1]:.2f} to {over[2]:.2f})")


if __name__ == "__main__":
    main()
