"""Memory and time of one training step on a long text, read in chunks through a bounded cache.

    python benchmarks/long_context.py sweep --lengths 1024 2048 4096 8192
    python benchmarks/long_context.py undo --layers 2 --length 2048
    python benchmarks/long_context.py resident --layers 2 --length 4096 --budget 25MiB

`sweep` takes the peak and the time from the same step. The peak is the allocator's, above the
parameters and a full set of gradients that is allocated beforehand, so it includes the second set
that autograd sums in. `undo` measures the rule with no budget. `resident` measures what the
operating system sees (Linux), which depends on the C allocator too.
"""

import argparse
import copy
import time
from pathlib import Path

import torch
from timing import interleave, ratio
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

import retape
from retape._torch.operator_events import no_operator_events
from retape.cli.measure import peak_bytes
from retape.integrations.transformers import BoundedCache, KeepRecent, KeepSmallKeys, chunked_loss

MIB = 2**20
RULE = retape.Rule(retape.Undo(), tag=["keys", "values"])
EVICTIONS = {"recent": KeepRecent(), "small-keys": KeepSmallKeys()}


def checkpoint_layer(layer, index, cache):
    """Recompute `layer` in backward, from its input and from the cache as it found it."""
    forward = layer.forward

    def run(state, *args, **kwargs):
        cache.layers[index] = copy.copy(state)
        return forward(*args, **kwargs)

    layer.forward = lambda *args, **kwargs: checkpoint(
        run, cache.layers[index], *args, use_reentrant=False, **kwargs
    )


def step(model, ids, args, method, evict="recent"):
    """Run forward and backward, and return the tape's report if there is a tape."""
    cache = BoundedCache(model.config, args.cache, EVICTIONS[evict])
    if method in ("undo", "tape"):
        with retape.Tape(RULE, budget=args.budget if method == "tape" else None) as tape:
            loss = chunked_loss(model, ids, cache, chunk_size=args.chunk)
        loss.backward()
        return tape.report()
    layers = model.get_decoder().layers if method == "checkpoint" else []
    for index, layer in enumerate(layers):
        checkpoint_layer(layer, index, cache)
    chunked_loss(model, ids, cache, chunk_size=args.chunk).backward()
    for layer in layers:
        del layer.forward
    return None


def measure(model, ids, args, method):
    """Return the peak in bytes, the seconds and the report of one step."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    results = []

    @no_operator_events()
    def timed():
        clock = time.perf_counter if ids.is_cuda else time.process_time
        start = clock()
        report = step(model, ids, args, method)
        if ids.is_cuda:
            torch.cuda.synchronize()
        results.extend([clock() - start, report])

    return peak_bytes(timed, ids.device), *results


def sweep(model, args):
    print("tokens  method       peak MiB  seconds  gradients")
    for length in args.lengths:
        ids, reference = tokens(model, length), None
        for method in args.methods:
            if method == "plain" and length > args.plain_up_to:
                continue
            peak, seconds, report = measure(model, ids, args, method)
            grads = [parameter.grad for parameter in model.parameters()]
            note = "reference"
            if reference is not None:
                note = "same bits" if all(map(torch.equal, grads, reference)) else "DIFFERENT"
            reference = reference or grads
            if report is not None:
                note += f"; {report.saved_bytes / MIB:.0f} MiB saved"
                note += f", {report.replayed_flops / 1e9:.0f} GFLOP replayed"
            print(f"{length:6}  {method:11}{peak / MIB:10.0f}{seconds:9.1f}  {note}", flush=True)


def undo(model, args):
    config, ids = model.config, tokens(model, args.length)
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    # One cache and the rows overwritten come to each token's keys and values, once.
    ideal = args.length * token_bytes
    for evict in args.evictions:
        reports = []
        seconds = interleave(
            {
                "plain": lambda e=evict: step(model, ids, args, "plain", e),
                "undo": lambda e=evict, r=reports: r.append(step(model, ids, args, "undo", e)),
            },
            args.rounds,
            warmup=0,
        )
        by_tag = reports[-1].by("tag")
        saved, held = map(sum, zip(by_tag["keys"], by_tag["values"], strict=True))
        median, low, high = ratio(seconds["undo"], seconds["plain"])
        print(
            f"{evict}: cache {saved / MIB:.1f} MiB saved, {held / MIB:.2f} MiB held "
            f"({held / ideal:.3f}x one cache + rows overwritten); time {median:.3f}x "
            f"(quartiles {low:.3f} to {high:.3f}) of {min(seconds['plain']):.1f} s",
            flush=True,
        )


def resident(model, args):
    def mib(field):
        status = Path("/proc/self/status").read_text()
        return int(status.split(field)[1].split()[0]) / 1024

    before, start = mib("VmRSS:"), time.process_time()
    report = step(model, tokens(model, args.length), args, "tape")
    print(
        f"{report.saved_bytes / MIB:.0f} MiB saved; the process grew by at most "
        f"{mib('VmHWM:') - before:.0f} MiB in {time.process_time() - start:.1f} s"
    )


def tokens(model, length):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (1, length), generator=generator).to(model.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = {"sweep": sweep, "undo": undo, "resident": resident}
    parser.add_argument("what", choices=list(commands), nargs="?", default="sweep")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="keep this many, and the head's share of a step")
    parser.add_argument("--cache", type=int, default=1024)
    parser.add_argument("--chunk", type=int, default=128)
    parser.add_argument("--budget", default="560MiB")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 4096, 8192])
    methods = ["plain", "checkpoint", "tape"]
    parser.add_argument("--methods", nargs="+", choices=[*methods, "undo"], default=methods)
    parser.add_argument("--plain-up-to", type=int, default=4096, help="the longest that fits")
    parser.add_argument("--length", type=int, default=2048, help="for `undo` and `resident`")
    parser.add_argument("--evictions", nargs="+", choices=list(EVICTIONS), default=list(EVICTIONS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    torch.set_num_threads(1)  # so that process time is the time of a step
    if args.layers is None:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    else:
        config = AutoConfig.from_pretrained(args.model)
        config.vocab_size = config.vocab_size * args.layers // config.num_hidden_layers
        config.num_hidden_layers = args.layers
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.to(args.device).train()
    for method in ("checkpoint", "tape"):  # lazy imports and first-call costs
        step(model, tokens(model, 8), args, method)
    commands[args.what](model, args)


if __name__ == "__main__":
    main()
