"""The ground states of helium, H2 and lithium, by variational Monte Carlo with SR.

The wave function is a small network in the style of FermiNet (Pfau, Spencer, Matthews and Foulkes,
2020), times a factor that gives it the exact cusps where two particles meet. A Metropolis sampler
draws electron positions from its square. Lengths are in bohr, and energies in hartree.

    python examples/atoms.py helium
    python examples/atoms.py lithium --optimizer kfac
"""

import argparse
import itertools
import math
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

import retape


@dataclass(frozen=True)
class System:
    nuclei: list[tuple[float, float, float]]
    charges: list[float]
    spins: tuple[int, int]  # electrons with spin up, and with spin down
    exact: float  # without relativity, and with the nuclei fixed
    steps: int


SYSTEMS = {
    "helium": System([(0, 0, 0)], [2], (1, 1), -2.9037244, 800),
    "h2": System([(-0.7, 0, 0), (0.7, 0, 0)], [1, 1], (1, 1), -1.1744757, 800),
    "lithium": System([(0, 0, 0)], [3], (2, 1), -7.4780603, 2000),
}


class WaveFunction(nn.Module):
    """log|psi| of positions (walkers, electrons, 3), for a sum of determinants."""

    def __init__(self, system: System, width=24, pair_width=8, depth=2, determinants=4) -> None:
        super().__init__()
        electrons, nuclei = sum(system.spins), len(system.nuclei)
        self.spins = system.spins
        spin = torch.arange(electrons) < system.spins[0]
        alike = spin[:, None] == spin
        others = ~torch.eye(electrons, dtype=torch.bool)
        self.register_buffer("nuclei", torch.tensor(system.nuclei).float())
        self.register_buffer("charges", torch.tensor(system.charges).float())
        # Row i sums over the other electrons of i's spin, or over those of the opposite spin.
        self.register_buffer("neighbours", torch.stack([alike & others, ~alike], 1).float())
        self.register_buffer("cusps", torch.where(alike, 1 / 4, 1 / 2) * others / 2)

        sizes = [4 * nuclei, *[width] * depth]
        self.pair = nn.Linear(4, pair_width)
        self.layers = nn.ModuleList(
            nn.Linear(3 * before + 2 * pair_width, after)
            for before, after in itertools.pairwise(sizes)
        )
        self.orbitals = nn.ModuleList(nn.Linear(width, determinants * n) for n in self.spins)
        self.decays = nn.ParameterList()
        for n, layer in zip(self.spins, self.orbitals, strict=True):
            # Start near hydrogen-like orbitals: the second of each spin is far more diffuse.
            decay = torch.tensor([max(system.charges) - 0.3 * (electrons > nuclei), 0.6][:n])
            self.decays.append(decay.repeat(nuclei, determinants).log())
            nn.init.ones_(layer.bias)
            layer.weight.data.mul_(0.3)
        self.jastrow = nn.Linear(width, 1, bias=False)
        nn.init.zeros_(self.jastrow.weight)

    def forward(self, x: Tensor) -> Tensor:
        # The network sees only smooth features, so that it cannot spoil the cusps.
        offsets = x[:, :, None] - self.nuclei
        gaps = x[:, :, None] - x[:, None]
        reach, span = offsets.square().sum(3, keepdim=True), gaps.square().sum(3, keepdim=True)
        core = 1 / self.charges[:, None]
        soft = (reach + core**2).sqrt()
        h = torch.cat([offsets, soft], 3).flatten(2)
        pairs = self.pair(torch.cat([gaps, (span + 1).sqrt()], 3)).tanh()
        pooled = (self.neighbours[..., None] * pairs[:, :, None]).sum(3).flatten(2)
        for index, layer in enumerate(self.layers):
            means = (self.neighbours.flatten(0, 1) @ h).view(*h.shape[:2], -1)
            update = layer(torch.cat([h, means, pooled], 2)).tanh()
            h = h + update if index else update

        products = 1
        parts = h.split(self.spins, 1), soft.split(self.spins, 1), self.orbitals, self.decays
        for features, distance, layer, decay in zip(*parts, strict=True):
            orbitals = layer(features) * (-distance * decay.exp()).exp().sum(2)
            products = products * determinant(orbitals.unflatten(2, (-1, features.shape[1])))

        # Kato's conditions: log psi has slope -Z at a nucleus, and 1/2 or 1/4 at an electron.
        nuclear = (self.charges[:, None] * (soft - reach.sqrt())).sum((1, 2, 3))
        apart = (span[..., 0] + (self.cusps == 0)).sqrt()
        electronic = (self.cusps * apart / (1 + apart)).sum((1, 2))
        return products.sum(1).abs().log() + nuclear + electronic + self.jastrow(h).sum((1, 2))


