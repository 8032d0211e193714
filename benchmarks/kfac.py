"""Forward + backward + Kronecker factors of the empirical Fisher, as a multiple of a plain step.

Compares retape with ASDL and curvlinops where they are installed, and checks that all of them
compute the same factors up to scale:

    pip install asdfghjkl curvlinops-for-pytorch
    python benchmarks/kfac.py
"""

import argparse
import copy
import importlib.util
import statistics

import torch
import torch.nn.functional as F
from torch import nn

import retape
from retape.cli.timing import interleave, ratio


def mlp():
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(*layers), torch.randn(256, 784)


def convnet():
    first = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(2)
    model = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(256, 10))
    return model, torch.randn(64, 3, 32, 32)


def weighted_layers(model):
    return {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}


# Each contender returns its step, and a function that reads {layer: (A, G)} afterwards.


def plain(model, x, y):
    def step():
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()

    return step, None


def with_retape(model, x, y):
    opt = retape.optim.KFAC(model)

    def step():
        model.zero_grad()
        opt._curvature.pending.clear()  # as step() does; the peers also start afresh
        with retape.capture_layers(model) as layers:
            losses = F.cross_entropy(model(x), y, reduction="none")
        opt.backward(layers, losses)

    def factors():
        # The peers keep the bias apart; here it is the last row and column of A.
        blocks = opt.blocks()
        chosen = {name: blocks[f"{name}.weight"] for name in weighted_layers(model)}
        return {n: (b.input_factor[0, :-1, :-1], b.output_factor[0]) for n, b in chosen.items()}

    return step, factors


def with_asdl(model, x, y):
    import asdl

    config = asdl.FisherConfig(asdl.FISHER_EMP, [asdl.SHAPE_KRON], data_size=len(x))
    maker = asdl.get_fisher_maker(model, config)

    def step():
        model.zero_grad()
        maker.setup_loss_call(F.cross_entropy, maker.setup_model_call(model, x), y)
        maker.forward_and_backward(calc_loss_grad=True)

    def factors():
        return {n: (m.fisher.kron.A, m.fisher.kron.B) for n, m in weighted_layers(model).items()}

    return step, factors


def with_curvlinops(model, x, y):
    from curvlinops import KFACLinearOperator

    operator = KFACLinearOperator(
        model,
        nn.CrossEntropyLoss(),
        list(model.parameters()),
        [(x, y)],
        fisher_type="empirical",
        check_deterministic=False,
        num_data=len(x),
        num_per_example_loss_terms=1,
    )

    def factors():
        state = operator.state_dict()
        a, g = state["input_covariances"], state["gradient_covariances"]
        return {name: (a[name], g[name]) for name in a}

    # This leaves out the parameters' gradients, so it does less than the others.
    return operator.compute_kronecker_factors, factors


def disagreement(ours, theirs):
    """Return the largest distance between two factors, each scaled to norm 1."""
    pairs = [pair for name in ours for pair in zip(ours[name], theirs[name], strict=True)]
    doubled = [(a.double(), b.detach().double()) for a, b in pairs]
    return max(float((a / a.norm() - b / b.norm()).norm()) for a, b in doubled)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    makers = {"plain": plain, "retape": with_retape}
    for name, maker in {"asdl": with_asdl, "curvlinops": with_curvlinops}.items():
        if importlib.util.find_spec(name):
            makers[name] = maker
        else:
            print(f"{name} is not installed, and is left out")

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {args.rounds} rounds")
    for build in (mlp, convnet):
        torch.manual_seed(0)
        model, x = build()
        y = torch.randint(10, (len(x),))
        made = {name: make(copy.deepcopy(model), x, y) for name, make in makers.items()}
        seconds = interleave({name: step for name, (step, _) in made.items()}, args.rounds, 3)
        print(f"\n{build.__name__}: plain step {statistics.median(seconds['plain']) * 1e3:.1f} ms")
        for name in list(made)[1:]:
            median, low, high = ratio(seconds[name], seconds["plain"])
            line = f"  {name:11} {median:.2f}x (interval {low:.2f} to {high:.2f})"
            if name != "retape":
                distance = disagreement(made["retape"][1](), made[name][1]())
                line += f", factors within {distance:.0e} of retape's"
                if not distance < 1e-3:
                    raise SystemExit(f"{line}: they disagree")
            print(line)


if __name__ == "__main__":
    main()
