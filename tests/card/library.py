"""Builds the card's C++ on first use, caches it, and loads it. Nothing here imports torch."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

DEVICES = 2
SOURCES = Path(__file__).with_name("native")


class Settings(ctypes.Structure):
    """The layout of `Settings` in native/state.h."""

    _fields_ = (
        ("capacity", ctypes.c_int64 * DEVICES),
        ("taken_by_others", ctypes.c_int64 * DEVICES),
        ("fraction", ctypes.c_double * DEVICES),
        ("until_failure", ctypes.c_int64),
        ("until_host_failure", ctypes.c_int64),
        ("convolution_workspace", ctypes.c_int64),
        ("dry", ctypes.c_bool),
        ("malloc_async_statistics", ctypes.c_bool),
        ("capturing", ctypes.c_bool),
        ("ignores_stream_waits", ctypes.c_bool),
    )


FUNCTIONS = {
    "card_settings": (ctypes.POINTER(Settings), []),
    "card_plug_in": (None, [ctypes.c_bool]),
    "card_register_operators": (None, []),
    "card_set_default_generator": (None, [ctypes.c_void_p]),
    "card_resize_storage": (ctypes.c_bool, [ctypes.c_void_p, ctypes.c_size_t]),
    "card_pin": (ctypes.c_bool, [ctypes.c_void_p, ctypes.c_size_t]),
    "card_unpin": (ctypes.c_bool, [ctypes.c_void_p]),
    "card_pinned_bytes": (ctypes.c_int64, []),
    "card_pinned_statistics": (ctypes.c_char_p, []),
    "card_counters": (ctypes.c_char_p, []),
    "card_take_races": (ctypes.c_char_p, []),
}


def torch_folder() -> Path:
    return Path(importlib.util.find_spec("torch").origin).parent


def obstacle() -> str | None:
    """Say why the card cannot be used with this torch, if it cannot."""
    if sys.platform != "linux":
        return "the simulated card runs only on Linux"
    accelerated = ("libtorch_cuda.so", "libtorch_hip.so", "libtorch_xpu.so")
    if any((torch_folder() / "lib" / name).exists() for name in accelerated):
        return "the simulated card needs a CPU-only build of torch"
    return None


def build() -> Path:
    """Return the library for these sources and this torch. Of all processes, one compiles it."""
    torch = torch_folder()
    flags = ["-std=c++20", "-O1", "-DNDEBUG", "-w", "-shared", "-fPIC", f"-I{torch / 'include'}"]
    flags += [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
    inputs = [*sorted(SOURCES.iterdir()), torch / "version.py"]
    key = hashlib.sha256(b"".join(map(Path.read_bytes, inputs)) + repr(flags).encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "retape-tests")
    cache.mkdir(parents=True, exist_ok=True)
    library = cache / f"card-{key.hexdigest()[:16]}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            print(f"Building the simulated card in {cache} (once)", file=sys.stderr, flush=True)
            unfinished = library.with_suffix(f".{os.getpid()}")
            compiler = shlex.split(os.environ.get("CXX") or "c++")
            subprocess.run([*compiler, SOURCES / "card.cpp", *flags, "-o", unfinished], check=True)
            unfinished.replace(library)
    return library


@functools.cache
def load() -> ctypes.CDLL:
    library = ctypes.CDLL(str(build()))
    for name, (result, arguments) in FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def settings() -> Settings:
    return load().card_settings().contents
