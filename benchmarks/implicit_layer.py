"""Time the backward pass of an equilibrium layer, z = tanh(W z + x), against hand-written adjoints.

All contenders solve the adjoint equation for each example to the same relative residual: 1e-5, or
with --exact, the working precision that `implicit` aims for by default. The peak memory of a whole
step is then measured for several numbers of forward iterations.
"""

import argparse
import functools
import itertools

import torch

import retape
from retape.cli.timing import interleave, ratio


def step(z, weight, x):
    return torch.tanh(z @ weight.T + x)


def iterate(weight, x, steps):
    z = torch.zeros_like(x)
    for _ in range(steps):
        z = step(z, weight, x)
    return z


def fixed_point(transposed, grad, tolerance):
    """Solve u = grad + J'u by iteration, as the usual implementations do."""
    u, change, limit = grad, grad, tolerance * grad.norm(dim=1)
    while True:
        change = transposed(change)
        u = u + change
        if (change.norm(dim=1) <= limit).all():
            return u


class ByAutograd(torch.autograd.Function):
    """The adjoint that one writes for any cell."""

    @staticmethod
    def forward(ctx, tolerance, weight, x, steps):
        z, ctx.tolerance = iterate(weight, x, steps), tolerance
        ctx.save_for_backward(z, weight, x)
        return z

    @staticmethod
    def backward(ctx, grad):
        z, weight, x = (tensor.detach().requires_grad_() for tensor in ctx.saved_tensors)
        with torch.enable_grad():
            image = step(z, weight, x)

        def transposed(u):
            return torch.autograd.grad(image, z, u, retain_graph=True)[0]

        u = fixed_point(transposed, grad, ctx.tolerance)
        return None, *torch.autograd.grad(image, (weight, x), u), None


class ByHand(ByAutograd):
    """The adjoint of this one cell, derived on paper."""

    @staticmethod
    def backward(ctx, grad):
        z, weight, _ = ctx.saved_tensors
        slope = 1 - z * z
        inner = slope * fixed_point(lambda u: (slope * u) @ weight, grad, ctx.tolerance)
        return None, inner.T @ z, inner, None


def ours(**options):
    def residual(z, weight, x):
        return step(z, weight, x) - z

    return retape.implicit(residual, **options)(iterate)


def peak_bytes(run):
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--gain", type=float, default=0.95, help="the spectral norm of W")
    parser.add_argument("--exact", action="store_true", help="solve to working precision")
    args = parser.parse_args()
    tolerance, asked = (torch.finfo().eps / 4, None) if args.exact else (1e-5, 1e-5)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    weight = torch.nn.init.orthogonal_(torch.empty(args.width, args.width), args.gain)
    x, grad = torch.randn(2, args.batch, args.width) / 2
    inputs = weight.requires_grad_(), x.requires_grad_()
    layers = {
        "adjoint by autograd": functools.partial(ByAutograd.apply, tolerance),
        "adjoint on paper": functools.partial(ByHand.apply, tolerance),
        "retape.implicit": ours(linear_tolerance=asked),
        "retape.implicit, batch_dims=1": ours(linear_tolerance=asked, batch_dims=1),
    }
    backwards = {
        name: functools.partial(torch.autograd.grad, layer(*inputs, 100), inputs, grad, True)
        for name, layer in layers.items()
    }
    expected = torch.autograd.grad(iterate(*inputs, 100), inputs, grad)
    for backward in backwards.values():
        torch.testing.assert_close(backward(), expected, rtol=1e-3, atol=1e-3)

    seconds = interleave(backwards, args.rounds)
    print(f"{'backward':32}{'ms':>6}  {'to adjoint by autograd':24}to adjoint on paper")
    for name, times in seconds.items():
        ratios = [ratio(times, seconds[baseline]) for baseline in list(layers)[:2]]
        columns = "".join("{:.2f} ({:.2f} to {:.2f})     ".format(*r) for r in ratios)
        print(f"{name:32}{1e3 * sorted(times)[len(times) // 2]:6.1f}  {columns}")

    print(f"\n{'peak MiB at iterations':32}{50:8}{200:8}{800:8}")
    for name, layer in {
        "unrolled": iterate,
        "adjoint by autograd": layers["adjoint by autograd"],
        "retape.implicit": layers["retape.implicit"],
    }.items():
        peaks = [
            peak_bytes(lambda f=layer, n=steps: torch.autograd.grad(f(*inputs, n), inputs, grad))
            for steps in (50, 200, 800)
        ]
        print(f"{name:32}" + "".join(f"{peak / 2**20:8.1f}" for peak in peaks))


if __name__ == "__main__":
    main()
