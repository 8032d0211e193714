"""Time forward plus backward of one custom gradient, written several ways, on a 4-element tensor.

At this size nearly all the time is overhead, which is what is being compared.
"""

import argparse
import contextlib
import statistics

import torch

import retape
from retape.cli.timing import interleave, ratio


def value(x, p):
    return p * (5 * x**3 - 3 * x)


def gradient(grad, x, p):
    return grad * 3 * p * (5 * x**2 - 1)


@retape.function
def ours(x, *, p=0.5):
    return value(x, p)


@ours.backward
def _(grad, x, p):
    return {"x": gradient(grad, x, p)}


class WithCtx(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, p):
        ctx.save_for_backward(x)
        ctx.p = p
        return value(x, p)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return gradient(grad, x, ctx.p), None


def setup_context(ctx, inputs, output):
    x, ctx.p = inputs
    ctx.save_for_backward(x)


class WithSetupContext(torch.autograd.Function):
    forward = staticmethod(value)
    setup_context = staticmethod(setup_context)
    backward = staticmethod(WithCtx.backward)


@torch.library.custom_op("benchmark::cubic", mutates_args=())
def custom_op(x: torch.Tensor, p: float) -> torch.Tensor:
    return value(x, p)


custom_op.register_autograd(WithCtx.backward, setup_context=setup_context)


def class_per_call(x, p):
    class Cubic(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return value(x, p)

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return gradient(grad, x, p)

    return Cubic.apply(x)


@retape.function(has_aux=True)
def with_stash_and_aux(x, *, p=0.5):
    retape.stash(square=x**2)
    return value(x, p), {"status": "ok"}


@with_stash_and_aux.backward
def _(grad, square, p):
    return {"x": grad * 3 * p * (5 * square - 1)}


class WithCtxStashAndAux(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, p):
        ctx.save_for_backward(x**2)
        ctx.p = p
        return value(x, p), {"status": "ok"}

    @staticmethod
    def backward(ctx, grad, _):
        (square,) = ctx.saved_tensors
        return grad * 3 * ctx.p * (5 * square - 1), None


class Module(retape.CustomModule):
    p = 0.25

    def forward(self, x):
        return value(x, self.p)

    def backward(self, grad, x):
        return {"x": gradient(grad, x, self.p)}


class ModuleWithCtx(torch.nn.Module):
    p = 0.25

    def forward(self, x):
        return WithCtx.apply(x, self.p)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--calls", type=int, default=100, help="calls per contender and round")
    parser.add_argument("--tape", action="store_true", help="run each forward inside a Tape")
    args = parser.parse_args()
    torch.set_num_threads(1)
    x, ones, module = torch.randn(4, requires_grad=True), torch.ones(4), Module()
    plain_module = ModuleWithCtx()
    forwards = {
        "ctx style": lambda: WithCtx.apply(x, 0.25),
        "retape.function": lambda: ours(x, p=0.25),
        "setup_context style": lambda: WithSetupContext.apply(x, 0.25),
        "torch.library.custom_op": lambda: custom_op(x, 0.25),
        "class built per call": lambda: class_per_call(x, 0.25),
        "ctx style, stash and aux": lambda: WithCtxStashAndAux.apply(x, 0.25)[0],
        "retape.function, stash and aux": lambda: with_stash_and_aux(x, p=0.25)[0],
        "ctx style, in a module": lambda: plain_module(x),
        "retape.CustomModule": lambda: module(x),
    }
    (expected,) = torch.autograd.grad(value(x, 0.25), x, ones)
    for forward in forwards.values():
        torch.testing.assert_close(torch.autograd.grad(forward(), x, ones)[0], expected)

    def repeated(forward):
        def run():
            with retape.Tape() if args.tape else contextlib.nullcontext():
                outputs = [forward() for _ in range(args.calls)]
            for output in outputs:
                output.backward(ones)

        return run

    seconds = interleave({name: repeated(f) for name, f in forwards.items()}, args.rounds, warmup=3)
    print(f"{'':32}{'µs a call':>10}  ratio to ctx style (interval)")
    for name, times in seconds.items():
        baseline = "ctx style, stash and aux" if "stash" in name else "ctx style"
        median, low, high = ratio(times, seconds[baseline])
        micros = statistics.median(times) / args.calls * 1e6
        print(f"{name:32}{micros:10.0f}  {median:.2f} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
