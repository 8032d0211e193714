"""What `make gpu` runs: the tape against checkpointing, and then the tests that take a device.

Those are the tests that `make test` runs on the simulated card.

It uses the torch that is installed, downloads nothing, stops within ten minutes, and writes the
card, the versions and the results to one file. Each stage is a process of its own, so that a crash
or a hang on the device still leaves that file. Run it as a module. The exit status is 1 after a
failure, and 3 if nothing failed but time ran out for some tests.
"""

import argparse
import functools
import importlib.util
import os
import platform
import subprocess
import sys
import time
import traceback
import warnings
from pathlib import Path

ROOT = Path(__file__).parent.parent
NEEDED = (
    *("torch", "numpy", "scipy", "transformers", "rich", "xxhash", "psutil"),
    *("pytest", "hypothesis", "expecttest", "filelock"),
)
SECONDS = {"build": 240, "describe": 60, "benchmark": 180, "all": 570}
"""The tests get what the other stages leave."""
PASSED, FAILED, UNFINISHED = 0, 1, 3
VERDICTS = {
    FAILED: "Something failed",
    UNFINISHED: "Nothing failed, but time ran out for some tests",
    PASSED: "All passed",
}
"""Worst first."""
TESTS = [
    *("tests/card", "tests/saved/test_devices.py", "tests/generated/test_programs.py"),
    *("tests/saved", "tests/together", "tests"),
]
"""Most telling first, in case time runs out."""
MODELS = ("Llama", "GPT-2", "ViT", "ResNet")


def build_extension(options: argparse.Namespace) -> int:
    return (
        FAILED if subprocess.run([sys.executable, "-m", "retape", "build"]).returncode else PASSED
    )


def describe(options: argparse.Namespace) -> int:
    import torch
    import transformers

    import retape

    device = torch.device(options.device)
    module, card = torch.get_device_module(device), platform.processor() or platform.machine()
    if hasattr(module, "get_device_properties"):
        properties = module.get_device_properties(device)
        card = f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB"
    facts = {
        "Device": f"{device}: {card}",
        "retape": retape.__version__,
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda}, HIP {torch.version.hip}",
        "cuDNN": torch.backends.cudnn.version(),
        "transformers": transformers.__version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
    }
    print("\n".join(f"- {name}: {value}" for name, value in facts.items()))
    return PASSED


def build(name: str, options: argparse.Namespace):
    """Return a workload whose plain step takes a few GiB, or with --quick a few MiB."""
    import torch
    import transformers

    from retape.cli.measure import Workload

    torch.manual_seed(0)
    device, quick = torch.device(options.device), options.quick
    width, depth, heads, vocabulary = (64, 4, 4, 256) if quick else (768, 12, 12, 32000)
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": heads}
    if name in ("Llama", "GPT-2"):
        if name == "Llama":
            config = transformers.LlamaConfig(
                vocab_size=vocabulary, intermediate_size=3 * width, **sizes
            )
        else:
            config = transformers.GPT2Config(vocab_size=vocabulary, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config)
        data = torch.randint(vocabulary, (2, 64) if quick else (4, 1024), device=device)
        batch = {"input_ids": data, "labels": data, "use_cache": False}
    else:
        count, side = (4, 64) if quick else (48, 224)
        if name == "ViT":
            config = transformers.ViTConfig(intermediate_size=4 * width, image_size=side, **sizes)
        else:
            small = {"depths": [4], "hidden_sizes": [64], "embedding_size": 16} if quick else {}
            config = transformers.ResNetConfig(**small)
        model = transformers.AutoModelForImageClassification.from_config(config)
        data = torch.randn(count, 3, side, side, device=device)
        batch = {"pixel_values": data, "labels": torch.arange(count, device=device) % 2}

    def loss() -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            return model(**batch).loss

    return Workload(name, " x ".join(map(str, data.shape)), model.to(device).train(), loss, device)


