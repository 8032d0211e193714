"""Dependence that autograd cannot see must give the right gradient or an error."""

import functools
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.nn.utils import prune
from torch.testing import assert_close

import retape
from retape import RetapeError
from tests.custom.functions import assert_same_gradients, leaf

SECOND = 0.156479  # of the root of a z^3 - z - 2, at a = 2


def bisection(a, steps=60):
    low, high = torch.zeros_like(a), a + 1
    for _ in range(steps):
        middle = (low + high) / 2
        below = a * middle**3 - middle - 2 < 0
        low, high = middle.where(below, low), high.where(below, middle)
    return (low + high) / 2


def newton(a, z, steps):
    for _ in range(steps):
        z = z - (a * z**3 - z - 2) / (3 * a * z**2 - 1)
    return z


SOLVERS = {
    "bisection": bisection,
    "loose bisection": lambda a: bisection(a, 10),
    "no_grad": torch.no_grad()(lambda a: newton(a, a, 30)),
    "numpy": lambda a: torch.as_tensor(newton(a.detach().numpy(), 2.0, 30)).to(a),
    "warm start": lambda a: (z := a.new_tensor(1.1653730430624147)) - (a * z**3 - z - 2) / 50,
}


def root_with_stashed_jacobian(solver, finish=lambda z: z):
    @retape.function
    def root(a):
        z = solver(a)
        retape.stash(jacobian=3 * a * z**2 - 1)
        return finish(z)

    root.backward(lambda grad, a, output, jacobian: {"a": -grad * output**3 / jacobian})
    return root


def derivative(f, order, dtype=torch.float64):
    a = torch.tensor(2.0, dtype=dtype, requires_grad=True)
    found = f(a)
    for _ in range(order):
        (found,) = grad(found, a, create_graph=True)
    return found.item()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", SOLVERS)
def test_stashed_jacobian(name, dtype):
    root = root_with_stashed_jacobian(SOLVERS[name])
    assert derivative(root, 1, dtype) == pytest.approx(-0.2214, abs=2e-3)
    with pytest.raises(RetapeError, match=r"stashed `jacobian`.*retape\.implicit"):
        derivative(root, 2, dtype)
    with pytest.raises(RetapeError, match="stashed `jacobian`"):
        torch.func.grad(torch.func.grad(root))(torch.tensor(2.0, dtype=dtype))


@pytest.mark.parametrize("name", SOLVERS)
def test_stashed_jacobian_when_the_output_is_a_copy(name):
    with pytest.raises(RetapeError, match="stashed `jacobian`"):
        derivative(root_with_stashed_jacobian(SOLVERS[name], lambda z: z[None].clone()[0]), 2)


def test_stashed_jacobian_from_before_the_last_step():
    def finish(z):
        return z + 1e-12

    for name in ("bisection", "warm start"):
        with pytest.raises(RetapeError, match="is not the rule's"):
            derivative(root_with_stashed_jacobian(SOLVERS[name], finish), 2)


def test_iterations_whose_derivative_is_the_rules():
    root = root_with_stashed_jacobian(lambda a: newton(a, a, 30))
    assert derivative(root, 2) == pytest.approx(SECOND, abs=1e-6)


def test_a_surrogate_gradient_through_a_stash():
    @retape.function
    def spike(x):
        excess = 2 * x - 3
        retape.stash(excess=excess, near=(x.abs() < 9).double())
        return (excess > 0).double()

    spike.backward(lambda grad, x, excess, near: {"x": grad * near * excess.sigmoid()})
    assert derivative(spike, 2) == pytest.approx(derivative(lambda x: (2 * x - 3).sigmoid(), 1))


def test_stashed_solution_has_the_rules_derivative():
    @retape.function
    def root(a):
        retape.stash(z=(z := bisection(a)))
        return z

    root.backward(lambda grad, a, z: {"a": -grad * z**3 / (3 * a * z**2 - 1)})
    assert derivative(root, 2) == pytest.approx(SECOND, abs=1e-6)


