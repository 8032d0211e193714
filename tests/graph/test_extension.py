"""Building the extension. A stand-in compiler copies the one real build."""

import os
import shlex
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import retape
from retape._torch import extension
from retape.graph import native

LOAD = "from retape._torch import extension; assert extension.load('edges').take_edges"


@pytest.fixture
def compiler(cpp, tmp_path, monkeypatch):
    """Set up an empty cache, and a compiler that logs each run and waits while `hold` exists."""
    script = tmp_path / "compiler.sh"
    script.write_text(
        f"""
        cd {shlex.quote(str(tmp_path))}
        for output; do :; done
        echo partial > "$output"
        echo run >> runs
        while [ -e hold ]; do sleep 0.02; done
        cp {shlex.quote(native.extension().__file__)} "$output"
        """
    )
    (tmp_path / "runs").touch()
    monkeypatch.setenv("CXX", shlex.join(["sh", str(script)]))
    monkeypatch.setenv("RETAPE_CACHE_DIR", str(tmp_path / "the cache"))
    return tmp_path


def runs(folder):
    return len((folder / "runs").read_text().split())


def wait_for_a_run(folder):
    deadline = time.monotonic() + 120
    while not runs(folder):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_one_build_and_one_notice_for_many_callers(compiler, capsys):
    # flock belongs to an open file, so threads contend for it just as processes do.
    (compiler / "hold").touch()
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(extension.ensure_built, "edges") for _ in range(4)]
        wait_for_a_run(compiler)
        (compiler / "hold").unlink()
    assert len({future.result() for future in futures}) == 1
    assert runs(compiler) == 1
    assert capsys.readouterr().err.count("\n") == 1


def test_waiting_processes_take_over_from_a_killed_build(compiler):
    (compiler / "hold").touch()
    first = subprocess.Popen([sys.executable, "-c", LOAD], start_new_session=True)
    try:
        wait_for_a_run(compiler)
        others = [subprocess.Popen([sys.executable, "-c", LOAD]) for _ in range(2)]
    finally:
        os.killpg(first.pid, signal.SIGKILL)
        first.wait()
        (compiler / "hold").unlink()
    assert [process.wait(120) for process in others] == [0, 0]
    assert runs(compiler) == 2
    assert not list(extension.cache_folder("edges").glob("build-*"))


def test_a_damaged_library_is_built_again(compiler):
    library = extension.ensure_built("edges")
    intact = library.read_bytes()
    library.write_bytes(intact[:5000])
    assert extension.ensure_built("edges").read_bytes() == intact
    assert runs(compiler) == 2


def test_the_cache_is_per_torch_and_python_version(monkeypatch):
    folder = extension.cache_folder("edges")
    assert "{}{}".format(*sys.version_info) in folder.name
    monkeypatch.setattr(torch, "__version__", "9.9.9")
    assert extension.cache_folder("edges") != folder


def test_importing_builds_nothing(compiler):
    code = "import retape, sys; retape.cut, retape.Window(1); "
    code += "assert not {'torch._dynamo', 'retape._torch.extension'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not (compiler / "the cache").exists()


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [
        ("CXX", "no-such-compiler", r"Install g\+\+"),
        ("CXX", "'", r"Install g\+\+"),
        ("CXX", "false", "failure.log"),
        ("RETAPE_CACHE_DIR", os.devnull, "Set RETAPE_CACHE_DIR"),
        ("RETAPE_NO_EXTENSION", "1", "Unset it"),
    ],
)
def test_without_it_there_is_one_warning_and_the_same_gradient(
    compiler, monkeypatch, name, value, fix
):
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(native, "_load", native.functools.cache(native._load.__wrapped__))
    w = torch.ones(2, requires_grad=True)
    a, b = w * 2, w * 3
    loss = (a + b + w).sum()
    with pytest.warns(retape.RetapeWarning, match=f"memory are not reclaimed.*{fix}") as caught:
        retape.cut(a)
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        retape.cut(b)
    loss.backward()
    assert w.grad.tolist() == [1, 1]
