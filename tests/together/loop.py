"""A recurrent model that is trained with all four parts at once, and its plain PyTorch twin."""

import torch
import torch.nn.functional as F
from torch import nn

import retape

LR, DAMPING = 0.02, 0.1


def plain_squash(x):
    return x / (1 + x.square()).sqrt()


@retape.function
def squash(x):
    root = (1 + x.square()).sqrt()
    retape.stash(root=root)
    return x / root


@squash.backward
def _(grad, root):
    return {"x": grad / root**3}


class Recurrent(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.cell, self.head = nn.Linear(3 + 6, 6), nn.Linear(6, 1)
        self.to(device, torch.float64)

    def start(self):
        return self.cell.weight.new_zeros(4, 6)

    def batch(self, steps, generator=None):
        return torch.randn(steps, 4, 3, generator=generator).to(self.cell.weight)


def recomputing(model):
    return retape.Tape(retape.Rule(retape.Recompute()), model=model)


def optimizer(model):
    return retape.optim.KFAC(model, LR, DAMPING, decay=0.0, norm_constraint=None)


def train_chunk(model, opt, window, xs, state):
    """Take one step on a chunk that is as long as the window. Return the state after it."""
    opt.zero_grad()
    losses = 0
    with retape.capture_layers(model) as layers:
        for x in xs:
            state = window.push(squash(model.cell(torch.cat([x, state.sin()], 1))))
            losses = losses + (model.head(state)[:, 0] - x[:, 0]).square()
    opt.update_curvature(layers, losses)
    window.backward(losses.mean())
    opt.step()
    return state


def train_chunk_by_hand(model, xs, state):
    """The same step with no retape: `detach`, autograd, and K-FAC as a dense linear system."""
    calls = {model.cell: [], model.head: []}

    def call(layer, x):
        calls[layer].append((x.detach(), layer(x)))
        return calls[layer][-1][1]

    state, losses = state.detach(), 0
    for x in xs:
        state = plain_squash(call(model.cell, torch.cat([x, state.sin()], 1)))
        losses = losses + (call(model.head, state)[:, 0] - x[:, 0]).square()
    moves = []
    for layer, pairs in calls.items():
        a = F.pad(torch.cat([x for x, _ in pairs]), (0, 1), value=1)
        g = torch.cat(torch.autograd.grad(losses.sum(), [y for _, y in pairs], retain_graph=True))
        gradient, left, right = g.T @ a / len(losses), g.T @ g / len(losses), a.T @ a / len(a)
        pi = (right.diag().mean() / left.diag().mean()).sqrt()
        left.diagonal().add_(DAMPING**0.5 / pi)
        right.diagonal().add_(DAMPING**0.5 * pi)
        move = torch.linalg.solve(torch.kron(left, right), gradient.flatten())
        moves.append((layer, LR * move.view_as(gradient)))
    with torch.no_grad():
        for layer, move in moves:
            layer.weight -= move[:, :-1]
            layer.bias -= move[:, -1]
    return state
