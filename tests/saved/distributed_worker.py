"""Run by torchrun for test_distributed.py. Each rank writes what it measured to a JSON file."""

import contextlib
import datetime
import itertools
import json
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from retape import Offload, Recompute, Rule, Tape, saved_tensors_hooks
from retape._torch.memory_events import cpu_peak

WIDTH, ROWS, DEPTH = 16, 512, 5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        return x + self.drop(self.down(nn.functional.gelu(self.up(self.norm(x))).tanh()))


class Model(nn.Module):
    def __init__(self, repeats=1):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.last = nn.Linear(WIDTH, WIDTH)
        self.repeats = repeats

    def forward(self, x):
        x = self.first(x)
        for block in [*self.blocks] * self.repeats:
            x = block(x)
        # logcumsumexp is never replayed, and it saves the output of a unit that has been freed.
        return self.last(x.logcumsumexp(1)).float().square().mean()


def ddp(**options):
    return nn.parallel.DistributedDataParallel(Model(), **options)


def fsdp(repeats=1, alone=False, stays_gathered=False, **options):
    model = Model(repeats)
    shape = (2, 1) if alone else (2,)
    names = ("replicate", "shard")[-len(shape) :]
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    for unit in [*model.blocks, model]:
        fully_shard(unit, mesh=mesh, **options)
    model.stays_gathered = stays_gathered
    return model


WRAPPERS = {
    "ddp": ddp,
    "ddp_bucket_views": lambda: ddp(gradient_as_bucket_view=True, find_unused_parameters=True),
    "fsdp": fsdp,
    "fsdp_no_reshard": lambda: fsdp(reshard_after_forward=False),
    "fsdp_root_reshards": lambda: fsdp(reshard_after_forward=True),
    "fsdp_bf16": lambda: fsdp(mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16)),
    "fsdp_unit_called_twice": lambda: fsdp(repeats=2),
    "fsdp_autocast": fsdp,
    "fsdp_two_forwards": fsdp,
    "fsdp_stays_gathered": lambda: fsdp(stays_gathered=True),
    "fsdp_by_column": lambda: fsdp(shard_placement_fn=lambda p: Shard(p.dim() - 1)),
    "fsdp_one_shard": lambda: fsdp(alone=True),
}
SAVED = DEPTH * 11 * ROWS * WIDTH * 4
"""About what plain autograd holds for the blocks."""
TAPES = {
    "budget": lambda: Tape(budget=SAVED // 4),
    "recompute": lambda: Tape(Rule(Recompute())),
    "attached": lambda: Tape(budget=SAVED // 4),
    "spill": lambda: Tape(budget=SAVED // 16, spill="disk"),
    "offload_all": lambda: Tape(Rule(Offload("disk"), parameters=True)),
    "hooks": lambda: None,
}
CASES = [
    *itertools.product(["ddp", "fsdp", "fsdp_no_reshard"], ["budget"]),
    *itertools.product(WRAPPERS, ["recompute"]),
    *itertools.product(["ddp", "fsdp"], ["attached", "spill", "offload_all", "hooks"]),
]
# The profiler is slow. Without a budget, Recompute() saves at the peak only where FSDP divides it.
PROFILED = [
    *itertools.product(["ddp", "fsdp"], [None, "budget", "spill"]),
    ("fsdp", "recompute"),
]


@contextlib.contextmanager
def accumulating(model, last):
    if isinstance(model, nn.parallel.DistributedDataParallel):
        with contextlib.nullcontext() if last else model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last or not model.stays_gathered)
        yield


def train(wrapper, name=None, tape=None):
    """Take two steps of two micro-batches. Return the gradients and what was measured."""
    torch.manual_seed(0)
    model = WRAPPERS[wrapper]()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(1 + dist.get_rank())
    gradients, weights, gathered = [], [], []
    for module in model.modules():
        if isinstance(module, Block):
            module.up.register_forward_pre_hook(
                lambda up, _: weights.append(up.weight.untyped_storage())
            )
    if name == "attached":
        tape.attach(model)

    def block():
        if name == "hooks":
            return saved_tensors_hooks(lambda tensor, info: tensor.clone(), lambda tensor: tensor)
        return contextlib.nullcontext() if tape is None or name == "attached" else tape

    def forward():
        with block(), torch.autocast("cpu", enabled="autocast" in wrapper):
            return model(torch.randn(ROWS, WIDTH))

    def micro_batch(last):
        with accumulating(model, last):
            loss = forward() + forward() if "two_forwards" in wrapper else forward()
            gathered.append(sum(storage.nbytes() for storage in weights))
            weights.clear()
            loss.backward()

    for profiled in (False, (wrapper, name) in PROFILED):
        optimizer.zero_grad()
        micro_batch(False)
        peak = cpu_peak(lambda: micro_batch(True)) if profiled else micro_batch(True)
        optimizer.step()
        grads = (p.grad for p in model.parameters())
        gradients += [(g.to_local() if isinstance(g, DTensor) else g).clone() for g in grads]
    return gradients, {"peak": peak, "gathered": gathered}


def compare(wrapper, name, expected, plain):
    tape = TAPES[name]()
    gradients, found = train(wrapper, name, tape)
    same = all(torch.equal(a, b) for a, b in zip(gradients, expected, strict=True))
    replayed = 0 if tape is None else tape.report().replayed_ops
    return {"same": same, "replayed": replayed, "taped": found, "plain": plain}


def main(folder):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    plain = {wrapper: train(wrapper) for wrapper in WRAPPERS}
    results = {}
    for wrapper, name in CASES:
        try:
            results[f"{wrapper}-{name}"] = compare(wrapper, name, *plain[wrapper])
        except Exception:  # both ranks fail at the same place, so the other cases can still run
            results[f"{wrapper}-{name}"] = {"error": traceback.format_exc()}
        (folder / f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
