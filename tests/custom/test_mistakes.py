"""Each mistake is an error that names its cause."""

import types

import pytest
import torch
from torch import nn

import retape
from retape import RetapeError
from tests.custom.functions import assert_same_gradients, cubic, leaf, product


def with_rule(rule):
    f = retape.function(lambda x, pair: x + pair[0] + pair[1])
    f.backward(rule)
    return f(leaf(3), [leaf(3), leaf(3)]).sum()


@pytest.mark.parametrize(
    "rule, message",
    [
        (lambda g: {"x": g}, "no gradient for `pair.0`"),
        (lambda g: {"x": g, "pair": {0: g}}, "no gradient for `pair.1`"),
        (lambda g: {"x": g, "pairs": [g, g]}, "`pairs`, which does not exist. Did you mean `pair"),
        (lambda g: {"x": g, "pair": {2: g}}, "`pair.2`, which does not exist"),
        (
            lambda g: {"x": g.expand(2, 3), "pair": None},
            r"\(2, 3\) for `x`, which has shape \(3,\)",
        ),
        (lambda g: {"x": g, "pair": [g, g[:1]]}, r"shape \(1,\) for `pair.1`"),
        (lambda g: {"x": g, "pair": [g]}, "list of length 1 as the gradient of `pair`"),
        (lambda g: {"x": g, "pair": g}, "Tensor as the gradient of `pair`"),
        (lambda g: {"x": 0, "pair": None}, "int as the gradient of `x`"),
        (lambda g: (g, g, g), r'go back by name: return \{"x"'),
        (lambda g: None, "returned None"),
        (lambda g, needs: {"x": g if "X" in needs else None}, "whether 'X' is in `needs`"),
    ],
)
def test_bad_gradients(rule, message):
    with pytest.raises(RetapeError, match=message):
        with_rule(rule).backward()


def test_none_is_zero_and_an_unwanted_gradient_may_be_left_out():
    add = retape.function(lambda a, b, c: a + b + c)
    add.backward(lambda grad: {"a": grad, "b": None})
    a, b, c = leaf(), leaf(), leaf()
    assert torch.autograd.grad(add(a, b, c), [a, b], materialize_grads=True) == (1, 0)
    assert torch.autograd.grad(add(a, b, c.detach()), a) == (1,)


def test_dict_gradients_cannot_go_by_position():
    f = retape.function(lambda d: d["a"] + 2 * d["b"])
    f.backward(lambda grad: {"d": [grad, 2 * grad]})
    with pytest.raises(RetapeError, match="gradient of `d`"):
        f({"b": leaf(), "a": leaf()}).backward()


@pytest.mark.parametrize("x_needs_gradient", [True, False])
def test_closed_over_tensor(x_needs_gradient):
    weight, net = leaf(3), nn.Linear(3, 3).double()
    hidden, box = weight * 2, types.SimpleNamespace(w=leaf(3))
    x = leaf(3).requires_grad_(x_needs_gradient)
    for fn, culprit in [
        (lambda x, box: x * weight, "`weight`"),
        (lambda x, box: weight, "`weight`"),
        (lambda x, box: {"y": [x, net(x)]}, r"`net\.(weight|bias)`"),
        (lambda x, box: x * hidden, r"a tensor of shape \(3,\)"),
        (lambda x, box: x * box.w, r"a tensor of shape \(3,\)"),
        (lambda x, box: product(x, weight), "`weight`"),
    ]:
        f = retape.function(fn)
        with pytest.raises(RetapeError, match=f"depends on {culprit}.*Pass it as an argument"):
            f(x, box)
        with torch.no_grad():
            f(x, box)


def test_tensor_both_passed_and_closed_over():
    x = leaf(3)
    for argument in (x, x[:], x.detach()):
        with pytest.raises(RetapeError, match="depends on `x`"):
            retape.function(lambda y: x * y)(argument)


def test_compiled_module_as_an_argument():
    net = torch.compile(nn.Linear(2, 2), backend="eager")
    with pytest.raises(RetapeError, match=r"passed as `net\..*pass modules uncompiled"):
        retape.function(lambda net, x: net(x))(net, torch.ones(2))


def test_needed_value_changed_before_backward():
    x, k = leaf(2), torch.tensor([4.0, 4.0])
    y = product(x, k)
    k.mul_(6)
    with pytest.raises(RetapeError, match="needs `a`, `b`, and one was changed in place"):
        y.sum().backward()


def test_tensor_in_an_option_object_changed():
    f = retape.function(lambda x, config: x * config.k)
    f.backward(lambda grad, config: {"x": grad * config.k})
    config = types.SimpleNamespace(k=torch.tensor(4.0))
    y = f(leaf(), config)
    config.k.mul_(6)
    with pytest.raises(RetapeError, match=r"`config\.k`, which has changed"):
        y.backward()


GLOBAL_SCALE = 2.0


@pytest.mark.parametrize("name", ["number", "tensor", "GLOBAL_SCALE"])
def test_outside_variable_changed(name, monkeypatch):
    number, tensor, calls = 2.0, torch.tensor(2.0), 0

    @retape.function
    def f(x):
        nonlocal calls
        calls += 1
        return x * number * tensor * GLOBAL_SCALE

    @f.backward
    def _(grad):
        nonlocal calls
        calls += 1
        return {"x": grad * number * tensor * GLOBAL_SCALE}

    x = leaf()
    y = f(f(x))
    assert torch.autograd.grad(y, x, retain_graph=True) == (64,)
    if name == "number":
        number = 3.0
    elif name == "tensor":
        tensor.add_(1)
    else:
        monkeypatch.setitem(globals(), name, 3.0)
    with pytest.raises(RetapeError, match=f"outside variable `{name}`, which has changed"):
        y.backward()


