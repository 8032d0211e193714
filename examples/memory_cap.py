"""Under a cap on memory, plain PyTorch runs out, and `Tape(peak="auto")` trains.

Each way runs in a child process whose address space is limited, as `ulimit -v` does. Linux only.
"""

import argparse
import contextlib
import resource
import subprocess
import sys

import psutil
import torch
import transformers

import retape

MIB = 2**20


def load(quick: bool) -> tuple[torch.nn.Module, int]:
    """Return a model, and the number of tokens to train on."""
    if not quick:
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), 1024
    sizes = {"hidden_size": 64, "intermediate_size": 512, "vocab_size": 256}
    config = transformers.LlamaConfig(num_hidden_layers=24, num_attention_heads=1, **sizes)
    return transformers.LlamaForCausalLM(config), 1024


def train(taped: bool, quick: bool, room: int) -> str:
    model, length = load(quick)
    tokens = torch.randint(model.config.vocab_size, (1, length))
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-3)
    tape = retape.Tape(peak="auto", model=model)
    model(tokens[:, :8], labels=tokens[:, :8]).loss.backward()  # starts torch's threads
    optimizer.zero_grad()
    cap = psutil.Process().memory_info().vms + room
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    try:
        for _ in range(2):
            with tape if taped else contextlib.nullcontext():
                loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    except RuntimeError as error:
        if "allocate memory" not in str(error):
            raise
        return "out of memory"
    report = tape.report() if taped else None
    within = f" within {report.memory_limit / MIB:.0f} MiB" if report else ""
    return f"trained{within}, to a loss of {loss.item():.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small model, and no download")
    parser.add_argument("--child", choices=["plain", "tape"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    room = (128 if options.quick else 1280) * MIB
    if options.child:
        transformers.logging.disable_progress_bar()
        print(train(options.child == "tape", options.quick, room))
        return
    print(f"With {room // MIB} MiB to spare after loading the model:")
    for way, label in (("plain", "plain PyTorch"), ("tape", 'peak="auto"')):
        command = [sys.executable, __file__, "--child", way, *(["--quick"] * options.quick)]
        print(f"{label}: {subprocess.check_output(command, text=True).strip()}")


if __name__ == "__main__":
    main()
