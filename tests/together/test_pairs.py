"""Every pair of the four parts, and all four, over the zoo."""

import contextlib
import copy
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import retape
from tests.layers.oracle import example_gradients
from tests.together.loop import plain_squash, recomputing, squash
from tests.zoo import ZOO

PAIRS = [*itertools.combinations(["tape", "window", "function", "capture"], 2)]
COMBINATIONS = [*PAIRS, ("cut", "capture"), ("tape", "window", "function", "capture")]


def squash_layers(model, function):
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.register_forward_hook(lambda module, args, out: 2 * function(out))


def unroll(case, push):
    """Run the model three times, carrying a state. Gradients are to reach the last two runs."""
    torch.manual_seed(1)
    states = [0]
    for step in range(3):
        states.append(push(step, (states[-1] / 2 + case.per_example() / 4).sin()))
    return states


def detach_first(step, state):
    return state if step else state.detach()


def factors(model, layers, losses):
    opt = retape.optim.KFAC(model)
    opt.update_curvature(layers, losses)
    return {n: [b.diagonal, b.input_factor, b.output_factor] for n, b in opt.blocks().items()}


@pytest.mark.parametrize("parts", COMBINATIONS, ids="+".join)
@pytest.mark.parametrize("name", ZOO)
def test_zoo(name, parts, device):
    case = ZOO[name](device)
    plain = copy.deepcopy(case)
    squash_layers(plain.model, plain_squash)
    squash_layers(case.model, squash if "function" in parts else plain_squash)
    alone = copy.deepcopy(plain)
    expected = example_gradients(plain.model, unroll(plain, detach_first)[-1])

    with contextlib.ExitStack() as stack:
        push, backward = detach_first, torch.Tensor.backward
        if "tape" in parts:
            stack.enter_context(recomputing(case.model))
        if "window" in parts:
            window = stack.enter_context(retape.Window(2))
            push, backward = lambda _, state: window.push(state), window.backward
        if "capture" in parts:
            layers = stack.enter_context(retape.capture_layers(case.model))
        if "cut" in parts:
            _, first, _, losses = unroll(case, lambda _, state: state)
            retape.cut(first)
        else:
            losses = unroll(case, push)[-1]
        if "capture" in parts:
            assert_close(layers.per_example_grad(losses), expected, rtol=1e-3, atol=1e-6)
            found = factors(case.model, layers, losses)
        backward(losses.sum())

    for key, gradients in expected.items():
        p = case.model.get_parameter(key)
        actual = torch.zeros_like(p) if p.grad is None else p.grad
        assert_close(actual, gradients.sum(0), rtol=1e-3, atol=1e-6)
    if "capture" in parts:
        with retape.capture_layers(alone.model) as layers:
            losses = unroll(alone, detach_first)[-1]
        assert_close(found, factors(alone.model, layers, losses), rtol=1e-3, atol=1e-7)


class Block(retape.CustomModule):
    """A custom gradient around an ordinary layer, which therefore runs outside the graph."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(3, 3)

    def forward(self, x):
        return self.inner(x).tanh()

    def backward(self, grad, x, output):
        grad = grad * (1 - output**2)
        return {
            "x": grad @ self.inner.weight,
            "inner.weight": grad.T @ x,
            "inner.bias": grad.sum(0),
        }


def test_a_layer_inside_a_custom_module_gets_the_fallback(device):
    model = nn.Sequential(nn.Linear(3, 3), Block(), nn.Linear(3, 2)).to(device)
    x = torch.randn(4, 3, device=device)
    expected = example_gradients(model, model[2](model[1].inner(model[0](x)).tanh()).sum(1))
    with retape.capture_layers(model) as layers:
        losses = model(x).sum(1)
    assert_close(layers.per_example_grad(losses), expected)
    diagonal = factors(model, layers, losses)["1.inner.weight"][0]
    assert_close(diagonal, expected["1.inner.weight"].square().mean(0))
