import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from examples.qp_layer import solve_qp


def random_qp(batch=(2,), n=3, inequalities=4, equalities=1):
    """Return a strictly feasible problem as (Q, p, G, h, A, b)."""
    root, G, A = (torch.randn(*batch, rows, n).double() for rows in (n, inequalities, equalities))
    inside = torch.randn(*batch, n, 1).double()
    h = (G @ inside)[..., 0] + torch.rand(*batch, inequalities) + 0.1
    p = 3 * torch.randn(*batch, n).double()
    return [root @ root.mT + torch.eye(n), p, G, h, A, (A @ inside)[..., 0]]


def solution(*problem):
    found, report = solve_qp(*problem, tolerance=1e-13)
    assert set(report.status) == {"solved"}
    return tuple(found)


@pytest.mark.parametrize("equalities", [True, False])
def test_qp_gradcheck(equalities):
    problem = [x.requires_grad_() for x in random_qp()[: 6 if equalities else 4]]
    lam = solution(*problem)[1]
    assert (lam > 1e-3).any() and (lam < 1e-9).any()  # some constraints are active, some not
    assert gradcheck(solution, problem, fast_mode=True)


def test_qp_gradcheck_with_shared_inputs():
    Q, _, G, h, A, b = random_qp(batch=())
    problem = [x.requires_grad_() for x in (Q, 3 * torch.randn(3, 3).double(), G, h[None], A, b)]
    assert gradcheck(solution, problem, fast_mode=True)
    assert gradgradcheck(solution, problem, fast_mode=True)


@pytest.mark.parametrize("inequalities, equalities", [(30, 5), (10, 0), (0, 3)])
def test_qp_solutions_satisfy_the_optimality_conditions(inequalities, equalities):
    Q, p, G, h, A, b = problem = random_qp((64,), 12, inequalities, equalities)
    z, lam, nu = (x[..., None] for x in solution(*problem))
    slack = h[..., None] - G @ z
    for zero in (Q @ z + p[..., None] + G.mT @ lam + A.mT @ nu, A @ z - b[..., None], lam * slack):
        assert_close(zero, torch.zeros_like(zero))
    assert (slack > -1e-9).all() and (lam >= 0).all()


def test_qp_options_and_report():
    problem = random_qp()
    loose, tight = (solve_qp(*problem, tolerance=t)[1] for t in (1e-7, 1e-13))
    assert (loose.iterations < tight.iterations).all()
    assert max(tight.primal_residual.max(), tight.dual_residual.max(), tight.gap.max()) < 1e-10
    assert solve_qp(*problem, max_iterations=1)[1].status == ["unfinished"] * 2


def test_qp_reports_infeasible_problems():
    Q, p, G, h, A, b = random_qp((32,), 6, 8, 2)
    G[:, 1] = -G[:, 0]
    h[:16, 1] = -h[:16, 0] - torch.logspace(-3, 1, 16)  # the half-spaces do not meet
    h[16:, 1] = -h[16:, 0] + 2
    assert solve_qp(Q, p, G, h, A, b)[1].status == ["infeasible"] * 16 + ["solved"] * 16


def test_qp_unsolved_problem_does_not_reach_gradients():
    Q, p, G = torch.eye(1, requires_grad=True), torch.tensor([-0.5]), torch.tensor([[1.0], [-1.0]])
    h = torch.tensor([[1.0, 0.0], [1.0, -2.0]])  # 0 <= z <= 1, and 2 <= z <= 1
    found, report = solve_qp(Q, p, G, h)
    assert report.status == ["solved", "infeasible"] and found.z[1].isnan()
    assert_close(torch.autograd.grad(found.z[0], Q, retain_graph=True)[0], torch.tensor([[-0.5]]))
    assert found.z.sum().isnan()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_qp_at_vertices_and_with_duplicate_constraints(dtype):
    """The projection onto the simplex has a closed form. Its upper bounds are redundant."""
    points = (3 * torch.randn(64, 4, dtype=dtype)).requires_grad_()
    eye, ones, weights = torch.eye(4, dtype=dtype), points.new_ones(4), torch.randn_like(points)
    G, h = torch.cat([eye, -eye, -eye]), torch.cat([ones, 0 * ones, 0 * ones])
    found, _ = solve_qp(eye, -points, G, h, ones[None], ones[:1])
    means = (points.sort(1, descending=True).values.cumsum(1) - 1) / ones.cumsum(0)
    expected = (points - means.amax(1, keepdim=True)).relu()
    assert (expected.amax(1) > 1 - 1e-6).sum() > 10
    assert_close(found.z, expected, rtol=0, atol=1e-6)
    assert_close(*(torch.autograd.grad(z, points, weights) for z in (found.z, expected)))
