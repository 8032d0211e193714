"""What a bounded cache costs in quality: the loss under each eviction rule, against full attention.

The model is not fine-tuned, and only tokens that come after the cache has filled are scored.
"""

import argparse
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from retape.integrations.transformers import BoundedCache, KeepRecent, KeepSmallKeys, chunked_loss


def lockers(tokenizer, length):
    """Generate a text that needs its past: random facts, then the same in another order."""
    generator, facts, tokens = random.Random(0), [], 0
    while 2 * tokens < length:
        facts.append(f"Locker {len(facts) + 100} opens with {generator.randrange(10**5, 10**6)}.\n")
        tokens += len(tokenizer(facts[-1]).input_ids)
    return "".join(facts + generator.sample(facts, len(facts)))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file, in place of the generated text")
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--cache", type=int, default=1024)
    parser.add_argument("--chunk", type=int, default=128)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text("utf-8-sig") if args.text else lockers(tokenizer, args.length)
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=args.length).input_ids
    if ids.shape[1] <= args.cache:
        parser.error(f"the text has {ids.shape[1]} tokens, so a cache of {args.cache} never fills")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < args.cache, -100)

    def loss(size, evict=None):
        cache = BoundedCache(model.config, size, evict)
        return chunked_loss(model, ids, cache, chunk_size=args.chunk, labels=labels).item()

    full = loss(ids.shape[1])
    print(f"{ids.shape[1]:,} tokens, cache {args.cache:,}, chunk {args.chunk}; nats a token")
    print(f"{'full attention':36}{full:7.3f}")
    recent = args.cache // 4
    for evict in KeepRecent(), KeepRecent(sinks=0), KeepSmallKeys(), KeepSmallKeys(recent=recent):
        bounded = loss(args.cache, evict)
        print(f"{evict!r:36}{bounded:7.3f}{bounded - full:+8.3f}", flush=True)


if __name__ == "__main__":
    main()
