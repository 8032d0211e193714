"""Options that change between a call and its backward pass, outside the call's own arguments."""

import collections
import functools
import types

import numpy as np
import pytest
import torch
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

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


class Slotted:
    __slots__ = ("rate", "unset")

    def __init__(self):
        self.rate = 2.0


def with_default(**methods):
    return type("Config", (), {"rate": 2.0, **methods})


def with_buffer():
    module = torch.nn.Module()
    module.register_buffer("rate", torch.tensor(2.0))
    return module


def assign(holder):
    holder.rate = 7.0


def assign_on_class(holder):
    type(holder).rate = 7.0


Options = collections.namedtuple("Options", "rate")
HOLDERS = {
    "slot": (Slotted, assign),
    "class": (with_default, assign),
    "default overridden": (lambda: with_default()(), assign),
    "default changed": (lambda: with_default()(), assign_on_class),
    "callable": (lambda: with_default(__call__=print)(), assign),
    "buffer": (with_buffer, lambda module: module.rate.fill_(7)),
    "named tuple": (lambda: Options(torch.tensor(2.0)), lambda options: options.rate.fill_(7)),
    "array": (lambda: Options(np.array(2.0)), lambda options: options.rate.fill(7)),
}


def assert_change_is_refused(f, change, path):
    x = leaf()
    y = f(x)
    assert grad(y, x, retain_graph=True) == grad(f.__wrapped__(x), x)
    change()
    with pytest.raises(RetapeError, match=f"outside variable `{path}`, which has changed"):
        y.backward()


@pytest.mark.parametrize("kind", HOLDERS)
def test_outside_attribute_wherever_it_is_stored(kind):
    make, change = HOLDERS[kind]
    config = make()
    f = retape.function(lambda x: x * float(config.rate))
    f.backward(lambda grad: {"x": grad * float(config.rate)})
    assert_change_is_refused(f, lambda: change(config), "config.rate")


@pytest.mark.parametrize("path", ["rates.0", "rates.-1", "table.rate"])
def test_outside_item(path):
    rates, table = [2.0, 3.0], collections.ChainMap({"rate": 5.0})
    f = retape.function(lambda x: x * rates[0] * rates[-1] * table["rate"])
    f.backward(lambda grad: {"x": grad * rates[0] * rates[-1] * table["rate"]})
    holder, key = (table, "rate") if "table" in path else (rates, int(path[6:]))
    assert_change_is_refused(f, lambda: holder.__setitem__(key, 7.0), path)


def test_an_index_into_something_else_does_not_watch_a_log():
    log, calls = [], [0]

    @retape.function
    def f(x):
        log.append(x.shape[0])
        calls[0] += 1
        return x * 2

    @f.backward
    def _(grad):
        log.append(grad.shape[0])
        calls[0] += 1
        return {"x": grad * 2}

    x = torch.ones(1, requires_grad=True)
    y = f(f(x))
    log.clear()
    assert grad(y, x) == (4,)


@pytest.mark.parametrize("kind", ["slot", "default overridden", "default changed"])
def test_an_argument_keeps_its_attributes_wherever_they_are_stored(kind):
    make, change = HOLDERS[kind]
    config, x = make(), leaf()
    f = retape.function(lambda x, config: x * config.rate)
    f.backward(lambda grad, config: {"x": grad * config.rate})
    y, plain = f(x, config), x * config.rate
    change(config)
    assert grad(y, x) == grad(plain, x)
    assert config.rate == 7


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
    with pytest.raises(RetapeError, match=r"reads the outside variable `fn\.rate`"):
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


def reversal(config):
    f = retape.function(lambda x: x.clone())
    f.backward(lambda grad: {"x": -config.rate * grad})
    return f


@pytest.mark.parametrize("one_function", [True, False])
def test_an_option_that_differed_between_live_calls(one_function):
    config, x = types.SimpleNamespace(), leaf()
    functions = [reversal(config)] * 2 if one_function else [reversal(config), reversal(config)]
    outputs = []
    for config.rate, f in zip((1.0, 0.1), functions, strict=True):
        outputs.append(f(x))
    with pytest.raises(RetapeError, match=r"`config\.rate`, which differed between two calls"):
        grad(sum(outputs), x, retain_graph=True)
    for config.rate, y in zip((1.0, 0.1), outputs, strict=True):  # each as at its own call
        assert grad(y, x) == (-config.rate,)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_an_option_that_only_the_rule_reads_may_be_set_for_backward(checkpointed):
    config, x, losses = types.SimpleNamespace(rate=0.0), leaf(), []
    f = reversal(config)

    def block(x):
        return f(x).exp().log()

    for step in range(1, 4):
        y = checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)
        losses.append(y + f(x))  # the old graphs stay referenced
        config.rate = step
        assert grad(losses[-1], x)[0].item() == pytest.approx(-2 * step)


def test_a_call_whose_graph_is_gone_does_not_count(no_gc):
    config, x = types.SimpleNamespace(rate=1.0), leaf()
    f = reversal(config)
    f(x)
    config.rate = 2.0
    y = f(x)
    config.rate = 3.0
    assert grad(y, x) == (-3,)


def test_an_option_that_a_modules_helper_reads():
    class Reverse(retape.CustomModule):
        def rate(self):
            return rates["now"]

        def forward(self, x):
            return x

        def backward(self, grad):
            return {"x": -self.rate() * grad}

    rates, module, x = {"now": 1.0}, Reverse(), leaf()
    first = module(x)
    rates["now"] = 2.0
    assert grad(first, x, retain_graph=True) == (-2,)
    with pytest.raises(RetapeError, match=r"rates\.now`, which differed"):
        grad(first + module(x), x)


def test_an_item_under_a_computed_key_in_a_long_table():
    table = {"known": 1.0, **dict.fromkeys(range(5000), 2.0)}
    f = retape.function(lambda x, key: x * table["known"] * table[key])
    f.backward(lambda grad, key: {"x": grad * table["known"] * table[key]})
    y = f(leaf(), 4999)
    table[4999] = 3.0
    with pytest.raises(RetapeError, match="outside variable `table`"):
        y.backward()


def test_a_global_that_is_first_assigned_after_a_call(monkeypatch):
    f, x = retape.function(lambda x: x.clone()), leaf()
    f.backward(lambda grad: {"x": -LATE_RATE * grad})  # noqa: F821
    outputs = [f(x)]
    for rate in (1.0, 2.0):
        monkeypatch.setitem(globals(), "LATE_RATE", rate)
        outputs.append(f(x))
    with pytest.raises(RetapeError, match="`LATE_RATE`, which differed"):
        outputs[1].backward()


def test_an_ambiguity_ends_with_the_graphs_that_had_it():
    options, x = {"scale": 1.0}, torch.ones(1, requires_grad=True)
    f = retape.function(lambda x: x * 1)
    f.backward(lambda grad: {"x": grad * options["scale"]})
    y = f(x)  # alive during the next call, and never differentiated
    options["scale"] = 2.0
    y = f(x)
    y.backward()
    y = f(x)
    options["scale"] = 3.0
    assert torch.autograd.grad(y, x)[0] == 3
