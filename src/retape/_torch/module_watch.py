"""Watches the calls of all modules, and reads what a module holds."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _global_forward_pre_hooks

from retape._torch import module_hooks
from retape._torch.modes import never_compile

# Compiled code is guarded on the keys of the hooks, so a new key would compile it again.
_KEY = -(2**62)
_MACHINERY = frozenset([*vars(nn.Module()), "_compiled_call_impl"]) - {"training"}
Watcher = Callable[[nn.Module, bool], None]
_watchers: list[Watcher] = []
_lock = threading.RLock()


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Call `watcher(module, is_compiled)` before each module's own hooks run, in any thread."""
    _silence_compiler()
    try:
        with _lock:
            _watchers.append(watcher)
            _global_forward_pre_hooks[_KEY] = _tell_watchers
        yield
    finally:
        with _lock:
            if watcher in _watchers:
                _watchers.remove(watcher)
            if not _watchers:
                _global_forward_pre_hooks.pop(_KEY, None)


@never_compile
def _tell_watchers(module: nn.Module, args: object) -> None:
    if torch.compiler.is_compiling():
        return
    attributes = vars(module)
    is_compiled = "_compiled_call_impl" in attributes or "_orig_mod" in attributes["_modules"]
    # Compiled code runs no hook for the modules inside it.
    for called in module.modules() if is_compiled else (module,):
        for watcher in tuple(_watchers):
            watcher(called, is_compiled)


def after_call(module: nn.Module, callback: Callable[[], None], cleanup: ExitStack) -> None:
    """Call `callback` when the running call of `module` returns, unless `cleanup` closes first."""

    @never_compile
    def once(*_: object) -> None:
        hooks.pop(key, None)
        callback()

    hooks, key = module._forward_hooks, _KEY - id(callback)
    cleanup.callback(module_hooks.remove, key, module)
    hooks[key] = once


@functools.cache
def _silence_compiler() -> None:
    """torch warns that a hook also sees the compiler's wrapper, which is what is wanted here."""
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the module's own parameters, in the dict that it reads them from."""
    return module._parameters


def entries(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Yield each attribute, parameter and buffer: the dict that holds it, its name, its value."""
    for table in (vars(module), module._parameters, module._buffers):
        for name, value in table.items():
            if name not in _MACHINERY:
                yield table, name, value


def table_of(module: nn.Module, name: str) -> dict[str, Any]:
    """Return the dict that holds the entry `name`."""
    tables = module._parameters, module._buffers
    return next((table for table in tables if name in table), vars(module))


def count_hooks(module: nn.Module) -> int:
    """Count the module's forward hooks. Those of retape have negative keys, and are left out."""
    keys = (*module._forward_pre_hooks, *module._forward_hooks)
    return sum(isinstance(key, int) and key >= 0 for key in keys)
