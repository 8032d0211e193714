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
from heap import heap_in_use
from workloads import checkpointed, wrapped

import retape
from retape._torch.memory_events import cpu_peak
from retape.cli.timing import interleave, ratio

SIZES = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64, "num_hidden_layers": 30}


def tiny_models() -> dict[str, torch.nn.Module]:
    """Thirty layers at a width of 32. BERT has its usual dropout."""
    llama = transformers.LlamaConfig(
        **SIZES, num_attention_heads=4, num_key_value_heads=2, use_cache=False
    )
    bert = transformers.BertConfig(**SIZES, num_attention_heads=4, use_cache=False)
    return {
        "Llama": transformers.LlamaForCausalLM(llama),
        "BERT": transformers.BertForMaskedLM(bert),
    }


def host_bound(name: str, model: torch.nn.Module, rounds: int) -> None:
    """On 16 tokens, or on a new number each round."""

    def step(context=None, length: int = 16) -> None:
        tokens = torch.arange(length)[None] % 64
        with context or contextlib.nullcontext():
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()

    def with_checkpoints(length: int = 16) -> None:
        with wrapped(model, checkpointed):
            step(length=length)

    def half_the_saves(length: int) -> Callable:
        step(survey := retape.Tape(), length)
        return taped(budget=survey.report().saved_bytes // 2)

    def half_the_peak(length: int) -> Callable:
        """Half of what a step takes above the weights and their gradients."""
        lasting = 2 * sum(weight.nbytes for weight in model.parameters())
        return taped(peak=lasting + cpu_peak(lambda: step(length=length)) // 2, model=model)

    def growing(run: Callable) -> Callable[[], None]:
        lengths = itertools.count(8)
        return lambda: run(length=next(lengths))

    def taped(**options) -> Callable:
        return functools.partial(step, retape.Tape(**options))

    step()
    same = {
        "plain": step,
        "plain again": step,
        "checkpointing": with_checkpoints,
        "tape, budget unreached": taped(budget="1GiB"),
        'tape, peak="auto"': taped(peak="auto", model=model),
        "tape, half the saved bytes": half_the_saves(16),
        "tape, half the peak": half_the_peak(16),
    }
    middle = 8 + rounds // 2
    runs = {
        "plain": step,
        "checkpointing": with_checkpoints,
        'tape, peak="auto"': taped(peak="auto", model=model),
        "tape, half the saved bytes": half_the_saves(middle),
        "tape, half the peak": half_the_peak(middle),
    }
    for label, steps in (("same", same), ("new", {k: growing(run) for k, run in runs.items()})):
        seconds = interleave(steps, rounds, warmup=2)
        for contender, times in list(seconds.items())[1:]:
            middle, low, high = ratio(times, seconds["plain"])
            figure = f"{middle:.2f} ({low:.2f}-{high:.2f})"
            print(f"| {name} | {label} | {contender} | {figure} |", flush=True)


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
    before, graph = heap_in_use(), chain(tape, ops, blocks, backward=False)
    return heap_in_use() - before - tape.held_bytes - len(graph[1]) * ballast[0].nbytes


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
    print("| model | lengths | contender | time (interval) |\n|---|---|---|---|")
    for name, model in tiny_models().items():
        host_bound(name, model, options.rounds)
    growth(max(options.rounds // 10, 1))


if __name__ == "__main__":
    main()
