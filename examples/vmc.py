"""Variational Monte Carlo with K-FAC: the gradient from the energy, the curvature from log|psi|.

Finds the ground state of N spinless fermions in a one-dimensional trap:

    H = sum_i (-1/2 d^2/dx_i^2 + x_i^2 / 2)
        + V0 / (sqrt(2 pi) s) sum_{i<j} exp(-(x_i - x_j)^2 / (2 s^2)),    s = 0.5

One model object serves the sampler (under no_grad), the Laplacian (differentiated twice) and
the optimizer. At V0 = 0 the exact energy is N^2 / 2.

    python examples/vmc.py --particles 2 --v0 10
"""

import argparse
import math
import tempfile
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

import retape

RANGE = 0.5  # s


class Envelope(nn.Module):
    """The log of a Gaussian for each orbital. No layer rule covers it: it gets a diagonal block."""

    def __init__(self, orbitals: int) -> None:
        super().__init__()
        self.tightness = nn.Parameter(torch.full((orbitals,), 0.8))

    def forward(self, positions: Tensor) -> Tensor:
        return -torch.einsum("bi,k->bik", positions, self.tightness).square()


class WaveFunction(nn.Module):
    """log|psi| for a determinant of orbitals that each depend on all particles, as in FermiNet."""

    def __init__(self, particles: int, width: int = 32, pair_width: int = 12) -> None:
        super().__init__()
        self.pair = nn.Linear(2, pair_width)
        self.first = nn.Linear(1 + pair_width, width)
        self.second = nn.Linear(2 * width, width)
        self.orbitals = nn.Linear(width, particles)
        self.common = nn.Linear(width, 1, bias=False)
        self.envelope = Envelope(particles)
        # Start near a Vandermonde determinant, which vanishes only where two particles meet.
        # So does the ground state, and an optimizer is slow to remove any other node.
        for parameter in (*self.orbitals.parameters(), self.common.weight):
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        particles = x.shape[1]
        # In a harmonic trap the centre of mass separates, whatever the interaction.
        centre = x.mean(1, keepdim=True)
        r = x - centre
        gaps = r[:, :, None] - r[:, None, :]
        pairs = self.pair(torch.stack([gaps, (gaps.square() + RANGE**2).sqrt()], -1)).tanh()
        h = self.first(torch.cat([r[..., None], pairs.sum(2)], -1)).tanh()
        h = h + self.second(torch.cat([h, h.mean(1, keepdim=True).expand_as(h)], -1)).tanh()

        logs = self.orbitals(h) + self.envelope(r)
        shift = logs.detach().amax(2, keepdim=True)  # keeps far particles from underflowing
        powers = torch.stack([r.double() ** k for k in range(particles)], -1)
        determinant = torch.linalg.slogdet(powers * (logs - shift).double().exp()).logabsdet
        rest = (self.common(h) + shift).sum((1, 2)) - particles * centre[:, 0].square() / 2
        return determinant.to(x.dtype) + rest


class Sampler:
    """Independent Metropolis-Hastings chains that draw from psi^2."""

    def __init__(self, model: WaveFunction, walkers: int, particles: int) -> None:
        self.model = model
        self.x = torch.randn(walkers, particles)
        self.step_size = 0.5

    @torch.no_grad()
    def advance(self, moves: int, adapt: bool = True) -> Tensor:
        log_psi, accepted = self.model(self.x), 0.0
        for _ in range(moves):
            proposal = self.x + self.step_size * torch.randn_like(self.x)
            log_proposal = self.model(proposal)
            accept = torch.rand_like(log_psi).log() < 2 * (log_proposal - log_psi)
            self.x = torch.where(accept[:, None], proposal, self.x)
            log_psi = torch.where(accept, log_proposal, log_psi)
            accepted += accept.float().mean().item() / moves
        if adapt:
            self.step_size *= math.exp(accepted - 0.45)
        return self.x.clone().requires_grad_()


def local_energy(log_psi: Tensor, x: Tensor, v0: float) -> Tensor:
    """Return H psi / psi for each walker. The graph of `log_psi` stays usable."""
    (slope,) = torch.autograd.grad(log_psi.sum(), x, create_graph=True)
    laplacian = sum(
        torch.autograd.grad(slope[:, i].sum(), x, retain_graph=True)[0][:, i]
        for i in range(x.shape[1])
    )
    x, slope = x.detach(), slope.detach()
    closeness = torch.exp(-(x[:, :, None] - x[:, None, :]).square() / (2 * RANGE**2))
    interaction = v0 / (math.sqrt(2 * math.pi) * RANGE) * closeness.triu(1).sum((1, 2))
    return -(laplacian + slope.square().sum(1)) / 2 + x.square().sum(1) / 2 + interaction


