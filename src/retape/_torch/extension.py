"""Builds the C++ in native/ on first use, and caches it.

The compiler is called directly. `torch.utils.cpp_extension.load` needs ninja, and its lock is a
file that a killed build leaves behind, after which every later build waits for ever.
"""

import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import torch

_NATIVE = Path(__file__).with_name("native")
_TORCH = Path(torch.__file__).parent

PARTS = {"engine": "the tape's engine", "edges": "the graph edits of cut()"}
"""Each is built alone, so that nobody waits for a part that they do not use."""


class Unavailable(Exception):
    """The extension cannot be used. The message gives the reason and the fix."""


def load(part: str) -> ModuleType:
    """Return one of `PARTS`, after building it if the cache has no intact copy."""
    if os.environ.get("RETAPE_NO_EXTENSION", "0") not in ("", "0"):
        raise Unavailable("RETAPE_NO_EXTENSION is set. Unset it.")
    if os.name != "posix":
        raise Unavailable("it can be built only on Linux and macOS. On Windows, use WSL.")
    try:
        return _import(part, _find(cache_folder(part)) or ensure_built(part))
    except (OSError, ImportError, RuntimeError) as error:
        raise Unavailable(
            f"it could not be stored or loaded ({error}). Set RETAPE_CACHE_DIR to an empty folder "
            "in which you can write and execute files, and CXX to the kind of compiler that built "
            "torch."
        ) from error


def cache_folder(part: str) -> Path:
    """Return the folder for this source, torch build and Python version."""
    root = os.environ.get("RETAPE_CACHE_DIR")
    if not root:
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "retape")
    # Builds of one release differ between distributors, and only their libraries show it.
    libraries = sorted((p.name, p.stat().st_size) for p in _TORCH.glob("lib/libtorch_python.*"))
    identity = repr((torch.version.git_version, torch.compiled_with_cxx11_abi(), libraries))
    sources = [_NATIVE / f"{part}.cpp", *sorted(_NATIVE.glob("*.h") if part == "engine" else ())]
    key = _digest(b"".join(map(Path.read_bytes, sources)) + identity.encode())
    name = f"{part}-torch-{torch.__version__}-{sysconfig.get_config_var('SOABI')}-{key}"
    return Path(root).expanduser().absolute() / name


def ensure_built(part: str) -> Path:
    """Return the library of `part`. Of all processes that find none, one builds it."""
    from filelock import FileLock  # slow to import

    folder, command = cache_folder(part), _compile_command(part)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):  # the kernel releases it when its holder dies
        return _find(folder) or _build(part, folder, command)


def _find(folder: Path) -> Path | None:
    # A library is named after its contents, since loading a truncated one crashes the process.
    return next((p for p in folder.glob("*.so") if p.stem == _digest(p.read_bytes())), None)


def _build(part: str, folder: Path, command: list[str]) -> Path:
    for leftover in folder.glob("build-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    notice = f"retape: building {PARTS[part]} in {folder} (once; it takes a minute or two)"
    print(notice, file=sys.stderr, flush=True)
    # A folder of its own, because the compiler of a killed build may still be running.
    with tempfile.TemporaryDirectory(prefix="build-", dir=folder) as scratch:
        output = Path(scratch, "library")
        command = [*command, "-o", str(output)]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        if result.returncode != 0 or not output.exists():
            log = folder / "failure.log"
            log.write_bytes(os.fsencode(shlex.join(command)) + b"\n" + result.stderr)
            raise Unavailable(
                f"{command[0]} failed to build it; see {log}. Set CXX to a recent g++ or clang++."
            )
        return output.replace(folder / f"{_digest(output.read_bytes())}.so")


def _compile_command(part: str) -> list[str]:
    headers = Path(sysconfig.get_path("include"))
    compiler = _compiler()
    if not (headers / "Python.h").exists():
        raise Unavailable(f"Python.h is not in {headers}. Install Python's headers (python3-dev).")
    # conda keeps the headers and libraries of torch and pybind11 in the environment's own folders.
    roots = (_TORCH, Path(sys.prefix))
    return [
        *compiler,
        str(_NATIVE / f"{part}.cpp"),
        f"-std=c++{_standard()}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *("-O2", "-DNDEBUG", "-fno-plt", "-w", "-shared", "-fPIC", "-fvisibility=hidden"),
        f"-I{headers}",
        *(f"-I{root / 'include'}" for root in roots),
        f"-I{_TORCH / 'include/torch/csrc/api/include'}",
        *(f"-L{root / 'lib'}" for root in roots),
        *("-lc10", "-ltorch_cpu", "-ltorch_python"),
        *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),
    ]


def _compiler() -> list[str]:
    chosen = os.environ.get("CXX", "").strip()
    try:
        candidates = [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]
    except ValueError:
        candidates = []
    for candidate in candidates:
        if shutil.which(candidate[0]):
            return candidate
    found = f"CXX names no program ({chosen})" if chosen else "no C++ compiler was found"
    raise Unavailable(f"{found}. Install g++ or clang++, or set CXX to the path of one.")


def _standard() -> int:
    """Return the C++ standard that this torch builds its own extensions with."""
    try:
        text = (_TORCH / "utils" / "cpp_extension.py").read_text(encoding="utf-8")
    except OSError:
        return 20
    return max(map(int, re.findall(r"-std=c\+\+(\d\d)", text)), default=20)


def _import(part: str, library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"retape_{part}", library)
    if spec is None or spec.loader is None:
        raise ImportError(f"{library} is not an extension module")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
