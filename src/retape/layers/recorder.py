"""The forward hooks that turn module calls into records."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from retape._core.pytree import flatten, tensors, unflatten
from retape._torch import module_calls, module_hooks
from retape._torch.module_calls import root_of
from retape._torch.storage import version
from retape.layers.linear_watch import LinearWatch
from retape.layers.pieces import Affine, parameters_of
from retape.layers.record import Record, begin_record, edge_key, output_of
from retape.layers.registry import describe


class _OpenCalls(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[Record, LinearWatch | None]] = []
        self.paused = False


class Copy(NamedTuple):
    """A view that a layer returned, and the copy that its caller got. Keeps neither alive."""

    name: str
    storage: StorageWeakRef  # the view's
    counters: list[tuple[Tensor, int]]  # of writes to each, with the counts at the time

    def has_diverged(self) -> bool:
        """Whether one was written to, while something may expect to see that in the other."""
        copy, *view = (version(counter) != count for counter, count in self.counters)
        return any(view) or (copy and not self.storage.expired())


def _write_counter(tensor: Tensor) -> tuple[Tensor, int]:
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)  # keeps counting the writes to `tensor`
    return counter, version(counter)


class Recorder:
    """Collects a record for each differentiable call of the chosen modules."""

    def __init__(self, model: nn.Module, modules: dict[str, nn.Module]) -> None:
        self.model, self.modules = model, modules
        self.records: list[Record] = []
        self.copies: list[Copy] = []
        # Called inside an autograd.Function, where no graph is built.
        self.hidden: dict[str, nn.Module] = {}
        self._open, self._hooks = _OpenCalls(), 0
        self._key: int | None = None  # of the hooks, while any may be installed

    def start(self) -> None:
        self._hooks = module_calls.foreign_hooks()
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

    def may_have_hooks(self) -> bool:
        """Whether anyone may have put a hook on a tensor or a node since the recording began."""
        return module_calls.foreign_hooks() != self._hooks

    def name_of(self, parameter: Tensor) -> str:
        """Return a parameter's name in the model."""
        names = (name for name, p in self.model.named_parameters() if p is parameter)
        return next(names, f"<parameter of shape {tuple(parameter.shape)}>")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore this thread's calls: reading a saved tensor makes a checkpoint recompute it."""
        try:
            self._open.paused = True
            yield
        finally:
            self._open.paused = False

    def _before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        ignored = self._open.paused or module_calls.is_side_computation()
        if ignored or module is not self.modules[name]:
            return
        if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            if module_calls.is_in_function_forward():
                self.hidden[name] = module
            return
        pieces, watched, built_in = describe(module)
        report = functools.partial(self._inner_linear, name)
        watch = LinearWatch(watched, report) if watched else None
        record = begin_record(name, module, args, kwargs, pieces)
        record.stock = built_in and not _is_overridden(record)
        self._open.stack.append((record, watch))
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
        record.listed, record.stock = False, not _is_overridden(record)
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
        handed: dict[int, Tensor] = {}
        for leaf in leaves:
            if not isinstance(leaf, Tensor) or not leaf.requires_grad:
                record.outputs.append(None)
                continue
            if id(leaf) not in handed:
                handed[id(leaf)] = self._with_own_edge(record, leaf, arguments, leaves)
            record.outputs.append(output_of(handed[id(leaf)]))
        self.records.append(record)
        changed = [leaf for leaf in leaves if handed.get(id(leaf), leaf) is not leaf]
        if not changed:
            return output
        passed = {id(leaf) for leaf in changed if edge_key(leaf) in record.sources}
        if passed and len(passed) == len(record.aliases):
            pairs = zip(leaves, record.outputs, strict=True)
            record.passed = [output_of(leaf) if id(leaf) in passed else out for leaf, out in pairs]
        return unflatten([handed.get(id(leaf), leaf) for leaf in leaves], record.structure)

    def _with_own_edge(self, record: Record, leaf: Tensor, arguments: Any, leaves: Any) -> Tensor:
        """Return the tensor to hand the caller, whose edge carries this output's gradient alone.

        Writing to a view reroutes its gradient past its edge, so the caller gets a copy. A view of
        an argument or of another output must stay one, and is watched instead.
        """
        root = root_of(leaf)
        if edge_key(leaf) in record.sources and leaf.layout == torch.strided and not leaf.is_nested:
            leaf = leaf.view_as(leaf)  # an argument may have other uses
        elif root is leaf and not leaf.is_leaf:
            return leaf
        elif not any(
            root_of(other) is root
            for other in tensors((arguments, [x for x in leaves if x is not leaf]))
        ):
            copy = leaf.clone()
            if not record.pieces and leaf.layout == torch.strided and not leaf.is_nested:
                # An optimizer's write to a parameter comes after the pass, and changes nothing.
                counters = [_write_counter(t) for t in ([copy] if root.is_leaf else [copy, leaf])]
                storage = StorageWeakRef(leaf.untyped_storage())
                self.copies.append(Copy(record.name, storage, counters))
            return copy
        record.aliases.append((leaf.detach(), version(leaf)))
        return leaf


def _is_overridden(record: Record) -> bool:
    """Whether a subclass of tensor, a function mode or a global hook has a say in the call."""
    involved = [*record.args, *(p for piece in record.pieces for p in parameters_of(piece))]
    return torch.overrides.has_torch_function(involved) or module_hooks.has_global_hooks()
