"""Dependence that leaves little trace: in C, at high orders, in rough solvers and in noise."""

import functools
import itertools
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.testing import assert_close

import retape
from retape import RetapeError
from tests.custom.test_unseen import cube, derivative


def kernel(x, out=None):
    """Copy `x` as a C++ extension would, with no operation that Python could see."""
    with torch._C.DisableTorchFunction(), torch.no_grad():
        return x.clone() if out is None else out.copy_(x)


KERNELS = {"returns": kernel, "fills": lambda x: kernel(x, torch.empty_like(x))}


@pytest.mark.parametrize("copy", KERNELS.values(), ids=list(KERNELS))
def test_a_factor_from_a_kernel(copy):
    in_rule = cube(lambda g, x, _: g * 3 * x * copy(x))
    in_stash = cube(lambda g, x, value: g * 3 * value, lambda x: x * copy(x))
    for f in (in_rule, in_stash):
        assert derivative(f, 1) == 12
        with pytest.raises(RetapeError, match="autograd cannot see"):
            derivative(f, 2)
    root = retape.implicit(lambda z, a: z * copy(z) - a)(torch.no_grad()(lambda a: a.sqrt()))
    for _ in range(2):
        with pytest.raises(RetapeError, match="autograd cannot see"):
            derivative(root, 1)


def test_outside_constants_pass():
    three = torch.tensor(3.0, dtype=torch.float64)
    cached = functools.cache(three.clone)
    for constant in (lambda: three, cached, lambda: torch.from_numpy(np.array(3.0))):
        assert derivative(cube(lambda g, x, _, k=constant: g * k() * x * x), 3) == 6
        root = retape.implicit(lambda z, a, k=constant: k() * z - a)(lambda a: a / 3)
        assert derivative(root, 1) == pytest.approx(1 / 3)


def exact_to_first_order(x):
    """Return exp(x), of which autograd gets only the first derivative right."""
    return x.detach().exp() * (1 + x - x.detach())


@pytest.mark.parametrize("stashed", [False, True])
def test_a_term_that_only_a_third_derivative_would_miss(stashed):
    f = retape.function(lambda x: retape.stash(slope=exact_to_first_order(x)) or x.exp())
    if stashed:
        f.backward(lambda grad, x, slope: {"x": grad * slope})
    else:
        f.backward(lambda grad, x: {"x": grad * exact_to_first_order(x)})
    assert derivative(f, 1) == pytest.approx(np.exp(2))
    with objection():
        derivative(f, 3)


@pytest.mark.parametrize("outer", list(itertools.product(["jacrev", "jacfwd"], repeat=2)), ids=str)
def test_third_derivatives_are_checked_under_transforms(outer):
    def third(rule):
        f = retape.function(lambda x: x.exp())
        f.backward(lambda grad, x: {"x": grad * rule(x)})
        f.jvp(lambda tangents, x: tangents["x"] * x.exp())
        first, second = (getattr(torch.func, name) for name in outer)
        return first(second(torch.func.grad(f)))(torch.tensor(2.0, dtype=torch.float64))

    assert third(torch.exp).item() == pytest.approx(np.exp(2))
    with objection():
        third(exact_to_first_order)


def objection():
    return pytest.raises(RetapeError, match="autograd cannot see")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_hidden_term_of_any_size_in_any_precision(dtype):
    with objection():
        derivative(cube(lambda g, x, _: g * (3 * x * x + 1e-9 * x.detach())), 2, dtype)
    assert derivative(cube(lambda g, x, _: g * 3 * x * x), 2, dtype) == 12


def test_a_hidden_term_that_is_written_into_a_view():
    def rule(g, x, _):
        parts = x.new_zeros(2)
        parts[0] = 2 * x * x
        parts[1:].copy_(x.detach() ** 2)
        return g * parts.sum()

    with objection():
        derivative(cube(rule), 2)


def test_only_the_tensors_that_are_differentiated_must_stay_in_sight():
    f = retape.function(lambda x, k: k * x**3)
    f.backward(lambda grad, x, k: {"x": grad * 3 * k.item() * x * x, "k": grad * x**3})
    f.jvp(lambda tangents, x, k: tangents["x"] * 3 * k * x * x + tangents["k"] * x**3)
    x, k = torch.tensor(2.0), torch.tensor(5.0)
    assert torch.func.hessian(f)(x, k) == derivative(lambda x: f(x, k), 2) == 60
    with objection():
        torch.func.hessian(f, (0, 1))(x, k)


