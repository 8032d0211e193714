"""Run by torchrun for test_distributed_peak.py. Each rank writes what it measured as JSON."""

import contextlib
import datetime
import gc
import json
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from retape import RetapeWarning, Tape
from retape._torch.memory_events import cpu_peak
from tests.saved.distributed_worker import ROWS, WIDTH, ddp, fsdp

WRAPPERS = {"ddp": ddp, "fsdp": fsdp}
SHARES = 0.5, 0.7
"""For each rank, its limit as a share of its own peak without a tape."""


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def train(wrapper, limit=None):
    """Return the gradients of three steps, the peak of each, and the operators each replayed."""
    gc.collect()
    torch.manual_seed(0)
    model = WRAPPERS[wrapper]()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    tape = None if limit is None else Tape(peak=limit, model=model)
    weights = sum(local(p).nbytes for p in model.parameters())
    torch.manual_seed(1 + dist.get_rank())
    gradients, peaks, replayed = [], [], []

    def step():
        with tape or contextlib.nullcontext():
            loss = model(torch.randn(ROWS * (1 + dist.get_rank()), WIDTH))
        loss.backward()

    for _ in range(3):
        optimizer.zero_grad()
        peaks.append(weights + cpu_peak(step))
        replayed.append(tape and tape.report().replayed_ops)
        gradients += [local(p.grad).numpy().tobytes() for p in model.parameters()]
        optimizer.step()
    return gradients, peaks, replayed


def main(folder):
    warnings.simplefilter("error", RetapeWarning)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    results = {}
    for wrapper in WRAPPERS:
        expected, plain, _ = train(wrapper)
        limit = int(SHARES[dist.get_rank()] * max(plain))
        gradients, peaks, replayed = train(wrapper, limit)
        same = gradients == expected
        results[wrapper] = {"same": same, "limit": limit, "peaks": peaks, "replayed": replayed}
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
