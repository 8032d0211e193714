import datetime
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from retape import capture_layers
from retape.optim import KFAC
from tests.zoo import Net


def forward(net, x, extra):
    hidden = net.norm(net.body(x)) * net.gain
    return (hidden + net.extra(x) if extra else hidden).square().sum(1)


def train(rank):
    """Take three steps on one half of the data, or on both if `rank` is None."""
    torch.manual_seed(0)
    parts = {"body": nn.Linear(3, 4), "norm": nn.LayerNorm(4), "extra": nn.Linear(3, 4)}
    net = Net(forward, gain=nn.Parameter(torch.randn(4)), **parts)
    model = net
    if rank is not None:
        model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    opt = KFAC(model)
    for step, halves in enumerate(torch.randn(3, 2, 5, 3)):
        opt.zero_grad()
        ranks = (0, 1) if rank is None else (rank,)
        for half in ranks:
            with capture_layers(model) as layers:
                losses = model(halves[half], step == 0 or half == 1)
            if step == 1:
                opt.update_curvature(layers, losses)
                (losses.mean() / len(ranks)).backward()
            else:
                opt.backward(layers, losses, loss_weight=1 / len(ranks))
        opt.step()
    return net.state_dict()


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(str(folder / "store"), 2)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    torch.save(train(rank), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def test_two_processes_equal_one_with_all_the_data(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, train(None))
