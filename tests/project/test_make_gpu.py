"""The script behind `make gpu`, tried on the CPU, so that no card finds it broken."""

import subprocess
import sys

import pytest

from benchmarks import gpu
from tests.support import LONG, ROOT


def test_tests_that_need_a_gpu_are_selected():
    script = (
        "import sys, pytest; from benchmarks.gpu import OnTheDevice;"
        "sys.exit(pytest.main(sys.argv[1:], plugins=[OnTheDevice(60)]))"
    )
    files = ["tests/saved/test_pinned.py", "tests/generated/test_operators.py"]
    command = [sys.executable, "-c", script, "--collect-only", "-q", *files]
    found = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert "test_large_transfers_on_a_gpu" in found and "test_gradients_are_the_same" in found


def test_running_out_of_time_is_no_pass():
    command = [sys.executable, "-m", "benchmarks.gpu", "--stage=test", "--seconds=0"]
    result = subprocess.run([*command, "--device=cpu", "--quick"], cwd=ROOT, capture_output=True)
    assert b"out of time" in result.stdout and result.returncode == 3


def test_a_peak_above_its_limit_is_a_fault():
    errors = {"plain": 0.0, "tape": 0.0}
    assert not gpu.faults(errors, {"tape": 100}, {"tape": 100})
    assert "by 1 bytes" in gpu.faults(errors, {"tape": 101}, {"tape": 100})[0]
    assert "DIFFER" in gpu.faults(errors | {"tape": float("nan")}, {}, {})[0]


@pytest.mark.parametrize(
    ("statuses", "verdict", "expected"),
    [
        ({}, "All passed", 0),
        ({"test": 3}, "time ran out", 3),
        ({"benchmark": 1, "test": 3}, "Something failed", 1),
    ],
)
def test_the_verdict_is_the_worst_stages(
    statuses, verdict, expected, monkeypatch, capsys, tmp_path
):
    monkeypatch.setattr(gpu, "run_stage", lambda stage, *_: ("", statuses.get(stage, 0)))
    monkeypatch.setattr(sys, "argv", ["gpu", "--device=cpu", f"--output={tmp_path / 'gpu.md'}"])
    assert gpu.main() == expected
    assert verdict in capsys.readouterr().out


@pytest.mark.skipif(not LONG, reason="make test-long runs it")
def test_a_quick_run_writes_its_report(tmp_path):
    options = ["--device=cpu", "--quick", f"--output={tmp_path / 'gpu.md'}"]
    subprocess.run([sys.executable, "-m", "benchmarks.gpu", *options], cwd=ROOT, check=True)
    report = (tmp_path / "gpu.md").read_text(encoding="utf-8")
    assert all(word in report for word in ("Llama", "ResNet", "passed"))
