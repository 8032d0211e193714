"""The script behind `make gpu`, tried on the CPU, so that no card finds it broken."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.skipif(not os.environ.get("RETAPE_LONG_TESTS"), reason="make test-long runs it")
def test_a_quick_run_writes_its_report(tmp_path):
    options = ["--device=cpu", "--quick", f"--output={tmp_path / 'gpu.md'}"]
    subprocess.run([sys.executable, "-m", "benchmarks.gpu", *options], cwd=ROOT, check=True)
    report = (tmp_path / "gpu.md").read_text(encoding="utf-8")
    assert all(word in report for word in ("Llama", "ResNet", "passed"))
