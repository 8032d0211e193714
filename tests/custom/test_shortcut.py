"""Repeated simple calls take a shorter route. It must end just as the first call would."""

import weakref

import pytest
import torch

import retape
from retape import RetapeError
from retape.custom.shortcut import Short
from tests.custom.functions import assert_same_gradients, leaf

WEIGHT = leaf(3)
CONSTANT = torch.ones(3, dtype=torch.float64)


def inner_autograd(x, k):
    return x * k + torch.zeros(3, requires_grad=True)


def assign_data(x, k):
    x.data = x.data.clamp(max=0)
    return x * k


FORWARDS = {
    "ordinary": lambda x, k: x * k,
    "identity": lambda x, k: x,
    "view": lambda x, k: k[:],
    "constant": lambda x, k: CONSTANT,
    "list": lambda x, k: [x * k],
    "closure": lambda x, k: x * WEIGHT,
    "edits input": lambda x, k: x.mul_(2) + 1,
    "edits saved": lambda x, k: x * k.mul_(2),
    "assigns data": assign_data,
    "inner autograd": inner_autograd,
    "unwanted stash": lambda x, k: retape.stash(unused=x) or x * k,
    "bad stash": lambda x, k: retape.stash(x=x),
}
RULES = {
    "ordinary": lambda g, k: {"x": g * k, "k": g},
    "omits unneeded": lambda g, k: {"x": g * k},
    "omits needed": lambda g, k: {"k": g, "scale": g},
    "none": lambda g, k: {"x": None, "k": None},
    "misnamed": lambda g, k: {"x": g, "k": g, "y": g},
    "wrong shape": lambda g, k: {"x": g.expand(2, 3), "k": g},
    "array": lambda g, k: {"x": g.numpy(), "k": g},
    "tuple": lambda g, k: (g, g),
    "edits grad": lambda g, k: {"x": g.mul_(2), "k": g},
    "matmul": lambda g, k: {"x": (g.float() @ k.float().diag() / 7).double(), "k": g},
}


def observe(forward, rule, warm, change=None):
    """Return what a caller can see of one call."""
    runs = []

    @retape.function
    def f(x, k, *, scale=1.0, warming=False):
        runs.append(warming)
        return x * k if warming else forward(x, k)

    @f.backward
    def _(grad, scale, k, output):
        return rule(scale * sum(grad) if isinstance(grad, list) else grad, k + scale * 0)

    if warm:
        f(leaf(5), torch.ones(5), scale=9.0, warming=True)
    torch.manual_seed(0)
    x, k = leaf(3), torch.randn(3).double()
    try:
        h = x * 1
        y = f(h, k, scale=2.0)
        y = y[0] if isinstance(y, list) else y
        if change:
            {"input": h, "saved": k, "output": y}[change].mul_(2)
        with torch.autocast("cpu"):
            y.square().sum().backward()
        seen = [t if t is None else t.tolist() for t in (y, h, k, x.grad)]
    except RetapeError as error:
        seen = str(error).partition(" (")[0]
    assert runs.count(False) == 1 and not CONSTANT.requires_grad
    return seen


@pytest.mark.parametrize("change", [None, "input", "saved"])
@pytest.mark.parametrize("name", FORWARDS)
def test_forwards(name, change):
    first, later = (observe(FORWARDS[name], RULES["ordinary"], w, change) for w in (False, True))
    assert first == later


@pytest.mark.parametrize("name", RULES)
def test_rules(name):
    first, later = (observe(FORWARDS["ordinary"], RULES[name], warm) for warm in (False, True))
    assert first == later


def edit_after_stashing(x):
    value = 2 * x
    retape.stash(value=value)
    return x * x, value.mul_(2)


STASHING = {
    "ordinary": lambda x: retape.stash(value=2 * x) or (x * x, {"peak": x.max(), "status": "ok"}),
    "a view": lambda x: retape.stash(value=x[:]) or (x * x, None),
    "the output": lambda x: retape.stash(value=(y := x * x)) or (y, y),
    "a mask": lambda x: retape.stash(value=x > 0) or (x * x, None),
    "a number": lambda x: retape.stash(value=2.0) or (x * x, None),
    "a varying number": lambda x: retape.stash(value=x.sum().item()) or (x * x, None),
    "closed over": lambda x: retape.stash(value=WEIGHT * 2) or (x * x, [WEIGHT * 2]),
    "nothing": lambda x: (x * x, None),
    "no aux": lambda x: retape.stash(value=2 * x) or x * x,
    "edited": edit_after_stashing,
}


@pytest.mark.parametrize("order", ["first", "second", "second, input freed"])
@pytest.mark.parametrize("name", STASHING)
def test_stash_and_aux(name, order):
    def observe(warm):
        @retape.function(has_aux=True)
        def f(x, warming=False):
            return STASHING["ordinary" if warming else name](x)

        f.backward(lambda grad, value: {"x": grad * value})
        if warm:
            f(leaf(5), True)
        x = torch.tensor([-1.0, 2.0, 3.0], dtype=torch.float64, requires_grad=True)
        try:
            y, aux = f(x * 1 if "freed" in order else x)
            if warm and name == "ordinary":
                assert issubclass(y.grad_fn._forward_cls, Short)
            found = torch.autograd.grad(y.sum(), x, create_graph=order != "first")
            if order != "first":
                found += torch.autograd.grad((found[0] * x).sum(), x)
        except RetapeError as error:
            return str(error)
        return repr(aux), [gradient.tolist() for gradient in found]

    assert observe(False) == observe(True)


def test_sparse_and_inference_tensors():
    add = retape.function(lambda x, k: (x + k).to_sparse() if k.is_sparse else x + k)
    add.backward(lambda grad: {"x": grad.to_dense()})
    with torch.inference_mode():
        frozen = torch.ones(3)
    x = leaf(3)
    for k in (torch.ones(3), torch.ones(3).to_sparse(), frozen):
        assert_same_gradients(add(x, k).to_dense(), x + 1, [x])


def test_is_taken_with_each_calls_own_values(no_gc):
    exp = retape.function(lambda k, x: (k * x).exp())
    exp.backward(lambda grad, output, k: {"x": grad * output * k})
    x = leaf(3)
    y = exp(0.1, exp(0.2, exp(0.3, x)))
    assert issubclass(y.grad_fn._forward_cls, Short)
    assert_same_gradients(y, (0.1 * (0.2 * (0.3 * x).exp()).exp()).exp(), [x])
    assert torch.autograd.gradgradcheck(lambda x: exp(0.5, x), x)
    storage = weakref.ref(exp(0.5, x).untyped_storage())
    assert storage() is None

    exp.backward(lambda grad: {"x": -grad})
    assert torch.autograd.grad(exp(0.5, x).sum(), x)[0].tolist() == [-1, -1, -1]
