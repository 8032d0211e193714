"""The tape's own cost, on operators too small to matter, and how that grows with the graph."""

import argparse
import contextlib
import functools
import gc
import itertools
import statistics
import warnings
from collections.abc import Callable

import torch
import transformers
from timing import interleave, ratio
from workloads import checkpointed, wrapped

import retape
from retape.saved.runtime.peak.process import HeapCounter


def host_bound(rounds: int) -> None:
    """SmolLM2's thirty layers at a width of 32, on 16 tokens or on a new number each round."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=30, **sizes, **heads)
    model = transformers.LlamaForCausalLM(config)

    def step(context=None, length: int = 16) -> None:
        tokens = torch.arange(length)[None] % 64
        with context or contextlib.nullcontext():
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()

    def with_checkpoints(length: int = 16) -> None:
        with wrapped(model, checkpointed):
            step(length=length)

    def half(length: int) -> retape.Tape:
        step(survey := retape.Tape(), length)
        return retape.Tape(budget=survey.report().saved_bytes // 2)

    def growing(run: Callable) -> Callable[[], None]:
        lengths = itertools.count(8)
        return lambda: run(length=next(lengths))

    def taped(tape: retape.Tape) -> Callable:
        return functools.partial(step, tape)

    same = {
        "plain": step,
        "plain again": step,
        "checkpointing": with_checkpoints,
        "tape, budget unreached": taped(retape.Tape(budget="1GiB")),
        "tape, half the saved bytes": taped(half(16)),
        'tape, peak="auto"': taped(retape.Tape(peak="auto", model=model)),
    }
    # Half of what the middle length saves.
    runs = {"plain": step, "checkpointing": with_checkpoints, "tape": taped(half(8 + rounds // 2))}
    print("| lengths | contender | time (quartiles) |\n|---|---|---|")
    for label, steps in (("same", same), ("new", {k: growing(run) for k, run in runs.items()})):
        seconds = interleave(steps, rounds, warmup=2)
        for name, times in seconds.items():
            middle, low, high = ratio(times, seconds["plain"])
            print(f"| {label} | {name} | {middle:.2f} ({low:.2f}-{high:.2f}) |", flush=True)


def chain(tape, ops: int, blocks: int, backward: bool = True) -> tuple:
    """Four operators a link, in `blocks` blocks whose graphs and inputs all stay alive."""
    x, weight = torch.ones(32, 16), torch.eye(16).requires_grad_()
    inputs = [torch.ones(32, 16) for _ in range(blocks)]
    for given in inputs:
        with tape or contextlib.nullcontext():
            for _ in range(ops // (4 * blocks)):
                x = (x @ weight).tanh() * given + x
    if backward:
        x.sum().backward()
    return x, inputs


def bookkeeping(tape, ops: int, blocks: int) -> int:
    """Return the heap that a live graph takes, less its saved tensors."""
    ballast = chain(retape.Tape(budget="1GiB"), 80000, 1, backward=False)  # takes up spare blocks
    gc.collect()
    counter, graph = HeapCounter(), chain(tape, ops, blocks, backward=False)
    return counter.read()[0] - tape.held_bytes - len(graph[1]) * ballast[0].nbytes


def growth(rounds: int) -> None:
    print("\n| operators | blocks | added µs an operator | bytes an operator |\n|--:|--:|--:|--:|")
    for ops, blocks in ((5000, 1), (50000, 1), (2400, 300), (24000, 3000)):
        budget = ops // 4 * 2048  # half of what is saved

        def taped(ops=ops, blocks=blocks, budget=budget) -> None:
            chain(retape.Tape(budget=budget), ops, blocks)

        steps = {"plain": functools.partial(chain, None, ops, blocks), "tape": taped}
        seconds = {name: statistics.median(s) for name, s in interleave(steps, rounds).items()}
        added = (seconds["tape"] - seconds["plain"]) / ops * 1e6
        size = bookkeeping(retape.Tape(budget=budget), ops, blocks) / ops
        print(f"| {ops} | {blocks} | {added:.0f} | {size:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("error", retape.RetapeWarning)
    host_bound(options.rounds)
    growth(max(options.rounds // 10, 1))


if __name__ == "__main__":
    main()
