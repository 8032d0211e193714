"""Singular systems, roots at awkward scales, and solutions that only look solved."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad, grad
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import retape
from retape import RetapeError
from tests.custom.functions import assert_same_gradients, leaf
from tests.support import LONG


def scale_rows(g, C, a, blur):
    return blur * (a.log() - ((g[..., None, :] - C) / blur).logsumexp(-1))


def sinkhorn(C, a, blur, steps):
    f = g = torch.zeros_like(C[..., 0])
    for _ in range(steps):
        f = scale_rows(g, C, a, blur)
        g = scale_rows(f, C.mT, a, blur)
    return f, g


def marginals(potentials, C, a, blur):
    f, g = potentials
    return scale_rows(g, C, a, blur) - f, scale_rows(f, C.mT, a, blur) - g


def transport_cost(solver, x, y, logits, blur=0.2, steps=150):
    C = (x[..., :, None, :] - y[..., None, :, :]).square().sum(-1)
    f, g = solver(C, logits.softmax(0), blur, steps)
    return (((f[..., None] + g[..., None, :] - C) / blur).exp() * C).sum()


def clouds(*shape, dtype=torch.float64):
    x, y = torch.rand(2, *shape, 2, dtype=dtype)
    return x.requires_grad_(), y, (torch.rand(shape[-1], dtype=dtype) / 2).requires_grad_()


@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize("shape", [(200 if LONG else 40, 2), (30, 5), (3, 40)], ids=str)
def test_sinkhorn_is_singular_but_has_a_derivative(shape, dtype, tolerance):
    x, y, logits = clouds(*shape, dtype=dtype)
    layer = retape.implicit(marginals)(sinkhorn)
    found = grad(transport_cost(layer, x, y, logits, 0.5, 100), (x, logits))
    exact = transport_cost(sinkhorn, x.double(), y.double(), logits.double(), 0.5, 100)
    for ours, expected in zip(found, grad(exact, (x, logits)), strict=True):
        assert (ours - expected).norm() <= tolerance * expected.norm()


def test_sinkhorn_by_gmres_in_forward_mode_and_twice():
    x, y, logits = clouds(4)

    def derivatives(solver):
        def cost(x):
            return transport_cost(solver, x, y, logits.detach(), 1.0, 30)

        return torch.func.jacfwd(cost)(x), torch.autograd.functional.hvp(cost, x, x.cos())

    expected = derivatives(sinkhorn)
    for method in ("auto", "gmres"):
        assert_close(
            derivatives(retape.implicit(marginals, linear_solve=method)(sinkhorn)), expected
        )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("n", [2, 5, 40])
def test_a_loss_that_depends_on_what_is_left_open(n, dtype):
    layer = retape.implicit(marginals)(sinkhorn)
    for _ in range(20 if LONG else 3):
        C = torch.rand(n, n, dtype=dtype, requires_grad=True)
        f, _ = layer(C, C.new_full((n,), 1 / n), 0.1, 100 if n > 5 else 600)
        with pytest.raises(RetapeError, match=r"does not exist.*leaves open"):
            f.sum().backward()


def test_forward_mode_along_a_change_that_has_no_solution():
    A = torch.ones(2, 2, dtype=torch.float64)
    layer = retape.implicit(lambda z, b: A @ z - b)(lambda b: b / 2)
    b = torch.ones(2, dtype=torch.float64)
    assert_close(torch.func.jvp(layer, (b,), (b,))[1], b / 2)
    with pytest.raises(RetapeError, match=r"does not exist.*no smooth change"):
        torch.func.jvp(layer, (b,), (b.cumsum(0),))


def test_sinkhorn_that_stopped_early():
    with pytest.raises(RetapeError, match="did not solve its equation"):
        transport_cost(retape.implicit(marginals)(sinkhorn), *clouds(50), 0.01, 20)


def test_pagerank_with_no_iteration():
    n = 500
    links = (torch.rand(n, n) < 0.01) + torch.eye(n).roll(1, 0)
    rank = retape.implicit(lambda p, W: 0.85 * (W / W.sum(0)) @ p + 0.15 / n - p)
    with pytest.raises(RetapeError, match=r"an estimated 0\.\d+ of its own size"):
        rank(lambda W: torch.full((n,), 1 / n))(links)


@pytest.mark.parametrize("small", [1e-14, 1e-60])
def test_each_root_is_judged_at_its_own_scale(small):
    sqrt = retape.implicit(lambda z, a: z * z - a)(lambda a, factors: a.sqrt() * factors)
    a = torch.tensor([small, 4.0], dtype=torch.float64, requires_grad=True)
    found = grad(sqrt(a, a.new_tensor([1.0005, 1])).sum(), a)[0]
    assert_close(found, 0.5 / a.sqrt(), rtol=1e-14, atol=0)
    with pytest.raises(RetapeError, match="in 1 of 2 problems"):
        sqrt(a, a.new_tensor([1.1, 1]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_roots_at_and_near_zero_are_not_refused(dtype):
    a = torch.tensor([0, 1e-20, 1e-8, 1e-3, 1], dtype=dtype, requires_grad=True)
    log1p = retape.implicit(lambda z, a: z.exp() - 1 - a)(lambda a: a.log1p())
    assert_close(log1p(a), a.log1p(), atol=0, rtol=1e-6)  # more than the residual can resolve
    assert_same_gradients(log1p(a), a.log1p(), [a])
    stops_short = retape.implicit(lambda z, a: z.sinh() - a)(lambda a: a.asinh() + 1e-9 * (a == 0))
    assert_same_gradients(stops_short(a), a.asinh(), [a])


@pytest.mark.parametrize("tolerance", [None, 0.1])
def test_an_equation_with_no_root(tolerance):
    layer = retape.implicit(lambda z, a: z * z + a, tolerance=tolerance)(lambda a: 0 * a)
    with pytest.raises(RetapeError, match="did not solve its equation"):
        layer(torch.ones(2))


@pytest.mark.parametrize("length", [3, 300])
def test_a_residual_whose_backward_has_no_derivative(length):
    def step(z, x):
        return scaled_dot_product_attention(z, z, z) / 8 + x

    def iterate(x, steps):
        z = x
        for _ in range(steps):
            z = step(z, x)
        return z

    x = (torch.randn(1, 1, length, 8, dtype=torch.float64) / 2).requires_grad_()
    layer = retape.implicit(lambda z, x: step(z, x) - z)(iterate)
    z, expected = layer(x, 5), iterate(x, 25)
    assert_close(z, expected, rtol=0, atol=1e-13)
    assert_same_gradients(z, expected, [x])


def test_a_backward_that_silently_has_no_derivative():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            ctx.slope = z.cos()
            return z.sin()

        backward = torch.autograd.function.once_differentiable(lambda ctx, g: g * ctx.slope)

    layer = retape.implicit(lambda z, a: z + Sine.apply(z) - a - a.sin())(lambda a: a * 1.0001)
    a = leaf(3)
    assert_same_gradients(layer(a), a, [a])
    in_argument = retape.implicit(lambda z, a: z - a - Sine.apply(a))(lambda a: a + a.sin())
    for f in (layer, in_argument):
        with forward_ad.dual_level(), pytest.raises(RetapeError, match="has no derivative"):
            f(forward_ad.make_dual(a.detach(), torch.ones_like(a)))


def test_refinement_is_the_same_under_checkpoints_and_no_grad():
    cell, x = nn.Linear(40, 40).double(), leaf(2, 40)

    def iterate(cell, x, steps):
        z = x
        for _ in range(steps):
            z = torch.tanh(cell(z) / 2 + x)
        return z

    layer = retape.implicit(lambda z, cell, x: torch.tanh(cell(z) / 2 + x) - z)(iterate)
    z, expected = layer(cell, x, 7), iterate(cell, x, 40)
    assert (iterate(cell, x, 7) - expected).abs().max() > 1e-8
    assert_close(z, expected, rtol=0, atol=1e-14)
    with torch.no_grad():
        assert torch.equal(layer(cell, x, 7), z)
    checkpointed = torch.utils.checkpoint.checkpoint(layer, cell, x, 7, use_reentrant=False)
    with retape.Tape(retape.Rule(retape.Recompute())):
        taped = layer(cell, x, 7)
    for other in (checkpointed, taped):
        assert torch.equal(grad(other.sum(), x)[0], grad(z.sum(), x, retain_graph=True)[0])


def test_a_barrier_solution_is_refined_to_its_bounds():
    def barrier(p):
        return (p + (p * p + 1e-9).sqrt()) / 2

    mix = torch.eye(6).double() + torch.rand(6, 6).double() / 4
    layer = retape.implicit(lambda z, p: mix @ torch.minimum(z, z - p))(barrier)
    p = leaf(6)
    assert torch.equal(layer(p) == 0, p < 0)
    assert_same_gradients(layer(p), p.relu(), [p])


class CoarseProduct(torch.autograd.Function):
    """A float32 product of operands that are rounded to ten bits, which simulates TF32."""

    @staticmethod
    def forward(ctx, z, weight):
        ctx.weight = weight
        mantissa, exponent = z.frexp()
        return ((mantissa * 2048).round() / 2048).ldexp(exponent) @ weight

    @staticmethod
    def backward(ctx, grad):
        return CoarseProduct.apply(grad, ctx.weight.T), None


@pytest.mark.parametrize("width", [8, 64])
def test_kernels_that_are_coarser_than_their_dtype(width):
    weight, x = torch.randn(width, width) / (3 * width**0.5), leaf(4, width, dtype=torch.float32)

    def iterate(x):
        z = x
        for _ in range(30):
            z = torch.tanh(z @ weight + x)
        return z

    layer = retape.implicit(lambda z, x: torch.tanh(CoarseProduct.apply(z, weight) + x) - z)
    found, expected = (grad(f(x).sum(), x) for f in (layer(iterate), iterate))
    assert_close(found, expected, rtol=0, atol=3e-3)


def test_an_unknown_too_small_to_show_in_the_norm_is_refined():
    def residual(z, a):
        return torch.stack([z[0] ** 2 - a[0] + z[1], z[1] ** 2 - a[1]])

    a = torch.tensor([1e6, 1e-10], requires_grad=True)
    layer = retape.implicit(residual)(lambda a: a.sqrt() * torch.tensor([1, 10]))
    assert_close(grad(layer(a)[1], a), grad(a.sqrt()[1], a), rtol=1e-5, atol=1e-5)


def test_a_tolerance_does_not_take_a_missed_small_root_for_zero():
    a, b = torch.tensor([1e-3, 1.0]), torch.ones(2, requires_grad=True)
    guess = torch.tensor([5.0, 1.001])
    z = retape.implicit(lambda z, b: b * z - a, tolerance=1e-2)(lambda b: guess)(b)
    assert z[1] == guess[1]
    assert_close(grad(z.sum(), b)[0], -a, rtol=1e-2, atol=0)


def test_the_checks_keep_a_probability_below_one():
    def cross_entropy(z, a):
        ones = torch.ones_like(z)
        return z - a + nn.functional.binary_cross_entropy(z.sigmoid(), ones, reduction="none")

    a = torch.linspace(30, 40, 8, requires_grad=True)  # where sigmoid rounds to 1
    z = retape.implicit(cross_entropy)(lambda a: a + 1e-4)(a)
    assert_close(grad(z.sum(), a)[0], torch.ones(8))
    p, uniform = torch.tensor([0.3, 0.9995], requires_grad=True), torch.distributions.Uniform(0, 1)
    z = retape.implicit(lambda z, p: uniform.cdf(z) - p)(lambda p: p.clone())(p)
    assert_close(grad(z.sum(), p)[0], torch.ones(2))


def test_a_step_leaves_no_cycle_that_holds_its_arguments():
    layer = retape.implicit(lambda z, cell, x: cell(x) - z)(lambda cell, x: cell(x) * 1.0001)
    layer(nn.Linear(3, 3), torch.ones(3)).sum().backward()
    cell = nn.Linear(3, 3)
    weight = weakref.ref(cell.weight)
    gc.disable()
    try:
        layer(cell, torch.ones(3)).sum().backward()
        del cell
        assert weight() is None
    finally:
        gc.enable()