def compare(name: str, options: argparse.Namespace) -> list[str]:
    """Print one model's rows, and return what the tape got wrong."""
    import torch

    import retape
    from retape.cli import checkpointing
    from retape.cli.measure import fixed_bytes, peak_bytes
    from retape.cli.timing import interleave, ratio

    workload = build(name, options)
    model, device = workload.model, workload.device
    blocks = checkpointing.blocks_of(model)

    def checkpointed(every: int) -> None:
        with checkpointing.applied(blocks[::every]):
            workload.step()

    def gradients() -> torch.Tensor:
        return torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.grad is not None])

    steps, peaks, errors, limits = {}, {}, {}, {}

    def measure(label: str, step) -> None:
        step()
        step()
        steps[label], peaks[label] = step, peak_bytes(step, device)
        errors[label] = float((gradients() - expected).norm() / expected.norm())

    workload.step()
    expected = gradients()
    measure("plain", workload.step)
    tape = retape.Tape(peak="auto", model=model)
    measure('tape, peak="auto"', functools.partial(workload.step, tape))
    for every, label in ((2, "every second block"), (1, "every block")):
        measure(rival := f"checkpoint {label}", functools.partial(checkpointed, every))
        limit = sum(fixed_bytes(workload).values()) + peaks[rival]
        tape = retape.Tape(peak=limit, model=model, spill=False)
        measure(ours := f"tape at the peak of {label}", functools.partial(workload.step, tape))
        limits[ours] = peaks[rival]
    seconds = interleave(steps, 1 if options.quick else 7, warmup=0)
    for label in steps:
        cells = [
            f"{name}, {workload.batch}",
            label,
            f"{peaks[label] / 2**20:.1f}",
            f"{1000 * min(seconds[label]):.1f}",
            f"{ratio(seconds[label], seconds['plain'])[0]:.2f}",
            f"{errors[label]:.1e}" if errors[label] else "identical",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return faults(errors, peaks, limits)


def faults(errors: dict[str, float], peaks: dict[str, int], limits: dict[str, int]) -> list[str]:
    found = [
        f"THE PEAK EXCEEDS ITS LIMIT by {peaks[label] - limit:,} bytes in {label!r}."
        for label, limit in limits.items()
        if peaks[label] > limit
    ]
    # Backward kernels that add with atomics differ from run to run, with or without a tape.
    noise = max(error for label, error in errors.items() if not label.startswith("tape"))
    if not all(error <= 4 * noise for error in errors.values()):
        found.append("THE GRADIENTS DIFFER by more than plain steps do.")
    return found


def benchmark(options: argparse.Namespace) -> int:
    import transformers

    transformers.logging.set_verbosity_error()
    print("Peaks are above weights and gradients. The last column is the relative difference from")
    print("an earlier plain step. An accelerator runs under bfloat16 autocast.\n")
    print("| Model | Step | Peak MiB | Best ms | Time against plain | Gradients |")
    print("|---|---|---|---|---|---|")
    notes, failures = [], []
    for name in MODELS:
        with warnings.catch_warnings(record=True) as caught:
            try:
                failures += [f"{name}: {fault}" for fault in compare(name, options)]
            except Exception:
                failures.append(f"{name} failed:\n\n```\n{traceback.format_exc()}```")
        notes += [f"{name}: {w.message}" for w in caught if w.category.__name__ == "RetapeWarning"]
    print("", *failures, *notes, sep="\n\n")
    return FAILED if failures else PASSED


class InTime:
    """A pytest plugin that runs the most telling tests first, and stops while there is time."""

    def __init__(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self.ran_out = False

    def pytest_collection_modifyitems(self, items: list) -> None:
        def rank(item) -> int:
            return next(at for at, path in enumerate(TESTS) if item.nodeid.startswith(path))

        items.sort(key=rank)

    def pytest_runtest_setup(self) -> None:
        if time.monotonic() > self.deadline:
            self.ran_out = True
            sys.modules["pytest"].skip("out of time")


def test(options: argparse.Namespace) -> int:
    import pytest

    os.environ["RETAPE_TEST_DEVICE"] = options.device
    path = "tests/saved/test_devices.py" if options.quick else "tests"
    flags = ["-q", "-rfEs", "--tb=short", "--show-capture=no", "--continue-on-collection-errors"]
    print("```", flush=True)
    plugin = InTime(options.seconds - 45)
    status = pytest.main(["-p", "tests.card.plugin", *flags, path], plugins=[plugin])
    print("```")
    return FAILED if status else UNFINISHED if plugin.ran_out else PASSED


STAGES = {"build": build_extension, "describe": describe, "benchmark": benchmark, "test": test}
TITLES = {
    "build": "C++",
    "describe": "Machine",
    "benchmark": "Against checkpointing",
    "test": "Tests",
}


def run_stage(stage: str, options: argparse.Namespace, seconds: float) -> tuple[str, int]:
    command = [sys.executable, "-u", "-m", "benchmarks.gpu", "--stage", stage]
    command += ["--device", options.device, "--seconds", str(seconds), *["--quick"] * options.quick]
    command += ["--simulated"] * options.simulated
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {
        "PYTHONPATH": os.pathsep.join(paths),
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "0",
        "KINETO_LOG_LEVEL": "6",
    }
    try:
        result = subprocess.run(
            command, cwd=ROOT, env=os.environ | settings, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired as error:
        return f"{(error.stdout or b'').decode()}\n\nStopped after {seconds:.0f} s.", FAILED
    text = result.stdout.decode()
    status = result.returncode if result.returncode in VERDICTS else FAILED
    if status == FAILED and result.stderr:
        text += f"\nExit status {result.returncode}.\n\n```\n{result.stderr.decode()[-4000:]}\n```"
    return text, status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="the default is this machine's accelerator")
    parser.add_argument("--quick", action="store_true", help="tiny models, and few tests")
    parser.add_argument("--simulated", action="store_true", help="try this on the simulated card")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu.md")
    parser.add_argument("--stage", choices=STAGES, help=argparse.SUPPRESS)
    parser.add_argument("--seconds", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.simulated:
        from tests import card

        card.install()
    if options.stage:
        return STAGES[options.stage](options)

    deadline = time.monotonic() + SECONDS["all"]
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        parser.error(f"run `{sys.executable} -m pip install {' '.join(missing)}` first.")
    if options.device is None:
        import torch

        if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
            parser.error("this torch sees no accelerator. To try it, give --simulated --quick.")
        options.device = accelerator.type
    options.output.parent.mkdir(parents=True, exist_ok=True)
    where = "the simulated card" if options.simulated else options.device
    sections, statuses = [f"# retape on {where}"], set()
    for stage in STAGES:
        print(f"## {TITLES[stage]}\n", flush=True)
        text, status = run_stage(stage, options, SECONDS.get(stage, deadline - time.monotonic()))
        print(text, flush=True)
        if stage == "build" and status == FAILED:
            os.environ["RETAPE_NO_EXTENSION"] = "1"  # or each later stage would try again
        statuses.add(status)
        sections += [f"## {TITLES[stage]}", text.strip()]
        options.output.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    status = next(status for status in VERDICTS if status in statuses)
    print(f"{VERDICTS[status]}. The results are in {options.output}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
