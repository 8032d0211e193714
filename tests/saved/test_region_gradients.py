"""Functions that deal with gradients in their forward pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import retape
from retape import Tape
from tests.saved.oracle import same

pytestmark = pytest.mark.filterwarnings("ignore:The peak of")


def by_backward(loss, x, head):
    loss.backward()
    return x.grad


def by_hand(loss, x, head):
    slope, found = torch.autograd.grad(loss, [x, head.weight])
    head.weight.grad = found if head.weight.grad is None else head.weight.grad + found
    return slope


@pytest.mark.parametrize("differentiate", [by_backward, by_hand])
def test_a_fused_loss_adds_to_a_grad_once(differentiate):
    @retape.repeatable
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y, head):
            with torch.enable_grad():
                loss = F.cross_entropy(head(x := x.detach().requires_grad_()), y)
            ctx.save_for_backward(differentiate(loss, x, head))
            return loss.detach()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0], None, None

    def scenario(context):
        layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(16))
        h, y, loss = torch.randn(2048, 64), torch.randint(64, (2048,)), 0
        with context:
            for body, head in zip(layers[::2], layers[1::2], strict=True):
                h = F.gelu(body(h))
                loss = loss + Fused.apply(h, y, head)
        loss.backward()
        return [layer.weight.grad for layer in layers]

    same(scenario, Tape(peak="8MiB", model=nn.Identity()))


def test_a_parameter_that_is_thawed_before_backward():
    @retape.repeatable
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(*[x[:1] + 0] * ctx.needs_input_grad[1], w * x.cos())
            return w * x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[-1], None

    def scenario(context):
        h = x = torch.randn(512, 64, requires_grad=True)
        w = nn.Parameter(torch.randn(64), requires_grad=False)
        with context:
            for _ in range(12):
                h = Scale.apply(h + 1, w)
        w.requires_grad_()
        return torch.autograd.grad(h.sum(), x)

    same(scenario, Tape(peak="1MiB", model=nn.Identity(), spill=False))
