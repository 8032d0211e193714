"""What lossy storage saves, and what it does to a real fine-tune.

python benchmarks/compression.py bytes      memory held, by the allocator's count
python benchmarks/compression.py error      gradient error on one batch, rule by rule
python benchmarks/compression.py finetune   held-out loss while training

The model is the pretrained distilgpt2, and the text is the language reference in `pydoc_data`.
"""

import argparse
import contextlib
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from retape import Cast, Keep, Quantize, Rule, Tape
from retape._torch.memory_events import cpu_peak

MODEL = "distilbert/distilgpt2"
BATCH, LENGTH = 2, 64
SOFTMAX = ["aten._softmax", "aten._safe_softmax"]
LOG_SOFTMAX = "aten._log_softmax"
STATISTICS = ["result1", "result2", "logsumexp"]


def advised(policy):
    """The rules that docs/compression.md recommends."""
    finer = Quantize(8) if isinstance(policy, Quantize) else policy
    return [Rule(Keep(), slot=STATISTICS), Rule(finer, producer="aten.*softmax"), Rule(policy)]


def load():
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    size = BATCH * LENGTH
    rows = tokens[: len(tokens) // size * size].view(-1, LENGTH)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return model, rows[order].view(-1, BATCH, LENGTH)


def forward(model, batch, rules=None):
    with Tape(*rules) if rules else contextlib.nullcontext() as tape:
        loss = model(batch, labels=batch, use_cache=False).loss
    return loss, tape


def held_after(step):
    """Return the bytes still allocated when `step` ends: a final huge allocation marks the spot."""
    marker, kept = 2**31, []

    def run():
        kept.append(step())
        torch.empty(marker, dtype=torch.uint8)

    return cpu_peak(run) - marker


def measure_bytes(model, batches, args):
    plain = held_after(lambda: forward(model, batches[0]))
    print(f"plain autograd holds {plain / 2**20:.1f} MiB")
    print(f"{'policy':16}{'of replaced':>12}{'allocator':>12}{'advised':>12}")
    for name, policy in policies().items():
        report = forward(model, batches[0], [Rule(policy)])[1].report()
        saved, held = report.by("action")[type(policy).__name__]
        whole, careful = (
            held_after(lambda rules=rules: forward(model, batches[0], rules)) / plain
            for rules in ([Rule(policy)], advised(policy))
        )
        print(f"{name:16}{held / saved:12.3f}{whole:12.3f}{careful:12.3f}")


def policies():
    quantized = {f"{bits} bits": Quantize(bits) for bits in (8, 4, 2)}
    return {"bfloat16": Cast(torch.bfloat16), **quantized}


def gradient(model, batch, rules=None, seed=0):
    torch.manual_seed(seed)
    loss, _ = forward(model, batch, rules)
    return torch.autograd.grad(loss, list(model.parameters()))


def distance(found, exact):
    error = sum((a - b).square().sum() for a, b in zip(found, exact, strict=True))
    return float(error / sum(b.square().sum() for b in exact)) ** 0.5


def measure_error(model, batches, args):
    exact = gradient(model, batches[0])
    print(f"another dropout draw: {distance(gradient(model, batches[0], seed=1), exact):.3f}")
    selections = {
        "everything": lambda policy: [Rule(policy)],
        "only log-softmax": lambda policy: [Rule(policy, producer=LOG_SOFTMAX)],
        "only softmax": lambda policy: [Rule(policy, producer=SOFTMAX)],
        "only statistics": lambda policy: [Rule(policy, slot=STATISTICS)],
        "only norm inputs": lambda policy: [Rule(policy, consumer="*Norm*", slot="input")],
        "advised": advised,
    }
    print(f"{'':20}" + "".join(f"{name:>10}" for name in policies()))
    for name, rules in selections.items():
        found = (gradient(model, batches[0], rules(policy)) for policy in policies().values())
        print(f"{name:20}" + "".join(f"{distance(g, exact):10.4f}" for g in found), flush=True)


def finetune(model, batches, args):
    runs = {
        "exact": None,
        "exact, other dropout": None,
        "8 bits, advised": advised(Quantize(8)),
        "4 bits, advised": advised(Quantize(4)),
        "2 bits, advised": advised(Quantize(2)),
        "4 bits, everything": [Rule(Quantize(4))],
    }
    start = {name: value.clone() for name, value in model.state_dict().items()}
    held_out = batches[-4:].flatten(0, 1)
    print(f"held-out loss every {args.every} steps")
    for name, rules in runs.items():
        model.load_state_dict(start)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        torch.manual_seed(1 if "other dropout" in name else 0)
        curve = []
        for step in range(args.steps + 1):
            if step % args.every == 0:
                with torch.no_grad():
                    curve.append(float(forward(model.eval(), held_out)[0]))
            if step < args.steps:
                forward(model.train(), batches[step], rules)[0].backward()
                optimizer.step()
                optimizer.zero_grad()
        print(f"{name:20}" + "".join(f"{loss:8.3f}" for loss in curve), flush=True)


def main():
    parts = {"bytes": measure_bytes, "error": measure_error, "finetune": finetune}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=parts, help="all three by default")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--every", type=int, default=10)
    args = parser.parse_args()
    model, batches = load()
    for name in [args.part] if args.part else parts:
        parts[name](model, batches, args)


if __name__ == "__main__":
    main()
