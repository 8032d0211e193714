"""Peak memory and step time when saved tensors go to disk, or on a GPU to host memory.

python benchmarks/offloading.py [--device cuda] [--directory PATH]
"""

import argparse
import contextlib
import functools

import torch
from torch import nn

from retape import Offload, Rule, Tape
from retape.cli.measure import peak_bytes
from retape.cli.timing import interleave, ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--directory", help="where files go")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    on_cpu = args.device.type == "cpu"
    if on_cpu:
        torch.set_num_threads(max(torch.get_num_threads() - 1, 1))  # a core for the writer
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True)
    model = nn.TransformerEncoder(layer, 12).to(args.device)
    x = torch.randn(8 if on_cpu else 256, 128, 256, device=args.device)

    def step(block):
        model.zero_grad(set_to_none=False)
        with block:
            loss = model(x).square().mean()
        loss.backward()

    step(meter := Tape())
    expected, saved = [p.grad.clone() for p in model.parameters()], meter.report().saved_bytes
    policy = Offload("disk", directory=args.directory) if on_cpu else Offload("cpu")
    blocks = {
        "plain": contextlib.nullcontext(),
        "offload everything": Tape(Rule(policy)),
        "budget 1/8": Tape(budget=saved // 8),
        "budget 1/8, spill": Tape(budget=saved // 8, spill=policy),
        "budget 1/32, spill": Tape(budget=saved // 32, spill=policy),
    }
    steps = {name: functools.partial(step, block) for name, block in blocks.items()}
    seconds = interleave(steps, args.rounds)
    print(f"{saved / 2**20:.0f} MiB saved; a plain step takes {min(seconds['plain']):.2f} s")
    for name, block in blocks.items():
        used = peak_bytes(steps[name], args.device)
        same = all(map(torch.equal, expected, (p.grad for p in model.parameters())))
        median, low, high = ratio(seconds[name], seconds["plain"])
        fates = block.report().by("action") if isinstance(block, Tape) else {}
        shares = ", ".join(f"{key} {total.saved_bytes / saved:.0%}" for key, total in fates.items())
        print(
            f"{name:20} peak {used / 2**20:5.0f} MiB  time {median:.2f}x ({low:.2f}-{high:.2f})  "
            f"identical {same}  {shares}"
        )


if __name__ == "__main__":
    main()
