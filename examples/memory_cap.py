"""A full fine-tune under a cap on memory, where plain PyTorch and checkpointing run out.

The tape trains there, to the weights that plain PyTorch reaches with no cap. Each way runs in a
child process. The cap is the kernel's, on private memory, as `ulimit -d` sets it. Linux only.
"""

import argparse
import contextlib
import hashlib
import multiprocessing
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch
import transformers

import retape

MODEL, MIB = "HuggingFaceTB/SmolLM2-135M-Instruct", 2**20
STEPS = 2


def load(quick: bool) -> torch.nn.Module:
    transformers.logging.disable_progress_bar()
    if not quick:
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 256}
    config = transformers.LlamaConfig(num_hidden_layers=16, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def train(way: str, room: int | None, quick: bool) -> tuple[str, str | None]:
    """Return what happened, and a hash of the weights."""
    torch.manual_seed(0)
    model = load(quick).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    batches = torch.randint(model.config.vocab_size, (STEPS, 1, 128))
    tape = retape.Tape(peak="auto", model=model) if way == "tape" else contextlib.nullcontext()
    if way == "checkpointing":
        warnings.simplefilter("ignore", FutureWarning)  # its new name is not in older versions
        model.gradient_checkpointing_enable()
    with torch.no_grad():
        model(batches[0, :, :8])  # starts torch's threads, whose stacks count too
    if room is not None:
        cap = psutil.Process().memory_info().data + room
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    start = time.perf_counter()
    try:
        for tokens in batches:
            with tape:
                loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    except RuntimeError as error:
        if "allocate memory" not in str(error):
            raise
        return "out of memory", None
    outcome = f"trained in {time.perf_counter() - start:.0f} s, to a loss of {loss.item():.4f}"
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().numpy())
    return outcome, digest.hexdigest()[:16]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small model, and no download")
    quick = parser.parse_args().quick
    room = (64 if quick else 512) * MIB
    name = "a small Llama" if quick else MODEL
    print(f"{STEPS} steps of AdamW on all of {name}. The cap leaves {room // MIB} MiB beside the")
    print("weights, and gradients and AdamW's state alone take three times the weights.\n")
    # The children are forked from one process that has done the imports, and started no thread.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.models.llama.modeling_llama"])
    digests = []
    for way, cap in (("plain", None), ("plain", room), ("checkpointing", room), ("tape", room)):
        with ProcessPoolExecutor(1, context) as child:
            outcome, digest = child.submit(train, way, cap, quick).result()
        label = f"{way}, {'under the cap' if cap else 'no cap'}:"
        print(f"{label:30}{outcome}" + (f"; weights {digest}" if digest else ""), flush=True)
        digests.append(digest)
    is_same = digests[-1] == digests[0]
    print(f"\nThe tape's weights {'are' if is_same else 'are NOT'} plain PyTorch's, bit for bit.")
    return int(not is_same)


if __name__ == "__main__":
    sys.exit(main())
