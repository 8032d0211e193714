"""Working in pieces must save the process's memory too, and glibc's heap splits easily."""

import platform
import subprocess
import sys

import pytest

from tests.support import LONG, ROOT


@pytest.mark.skipif(not LONG, reason="make test-long runs it")
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="is about glibc's allocator")
@pytest.mark.parametrize(
    ("job", "most_mib"),
    [("head", 800), ("loss", 100), ("dense norms", 160), ("factored norms", 200)],
)
def test_the_process_grows_by_a_few_pieces_only(job, most_mib):
    command = [sys.executable, str(ROOT / "tests/together/growth_worker.py"), job]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert int(output) < most_mib
