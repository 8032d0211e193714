"""Prints the MiB by which a fresh process grows in a job that works in pieces."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import retape
from retape.layers import factored


def head():
    import transformers

    from retape.integrations.transformers import slice_head

    config = transformers.Gemma2Config(
        vocab_size=49152, hidden_size=8, intermediate_size=8, num_hidden_layers=1, head_dim=2
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    slice_head(model)
    ids = torch.randint(config.vocab_size, (48, 64))
    return lambda: model(ids, labels=ids).loss.backward()


def loss():
    logits = torch.randn(2048, 49152, requires_grad=True)
    classes = torch.randint(49152, (2048,))
    tape = retape.Tape(peak="100GiB", model=torch.nn.Identity())

    def job(rows=2048):
        with tape:
            F.cross_entropy(logits[:rows], classes[:rows])

    job(4)
    return job


def norms(positions, width):
    sides = torch.randn(positions, width).expand(1024, 1, -1, -1)
    return lambda: factored.squared_norms([factored.Outer(sides, sides, width)])


JOBS = {
    "head": head,
    "loss": loss,
    "dense norms": lambda: norms(400, 700),
    "factored norms": lambda: norms(256, 768),
}


def mib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) // 1024


if __name__ == "__main__":
    torch.set_num_threads(1)
    job = JOBS[sys.argv[1]]()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = mib("VmRSS")
    job()
    print(mib("VmHWM") - before)
