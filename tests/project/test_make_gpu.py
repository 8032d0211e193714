"""The script behind `make gpu`, tried without one, so that no real card finds it broken."""

import os
import subprocess
import sys

import pytest

from benchmarks import gpu
from tests.support import LONG, ROOT


def test_the_tests_that_take_a_device_are_selected():
    command = [sys.executable, "-m", "tests.card", "--collect-only", "-q"]
    files = ["tests/card/test_streams.py", "tests/generated/test_operators.py"]
    files.append("tests/project/test_make_gpu.py")  # which takes no device
    environment = os.environ | {"RETAPE_TEST_DEVICE": "cuda"}  # as on a real card
    found = subprocess.check_output([*command, *files], cwd=ROOT, env=environment, text=True)
    assert "test_large_transfers" in found and "test_gradients_are_the_same" in found
    assert "test_make_gpu" not in found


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
