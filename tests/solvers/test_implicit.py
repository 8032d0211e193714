"""`implicit`, against closed forms and unrolled iterations."""

import copy
import functools
import pickle
import types

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.linalg
import torch
from torch import nn
from torch.autograd import forward_ad, grad
from torch.func import functional_call, jacfwd, jacrev, vmap
from torch.testing import assert_close

import retape
from retape import RetapeError
from tests.custom.functions import assert_same_gradients, leaf


@retape.implicit(lambda z, a: a * z**3 - z - 2)
def root(a, *, tol=1e-15):
    """By SciPy, one number at a time."""
    found = [
        scipy.optimize.brentq(lambda z, k=k: k * z**3 - z - 2, 0, 9, xtol=tol)
        for k in a.numpy().ravel()
    ]
    return a.new_tensor(found).reshape(a.shape)


def root_derivatives(a):
    """From the inverse function, a = z^-2 + 2 z^-3."""
    z = root(a.detach())
    a1, a2, a3 = -2 / z**3 - 6 / z**4, 6 / z**4 + 24 / z**5, -24 / z**5 - 120 / z**6
    return [1 / a1, -a2 / a1**3, (3 * a2**2 - a1 * a3) / a1**5]


def to_third_order(f, inputs):
    """Return the gradients of a loss, of a function of those, and of a function of those."""
    found, tensors = [], [f()]
    for _ in range(3):
        loss = sum((x / (1 + x.numel())).add(1).sin().sum() for x in tensors)
        tensors = grad(loss, inputs, create_graph=True, materialize_grads=True)
        found.append(tensors)
    return found


def test_scalar_root_to_third_order():
    a = torch.tensor([2.0, 0.7], dtype=torch.float64, requires_grad=True)
    found = [root(a)]
    for _ in range(3):
        found += grad(found[-1].sum(), a, create_graph=True)
    assert_close(found[1:], root_derivatives(a), rtol=1e-11, atol=0)
    assert found[2][0].item() == pytest.approx(0.156479, abs=1e-6)


@pytest.mark.parametrize("modes", ["r", "f", "rr", "rf", "fr", "ff", "rrr", "fff", "frf", "rff"])
def test_scalar_root_under_transforms(modes):
    f, a = root, torch.tensor([2.0, 0.7], dtype=torch.float64)
    for mode in modes:
        f = {"r": jacrev, "f": jacfwd}[mode](f)
    expected = root_derivatives(a)[len(modes) - 1]
    assert_close(f(a[0]), expected[0])
    assert_close(vmap(f)(a), expected)


def test_dual_tensors_and_autograd_over_vmap():
    a = torch.tensor([2.0, 0.7], dtype=torch.float64, requires_grad=True)
    first, second, _ = root_derivatives(a)
    assert_close(grad(vmap(root)(a).sum(), a)[0], first)
    with forward_ad.dual_level():
        z = root(forward_ad.make_dual(a, torch.ones_like(a)))
        tangent = forward_ad.unpack_dual(z).tangent
        assert_close(forward_ad.unpack_dual(grad(z.sum(), a, retain_graph=True)[0]).tangent, second)
    assert_close((tangent, grad(tangent.sum(), a)[0]), (first, second))


def step(z, cell, x):
    return torch.tanh(cell(z) / 2 + x)


def iterate(cell, x, *, steps=60):
    z = torch.zeros_like(x)
    for _ in range(steps):
        z = step(z, cell, x)
    return z


def equilibrium(**options):
    return retape.implicit(lambda z, cell, x: step(z, cell, x) - z, **options)(iterate)


def by_scipy(product, b):
    def matvec(v):
        return product(torch.from_numpy(v).to(b).view(b.shape)).flatten().cpu().numpy()

    matrix = scipy.sparse.linalg.LinearOperator((b.numel(),) * 2, matvec, dtype=float)
    found, _ = scipy.sparse.linalg.gmres(matrix, b.flatten().cpu().numpy(), rtol=1e-12)
    return torch.from_numpy(found).to(b).view(b.shape)


