import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from retape import RetapeError, capture_layers
from retape.optim import KFAC, SR, NonFiniteError
from tests.zoo import Net


def forward(net, x, extra):
    hidden = net.norm(net.body(x)) * net.gain
    return (hidden + net.extra(x) if extra else hidden).square().sum(1)


OPTIMIZERS = {
    "kfac": KFAC,
    "corrected": lambda model: KFAC(model, eigenvalue_correction=True),
    "sr": lambda model: SR(model, damping=1.0),
}


def train(rank, make):
    """Take three steps on one half of the data, or on both if `rank` is None."""
    torch.manual_seed(0)
    parts = {"body": nn.Linear(3, 4), "norm": nn.LayerNorm(4), "extra": nn.Linear(3, 4)}
    net = Net(forward, gain=nn.Parameter(torch.randn(4)), **parts)
    model = net
    if rank is not None:
        model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    opt = make(model)
    for step, halves in enumerate(torch.randn(3, 2, 5, 3)):
        opt.zero_grad()
        ranks = (0, 1) if rank is None else (rank,)
        for half in ranks:
            with capture_layers(model) as layers:
                losses = model(halves[half], step == 0 or half == 1)
            if step == 1:
                weights = torch.arange(5.0) * (1 + 6 * half)
                opt.update_curvature(layers, losses, weights=weights)
                (losses.mean() / len(ranks)).backward()
            else:
                opt.backward(layers, losses, loss_weight=1 / len(ranks))
        opt.step()
    return net.state_dict()


def uneven(rank):
    """Complex SR on 5 and 2 examples, then on 5 and none, and then after a refused batch."""
    torch.manual_seed(0)
    layer = nn.Linear(3, 2).double()
    opt, x = SR(layer, damping=0.1), torch.randn(7, 3).double()
    for sizes, poison in [((5, 2), 1), ((5, 0), 1), ((5, 2), torch.nan)]:
        for half, rows in enumerate(x[: sum(sizes)].split(sizes)):
            if rank in (None, half) and len(rows):
                with capture_layers(layer) as layers:
                    log_psi = torch.complex(*layer(rows * (poison if half else 1)).sin().T)
                try:
                    opt.update_curvature(layers, log_psi)
                except NonFiniteError:
                    assert half and poison != 1
        opt.zero_grad()
        layer(x).square().mean().backward()
        opt.step()
    return layer.state_dict()


def adapting(rank):
    torch.manual_seed(0)
    layer = nn.Linear(3, 2)
    model = layer if rank is None else nn.parallel.DistributedDataParallel(layer)
    opt, x = KFAC(model, 1.0, 10.0, norm_constraint=None), torch.randn(2, 5, 3)
    x = x.flatten(0, 1) if rank is None else x[rank]
    for _ in range(8):
        opt.zero_grad()
        with capture_layers(model) as layers:
            losses = (model(x) - 1).square().sum(1)
        opt.backward(layers, losses)
        opt.step(adapt_to=lambda: (model(x) - 1).square().sum(1).mean())
    return layer.state_dict(), opt.param_groups[0]["damping"], opt.curvature(1.0).logdet()


def static_graph(rank, make):
    """DDP learns from the first backward pass which parameters to average."""
    torch.manual_seed(0)
    model = layer = nn.Linear(3, 2)
    if rank is not None:
        model = nn.parallel.DistributedDataParallel(layer, static_graph=True)
    opt = make(model)
    for halves in torch.randn(3, 2, 5, 3):
        opt.zero_grad()
        with capture_layers(model) as layers:
            losses = model(halves.flatten(0, 1) if rank is None else halves[rank]).sin().sum(1)
        layers.grad(losses.sum())
        opt.backward(layers, losses)
        opt.step()
    return layer.state_dict()


def everything(rank):
    trained = [run(rank, make) for run in (train, static_graph) for make in OPTIMIZERS.values()]
    return [*trained, uneven(rank), adapting(rank)]


def refusals(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    layer = nn.Linear(3, 2)
    opt = SR(layer)
    with capture_layers(layer) as layers:
        opt.backward(layers, (1 + rank) * layer(torch.randn(4, 3)).sum(1))
    with pytest.raises(RetapeError, match="different gradients"):
        opt.step()
    fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
    for kind in (KFAC, SR):
        with pytest.raises(RetapeError, match="sharded"):
            kind(layer)
    model = nn.Sequential(layer)
    with capture_layers(model) as layers:
        losses = model(torch.randn(4, 3)).sum(1)
    layer.reshard()
    with pytest.raises(RetapeError, match="sharded"):
        layers.per_example_grad(losses)


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(str(folder / "store"), 2)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    torch.save(everything(rank), folder / f"{rank}.pt")
    refusals(rank)
    dist.barrier()
    dist.destroy_process_group()


def test_two_processes_equal_one_with_all_the_data(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, everything(None), rtol=1e-4, atol=1e-5)
