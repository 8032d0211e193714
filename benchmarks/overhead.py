"""The tape's own cost per operator, on operators too small to matter."""

import argparse
import contextlib
import functools
import statistics
import tracemalloc
from collections.abc import Callable

import torch
import transformers
from timing import interleave
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import selective, wrapped

import retape

OPS_PER_STEP = 4


class Count(TorchDispatchMode):
    ops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops += 1
        return func(*args, **(kwargs or {}))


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


def tapes(step: Callable) -> dict[str, retape.Tape]:
    step(survey := retape.Tape())
    saved = survey.report().saved_bytes
    return {"unreached": retape.Tape(budget=2 * saved), "half": retape.Tape(budget=saved // 2)}


def llama() -> tuple[int, dict[str, Callable]]:
    """SmolLM2's thirty layers at a width of 32, on 16 tokens. Over half its operators are views."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=30, **sizes, **heads)
    model, tokens = transformers.LlamaForCausalLM(config), torch.arange(16)[None]

    def step(context=None) -> None:
        with context or contextlib.nullcontext():
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()

    def checkpointed() -> None:
        with wrapped(model, selective):
            step()

    step(count := Count())
    taped = {f"tape, {name}": functools.partial(step, tape) for name, tape in tapes(step).items()}
    return count.ops, {"plain": step, "selective": checkpointed, **taped}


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
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    count, contenders = llama()
    steps, memory = {("Llama", count, name): step for name, step in contenders.items()}, {}
    for ops in options.ops:
        steps["chain", ops, "plain"] = plain = functools.partial(train, ops)
        steps["chain", ops, "selective"] = functools.partial(train, ops, block=selective(chain))
        for name, tape in tapes(plain).items():
            steps["chain", ops, f"tape, {name}"] = functools.partial(plain, tape)
            memory["chain", ops, f"tape, {name}"] = f"{python_bytes(ops, tape):.0f}"
    seconds = interleave(steps, options.rounds, warmup=0)
    print("| model | operators | contender | added µs per operator | Python bytes per operator |")
    print("|---|--:|---|--:|--:|")
    for (model, ops, name), times in seconds.items():
        added = statistics.median(times) - statistics.median(seconds[model, ops, "plain"])
        if name != "plain":
            held = memory.get((model, ops, name), "")
            print(f"| {model} | {ops} | {name} | {added / ops * 1e6:.0f} | {held} |")


if __name__ == "__main__":
    main()