@pytest.mark.parametrize("width, method", [(3, "auto"), (40, "auto"), (3, "gmres"), (3, by_scipy)])
def test_equilibrium_to_third_order(width, method, device):
    cell, x = nn.Linear(width, width).double().to(device), leaf(2, width, device=device)
    inputs, f = [x, *cell.parameters()], equilibrium(linear_solve=method)
    found, expected = (to_third_order(functools.partial(g, cell, x), inputs) for g in (f, iterate))
    assert_close(found, expected, rtol=1e-7, atol=1e-11)


def test_equilibrium_under_transforms():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.Linear(2, 2).double()

        def forward(self, x, solver):
            return solver(self.cell, x).sin().sum()

    layer, xs = Layer(), torch.randn(3, 2).double()
    parameters = {name: p.detach() for name, p in layer.named_parameters()}

    def results(solver):
        def loss(parameters, x):
            return functional_call(layer, parameters, (x, solver))

        per_example = vmap(torch.func.grad(loss), (None, 0))(parameters, xs)
        return per_example, torch.func.hessian(loss, (0, 1))(parameters, xs)

    assert_close(results(equilibrium()), results(iterate))


@pytest.mark.parametrize("width", [4, 48])
def test_memory_does_not_grow_with_the_iterations(width):
    cell, x = nn.Linear(width, width).double(), leaf(5, width)

    def peak(f, steps):
        with torch.profiler.profile(profile_memory=True) as profile:
            grad(f(cell, x, steps=steps).sum(), [x, cell.weight])
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return np.cumsum([event.nbytes() for event in events]).max()

    assert peak(equilibrium(), 40) == peak(equilibrium(), 200)
    assert peak(iterate, 200) > 3 * peak(iterate, 40)


def kkt(solution, Q, p, G, h):
    z, lam = solution["z"], solution["lam"]
    return {"z": Q @ z + p + G.T @ lam, "lam": torch.minimum(lam, h - G @ z)}


def on_active_set(Q, p, G, h, active):
    rows = G[active]
    corner = rows.new_zeros(len(rows), len(rows))
    matrix = torch.cat([torch.cat([Q, rows.T], 1), torch.cat([rows, corner], 1)])
    return torch.linalg.solve(matrix, torch.cat([-p, h[active]]))[: len(p)]


def test_quadratic_program_to_third_order():
    @retape.implicit(kkt)
    def solve(Q, p, G, h):
        Q, p, G, h = (x.numpy() for x in (Q, p, G, h))
        factor = np.linalg.cholesky(G @ np.linalg.solve(Q, G.T))  # the dual is least squares
        target = np.linalg.solve(factor, -h - G @ np.linalg.solve(Q, p))
        lam = scipy.optimize.nnls(factor.T, target)[0]
        z = np.linalg.solve(Q, -p - G.T @ lam)
        return {
            "z": torch.from_numpy(z),
            "lam": torch.from_numpy(lam),
            "active": torch.tensor(lam > 0),
        }

    half, p, G, h = inputs = leaf(4, 4), leaf(4), leaf(3, 4), leaf(3)
    Q = half @ half.T + torch.eye(4)
    active = solve(Q, p, G, h)["active"]
    assert active.any() and not active.all()
    assert_close(
        to_third_order(lambda: solve(Q, p, G, h)["z"], inputs),
        to_third_order(lambda: on_active_set(Q, p, G, h, active), inputs),
    )


def linear_solver(**options):
    residual = lambda z, A, b: (A @ z[..., None])[..., 0] - b  # noqa: E731
    return retape.implicit(residual, **options)(
        lambda A, b: torch.linalg.solve(A, b[..., None])[..., 0]
    )


@pytest.mark.parametrize("n", [1, 5, 100])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_general_matrices(n, dtype):
    """Restarted GMRES stalls on the largest, so the matrix is built after all."""
    A, b = leaf(2, n, n, dtype=dtype), leaf(2, n, dtype=dtype)
    assert_same_gradients(linear_solver()(A, b), torch.linalg.solve(A, b), [A, b])