def test_unneeded_value_may_change():
    x = leaf(2)
    h = x * 1
    y = cubic(h)
    h.add_(1)
    assert_same_gradients(y, cubic(x), [x])


def test_stashed_value_changed():
    @retape.function
    def exp(x, inside):
        y = x.exp()
        retape.stash(y=y)
        return y.add_(1) if inside else y

    exp.backward(lambda grad, y: {"x": grad * y})
    with pytest.raises(RetapeError, match="wrote to `y` in place after stashing"):
        exp(leaf(), True)
    with pytest.raises(RetapeError, match="`y`, and one was changed in place"):
        exp(leaf(), False).add_(1).backward()


def test_rule_edits_its_gradient():
    double = retape.function(lambda x: x * 2)
    double.backward(lambda grad: {"x": grad.mul_(2)})
    x = leaf(3)
    with pytest.raises(RetapeError, match="wrote in place to the gradient"):
        (x.sin() + double(x)).square().sum().backward()


def test_forward_edits_an_argument():
    @retape.function
    def f(x, k, counter, victim):
        {"x": x, "k": k["v"], "counter": counter}[victim][:1].add_(1)
        return x * k["v"]

    f.backward(lambda grad, k: {"x": grad * k["v"]})
    arguments = leaf(2) * 1, {"v": torch.ones(2)}, torch.zeros(1)
    with pytest.raises(RetapeError, match="argument `x`, which autograd is tracking"):
        f(*arguments, "x")
    with pytest.raises(RetapeError, match=r"argument `k\.v`, which its rule reads"):
        f(*arguments, "k")
    f(*arguments, "counter")
    assert arguments[2] == 1


def test_forward_rearranges_or_replaces_an_argument():
    @retape.function
    def f(xs, replace):
        if replace:
            xs[0].data = xs[0].sign()
        else:
            xs.reverse()
        return xs[0] * xs[1]

    f.backward(lambda grad, xs: {"xs": [grad * xs[1], grad * xs[0]]})
    with pytest.raises(RetapeError, match="changed `xs`, of which it has only a copy"):
        f([leaf(), leaf()], False)
    with pytest.raises(RetapeError, match=r"assigned to `xs\.0\.data`"):
        f([leaf(), leaf()], True)


def scaled(x, *, scale=2.0):
    retape.stash(square=torch.square(x))
    return x.abs() * scale


@pytest.mark.parametrize(
    "rule, message",
    [
        (lambda: None, "no parameter for `grad`"),
        (lambda ctx, grad: None, "receive the grad as `ctx`"),
        (lambda x, grad: None, "receive the grad as `x`"),
        (lambda grad, *rest: None, r"takes `\*rest`"),
        (lambda grad, **rest: None, r"takes `\*\*rest`"),
        (scaled, "same name as the function"),
        (3, "Expected a function"),
    ],
)
def test_bad_signature_is_reported_at_decoration(rule, message):
    with pytest.raises(RetapeError, match=message):
        retape.function(scaled).backward(rule)


@pytest.mark.parametrize(
    "rule, message",
    [
        (lambda grad, scael: None, "asks for `scael`.*Did you mean `scale`"),
        (lambda grad, sqare: None, "asks for `sqare`.*Did you mean `square`"),
        (lambda grad_a, grad_b: None, "several outputs arrive together"),
    ],
)
def test_unknown_name_is_reported_at_the_first_call(rule, message):
    f = retape.function(scaled)
    f.backward(rule)
    with pytest.raises(RetapeError, match=message):
        f(leaf())


def test_name_that_a_helper_might_stash_is_checked_at_the_call():
    def through_helper(x):
        return scaled(x)

    def through_callback(x):
        return next(map(scaled, [x]))

    def through_argument(x, helper=scaled):
        return helper(x)

    for forward in (through_helper, through_callback, through_argument):
        f = retape.function(forward)
        f.backward(lambda grad, square: {"x": square})
        x = leaf()
        assert torch.autograd.grad(f(x), x) == (x * x,)
        f.backward(lambda grad, sqare: None)
        with pytest.raises(RetapeError, match="asks for `sqare`"):
            f(x)


def test_bad_stash():
    with pytest.raises(RetapeError, match="name of an argument"):
        retape.function(lambda x: retape.stash(x=x))(leaf())
    with pytest.raises(RetapeError, match="outside the forward"):  # also after that failure
        retape.stash(y=1)
    assert torch.is_grad_enabled()


def test_bad_outputs():
    with pytest.raises(RetapeError, match="must return a pair"):
        retape.function(has_aux=True)(lambda x: x)(leaf(2))
    with pytest.raises(RetapeError, match="type SimpleNamespace, and any tensor inside"):
        retape.function(lambda x: [types.SimpleNamespace(y=x * 2)])(leaf(2))


def test_missing_rule():
    with pytest.raises(RetapeError, match=r"no backward rule.*@scaled\.backward"):
        retape.function(scaled)(leaf()).backward()


@pytest.mark.parametrize("thing", [True, nn.ReLU(), nn.ReLU, cubic, lambda x: (yield x)])
def test_only_functions_can_be_decorated(thing):
    with pytest.raises(RetapeError, match="function"):
        retape.function(thing)
