"""Fine-tune a causal language model on long stretches of a text, in little memory.

    python examples/long_context.py --text book.txt --output tuned
    python examples/long_context.py --lora 8 --length 8192 --peak 1GiB --spill disk

Each step reads --length tokens in chunks, through a key/value cache of fixed size, and gradients
flow through all of them. The result loads with `AutoModelForCausalLM.from_pretrained`. The default
text is the Python language reference that comes with the interpreter (copyright Python Software
Foundation).
"""

import argparse
import contextlib
import math
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from rich.progress import Progress, TextColumn
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

import retape
from retape.integrations.transformers import BoundedCache, KeepRecent, KeepSmallKeys, chunked_loss

DEFAULTS = {"length": 2048, "cache": 1024, "chunk": 128, "steps": 20}
QUICK = {"length": 96, "cache": 32, "chunk": 16, "steps": 3, "lr": 3e-3}


class InputError(Exception):
    """Something that the user can put right."""


def train(model, windows, args):
    evict = KeepRecent() if args.evict == "recent" else KeepSmallKeys(recent=args.cache // 4)
    cache = BoundedCache(model.config, args.cache, evict)
    limits = {"peak": args.peak, "spill": args.spill}
    # peak= keeps one chunk's graph at a time. A tape of our own keeps all, and can take a budget.
    tape = contextlib.nullcontext()
    if args.budget:
        undo = retape.Rule(retape.Undo(), tag=["keys", "values"])
        tape, limits = retape.Tape(undo, model=model, budget=args.budget, **limits), {}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=args.lr or (2e-4 if args.lora else 2e-5))
    order, losses = torch.randperm(len(windows)).tolist(), []
    model.train()
    with Progress(*Progress.get_default_columns(), TextColumn("{task.fields[note]}")) as progress:
        task = progress.add_task("training", total=args.steps, note="")
        for step in range(args.steps):
            ids = windows[order[step % len(order)]][None].to(model.device)
            with tape:
                loss = chunked_loss(model, ids, cache, chunk_size=args.chunk, **limits)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            if not norm.isfinite():
                raise InputError(f"The gradient is not finite at step {step + 1}. Lower --lr.")
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            progress.update(task, advance=1, note=f"loss {losses[-1]:.3f}")
    print(f"Loss {losses[0]:.4f} at the first step, {losses[-1]:.4f} at the last.")
    if args.budget:
        saved, peak = tape.report().saved_bytes / 2**20, tape.report().peak_bytes / 2**20
        print(f"Autograd saved {saved:.1f} MiB in the last step. The tape held at most {peak:.1f}.")


def read_text(path, encoding):
    try:
        return path.read_text(encoding)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (LookupError, UnicodeError) as error:
        raise InputError(f"Cannot decode {path}: {error}. Name its --encoding.") from error


def split(tokenizer, text, length):
    """Cut the text into windows of nearly equal length, none longer than `length`."""
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids, dtype=torch.long)
    if len(ids) < 2:
        raise InputError("The text is shorter than two tokens, so there is nothing to predict.")
    windows = [w for w in ids.tensor_split(math.ceil(len(ids) / length)) if len(w) > 1]
    print(f"{len(ids):,} tokens in {len(windows):,} windows.")
    return windows


def load(name):
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load {name!r} as a causal language model: {error}") from error


def tiny_model():
    """Return an untrained Llama over bytes, which needs no download."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    config = LlamaConfig(
        vocab_size=len(alphabet),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return AutoModelForCausalLM.from_config(config), PreTrainedTokenizerFast(
        tokenizer_object=tokenizer
    )


def with_lora(model, rank):
    try:
        import peft
    except ImportError as error:
        raise InputError("--lora needs peft: pip install peft.") from error
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def run(args, output):
    text = read_text(args.text, args.encoding) if args.text else "\n".join(topics.values())
    torch.manual_seed(args.seed)
    model, tokenizer = tiny_model() if args.model is None else load(args.model)
    windows = split(tokenizer, text, args.length)
    model = (with_lora(model, args.lora) if args.lora else model).to(args.device)
    try:
        # Before training, so that a bad path cannot cost the result.
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()
    except OSError as error:
        raise InputError(f"Cannot write to {output}: {error.strerror}.") from error
    train(model, windows, args)
    (model.merge_and_unload() if args.lora else model).save_pretrained(output)
    tokenizer.save_pretrained(output)


def at_least(least, kind=int):
    def number(text):
        if not kind(text) >= least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return kind(text)

    return number


def parse(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--text", type=Path, help="a text file")
    add("--encoding", default="utf-8-sig", help="that of --text, such as utf-16 (default UTF-8)")
    add("--output", type=Path, default=Path("fine-tuned"), help="a new or empty folder")
    add("--overwrite", action="store_true", help="save into --output even if it has files")
    add("--lora", type=at_least(1), metavar="RANK", help="train adapters, and merge them to save")
    add("--length", type=at_least(2), help="tokens a step (default %(default)s)")
    add("--cache", type=at_least(1), help="tokens in the cache (default %(default)s)")
    add("--chunk", type=at_least(1), help="tokens a model call (default %(default)s)")
    add("--evict", choices=["recent", "small-keys"], default="recent", help="which tokens stay")
    add("--peak", default="auto", help="for all tensors, such as 3GiB (default: what is free)")
    add("--budget", help="a further limit, on saved tensors alone")
    add("--spill", choices=["cpu", "disk"], help="where tensors may go to meet that limit")
    add("--steps", type=at_least(1), help="(default %(default)s)")
    add("--lr", type=at_least(1e-12, float), help="(default 2e-5, or 2e-4 with --lora)")
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--quick", action="store_true", help="a tiny untrained model, to see that it works")
    parser.set_defaults(**DEFAULTS)
    if parser.parse_args(argv).quick:
        parser.set_defaults(**QUICK, model=None, output=None)
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    try:
        if args.output is None:
            with tempfile.TemporaryDirectory() as folder:
                return run(args, Path(folder))
        if args.output.is_dir() and any(args.output.iterdir()) and not args.overwrite:
            raise InputError(f"{args.output} is not empty. Give another --output, or --overwrite.")
        run(args, args.output)
        print(f"Saved the model and its tokenizer in {args.output}.")
    except (InputError, retape.RetapeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
