import copy
import io

import torch
from torch.testing import assert_close

from retape import capture_layers
from tests.zoo import ZOO


def dense(block):
    def full(factor):
        return factor if factor.dim() == 3 else factor.diag_embed()

    return torch.block_diag(*map(torch.kron, full(block.output_factor), full(block.input_factor)))


def train(case, opt, steps=1):
    for _ in range(steps):
        opt.zero_grad()
        with capture_layers(case.model) as layers:
            losses = case.per_example()
        opt.backward(layers, losses)
        opt.step()
    return losses.mean().item()


def feed(model, opt, x, **options):
    with capture_layers(model) as layers:
        losses = model(x).float().square().flatten(1).sum(1)
    opt.backward(layers, losses, **options)


def saved(opt):
    file = io.BytesIO()
    torch.save(opt.state_dict(), file)
    return file.getvalue()


def same(first, second, **tolerance):
    assert_close(first.state_dict(), second.state_dict(), **tolerance)


def twins(name, device):
    case = ZOO[name](device)
    return case, copy.deepcopy(case)
