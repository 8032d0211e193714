"""Whole training steps on a model whose every weight is large enough to move."""

from contextlib import nullcontext

import torch
from torch import nn

from retape.saved.store import engine

MIB = 2**20
OPTIMIZERS = {
    "AdamW, loop": lambda weights: torch.optim.AdamW(weights, foreach=False),
    "AdamW, foreach": lambda weights: torch.optim.AdamW(weights, foreach=True, amsgrad=True),
    "AdamW, fused": lambda weights: torch.optim.AdamW(weights, fused=True),
    "SGD, foreach": lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9, foreach=True),
    "SGD, fused": lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9, fused=True),
    "RMSprop": lambda weights: torch.optim.RMSprop(weights, 0.001, centered=True, foreach=True),
    "Adafactor": lambda weights: torch.optim.Adafactor(weights, foreach=True),
}


def network(depth=16, width=256):
    """Its weights take 4 MiB, at the default size."""
    torch.manual_seed(0)
    layers = ([nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1)] for _ in range(depth))
    return nn.Sequential(*(module for layer in layers for module in layer))


def train(model, optimizer, tape=None, steps=2, rows=64, scaler=None):
    """The README's loop, with accumulation and clipping. Return the norms."""
    device, norms = model[0].weight.device, []
    scaler = scaler or torch.amp.GradScaler(device.type, enabled=False)
    torch.manual_seed(1)
    for _ in range(steps):
        for _ in range(2):
            with tape or nullcontext(), torch.autocast(device.type, enabled=scaler.is_enabled()):
                x = torch.randn(rows, model[0].in_features).to(device)
                loss = (model(x) - x).square().mean()
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1e-3, foreach=True))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return norms


def everything(model, optimizer):
    state = [t for group in optimizer.state.values() for t in group.values() if torch.is_tensor(t)]
    return [*model.state_dict().values(), *state]


def far_bytes(tensors):
    return sum(engine().far_bytes(tensor.untyped_storage()) for tensor in tensors)


def traffic(device):
    return engine().traffic(torch.device(device))