@pytest.mark.parametrize("steps", [3, 5, 7, 9])
def test_a_stash_from_the_floats_of_a_very_rough_solver(steps):
    @retape.function
    def root(a):
        k, low, high = a.item(), 0.0, 3.0
        for _ in range(steps):
            z = (low + high) / 2
            low, high = (z, high) if k * z**3 - z - 2 < 0 else (low, z)
        retape.stash(jacobian=3 * a * z**2 - 1)
        return a.new_tensor(z)

    root.backward(lambda grad, a, output, jacobian: {"a": -grad * output**3 / jacobian})
    with objection():
        derivative(root, 2)


@pytest.mark.parametrize("steps", [8, 12, 16, 20])
def test_a_stash_from_an_earlier_iterate(steps):
    @retape.function
    def root(a):
        low, high = torch.zeros_like(a), torch.full_like(a, 3)
        for _ in range(steps):
            z = (low + high) / 2
            below = a * z**3 - z - 2 < 0
            low, high = z.where(below, low), high.where(below, z)
        retape.stash(jacobian=3 * a * z**2 - 1)
        return (low + high) / 2

    root.backward(lambda grad, a, output, jacobian: {"a": -grad * output**3 / jacobian})
    with objection():
        derivative(root, 2)


LEFT = {
    "number": lambda box, x: setattr(box, "twice", 2 * x.item()),
    "array": lambda box, x: np.copyto(box.twice, 2 * x.numpy()),
    "tensor": lambda box, x: box.twice.copy_(2 * x),
}


@pytest.mark.parametrize("kind", LEFT)
def test_a_value_that_the_forward_writes_to_outside_state(kind):
    box = types.SimpleNamespace(twice=torch.zeros(()) if kind == "tensor" else np.zeros(()))
    leave = LEFT[kind]

    @retape.function
    def square(x):
        leave(box, x)
        return x * x

    square.backward(lambda grad, x: {"x": grad * torch.as_tensor(box.twice)})
    with pytest.raises(RetapeError, match=r"`box\.twice`, which the forward set"):
        derivative(lambda x: square(x) + x * x, 2)


def test_an_option_behind_a_computed_name():
    config, name = types.SimpleNamespace(rate=2.0), "".join(reversed("etar"))
    f = retape.function(lambda x: x * getattr(config, name))
    f.backward(lambda grad: {"x": grad * getattr(config, name)})
    y = f(torch.ones((), requires_grad=True))
    config.rate = 3.0
    with pytest.raises(RetapeError, match=r"`config\.rate`, which has changed"):
        y.backward()


def test_a_module_inside_a_librarys_object():
    class Engine:
        def run(self, x):
            with torch.no_grad():
                return self.net(x)

    Engine.__module__ = Engine.run.__module__ = "numpy"
    engine = Engine()
    engine.net = nn.Linear(2, 2)
    with pytest.raises(RetapeError, match=r"depends on `engine\.net\..*under no_grad"):
        retape.function(lambda x: engine.run(x))(torch.ones(2, requires_grad=True))


def test_compiled_code_refuses_as_eager_code_does():
    weight = torch.ones(2, requires_grad=True)

    @retape.function
    def hidden(x):
        with torch.no_grad():
            return x * weight

    @retape.function
    def edits(xs):
        xs.append(0)
        return 2 * xs[0]

    hidden.backward(lambda grad: {"x": grad})
    edits.backward(lambda grad: {"xs": [2 * grad]})
    x = torch.ones(2, requires_grad=True)
    for run, message in ((lambda: hidden(x), "under no_grad"), (lambda: edits([x]), "only a copy")):
        with pytest.raises(RetapeError, match=message):
            torch.compile(run, backend="eager")()


NOISE = {
    "dropout of the solution": lambda z, a: nn.functional.dropout(z) / 4 + a - z,
    "dropout of an argument": lambda z, a: nn.functional.dropout(a) - z,
    "numpy": lambda z, a: z * np.random.default_rng().uniform(1, 1e3, 9).prod() - a,
}


@pytest.mark.parametrize("residual", NOISE.values(), ids=list(NOISE))
@pytest.mark.parametrize("size", [1, 50])
def test_a_random_residual_at_a_root_of_zero(residual, size):
    root = retape.implicit(residual)(lambda a: torch.zeros_like(a))
    a = torch.zeros(size, dtype=torch.float64, requires_grad=True)
    for run in (lambda: root(a), lambda: torch.func.grad(lambda a: root(a).sum())(a)):
        with pytest.raises(RetapeError, match="is random"):
            run()


def test_a_residual_that_draws_the_same_numbers_each_time():
    def gain():
        return 1 + torch.rand(3, generator=torch.manual_seed(7))

    root = retape.implicit(lambda z, a: gain() * z - a)(lambda a: torch.zeros_like(a))
    a = torch.zeros(3, requires_grad=True)
    assert_close(grad(root(a).sum(), a)[0], 1 / gain())