@pytest.mark.parametrize("method", ["direct", "gmres"])
def test_each_problem_of_a_batch_keeps_its_own_scale(method):
    A, b = torch.randn(4, 6, 6).double() + 4 * torch.eye(6), leaf(4, 6)
    A[0] = torch.eye(6)
    scales = torch.tensor([1.0, 1e-200, 0.0, 1e200], dtype=torch.float64)[:, None].expand(4, 6)
    found, expected = (f(A, b) for f in (linear_solver(linear_solve=method), torch.linalg.solve))
    assert_close(grad(found, b, scales), grad(expected, b, scales), rtol=1e-8, atol=0)


@pytest.mark.parametrize(
    "mix, options, shape",
    [
        (lambda z: z, {}, (24, 1)),
        (lambda z: z.flip(2), {}, (6, 4)),
        (lambda z: z.mean(1, keepdim=True), {}, (2, 12)),
        (lambda z: z.roll(1, 0), {}, (1, 24)),
        (lambda z: z, {"batch_dims": 1}, (2, 12)),
    ],
)
def test_independent_problems_are_solved_as_a_batch(mix, options, shape):
    def plain(x):
        z = x
        for _ in range(60):
            z = mix(z).sin() / 2 + x
        return z

    def recording(product, b):
        shapes.append(b.shape)
        return by_scipy(product, b)

    shapes, x = [], leaf(2, 3, 4)
    decorate = retape.implicit(
        lambda z, x: mix(z).sin() / 2 + x - z, linear_solve=recording, **options
    )
    assert_same_gradients(decorate(plain)(x), plain(x), [x])
    assert set(shapes) == {shape}


def test_options_aux_and_arguments_outside_the_residual():
    @retape.implicit(lambda z, a, power, shift=0.0: z**power - a["value"] - shift, has_aux=True)
    def solve(a, guess, **options):
        power = options["power"]
        return a["value"] ** (1 / power), {"steps": int(guess.sum()), "guess": guess, "by": "pow"}

    a, guess = torch.tensor([4.0, 9.0], requires_grad=True), torch.ones(2, requires_grad=True)
    z, aux = solve({"value": a}, guess, power=2)
    assert aux["steps"] == 2 and not aux["guess"].requires_grad
    assert_close(grad(z.sum(), [a, guess], materialize_grads=True), (0.5 / z, torch.zeros(2)))
    reports = []
    vmap(lambda a: reports.append(solve({"value": a}, a, power=2)[1]) or a)(a)
    assert (reports[0]["steps"], reports[0]["by"]) == ([4, 9], "pow")
    with pytest.raises(RetapeError, match="takes `power`"):
        retape.implicit(lambda z, power: z)(lambda a, **options: a)(a)


def test_method_and_statistics():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(2).double()

        @retape.implicit(lambda z, self, x: z - self.norm(x))
        def forward(self, x):
            return self.norm(x)

    layer, x = Layer(), leaf(5, 2)
    twin = copy.deepcopy(layer)
    assert_same_gradients(layer(x), twin.norm(x), [x])
    assert_close(layer.state_dict(), twin.state_dict())  # the residual's runs are not counted
    assert pickle.loads(pickle.dumps(root)) is root and root.__doc__.startswith("By SciPy")