def test_check_gradients_finds_the_stashed_jacobian():
    root, a = root_with_stashed_jacobian(bisection), torch.tensor(2.0, requires_grad=True)
    retape.check_gradients(root, a)
    with pytest.raises(RetapeError, match="stashed `jacobian`"):
        retape.check_gradients(order=2)(root, a)


def second_derivatives(f, x):
    """By autograd, by reverse over reverse, and by forward over reverse."""
    total = lambda x: f(x).sum()  # noqa: E731
    return [
        lambda: torch.autograd.functional.hessian(total, x),
        lambda: torch.func.jacrev(torch.func.grad(total))(x),
        lambda: torch.func.hessian(total)(x),
    ]


def cube(rule, stash=lambda x: None):
    @retape.function
    def f(x):
        retape.stash(value=stash(x))
        return x**3

    f.backward(lambda grad, x, value: {"x": rule(grad, x, value)})
    f.jvp(lambda tangents, x: tangents["x"] * 3 * x**2)
    return f


@pytest.mark.parametrize(
    "f",
    [
        cube(lambda g, x, _: g * 3 * x * x.detach()),
        cube(lambda g, x, _: g * 3 * x * torch.no_grad()(torch.clone)(x)),
        cube(lambda g, x, _: (g * 3 * x * x).detach()),
        cube(lambda g, x, _: g * 3 * x * x.new_tensor(x)),
        cube(lambda g, x, value: g * 3 * value, lambda x: x * x.detach()),
        cube(lambda g, x, value: g * 3 * x * value, lambda x: x.item()),
    ],
    ids=["factor", "no_grad", "whole rule", "constructor", "in the stash", "number"],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_detached_factor(f):
    x = torch.tensor([1.5], dtype=torch.float64)
    assert_close(torch.func.grad(lambda x: f(x).sum())(x.clone().requires_grad_()), 3 * x**2)
    for mode, second in enumerate(second_derivatives(f, x)):
        try:
            found = second()
        except RetapeError as error:
            assert "autograd cannot see" in str(error) or "no history" in str(error)
        else:  # forward mode sees through no_grad
            assert (mode, found.item()) == (2, 9)


@pytest.mark.parametrize(
    "f",
    [
        cube(lambda g, x, _: g * 3 * x * x.abs() * x.detach().sign()),
        cube(lambda g, x, _: g * 3 * x * x if x.norm() < 1e9 else None),
        cube(lambda g, x, v: g * v, lambda x: 3 * x * x * (x - x.max()).softmax(0).sum()),
        cube(lambda g, x, v: g * 3 * v, lambda x: x.relu() ** 2 + (x * x).where(x < 0, 0)),
    ],
    ids=["sign", "guard", "shift", "kink"],
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_harmless_detach(f, dtype):
    x = torch.cat([torch.randn(20, dtype=dtype), torch.tensor([0.0, 1e-5])])
    for second in second_derivatives(f, x):
        assert_close(second(), torch.diag(6 * x))


def test_detached_factor_in_a_jvp_rule():
    f, x = retape.function(lambda x: x**3), torch.tensor(1.5, dtype=torch.float64)
    f.jvp(lambda tangents, x: tangents["x"] * 3 * x * x.detach())
    for outer in (torch.func.jacrev, torch.func.jacfwd):
        with pytest.raises(RetapeError, match="autograd cannot see"):
            outer(torch.func.jacfwd(f))(x)


def test_rounding_under_autocast_is_not_taken_for_a_detach():
    def plain(x, w):
        hidden = (x @ w).float() + x.where(x > 0, 0)
        return hidden, hidden.square()

    @retape.function
    def f(x, w):
        hidden, y = plain(x, w)
        retape.stash(hidden=hidden)
        return y

    @f.backward
    def _(grad, x, w, hidden):
        return {"x": 2 * (grad * hidden) @ w.T + 2 * grad * hidden * (x > 0)}

    x, w, found = leaf(16, 8, dtype=torch.float32), torch.randn(8, 8), []
    for g in (f, lambda x, w: plain(x, w)[1]):
        with torch.autocast("cpu", torch.bfloat16):
            y = g(x, w)
        found += grad(grad(y.sum(), x, create_graph=True)[0].sum(), x)
    assert_close(*found, rtol=0.05, atol=0.5)


def test_number_that_the_forward_puts_on_the_module():
    class Square(retape.CustomModule):
        def forward(self, x):
            self.value = x.item()
            return x * x

        def backward(self, grad, x):
            return {"x": grad * 2 * x}

    class Reading(Square):
        def backward(self, grad, x):
            return {"x": grad * (x + self.value)}

    assert derivative(Square(), 2) == 2
    with pytest.raises(RetapeError, match="`value`, which the forward set, holds a Python"):
        derivative(Reading(), 2)


def fixed_point(f, x):
    with torch.no_grad():
        z = x
        for _ in range(50):
            z = f(z) / 4 + x
    return z


def adjoint(grad, f, output):
    with torch.enable_grad():
        z = output.detach().requires_grad_()
        image, u = f(z) / 4, grad
    for _ in range(50):
        u = grad + torch.autograd.grad(image, z, u, retain_graph=True)[0]
    return {"x": u}, image


class Holder:
    def __init__(self, net):
        self.net = net

    def __call__(self, z):
        return self.net(z)


CALLBACKS = {
    "lambda": lambda net: lambda z: net(z),
    "bound method": lambda net: net.forward,
    "partial": lambda net: functools.partial(nn.functional.linear, weight=net.weight),
    "default": lambda net: lambda z, net=net: net(z),
    "transposed": lambda net: lambda z: z @ net.weight.T,
    "object": Holder,
    "method of an object": lambda net: Holder(net).__call__,
}


@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_module_behind_a_callback(name, dtype):
    net, x = nn.Linear(2, 2).to(dtype), leaf(2, dtype=dtype)
    solve, callback = retape.function(fixed_point), CALLBACKS[name](net)
    solve.backward(lambda grad, f, output: adjoint(grad, f, output)[0])
    for run in (
        lambda: solve(callback, x),
        lambda: solve(callback, x.detach()),
        lambda: torch.func.grad(lambda x: solve(callback, x).sum())(x),
        lambda: retape.check_gradients(solve, callback, x),
        lambda: retape.check_gradients(lambda f, x: fixed_point(f, x) + x, callback, x),
    ):
        with pytest.raises(RetapeError, match=r"depends on `f\..*(weight|bias)`"):
            run()
    net.requires_grad_(False)
    assert solve(callback, x).requires_grad


@pytest.mark.parametrize("name", ["lambda", "bound method"])
def test_module_behind_a_callback_when_compiled(name):
    net, solve = nn.Linear(2, 2), retape.function(fixed_point)
    solve.backward(lambda grad: {"x": grad})
    f = torch.compile(lambda x: solve(CALLBACKS[name](net), x), backend="aot_eager")
    with pytest.raises(RetapeError, match=r"depends on `f\."):
        f(torch.ones(2, requires_grad=True))


def test_callbacks_that_hide_nothing():
    net, x, log = nn.Linear(2, 2).double(), leaf(2), []
    solve = retape.function(fixed_point)
    solve.backward(lambda grad, f, output: adjoint(grad, f, output)[0])
    expected = x @ torch.linalg.inv(torch.eye(2) - net.weight.detach() / 4).T
    for callback in (
        lambda z: z @ net.weight.detach().T,
        lambda z: log.append(net.weight.shape) or z @ net.weight.data.T.to(net.bias.dtype),
    ):
        assert_close(grad(solve(callback, x).sum(), x), grad(expected.sum(), x, retain_graph=True))


def test_a_closed_over_module_under_no_grad():
    net, x = nn.Linear(2, 2).double(), leaf(2)
    with pytest.raises(RetapeError, match=r"depends on `net\.(weight|bias)`.*under no_grad"):
        retape.function(lambda x: fixed_point(net, x))(x)


HOOKED = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": lambda module: nn.utils.spectral_norm(module).eval(),
    "prune": lambda module: prune.random_unstructured(module, "weight", 0.3),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize("name", HOOKED)
def test_weight_that_a_hook_recomputes(name):
    class Dense(retape.CustomModule, nn.Linear):
        def backward(self, grad, input):
            return {"input": grad @ self.weight, "weight": grad.T @ input, "bias": grad.sum(0)}

    f = retape.function(lambda m, x: m(x))

    @f.backward
    def _(g, m, x):
        named = dict(m.named_parameters())
        with torch.enable_grad():
            return {"m": dict(zip(named, grad(m(x), list(named.values()), g), strict=True))}

    m, own = (HOOKED[name](kind(3, 2).double()) for kind in (nn.Linear, Dense))
    x = torch.randn(4, 3).double()
    for _ in range(3):
        assert_same_gradients(f(m, x), m(x), list(m.parameters()))
        ours, parameters = own(x), list(own.parameters())
        found = grad(ours.sum(), parameters, retain_graph=True)
        assert_close(found, grad((x @ own.weight.T + own.bias).sum(), parameters))
        torch.optim.SGD(m.parameters(), 0.1).step()


def test_outside_state_behind_helpers_and_indices(monkeypatch):
    class Config:
        _rate = 2.0
        rate = property(lambda self: self._rate)

    config, rates, table, layer = Config(), [1.0, 1.0, 2.0], {"a": 2.0}, 2
    key, settings = "a", types.ModuleType("settings")
    settings.rate = 2.0
    monkeypatch.setitem(sys.modules, "settings", settings)

    def helper():
        return table["a"]

    for read, change in [
        (lambda: config.rate, lambda: setattr(config, "_rate", 3.0)),
        (lambda: rates[layer], lambda: rates.__setitem__(2, 3.0)),
        (lambda: table[key], lambda: table.update(a=3.0)),
        (helper, lambda: table.update(a=4.0)),
        (lambda: settings.rate, lambda: setattr(settings, "rate", 3.0)),
    ]:
        f = retape.function(lambda x: x * read())  # noqa: B023
        f.backward(lambda grad: {"x": grad * read()})  # noqa: B023
        y = f(x := leaf())
        assert grad(y, x, retain_graph=True) == (read(),)
        change()
        with pytest.raises(RetapeError, match="has changed since the forward"):
            y.backward()


def deep(rate):
    for _ in range(6):
        rate = types.SimpleNamespace(inner=rate)
    return rate


def test_changes_in_an_object_at_any_depth_or_width():
    wide = types.SimpleNamespace(k=dict.fromkeys(map(str, range(999)), 2.0))
    nested, key, x = deep(2.0), "998", leaf()
    f = retape.function(lambda x, a, b: 4 * x)
    f.backward(lambda g, a, b: {"x": g * a.k[key] * b.inner.inner.inner.inner.inner.inner})
    y = f(x, wide, nested)
    wide.k[key] = nested.inner.inner.inner.inner.inner.inner = 3.0
    assert grad(y, x) == (4,)
    assert wide.k[key] == nested.inner.inner.inner.inner.inner.inner == 3


@pytest.mark.parametrize(
    "make, rule, change",
    [
        (
            lambda: type("C", (), {"k": 2.0}),
            lambda g, c: {"x": g * c.k},
            lambda c: setattr(c, "k", 3),
        ),
        (
            lambda: types.SimpleNamespace(k=np.full(2**21, 2.0)),
            lambda g, c: {"x": g * c.k[-1]},
            lambda c: c.k.__setitem__(-1, 3),
        ),
    ],
    ids=["class", "array"],
)
def test_change_in_an_object_that_cannot_be_restored(make, rule, change):
    f, c, x = retape.function(lambda x, c: 2 * x), make(), leaf()
    f.backward(rule)
    y = f(x, c)
    assert grad(y, x, retain_graph=True) == (2,)
    change(c)
    with pytest.raises(RetapeError, match=r"`c\..*has changed since the forward"):
        y.backward()


def test_callback_that_counts_its_calls():
    calls, x = 0, leaf()

    def double(z):
        nonlocal calls
        calls += 1
        return 2 * z

    f = retape.function(lambda fn, x: fn(x))
    f.backward(lambda grad, fn: {"x": fn(grad)})
    assert grad(f(double, f(double, x)), x) == (4,) and calls == 4


def test_edit_of_a_copied_container_is_an_error():
    with pytest.raises(RetapeError, match="changed `xs`, of which it has only a copy"):
        retape.function(lambda xs: xs.append(0) or 2 * xs[0])([leaf()])
    with pytest.raises(RetapeError, match=r"changed `more\.xs`, of which it has only a copy"):
        retape.function(lambda **more: more["xs"].reverse() or 2 * more["xs"][0])(
            xs=[leaf(), leaf()]
        )
    f = retape.function(lambda x, log: 2 * x)
    f.backward(lambda grad, log: log.update(norm=1) or {"x": 2 * grad})
    with pytest.raises(RetapeError, match=r"backward rule .* changed `log`"):
        f(leaf(), {"norm": 0}).backward()


class Reverse(retape.CustomModule):
    def forward(self, x):
        return x * 2

    def backward(self, grad):
        return {"x": -grad}


@pytest.mark.parametrize("strict", [False, True])
def test_export_refuses_to_drop_the_rule(strict):
    model, x = nn.Sequential(nn.Linear(2, 2), Reverse()), torch.ones(2)
    with pytest.raises(RuntimeError, match="without its rule"):  # the strict mode wraps it
        torch.export.export(model, (x,), strict=strict)
    with torch.no_grad():
        assert_close(torch.export.export(model, (x,), strict=strict).module()(x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_refuses_too():
    with pytest.raises(RetapeError, match="without its rule"):
        torch.jit.script(nn.Sequential(Reverse()))
    with torch.no_grad():
        assert torch.jit.script(nn.Sequential(Reverse()))(torch.ones(())) == 2


def bisection_of_floats(a, steps):
    def solve(k, low=0.0, high=3.0):
        for _ in range(steps):
            middle = (low + high) / 2
            low, high = (middle, high) if k * middle**3 - middle - 2 < 0 else (low, middle)
        return (low + high) / 2

    return a.new_tensor([solve(k) for k in a.flatten().tolist()]).view(a.shape)


@pytest.mark.parametrize("steps", [10, 20])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_stash_from_the_floats_of_a_rough_solver(steps, dtype):
    @retape.function
    def root(a):
        z = bisection_of_floats(a, steps).item()
        retape.stash(jacobian=3 * a * z**2 - 1, z=z)
        return a.new_tensor(z)

    root.backward(lambda grad, a, output, jacobian: {"a": -grad * output**3 / jacobian})
    with pytest.raises(RetapeError, match="stashed `jacobian`"):
        derivative(root, 2, dtype)
    root.backward(lambda grad, a, z: {"a": -grad * z**3 / (3 * a * z**2 - 1)})
    with pytest.raises(RetapeError, match="stashed `z`"):
        derivative(root, 2, dtype)
    root.backward(lambda grad, a, output: {"a": grad * output**3 / (1 - 3 * a * output**2)})
    assert derivative(root, 2, dtype) == pytest.approx(SECOND, abs=2e-3)


def test_stash_from_a_rough_solver_of_a_batch():
    @retape.function
    def root(a):
        squares = bisection_of_floats(a, 12).numpy() ** 2
        retape.stash(jacobian=3 * a * torch.from_numpy(squares) - 1)
        return bisection_of_floats(a, 12)

    root.backward(lambda grad, a, output, jacobian: {"a": -grad * output**3 / jacobian})
    a = (1 + torch.rand(200).double()).requires_grad_()
    with pytest.raises(RetapeError, match="stashed `jacobian`"):
        grad(grad(root(a).sum(), a, create_graph=True)[0].sum(), a)


def test_steps_in_the_rule_are_constants():
    quantized = retape.function(lambda x: ((256 * x).round() / 256) ** 2)
    quantized.backward(lambda grad, x: {"x": grad * (256 * x.detach()).round() / 128})
    assert derivative(lambda x: quantized(x) + x * x, 2) == 2


@pytest.mark.parametrize(
    "hide, reveal",
    [
        (lambda t: types.SimpleNamespace(t=t), lambda box: box.t),
        (lambda t: lambda: t, lambda box: box()),
        (lambda t: [functools.partial(torch.mul, t, 1)], lambda box: box[0]()),
    ],
    ids=["object", "closure", "partial"],
)
def test_tensor_that_is_stashed_inside_an_object(hide, reveal):
    def function(make):
        f = retape.function(lambda x: retape.stash(box=hide(make(x))) or x * x)
        f.backward(lambda grad, x, box: {"x": grad * x * reveal(box)})
        return f

    class Module(retape.CustomModule):
        def forward(self, x):
            self.box = hide(x / 2)
            return x * x

        def backward(self, grad, x):
            return {"x": grad * x * reveal(self.box)}

    for f in (function(lambda x: x / 2), Module()):
        with pytest.raises(RetapeError, match="may hold a tensor with no history"):
            derivative(f, 2)


def test_tensor_that_the_forward_leaves_outside():
    cache = {}
    closed = retape.function(lambda x: cache.update(twice=2 * x) or x * x)
    closed.backward(lambda grad, x: {"x": grad * cache["twice"]})
    with pytest.raises(RetapeError, match=r"outside variable `cache\.twice`"):
        closed(closed(leaf())).backward()
    passed = retape.function(lambda x, box: setattr(box, "twice", 2 * x) or x * x)
    passed.backward(lambda grad, box: {"x": grad * box.twice})
    for f in (closed, lambda x: passed(x, types.SimpleNamespace())):
        assert grad(f(x := leaf()), x) == (2 * x,)
        with pytest.raises(RetapeError, match=r"`\w+\.twice`, which the forward set"):
            derivative(lambda x: f(x) + x * x, 2)  # noqa: B023
        assert torch.func.grad(f)(torch.tensor(2.0)) == 4
        with pytest.raises(RetapeError, match="which the forward set"):
            torch.func.grad(torch.func.grad(f))(torch.tensor(2.0))


@pytest.mark.parametrize("create_graph", [True, False])
def test_rule_that_runs_autograd_can_be_checked(create_graph):
    f = retape.function(lambda x: x**3)

    @f.backward
    def _(g, x):
        return {"x": x.detach().sign() * g * grad(x**3, x, create_graph=create_graph)[0]}

    if create_graph:
        assert derivative(f, 2) == 12
    else:
        with pytest.raises(RetapeError, match="autograd cannot see"):
            derivative(f, 2)


def test_logs_do_not_trouble_a_higher_derivative():
    log, latest = [], {}

    @retape.function
    def square(x):
        log.append(x.norm())
        latest["input"] = x.norm()
        return x * x

    @square.backward
    def _(grad, x):
        log.append(grad.norm())
        latest["grad"] = grad.norm()
        return {"x": 2 * grad * x}

    assert derivative(lambda x: square(square(x)), 2) == 48 and len(log) == 5