def determinant(matrices: Tensor) -> Tensor:
    """Expand (walkers, n, determinants, n) along its first row: for small n, the quickest way."""
    first, n = matrices[:, 0].unbind(2), matrices.shape[1]
    if n == 1:
        return first[0]
    minors = (torch.cat([matrices[:, 1:, :, :k], matrices[:, 1:, :, k + 1 :]], 3) for k in range(n))
    return sum((-1) ** k * first[k] * determinant(minor) for k, minor in enumerate(minors))


class Sampler:
    """Independent Metropolis-Hastings chains that draw from psi^2."""

    def __init__(self, model: WaveFunction, walkers: int) -> None:
        self.model, self.step_size = model, 0.5
        homes = model.nuclei[torch.arange(sum(model.spins)) % len(model.nuclei)]
        self.x = homes + torch.randn(walkers, *homes.shape)
        self.advance(200)

    def widths(self, x: Tensor) -> Tensor:
        """Electrons near a nucleus take short steps, and far ones long steps."""
        distance = torch.linalg.vector_norm(x[:, :, None] - self.model.nuclei, dim=3).amin(2, True)
        return self.step_size * (distance + 0.1)

    @torch.no_grad()
    def advance(self, moves: int) -> Tensor:
        x, log_psi, width = self.x, self.model(self.x), self.widths(self.x)
        for _ in range(moves):
            noise = torch.randn_like(x)
            y = x + width * noise
            log_new, new_width = self.model(y), self.widths(y)
            ratio = width / new_width
            hastings = (ratio.log() + noise.square() * (1 - ratio.square()) / 2).sum((1, 2))
            accept = torch.rand_like(log_psi).log() < 2 * (log_new - log_psi) + hastings
            x, width = (
                y.where(accept[:, None, None], x),
                new_width.where(accept[:, None, None], width),
            )
            log_psi = log_new.where(accept, log_psi)
        self.x = x
        return x


def local_energy(model: nn.Module, x: Tensor) -> Tensor:
    """Return H psi / psi for each walker."""
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    axes = torch.eye(x[0].numel(), dtype=x.dtype).view(-1, 1, *x.shape[1:]).expand(-1, *x.shape)
    (rows,) = torch.vmap(lambda axis: torch.autograd.grad(slope, x, axis))(axes)
    x, slope = x.detach(), slope.detach()
    kinetic = -((rows * axes).sum(0) + slope.square()).sum((1, 2)) / 2

    places = torch.cat([x, model.nuclei.expand(len(x), -1, -1)], 1)
    charges = F.pad(model.charges, (x.shape[1], 0), value=-1)
    i, j = torch.triu_indices(len(charges), len(charges), 1)
    distances = torch.linalg.vector_norm(places[:, i] - places[:, j], dim=2)
    return kinetic + (charges[i] * charges[j] / distances).sum(1)


def make_optimizer(name: str, model: nn.Module, lr: float | None = None) -> torch.optim.Optimizer:
    if name == "sr":
        return retape.optim.SR(model, lr or 0.05, damping=1e-3, norm_constraint=1e-4)
    if name == "kfac":
        return retape.optim.KFAC(model, lr or 0.05, damping=1e-3, norm_constraint=1e-4)
    return torch.optim.Adam(model.parameters(), lr or 3e-3)


