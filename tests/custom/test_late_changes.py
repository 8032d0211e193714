"""Options that change between a call and its backward pass, outside the call's own arguments."""

import functools
import types

import pytest
import torch
from torch.autograd import grad

import retape
from retape import RetapeError
from tests.custom.functions import leaf


@retape.function
def linear(fn, x):
    return fn(x)


@linear.backward
def _(grad, fn):
    return {"x": fn(grad)}


@pytest.mark.parametrize("path", ["config.rate", "config.inner.rate", "table.rate", "net.training"])
def test_part_of_an_outside_variable(path):
    config = types.SimpleNamespace(rate=2.0, inner=types.SimpleNamespace(rate=3.0), step=0)
    table, net = {"rate": 5.0}, torch.nn.Identity()

    @retape.function
    def f(x):
        return x * config.rate * config.inner.rate * table["rate"] * net.training

    @f.backward
    def _(grad):
        return {"x": grad * config.rate * config.inner.rate * table["rate"] * net.training}

    x = leaf()
    y = f(x)
    config.step = table["other"] = 1  # neither is read
    assert grad(y, x, retain_graph=True) == (30,)
    holders = {"config": vars(config), "config.inner": vars(config.inner), "net": vars(net)}
    holder, _, key = path.rpartition(".")
    holders.get(holder, table)[key] = 0
    with pytest.raises(RetapeError, match=f"outside variable `{path}`, which has changed"):
        y.backward()


def test_counters_in_outside_objects_may_change():
    stats, table, log = types.SimpleNamespace(calls=0), {"calls": 0}, []

    @retape.function
    def f(x):
        stats.calls += 1
        table["calls"] += 1
        log.append("forward")
        return x * 2

    @f.backward
    def _(grad):
        stats.calls += 1
        table["calls"] += 1
        log.append("backward")
        return {"x": grad * 2}

    x = leaf()
    assert grad(f(f(x)), x) == (4,)
    assert stats.calls == table["calls"] == len(log) == 4


def test_callback_that_closes_over_a_loop_variable():
    late = bound = x = leaf()
    for rate in (2.0, 3.0):
        late = linear(lambda z: z * rate, late)  # noqa: B023
        bound = linear(functools.partial(torch.mul, other=rate), bound)
    assert grad(bound, x) == (6,)
    with pytest.raises(RetapeError, match="reads the outside variable `rate`"):
        late.backward()


def test_callable_object_and_bound_method():
    class Scale:
        rate = 2.0

        def __call__(self, x):
            return x * self.rate

    scale, x = Scale(), leaf()
    y = linear(scale, linear(scale.__call__, x))
    scale.rate = 3.0
    assert grad(y, x) == (4,)


@pytest.mark.parametrize("rates, key", [({"x": 2.0}, "x"), ([2.0], 0)])
def test_container_that_the_forward_edits_is_refused_to_the_rule(rates, key):
    class Annealed(retape.CustomModule):
        def forward(self, x):
            y = x * self.rates[key]
            self.rates[key] /= 2
            return y

        def backward(self, grad):
            return {"x": grad * self.rates[key]}

    module = Annealed()
    module.rates = rates
    with pytest.raises(RetapeError, match=r"used self\.rates, which the forward changed"):
        module(leaf()).backward()
