"""Later calls of a function that reaches no outside state must behave as the first does."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad, grad, gradgradcheck

import retape
from retape import RetapeError
from tests.custom.functions import assert_same_gradients, leaf


@retape.function
def scaled_exp(k, x, w, mistake=None):
    y = (k * x * w).exp()
    if mistake == "write":
        x.add_(1)
    if mistake == "data":
        x.data = x * 2
    if mistake == "identity":
        return x
    return (y, y) if mistake == "pair" else y


@scaled_exp.backward
def _(g, w, output, k, x, mistake):
    if mistake == "pair":
        g, output = g[0] + g[1], output[0]
    if mistake == "rule":
        g.mul_(2)
    return {"x": g * output * k * w, "w": g * output * k * x} if mistake != "forget" else {}


@pytest.fixture
def inputs():
    x, w = leaf(3), leaf(3)
    scaled_exp(1.0, x, w)
    return x, w


def test_gradients(inputs):
    x, w = inputs
    assert_same_gradients(scaled_exp(0.5, x, w), (0.5 * x * w).exp(), inputs)
    assert_same_gradients(sum(scaled_exp(0.5, x, w, "pair")), 2 * (0.5 * x * w).exp(), inputs)
    assert gradgradcheck(lambda x, w: scaled_exp(0.5, x * w, w), inputs)
    assert scaled_exp(1.0, x, w, "identity").data_ptr() != x.data_ptr()
    y = scaled_exp(1.0, x, w)
    with forward_ad.dual_level():
        (found,) = grad(y, x, forward_ad.make_dual(torch.ones_like(y), w.detach()))
        torch.testing.assert_close(forward_ad.unpack_dual(found).tangent, w * w * y)


@pytest.mark.parametrize(
    "mistake, message",
    [
        ("write", "wrote in place to its argument `x`"),
        ("data", r"assigned to `x\.data`"),
        ("rule", "wrote in place to the gradient"),
        ("forget", "no gradient for `x`"),
        (None, "changed in place after the forward"),
    ],
)
def test_mistakes(mistake, message, inputs):
    x, w = inputs
    with pytest.raises(RetapeError, match=message):
        y = scaled_exp(1.0, x + 0, w, mistake)
        (y if mistake else y.add_(1)).square().sum().backward()


def test_nothing_is_kept(inputs, no_gc):
    x, w = inputs
    hidden = x + 1
    y = scaled_exp(1.0, hidden, w)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (hidden, y)]
    loss = y.sum()
    del hidden, y
    loss.backward()
    assert not any(storage() for storage in storages)


class Reverse(retape.CustomModule):
    scale = 2.0

    def forward(self, x):
        return x

    def backward(self, grad):
        return {"x": -self.scale * grad}


def test_a_module_of_plain_options_keeps_those_of_each_call():
    module, x, total = Reverse(), leaf(), 0
    for module.scale in (1.0, 2.0, torch.tensor(4.0), 8):
        total = total + module(x)
    assert grad(total, x) == (-15,)
    module.weight = torch.nn.Parameter(torch.ones(()))
    with pytest.raises(RetapeError, match="no gradient for `weight`"):
        module(x).backward()


def test_a_rule_may_name_an_option_that_could_have_been_a_parameter():
    class Scale(retape.CustomModule):
        def __init__(self, key):
            super().__init__()
            self.scale, self.bias, self.key = 2.0, None, key

        def forward(self, x):
            return x * self.scale

        def backward(self, grad, x, needs):
            assert "bias" not in needs
            return {"x": grad * self.scale, self.key: (grad * x).sum()}

    x = torch.ones(2, requires_grad=True)
    assert torch.autograd.grad(Scale("scale")(x).sum(), x)[0].tolist() == [2, 2]
    with pytest.raises(retape.RetapeError, match="`scal`, which does not exist"):
        Scale("scal")(x).sum().backward()