def train(model, sampler, args, advance) -> list[float]:
    """Minimize the energy, and return its estimate at each step."""
    if args.optimizer == "kfac":
        opt = retape.optim.KFAC(
            model, args.lr or 0.05, damping=1e-3, norm_constraint=1e-3, decay=0.95
        )
    else:
        opt = torch.optim.Adam(model.parameters(), args.lr or 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, args.steps)
    history = []
    for _ in range(args.steps):
        x = sampler.advance(args.moves)
        with retape.capture_layers(model) as layers:
            log_psi = model(x)
        energy = local_energy(log_psi, x, args.v0)
        history.append(energy.nanmean().item())

        # A walker next to a node has a huge local energy, which would swamp the gradient.
        deviation = (energy - energy.nanmedian()).nan_to_num(0, 0, 0)
        limit = 5 * deviation.abs().mean()
        deviation = deviation.clamp(-limit, limit)

        opt.zero_grad()
        if args.optimizer == "kfac":
            opt.update_curvature(layers, log_psi)
        (2 * (deviation - deviation.mean()) * log_psi).mean().backward()
        opt.step()
        schedule.step()
        advance(f"energy {history[-1]:.4f}")
    if args.optimizer == "kfac":
        print(opt.summary())
    return history


def evaluate(model, sampler, args, advance) -> tuple[float, float]:
    """Return the energy of the final wave function, without clipping, and its standard error."""
    model.double().requires_grad_(False)
    sampler.x = sampler.x.double()
    sampler.advance(10 * args.moves, adapt=False)
    total = 0
    for _ in range(args.rounds):
        x = sampler.advance(2 * args.moves, adapt=False)
        total = total + local_energy(model(x), x, args.v0)
        advance("measuring")
    # The chains are independent, so the spread of their means accounts for autocorrelation.
    chains = total / args.rounds
    return chains.mean().item(), (chains.std() / math.sqrt(len(chains))).item()


def plot(history: list[float], energy: float, args) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("Install matplotlib for a convergence plot.")
        return
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(history, linewidth=0.8)
    left.axhline(energy, color="black", linestyle="--", label=f"final: {energy:.5f}")
    left.set(xlabel="step", ylabel="energy")
    left.legend()
    right.semilogy([abs(value - energy) for value in history], linewidth=0.8)
    right.set(xlabel="step", ylabel="distance from the final energy")
    figure.suptitle(f"N = {args.particles}, V0 = {args.v0:g}, {args.optimizer}")
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=120)
    print(f"plot saved to {args.plot}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--particles", type=int, default=2)
    parser.add_argument("--v0", type=float, default=0.0, help="strength of the interaction")
    parser.add_argument("--optimizer", choices=["kfac", "adam"], default="kfac")
    parser.add_argument("--lr", type=float, help="default: 0.05 for K-FAC, 0.01 for Adam")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--walkers", type=int, default=512)
    parser.add_argument("--moves", type=int, default=6, help="Metropolis moves in each step")
    parser.add_argument("--rounds", type=int, default=60, help="samples of each walker at the end")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path(tempfile.gettempdir()) / "vmc.png")
    parser.add_argument("--quick", action="store_true", help="a short, rough run")
    args = parser.parse_args()
    if min(args.particles, args.steps, args.moves, args.rounds, args.walkers - 1) < 1:
        parser.error("counts must be positive, with at least 2 walkers")
    if not math.isfinite(args.v0):
        parser.error("--v0 must be finite")
    if args.quick:
        args.steps, args.walkers, args.rounds = 40, 128, 5
    return args


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(args.seed)
    # These tensors are too small to gain from threads, which stall badly on a busy machine.
    torch.set_num_threads(1)
    model = WaveFunction(args.particles)
    sampler = Sampler(model, args.walkers, args.particles)
    for _ in range(20):
        sampler.advance(args.moves)

    with Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
        task = progress.add_task("starting", total=args.steps + args.rounds)

        def advance(description: str) -> None:
            progress.update(task, advance=1, description=description)

        history = train(model, sampler, args, advance)
        energy, error = evaluate(model, sampler, args, advance)
    plot(history, energy, args)
    print(f"energy {energy:.6f} +- {error:.6f}")


if __name__ == "__main__":
    main()
