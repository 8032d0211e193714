"""Model-predictive control with bounded forces, which learns its cost from an expert's actions.

    python examples/mpc.py

A cart is to be brought to rest at the origin. SciPy plans the forces over a short horizon.
`retape.implicit` differentiates the condition that the best plan meets: a step of
projected gradient descent leaves it where it is.
"""

import argparse

import numpy as np
import torch
from scipy.optimize import lsq_linear

import retape

HORIZON, INTERVAL, LIMIT = 8, 0.3, 1.0


def errors(forces, start, weights):
    """Return the terms whose squares add up to the cost. They are affine in the forces."""
    (position, velocity), terms = start.unbind(-1), []
    for force in forces.unbind(-1):
        velocity = velocity + INTERVAL * force
        position = position + INTERVAL * velocity
        terms += [weights[0] * position, weights[1] * velocity, force]
    return torch.stack(terms, dim=-1)


def effects(weights):
    """Return the matrix that takes forces to errors, for a cart at rest at the origin."""
    return errors(torch.eye(HORIZON).double(), weights.new_zeros(HORIZON, 2), weights).T


def stationarity(forces, start, weights):
    slope = errors(forces, start, weights) @ effects(weights)
    return forces - (forces - slope).clamp(-LIMIT, LIMIT)


@retape.implicit(stationarity, batch_dims=1)
def plan(start, weights):
    """Return the best forces for each of a batch of starting states."""
    matrix = effects(weights).numpy()
    drifts = errors(start.new_zeros(len(start), HORIZON), start, weights).numpy()
    plans = [lsq_linear(matrix, -drift, (-LIMIT, LIMIT), method="bvls").x for drift in drifts]
    return torch.from_numpy(np.stack(plans))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for fewer steps")
    steps = 3 if parser.parse_args().quick else 30
    torch.manual_seed(0)
    starts, true_weights = torch.randn(32, 2).double(), torch.tensor([3.0, 0.5]).double()
    expert = plan(starts, true_weights)

    logs = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([logs], max_iter=steps, line_search_fn="strong_wolfe")

    def imitation_loss():
        optimizer.zero_grad()
        loss = (plan(starts, logs.exp()) - expert).square().mean()
        loss.backward()
        return loss.detach()

    first = optimizer.step(imitation_loss)
    print(f"{(expert.abs() == LIMIT).float().mean():.0%} of the expert's forces are at a bound")
    print(f"imitation loss {first:.2g}, then {imitation_loss():.2g}")
    print(f"true weights    {true_weights.numpy()}\nlearned weights {logs.detach().exp().numpy()}")


if __name__ == "__main__":
    main()