@pytest.mark.parametrize("width", [4, 48])
def test_autocast(width, device):
    cell, x = nn.Linear(width, width).to(device), leaf(3, width, device=device, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        z = equilibrium()(cell, x)
    found, expected = (grad(y.sum(), [x, cell.weight]) for y in (z, iterate(cell, x)))
    assert_close(found, expected, rtol=0.03, atol=0.03)


def test_tape_checkpoint_and_compile():
    cell, x, f = nn.Linear(3, 3).double(), leaf(2, 3), equilibrium()

    def loss(x):
        return f(cell, x.sin()).exp().sum()

    expected = grad(loss(x), [x, cell.weight])
    with retape.Tape(retape.Rule(retape.Recompute())):
        taped = loss(x)
    checkpointed = torch.utils.checkpoint.checkpoint(loss, x, use_reentrant=False)
    for value in (taped, checkpointed, torch.compile(loss, backend="aot_eager")(x)):
        assert_close(grad(value, [x, cell.weight]), expected, rtol=0, atol=0)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(loss(x), taped)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_unsolved_equation_is_an_error_at_any_scale(scale):
    solve = retape.implicit(lambda z, a: scale * (z * z - a))(lambda a, off: a.sqrt() + off)
    a = torch.tensor([4.0], dtype=torch.float64, requires_grad=True)
    assert grad(solve(a, 1e-4), a)[0].item() == pytest.approx(0.25, rel=1e-15)
    with pytest.raises(RetapeError, match=r"an estimated 0\.046 of its own size from the root"):
        solve(a, 0.1)
    with pytest.raises(RetapeError, match="residual there is not finite"):
        vmap(solve)(a, torch.tensor([torch.nan]))


def test_tolerance_can_be_relaxed():
    cell, x = nn.Linear(3, 3).double(), leaf(3)
    with pytest.raises(RetapeError, match="did not solve its equation"):
        equilibrium()(cell, x, steps=1)
    assert_close(equilibrium(tolerance=float("inf"))(cell, x, steps=1), iterate(cell, x, steps=1))
    rough, exact = iterate(cell, x, steps=2), iterate(cell, x)
    error = ((rough - exact).norm() / rough.norm()).item()
    assert torch.equal(equilibrium(tolerance=1.2 * error)(cell, x, steps=2), rough)
    with pytest.raises(RetapeError, match="did not solve its equation"):
        equilibrium(tolerance=0.8 * error)(cell, x, steps=2)


@pytest.mark.parametrize("method", ["direct", "gmres", lambda product, b: b * 0])
def test_linear_solve_that_fails_is_an_error(method):
    cube = retape.implicit(lambda z, a: z**3 - a, linear_solve=method)(lambda a: a ** (1 / 3))
    with pytest.raises(RetapeError, match=r"relative residual of 1, in . of 2 problems"):
        cube(torch.tensor([0.0, 1.0], requires_grad=True)).sum().backward()


def test_wrongly_declared_batch_is_right_or_an_error():
    A, b = 3 * torch.randn(6, 6).double(), leaf(6)
    with pytest.raises(RetapeError, match="batch_dims may join"):
        linear_solver(batch_dims=1)(A, b).sum().backward()
    weak = torch.eye(6) + A / 1000
    assert_same_gradients(linear_solver(batch_dims=1)(weak, b), torch.linalg.solve(weak, b), [b])
    with pytest.raises(RetapeError, match=r"only the leading dimensions \(6,\)"):
        linear_solver(batch_dims=2)(A, b).sum().backward()


def test_problems_that_stop_being_independent():
    solve, b = linear_solver(), leaf(6)
    for A in (torch.eye(6).double(), torch.randn(6, 6).double()):
        assert_same_gradients(solve(A, b), torch.linalg.solve(A, b), [b])


@pytest.mark.parametrize("size", [1e-42, 1e-20, 1e30])
def test_gradients_near_the_ends_of_float32(size):
    A, b = torch.randn(2, 3, 3) + 4 * torch.eye(3), leaf(2, 3, dtype=torch.float32)
    given = torch.tensor([[1.0], [size]]).expand(2, 3)
    found, expected = (grad(f(A, b), b, given) for f in (linear_solver(), torch.linalg.solve))
    assert_close(found, expected, rtol=1e-4, atol=1e-35)


def test_overflowed_gradient_passes_through_and_an_empty_batch_works():
    A, b = torch.eye(2).expand(2, 2, 2), torch.ones(2, 2, requires_grad=True)
    (found,) = grad(linear_solver()(A, b), b, torch.tensor([[torch.inf, 1], [2, 3]]))
    assert not found[0].isfinite().all() and found[1].tolist() == [2, 3]
    assert grad(linear_solver()(A[:0], b[:0]).sum(), b)[0].tolist() == [[0, 0], [0, 0]]


def test_tensors_from_outside():
    cell, x = nn.Linear(2, 2).double(), leaf(2)
    closed = retape.implicit(lambda z, x: step(z, cell, x) - z)(lambda x: iterate(cell, x))
    with pytest.raises(RetapeError, match=r"depends on `cell\.(weight|bias)`"):
        closed(x)
    with pytest.raises(RetapeError, match="not among its arguments"):
        equilibrium()(lambda z: cell(z), x)
    for transform in (jacrev, jacfwd):
        with pytest.raises(RetapeError, match="not among its arguments"):
            transform(lambda k: retape.implicit(lambda z: z - k)(lambda: torch.ones(2))())(
                torch.ones(2)
            )
    # A learned first guess does not move the solution.
    guessed = retape.implicit(lambda z, x: z - 2 * x)(lambda x: 2 * x + 0 * cell(x))
    assert_same_gradients(guessed(x), 2 * x, [x])


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
def test_attributes_that_the_solver_sets():
    cell, x = nn.utils.weight_norm(nn.Linear(2, 2).double()), leaf(2)
    assert_same_gradients(equilibrium()(cell, x), iterate(cell, x), [x, *cell.parameters()])

    @retape.implicit(lambda z, cell: z - cell.cached)
    def solve(cell):
        cell.cached = 2 * cell.bias
        return cell.cached.clone()

    with pytest.raises(RetapeError, match=r"`cell\.cached`, which the solver has set"):
        solve(cell).sum().backward()


def test_vectorized_jacobian_points_to_jacrev():
    with pytest.raises(RetapeError, match=r"torch\.func\.jacrev"):
        torch.autograd.functional.jacobian(root, torch.ones(2).double(), vectorize=True)


def test_minimum_and_a_solver_inside_a_residual():
    slope = torch.func.grad(lambda z, a: (z.exp() - a * z).sum())
    log = retape.implicit(slope)(lambda a: a.log())
    exp = retape.implicit(lambda z, a: log(z) - a)(lambda a: a.exp())
    a = leaf(2)
    assert_close(to_third_order(lambda: exp(a), [a]), to_third_order(a.exp, [a]))


def test_late_changes():
    config, a = types.SimpleNamespace(k=2.0), leaf()
    closed = retape.implicit(lambda z, a: z - config.k * a)(lambda a: 2 * a)(a)
    passed = retape.implicit(lambda z, a, c: z - c.k * a)(lambda a, c: c.k * a)(a, config)
    config.k = 3.0
    assert grad(passed, a) == (2,)
    with pytest.raises(RetapeError, match=r"outside variable `config\.k`"):
        closed.backward()


@pytest.mark.parametrize(
    "residual, solver, options, message",
    [
        (lambda z, b: z, lambda a: a, {}, "takes `b`, which is not the name"),
        (lambda z, *rest: z, lambda a: a, {}, r"takes `\*rest`"),
        (lambda a, z: z, lambda a: a, {}, "the solution first"),
        (lambda: 0, lambda a: a, {}, "the solution first"),
        (lambda z, a: (z - a).sum(), lambda a: a, {}, r"returned \[\(\)\] for a solution"),
        (lambda z, a: z - a, lambda a: a.numpy(), {}, "no floating-point tensor"),
        (lambda z, a: z - a, lambda a: a, {"has_aux": True}, "must return a pair"),
        (lambda z, a: z[0] - a, lambda a: (a, 0.5), {}, "returned a Python number"),
        (nn.ReLU(), lambda a: a, {}, "residual is a module"),
        (lambda z: z, nn.ReLU(), {}, "decorates a function"),
        (lambda z: z, abs, {"linear_solve": "cg"}, "linear_solve is"),
        (lambda z: z, abs, {"tolerance": -1}, "positive number"),
        (lambda z: z, abs, {"batch_dims": 1.0}, "batch_dims counts"),
        (
            lambda z, a: z - a,
            lambda a: a,
            {"linear_solve": lambda p, b: b[0]},
            "must return a tensor",
        ),
        (lambda z, a: z.detach() - a, lambda a: a, {}, "Jacobian is singular"),
    ],
)
def test_mistakes(residual, solver, options, message):
    with pytest.raises(RetapeError, match=message):
        retape.implicit(residual, **options)(solver)(leaf(2)).sum().backward()


def in_numpy(z):
    return torch.as_tensor(np.cos(z.detach().tolist())).to(z)


@pytest.mark.parametrize(
    "image",
    [
        torch.no_grad()(lambda z, a: z.cos() / 2 + a),
        lambda z, a: in_numpy(z) / 2 + a,
        lambda z, a: z.cos() / 2 + (a * a.item()).sqrt(),
        lambda z, a: z.new_tensor([z]).sum().cos() / 2 + a,
    ],
    ids=["no_grad", "numpy", "item", "constructor"],
)
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_residual_that_autograd_cannot_see(image):
    @retape.implicit(lambda z, a: image(z, a) - z)
    def solve(a):
        return a.new_tensor(scipy.optimize.brentq(lambda z: np.cos(z) / 2 + a.item() - z, 0, 9))

    a = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    for run in (
        lambda: solve(a).backward(),
        lambda: torch.func.grad(solve)(a),
        lambda: torch.func.jvp(solve, (a,), (a,)),
    ):
        with pytest.raises(RetapeError, match="that autograd cannot see"):
            run()


def test_harmless_constants_in_a_residual():
    def residual(z, a, dt):
        return (z * z - dt.item() * a) * z.detach().sign()

    solve = retape.implicit(residual)(lambda a, dt: (dt * a).sqrt())
    a, dt = (1 + torch.rand(3).double()).requires_grad_(), torch.tensor(0.5).double()
    expected = to_third_order(lambda: (dt * a).sqrt(), [a])
    assert_close(to_third_order(lambda: solve(a, dt), [a]), expected)
    for transform in (jacrev, jacfwd):
        assert_close(transform(solve)(a, dt), torch.diag(dt / 2 / (dt * a).sqrt()))


def test_spectral_norm_in_training_mode():
    cell = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4).double())
    x = leaf(2, 4)
    found = grad(equilibrium()(cell, x, steps=200).sum(), [x, *cell.parameters()])
    assert_close(found, grad(iterate(cell.eval(), x).sum(), [x, *cell.parameters()]))


