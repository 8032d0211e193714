"""The tape's own cost per operator, on operators too small to matter."""

import argparse
import contextlib
import functools
import statistics
import tracemalloc

import torch
from timing import interleave
from workloads import selective

import retape

OPS_PER_STEP = 4


def chain(x: torch.Tensor, weight: torch.Tensor, steps: int) -> torch.Tensor:
    for _ in range(steps):
        x = (x @ weight).tanh() * 0.5 + x
    return x


def train(ops: int, tape=None, block=chain, backward: bool = True) -> torch.Tensor:
    x, weight = torch.ones(32, 16), torch.eye(16).requires_grad_()
    with tape or contextlib.nullcontext():
        for _ in range(ops // (25 * OPS_PER_STEP)):
            x = block(x, weight, 25)
    if backward:
        x.sum().backward()
    return x


def tapes(ops: int) -> dict[str, retape.Tape]:
    train(ops, survey := retape.Tape())
    saved = survey.report().saved_bytes
    return {"unreached": retape.Tape(budget=2 * saved), "half": retape.Tape(budget=saved // 2)}


def python_bytes(ops: int, tape: retape.Tape) -> float:
    tracemalloc.start()
    graph = train(ops, tape, backward=False)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    del graph
    return size / ops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, nargs="+", default=[5000, 50000])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    steps, memory = {}, {}
    for ops in options.ops:
        steps[ops, "plain"] = functools.partial(train, ops)
        steps[ops, "selective"] = functools.partial(train, ops, block=selective(chain))
        for name, tape in tapes(ops).items():
            steps[ops, f"tape, {name}"] = functools.partial(train, ops, tape)
            memory[ops, f"tape, {name}"] = f"{python_bytes(ops, tape):.0f}"
    seconds = interleave(steps, options.rounds, warmup=0)
    print("| operators | contender | added µs per operator | Python bytes per operator |")
    print("|--:|---|--:|--:|")
    for (ops, name), times in seconds.items():
        added = statistics.median(times) - statistics.median(seconds[ops, "plain"])
        if name != "plain":
            print(f"| {ops} | {name} | {added / ops * 1e6:.0f} | {memory.get((ops, name), '')} |")


if __name__ == "__main__":
    main()
