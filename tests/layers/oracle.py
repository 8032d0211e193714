"""Slow, obviously right answers in plain PyTorch."""

import contextlib
from unittest import mock

import torch
from torch.testing import assert_close

from retape._core.pytree import map_tensors
from tests.zoo import ZOO, Case


def example_gradients(model, per_example):
    """Return {name: (B, *shape)} by one backward pass for each example."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows = [
        torch.autograd.grad(loss, list(named.values()), retain_graph=True, materialize_grads=True)
        for loss in per_example
    ]
    return {name: torch.stack([row[i].to_dense() for row in rows]) for i, name in enumerate(named)}


def hook_tables(model):
    """Return everything that a hook could leave behind."""
    return [
        (name, key, dict(value), dict(vars(value)))
        for name, module in model.named_modules()
        for key, value in vars(module).items()
        if "hooks" in key and isinstance(value, dict)
    ]


def in_double(name, device):
    """Return a case of the zoo in double precision, where oracles can be held to many digits."""
    case = ZOO[name](device)
    inputs = map_tensors(lambda x: x.double() if x.is_floating_point() else x, case.inputs)
    return Case(case.model.double(), inputs)


def flat(tensors, keep=0):
    """Join tensors into real vectors in double precision, keeping the first `keep` dimensions."""
    real = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors]
    return torch.cat([t.reshape(*t.shape[:keep], -1) for t in real], keep).detach().double()


def jacobian(model, per_example):
    """Return (B, all trainable parameters)."""
    return flat(example_gradients(model, per_example).values(), 1)


def check_derivatives(model, layers, losses, inputs=(), **tolerance):
    """Differentiate a penalty on each kind of read, and compare with a double backward."""
    trainable = [p for p in model.parameters() if p.requires_grad]
    options = {"create_graph": True, "materialize_grads": True}
    grads = [torch.autograd.grad(loss, trainable, **options) for loss in losses]
    rows = torch.stack([torch.cat([g.flatten() for g in own]) for own in grads])
    formed = layers.per_example_grad(losses, create_graph=True).values()
    for actual, expected in [
        (layers.per_example_norms(losses, create_graph=True), rows.norm(dim=1)),
        (layers.gram(losses, create_graph=True), rows @ rows.T),
        (torch.cat([g.reshape(len(g), -1) for g in formed], 1), rows),
    ]:
        slopes, wanted = torch.randn_like(expected), [*trainable, *inputs]
        derivatives = [
            torch.autograd.grad(x, wanted, slopes, retain_graph=True, materialize_grads=True)
            for x in (actual, expected)
        ]
        assert_close(actual, expected, **tolerance)
        assert_close(*derivatives, **tolerance)


@contextlib.contextmanager
def backward_passes():
    """Yield a list that gains an entry for each call of `autograd.grad` or `backward`."""
    calls = []

    def counted(function):
        return lambda *args, **kwargs: calls.append(args[0]) or function(*args, **kwargs)

    grad, backward = counted(torch.autograd.grad), counted(torch.autograd.backward)
    with mock.patch.multiple(torch.autograd, grad=grad, backward=backward):
        yield calls