def test_residual_that_runs_autograd():
    def slope(z, a):
        return grad((z.exp() - a * z).sum(), z, create_graph=True)[0]

    log, a = retape.implicit(slope)(lambda a: a.log()), (1 + torch.rand(2).double())
    assert_close(torch.func.grad(lambda a: log(a).sum())(a), 1 / a)
    a.requires_grad_()
    assert_close(to_third_order(lambda: log(a), [a]), to_third_order(a.log, [a]))
    with torch.no_grad():
        assert_close(log(a), a.log())
    with pytest.raises(RetapeError, match="not among its arguments"):
        retape.implicit(lambda z: slope(z, a))(lambda: a.log())()


def test_solution_is_safe_from_the_solver_and_the_residual():
    workspace = np.zeros(1)

    @retape.implicit(lambda z, a: z.mul_(2).square() - 4 * a)
    def sqrt(a):
        return torch.from_numpy(np.sqrt(a.numpy(), out=workspace))

    a = torch.tensor([4.0], dtype=torch.float64, requires_grad=True)
    first, second = sqrt(a), sqrt(25 * a)
    assert (first.item(), second.item(), grad(first, a)[0].item()) == (2, 10, 0.25)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-2), (torch.float64, 1e-6)])
def test_unknowns_and_equations_in_very_different_units(dtype, tolerance):
    A, b = (torch.randn(60, 60) / 12 + torch.eye(60)).to(dtype), leaf(60, dtype=dtype)
    units = torch.logspace(-4, 4, 60, dtype=dtype)
    plain = functools.partial(torch.linalg.solve, A)
    unknowns = retape.implicit(lambda z, b: A @ (units * z) - b)(lambda b: plain(b) / units)
    equations = retape.implicit(lambda z, b: units * (A @ z - b))(lambda b: plain(b))
    ones = torch.ones_like(b)
    found = grad(unknowns(b), b, units)[0], torch.func.jvp(equations, (b,), (ones,))[1]
    assert_close(found, (grad(plain(b), b, ones)[0], plain(ones)), rtol=0, atol=tolerance)


def test_solver_that_closes_over_a_mapped_tensor():
    def solve(k):
        return retape.implicit(lambda z, a: z - k * a)(lambda a: k * a)(torch.ones(()))

    with pytest.raises(RetapeError, match="pass the tensor as an argument"):
        vmap(torch.func.grad(solve))(torch.ones(2))
