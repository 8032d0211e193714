"""Slow, obviously right answers in plain PyTorch."""

import torch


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
