"""The forward hooks that turn module calls into records."""

import functools
import threading
from typing import Any

import torch
from torch import Tensor, nn

from retape._core.pytree import flatten, tensors, unflatten
from retape._torch import module_calls, module_hooks
from retape._torch.module_calls import root_of
from retape._torch.storage import version
from retape.layers.linear_watch import LinearWatch
from retape.layers.pieces import Affine
from retape.layers.record import Record, begin_record
from retape.layers.registry import describe


class _OpenCalls(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[Record, LinearWatch | None]] = []


class Recorder:
    """Collects a record for each differentiable call of the chosen modules."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self.modules = modules
        self.records: list[Record] = []
        # Called inside an autograd.Function, where no graph is built.
        self.hidden: dict[str, nn.Module] = {}
        self._open = _OpenCalls()
        self._key: int | None = None  # of the hooks, while any may be installed

    def start(self) -> None:
        self._key = key = module_hooks.new_key()
        for name, module in self.modules.items():
            module_hooks.add(key, module, functools.partial(self._before, name), self._after)
        module_hooks.bypass_compiler(key)

    def stop(self) -> None:
        """Undo `start`. After an interruption of either, this can be called again."""
        if (key := self._key) is None:
            return
        while self._open.stack:  # KeyboardInterrupt skips `_after`
            self._close()
        module_hooks.restore_compiler(key)
        for module in self.modules.values():
            module_hooks.remove(key, module)
        self._key = None

    def _before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module is not self.modules[name] or module_calls.is_side_computation():
            return
        if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            if module_calls.is_in_function_forward():
                self.hidden[name] = module
            return
        pieces, watched = describe(module)
        report = functools.partial(self._inner_linear, name)
        watch = LinearWatch(watched, report) if watched else None
        self._open.stack.append((begin_record(name, module, args, kwargs, pieces), watch))
        if watch is not None:
            watch.__enter__()  # type: ignore[no-untyped-call]

    def _after(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> Any:
        stack = self._open.stack
        if not stack or stack[-1][0].module is not module or module_calls.is_side_computation():
            return None
        if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            return None
        record = self._close()
        # After an exception in `forward`, torch calls this hook with no output.
        return None if output is None else self._finish(record, (args, kwargs), output)

    def _close(self) -> Record:
        record, watch = self._open.stack[-1]
        if watch is not None:
            module_calls.leave_mode(watch)
        self._open.stack.pop()
        return record

    def _inner_linear(self, host: str, x: Tensor, pieces: list[Affine], output: Tensor) -> Any:
        record = begin_record(host, None, (x,), {}, pieces)
        record.listed = False
        # A child that only lends its weight, like attention's `out_proj`, is listed as if called.
        for name, child in self.modules[host].named_modules(prefix=host):
            owned = child.parameters(recurse=False)
            if name != host and name in self.modules and any(p is pieces[0].weight for p in owned):
                record.name, record.listed = name, True
        return self._finish(record, x, output)

    def _finish(self, record: Record, arguments: Any, output: Any) -> Any:
        leaves = [output]
        if not isinstance(output, Tensor):
            leaves, record.structure = flatten(output)
        copies: dict[int, Tensor] = {}
        for leaf in leaves:
            if not isinstance(leaf, Tensor) or not leaf.requires_grad:
                record.outputs.append(None)
                continue
            # Writing to a view reroutes its gradient past the edge that we are about to note, so
            # the caller gets a copy. A view of an argument must stay one, and is watched instead.
            if leaf.is_leaf or root_of(leaf) is not leaf:
                if not any(root_of(leaf) is root_of(given) for given in tensors(arguments)):
                    if id(leaf) not in copies:
                        copies[id(leaf)] = leaf.clone()
                    leaf = copies[id(leaf)]
                elif not leaf.is_leaf:
                    record.aliases.append((leaf.detach(), version(leaf)))
            record.add_output(leaf)
        self.records.append(record)
        if not copies:
            return output
        return unflatten([copies.get(id(leaf), leaf) for leaf in leaves], record.structure)
