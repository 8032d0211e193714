"""Energy and variance against CPU time for SR, K-FAC and Adam, on a system of examples/atoms.py.

Each optimizer first tries several learning rates on a seed of its own, in shorter runs, and keeps
the one that leaves the lowest variance. Every run then gets the same CPU time, sampling included,
over which its rate falls to zero. The contenders take turns, a step at a time, so that a noisy
machine slows all alike. Measurements use new chains, and are not counted in the time.

    python benchmarks/atoms.py helium
"""

import argparse
import math
import runpy
import statistics
import time
from pathlib import Path

import torch

atoms = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "atoms.py"))
RATES = {"sr": (0.15, 0.5, 1.5), "kfac": (0.15, 0.5, 1.5, 5), "adam": (0.01, 0.03, 0.1)}


class Run:
    def __init__(self, system, optimizer, rate, seed, seconds):
        torch.manual_seed(seed)
        self.model = atoms["WaveFunction"](system)
        opt = atoms["make_optimizer"](optimizer, self.model, rate)
        self.spent, self.steps = 0.0, 0
        fractions = iter(lambda: self.spent / seconds, None)
        self.training = atoms["train"](
            self.model, atoms["Sampler"](self.model, 256), opt, fractions
        )

    def step(self):
        start = time.process_time()
        next(self.training)
        self.spent += time.process_time() - start
        self.steps += 1


def advance(runs, seconds):
    while (behind := min(runs, key=lambda run: run.spent)).spent < seconds:
        behind.step()


def tune(system, optimizer, seconds):
    runs = {rate: Run(system, optimizer, rate, 100, seconds) for rate in RATES[optimizer]}
    advance(runs.values(), seconds)
    variances = {rate: atoms["evaluate"](run.model, range(8))[2] for rate, run in runs.items()}
    print(f"{optimizer:5} variance by rate:", *(f"{r:g}: {v:.4f} " for r, v in variances.items()))
    return min(variances, key=lambda rate: (math.isnan(variances[rate]), variances[rate]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("system", nargs="?", choices=atoms["SYSTEMS"], default="helium")
    parser.add_argument("--seconds", type=float, default=21, help="of CPU time, for each run")
    parser.add_argument("--rounds", type=int, default=20, help="samples of each chain")
    args = parser.parse_args()
    torch.set_num_threads(1)
    system = atoms["SYSTEMS"][args.system]
    rates = {optimizer: tune(system, optimizer, args.seconds / 3) for optimizer in RATES}
    runs = {
        name: [Run(system, name, rate, seed, args.seconds) for seed in range(3)]
        for name, rate in rates.items()
    }
    print("\nseconds optimizer  rate  steps  mHa above exact   variance of each seed")
    for seconds in (args.seconds / 10, args.seconds / 3, args.seconds):
        advance([run for seeds in runs.values() for run in seeds], seconds)
        for name, seeds in runs.items():
            results = [atoms["evaluate"](run.model, range(args.rounds)) for run in seeds]
            energies, errors, variances = zip(*results, strict=True)
            # The spread of three seeds can be small by chance; the sampling error cannot.
            error = max(statistics.stdev(energies) / math.sqrt(3), math.hypot(*errors) / 3)
            print(
                f"{seconds:7.0f} {name:9} {rates[name]:5g} {seeds[0].steps:6}",
                f"{1e3 * (statistics.mean(energies) - system.exact):8.2f} +- {1e3 * error:.2f}  ",
                *(f"{variance:.5f}" for variance in variances),
                flush=True,
            )


if __name__ == "__main__":
    main()
