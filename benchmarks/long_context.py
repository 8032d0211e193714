"""Memory and time of one training step on a long text, against gradient checkpointing.

    python benchmarks/long_context.py exact --lengths 8192 --room 550MiB
    python benchmarks/long_context.py bounded --layers 2 --lengths 4096 32768 --room 80MiB
    python benchmarks/long_context.py process --layers 2 --lengths 2048 20480 --room 80MiB
    python benchmarks/long_context.py undo --layers 1 --lengths 2048

The baseline is `gradient_checkpointing_enable()` with a sliced head, attending to the whole text.
`exact` runs the same model under a tape, and `bounded` reads the text through a bounded cache. Both
get `spill=`, and a `peak=` that leaves `--room` above the weights and a full set of gradients.
Those are allocated beforehand, and the peak that is printed is the allocator's, above them. Peak
and time come from one step, the tape's first. `process` runs `bounded`, and prints the most memory
that the whole process has taken so far. `undo` times that rule alone, with no limit.
"""

import argparse
import contextlib
import functools
import itertools
import resource
import time
import warnings

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import retape
from retape._core.sizes import parse_size
from retape._torch.operator_events import no_operator_events
from retape.cli.measure import peak_bytes
from retape.cli.timing import interleave, ratio
from retape.integrations.transformers import (
    BoundedCache,
    KeepRecent,
    KeepSmallKeys,
    chunked_loss,
    slice_head,
)

MIB = 2**20
RULE = retape.Rule(retape.Undo(), tag=["keys", "values"])


def limits(model, args):
    fixed = sum(2 * p.nbytes for p in model.parameters()) + sum(b.nbytes for b in model.buffers())
    spill = "disk" if model.device.type == "cpu" else "cpu"
    return {"peak": fixed + parse_size(args.room, "--room"), "spill": spill}


def baseline(model, ids, args):
    model.gradient_checkpointing_enable()
    with slice_head(model):
        model(ids, labels=ids, use_cache=False).loss.backward()
    model.gradient_checkpointing_disable()


def exact(model, ids, args):
    with slice_head(model), retape.Tape(model=model, **limits(model, args)):
        loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()


def bounded(model, ids, args):
    cache = BoundedCache(model.config, args.cache)
    chunked_loss(model, ids, cache, chunk_size=args.chunk, **limits(model, args)).backward()


def measure(step, model, ids, args):
    """Return the peak in bytes and the seconds of one step, those of the disk's thread included."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    clock, seconds = time.perf_counter if ids.is_cuda else time.process_time, []

    @no_operator_events()
    def timed():
        start = clock()
        step(model, ids, args)
        if ids.is_cuda:
            torch.cuda.synchronize()
        seconds.append(clock() - start)

    return peak_bytes(timed, ids.device), seconds[0]


def compare(step, model, args):
    print("tokens  method    peak MiB  seconds")
    for length in args.lengths:
        ids, note = tokens(model, length), ""
        if rival := length <= args.baseline_up_to and measure(baseline, model, ids, args):
            print(f"{length:6}  baseline{rival[0] / MIB:10.0f}{rival[1]:9.1f}", flush=True)
        expected = [parameter.grad for parameter in model.parameters()]
        peak, seconds = measure(step, model, ids, args)
        if rival:
            note = f"  {peak / rival[0]:.2f}x the peak, {seconds / rival[1]:.2f}x the time"
        if rival and step is exact:
            same = all(map(torch.equal, expected, (p.grad for p in model.parameters())))
            note += ", same bits" if same else ", DIFFERENT gradients"
        print(f"{length:6}  {step.__name__:8}{peak / MIB:10.0f}{seconds:9.1f}{note}", flush=True)


def process(model, args):
    print("tokens  process MiB  seconds")
    for length in sorted(args.lengths):
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        start = time.process_time()
        bounded(model, tokens(model, length), args)
        seconds = time.process_time() - start
        most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in KiB on Linux
        print(f"{length:6}{most / 1024:13.0f}{seconds:9.1f}", flush=True)


def undo(model, args):
    def step(ids, evict, block):
        with block:
            cache = BoundedCache(model.config, args.cache, evict)
            loss = chunked_loss(model, ids, cache, chunk_size=args.chunk)
        loss.backward()

    for length, evict in itertools.product(args.lengths, (KeepRecent(), KeepSmallKeys())):
        ids, tape = tokens(model, length), retape.Tape(RULE)
        blocks = {"plain": contextlib.nullcontext(), "undo": tape}
        steps = {name: functools.partial(step, ids, evict, block) for name, block in blocks.items()}
        seconds = interleave(steps, args.rounds, warmup=0)
        by_tag = tape.report().by("tag")
        saved, held = map(sum, zip(by_tag["keys"], by_tag["values"], strict=True))
        median, low, high = ratio(seconds["undo"], seconds["plain"])
        print(
            f"{length} tokens, {type(evict).__name__}: cache {saved / MIB:.1f} MiB saved, "
            f"{held / MIB:.2f} MiB held; time {median:.3f}x (interval {low:.3f} to {high:.3f})",
            flush=True,
        )


def tokens(model, length):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (1, length), generator=generator).to(model.device)


def load(args):
    if args.layers is None:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    else:
        config = AutoConfig.from_pretrained(args.model)
        config.vocab_size = config.vocab_size * args.layers // config.num_hidden_layers
        config.num_hidden_layers = args.layers
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return model.to(args.device).train()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["exact", "bounded", "process", "undo"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="keep this many, and the head's share of a step")
    parser.add_argument("--lengths", type=int, nargs="+", default=[8192])
    parser.add_argument("--room", default="800MiB", help="the limit, above weights and gradients")
    parser.add_argument("--baseline-up-to", type=int, default=32768, help="its time is quadratic")
    parser.add_argument("--cache", type=int, default=1024)
    parser.add_argument("--chunk", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=9, help="for `undo`")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    torch.set_num_threads(1)  # so that process time is the time of a step
    warnings.filterwarnings("ignore", "`gradient_checkpointing", FutureWarning)
    model = load(args)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", retape.RetapeWarning)
        # Lazy imports and first-call costs, among them the comparison with the model's own loss.
        steps = (baseline, exact) if args.what == "exact" else (baseline, exact, *[bounded] * 4)
        for step in steps:
            measure(step, model, tokens(model, 8), args)
    if args.what == "undo":
        undo(model, args)
    elif args.what == "process":
        process(model, args)
    else:
        compare(exact if args.what == "exact" else bounded, model, args)


if __name__ == "__main__":
    main()
