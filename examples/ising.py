"""The ground state of a transverse-field Ising ring, by SR with exact sums over all its states.

H = -sum_i Z_i Z_{i+1} - field * sum_i X_i. Nothing is sampled: each basis state is one example,
with its probability as its weight. The exact energy is that of free fermions.
"""

import argparse
import math

import torch
from torch import Tensor, nn

import retape


def problem(sites: int, field: float) -> tuple[Tensor, Tensor]:
    """Return the spins of each basis state, and the Hamiltonian as a sparse matrix."""
    states, bits = torch.arange(2**sites), 2 ** torch.arange(sites)
    spins = (states[:, None] & bits).sign().double() * 2 - 1
    hamiltonian = torch.diag(-(spins * spins.roll(1, 1)).sum(1))
    hamiltonian[states[:, None], states[:, None] ^ bits] = -field
    return spins, hamiltonian.to_sparse()


def exact_energy(sites: int, field: float) -> float:
    momenta = [math.pi * (2 * k + 1) / sites for k in range(sites)]
    return -sum(math.sqrt(1 + field**2 - 2 * field * math.cos(k)) for k in momenta)


class WaveFunction(nn.Module):
    """A restricted Boltzmann machine that is the same under shifts and under flipping all spins."""

    def __init__(self, sites: int, channels: int = 8) -> None:
        super().__init__()
        self.filters = nn.Conv1d(1, channels, sites, padding="same", padding_mode="circular")
        nn.init.normal_(self.filters.weight, std=0.1)

    def forward(self, spins: Tensor) -> Tensor:
        both = self.filters(spins[:, None]), self.filters(-spins[:, None])
        return sum(angles.cosh().log().sum((1, 2)) for angles in both) / 2


def solve(sites: int, field: float, tolerance: float, steps: int = 1000) -> float:
    """Train until the energy is within `tolerance` of the exact one, and return it."""
    spins, hamiltonian = problem(sites, field)
    exact, model = exact_energy(sites, field), WaveFunction(sites).double()
    opt = retape.optim.SR(model, lr=0.03, damping=1e-7, momentum=0.0, norm_constraint=1e-3)
    for step in range(steps):
        opt.zero_grad()
        with retape.capture_layers(model) as layers:
            log_psi = model(spins)
        probabilities = (2 * log_psi).softmax(0)
        psi = probabilities.sqrt()
        energy = psi @ (hamiltonian @ psi)
        error = energy.item() - exact
        done = error < tolerance
        if done or step % 10 == 0:
            print(f"step {step:4}: energy {energy.item():.9f}, {error:.1e} above exact")
        if done:
            break
        opt.update_curvature(layers, log_psi, weights=probabilities)
        energy.backward()
        opt.step()
    return energy.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=10, choices=range(3, 13))
    parser.add_argument("--field", type=float, default=1.0)
    parser.add_argument("--tolerance", type=float, default=1e-6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="6 sites")
    args = parser.parse_args()
    if args.field <= 0:
        parser.error("--field must be positive, since this wave function is")
    torch.manual_seed(args.seed)
    solve(6 if args.quick else args.sites, args.field, args.tolerance)


if __name__ == "__main__":
    main()
