"""A seeded sweep against float64 dense algebra, with plain autograd's error as the yardstick."""

import itertools

import pytest
import torch
from torch.autograd import grad

import retape
from retape import RetapeError
from tests.support import LONG

SIZES = (1, 7, 40, 150, 400) if LONG else (3, 40)
SEEDS = range(2 if LONG else 1)
CONDITIONS = {
    torch.float32: (1.5, 30, 1e3, 1e5),
    torch.float64: (1.5, 30, 1e4, 1e8, 1e12),
    torch.complex64: (1.5, 1e3),
}
# The sizes of the matrix and of the right-hand side, and whether the gradient is smooth.
SCALES = ((1.0, 1.0, False), (1e-9, 1e-15, True), (1e8, 1e-3, False))


def error(found, expected):
    return float((found.to(expected.dtype) - expected).norm() / expected.norm())


def matrix(kind, n, condition, dtype):
    left, right = (torch.linalg.qr(torch.randn(n, n, dtype=dtype))[0] for _ in range(2))
    values = torch.logspace(0, -1, n, dtype=torch.float64) ** torch.tensor(condition).log10()
    if kind == "outlier":  # iteration converges fast, and then has all of the error left
        values = torch.cat([1 - torch.rand(n - 1).double() / 3, values[-1:]])
    return left * values @ (right if kind == "general" else left).mH


def gradients(solve, A, b, weights):
    A, b = A.clone().requires_grad_(), b.clone().requires_grad_()
    return grad(solve(A, b), (A, b), weights)


def compare(ours, plain, problem, dtype):
    """Return our error over plain autograd's, or over a few roundings if that is less.

    Plain autograd's is the mean over a few orders of the unknowns.
    """
    A, b, weights = problem = [x.to(dtype) for x in problem]
    wide = torch.promote_types(dtype, torch.float64)
    if dtype == wide:  # refined in extended precision
        exact = gradients(refined_solve, *problem)
    else:
        exact = gradients(plain, *[x.to(wide) for x in problem])
    found, errors = gradients(ours, *problem), []
    for order in (torch.randperm(len(b)) for _ in range(4)):
        gA, gb = gradients(plain, A[order][:, order], b[order], weights[order])
        errors.append([error(gA, exact[0][order][:, order]), error(gb, exact[1][order])])
    floor = torch.tensor(errors).mean(0).clamp(min=torch.finfo(dtype).eps)
    return max(error(x, y) / float(least) for x, y, least in zip(found, exact, floor, strict=True))


class _Refined(torch.autograd.Function):
    @staticmethod
    def solve(A, b):
        x = torch.linalg.solve(A, b)
        for _ in range(3):
            terms = [t.numpy().astype("longdouble") for t in (A, x, b)]
            left = torch.from_numpy((terms[2] - terms[0] @ terms[1]).astype("float64"))
            x = x + torch.linalg.solve(A, left)
        return x

    @staticmethod
    def forward(ctx, A, b):
        ctx.A, ctx.x = A.detach(), _Refined.solve(A.detach(), b.detach())
        return ctx.x.clone()

    @staticmethod
    def backward(ctx, g):
        u = _Refined.solve(ctx.A.T, g)
        return -torch.outer(u, ctx.x), u


refined_solve = _Refined.apply


def linear(solver=torch.linalg.solve, **options):
    return retape.implicit(lambda z, A, b: A @ z - b, **options)(lambda A, b: solver(A, b))


def problems(kind, dtype):
    wide = torch.promote_types(dtype, torch.float64)
    cases = itertools.product(SEEDS, SIZES, CONDITIONS[dtype])
    for count, (seed, n, condition) in enumerate(cases):
        torch.manual_seed(seed)
        for size, right, smooth in SCALES if LONG else [SCALES[count % 3]]:
            A, (b, weights) = matrix(kind, n, condition, wide), torch.randn(2, n, dtype=wide)
            weights = A.mH @ weights if smooth else weights  # which hides the small directions
            yield (seed, n, condition, size), (A * size, b * right, weights)


@pytest.mark.parametrize("dtype", CONDITIONS, ids=str)
@pytest.mark.parametrize("kind", ["symmetric", "general", "outlier"])
def test_as_accurate_as_plain_autograd_and_never_refused(kind, dtype):
    ratios = {
        case: compare(linear(), torch.linalg.solve, problem, dtype)
        for case, problem in problems(kind, dtype)
    }
    print(f"{len(ratios)} problems, worst ratio {max(ratios.values()):.2g}")
    assert {case: ratio for case, ratio in ratios.items() if not ratio <= 10} == {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", ["symmetric", "outlier"])
def test_gmres_is_as_accurate_or_refuses(kind, dtype):
    ratios, refused = {}, []
    for case, problem in problems(kind, dtype):
        try:
            ratios[case] = compare(linear(linear_solve="gmres"), torch.linalg.solve, problem, dtype)
        except RetapeError:
            refused.append(case)
    print(f"{len(ratios)} problems, worst ratio {max(ratios.values()):.2g}, refused {refused}")
    assert {case: ratio for case, ratio in ratios.items() if not ratio <= 10} == {}
    assert all(condition > 100 for _, _, condition, _ in refused)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("off", [1e-9, 1e-6, 2e-4, 3e-2] if LONG else [2e-4, 3e-2])
def test_an_inexact_solution_is_refined_or_refused(off, dtype):
    def rough(A, b):
        z = torch.linalg.solve(A, b)
        return z + off * z.norm() * torch.randn_like(z).sign() / len(z) ** 0.5

    ratios, refused = {}, []
    for case, problem in problems("general", dtype):
        try:
            ratios[case] = compare(linear(rough), torch.linalg.solve, problem, dtype)
        except RetapeError as refusal:
            assert "of its own size from the root" in str(refusal)
            refused.append(case)
    print(f"{len(ratios)} problems, worst ratio {max(ratios.values(), default=0):.2g}")
    assert {case: ratio for case, ratio in ratios.items() if not ratio <= 10} == {}
    assert bool(refused) == (off > 1e-3), refused


@pytest.mark.parametrize("noise", [1e-1, 1e-2, 1e-3])
def test_kernel_ridge_hypergradient(noise):
    def kernel(a, b, length):
        return (-(a.to(length) - b.T).square() / (2 * length**2)).exp()

    def solve(length, x, y):
        return torch.linalg.solve(kernel(x, x, length) + noise * torch.eye(len(x)), y.to(length))

    def residual(a, length, x, y):
        return kernel(x, x, length) @ a + noise * a - y

    def hypergradient(f, dtype):
        length = torch.tensor(1.0, dtype=dtype, requires_grad=True)
        predicted = kernel(held_out, x, length) @ f(length, x, y)
        return grad((predicted - held_out.sin()[:, 0]).square().mean(), length)[0]

    errors = []
    for _ in range(20 if LONG else 3):
        x, held_out = 6 * torch.rand(200, 1), 6 * torch.rand(50, 1)
        y = x.sin()[:, 0] + torch.randn(200) / 10
        exact = hypergradient(solve, torch.float64)
        layers = retape.implicit(residual)(solve), solve
        errors.append([error(hypergradient(f, torch.float32), exact) for f in layers])
    ours, plain = torch.tensor(errors).median(0).values
    print(f"median errors {ours:.2g}, plain {plain:.2g}")
    assert ours <= 10 * plain