def train(model, sampler, opt, progress: Iterator[float]) -> Iterator[float]:
    """Take a step for each fraction of the run in `progress`, and yield its batch's energy."""
    natural, rate = not isinstance(opt, torch.optim.Adam), opt.defaults["lr"]
    for fraction in progress:
        opt.param_groups[0]["lr"] = rate * (1 - fraction)
        x = sampler.advance(5)
        energy = local_energy(model, x)
        # A walker next to a node has a huge local energy, which would swamp the gradient.
        deviation = (energy - energy.nanmedian()).nan_to_num(0, 0, 0)
        limit = 10 * deviation.abs().mean()
        deviation = deviation.clamp(-limit, limit)

        opt.zero_grad()
        if natural:
            with retape.capture_layers(model) as layers:
                log_psi = model(x)
            opt.update_curvature(layers, log_psi)
        else:
            log_psi = model(x)
        (2 * (deviation - deviation.mean()) * log_psi).mean().backward()
        opt.step()
        yield energy.nanmean().item()


def evaluate(model, rounds: Iterator[object], walkers: int = 1024) -> tuple[float, float, float]:
    """Return the energy of `model`, its standard error, and the variance of the local energy.

    The chains are new, and nothing is clipped. They are independent of each other, so the spread
    of their means accounts for the correlation along each.
    """
    sampler = Sampler(model, walkers)
    energies = torch.stack([local_energy(model, sampler.advance(10)) for _ in rounds]).double()
    chains = energies.mean(0)
    return chains.mean().item(), chains.std().item() / math.sqrt(walkers), energies.var().item()


def plot(history: list[float], exact: float, title: str, path: Path) -> None:
    energies = torch.tensor(history, dtype=torch.float64)
    window = max(len(history) // 30, 1)
    means = energies.unfold(0, window, 1).mean(1)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(1e3 * (energies - exact), linewidth=0.4, alpha=0.4, label="each step")
    axes.plot(range(window - 1, len(history)), 1e3 * (means - exact), label=f"mean of {window}")
    axes.axhline(0, color="black", linestyle="--", label=f"exact: {exact} Ha")
    axes.set_yscale("symlog", linthresh=10, linscale=3)
    axes.set(xlabel="step", ylabel="energy above the exact one, mHa", title=title)
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"plot saved to {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("system", nargs="?", choices=SYSTEMS, default="helium")
    parser.add_argument("--optimizer", choices=["sr", "kfac", "adam"], default="sr")
    parser.add_argument("--lr", type=float, help="the initial rate, which falls to zero")
    parser.add_argument("--steps", type=int, help="default: depends on the system")
    parser.add_argument("--walkers", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=250, help="samples of each chain at the end")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path(tempfile.gettempdir()) / "atoms.png")
    parser.add_argument("--quick", action="store_true", help="a short, rough run")
    args = parser.parse_args()
    system = SYSTEMS[args.system]
    steps, chains = system.steps if args.steps is None else args.steps, 1024
    if min(steps, args.rounds, args.walkers - 1) < 1:
        parser.error("counts must be positive, with at least 2 walkers")
    if args.quick:
        steps, chains, args.walkers, args.rounds = 20, 64, 64, 3

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # these tensors are too small to gain from more
    start = time.process_time()
    model = WaveFunction(system)
    opt = make_optimizer(args.optimizer, model, args.lr)
    fractions = (step / steps for step in range(steps))
    with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
        task, history = bar.add_task("starting", total=steps), []
        for energy in train(model, Sampler(model, args.walkers), opt, fractions):
            history.append(energy)
            bar.update(task, advance=1, description=f"energy {energy:.4f}")
        rounds = bar.track(range(args.rounds), description="measuring")
        energy, error, variance = evaluate(model, rounds, chains)
    plot(history, system.exact, f"{args.system}, {args.optimizer}", args.plot)
    print(f"energy {energy:.6f} +- {error:.6f} Ha, with a local variance of {variance:.5f}")
    print(f"{1e3 * (energy - system.exact):.2f} +- {1e3 * error:.2f} mHa above {system.exact}")
    print(f"{time.process_time() - start:.0f} s of CPU time")


if __name__ == "__main__":
    main()
