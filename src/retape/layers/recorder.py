"""The forward hooks that record module calls, and what they keep of each."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from retape._core.pytree import flatten, tensors, unflatten
from retape._torch import module_calls, module_hooks
from retape._torch.module_calls import root_of
from retape._torch.storage import version
from retape.layers.pieces import Affine, LayerCall, Piece, parameters_of
from retape.layers.rules import describe, is_overridden

EdgeKey = tuple[Node, int]
Gradients = dict[EdgeKey | Tensor, Tensor]  # by edge or parameter, if the loss reaches it


def edge_key(tensor: Tensor) -> EdgeKey:
    """Identify the edge that carries the gradient of `tensor`."""
    return tensor.grad_fn or get_gradient_edge(tensor).node, tensor.output_nr


class Output(NamedTuple):
    """Where an output's gradient arrives. The output's value is not kept."""

    edge: GradientEdge
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @property
    def key(self) -> EdgeKey:
        return self.edge.node, self.edge.output_nr

    def gradient(self, gradients: Gradients) -> Tensor:
        if self.key in gradients:
            return gradients[self.key]
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


def _output_of(tensor: Tensor) -> Output:
    return Output(get_gradient_edge(tensor), tensor.shape, tensor.dtype, tensor.device)


@dataclass(eq=False)
class Record:
    """One call of a module, or (`module` is None) of one operation, such as `F.linear`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    module: nn.Module | None = None
    sources: Sequence[EdgeKey] = ()  # where the gradients of the arguments leave the call
    pieces: Sequence[Piece] = ()  # from the layer's rule
    autocast: dict[str, torch.dtype] = field(default_factory=dict)
    listed: bool = True  # shown by Capture.grad
    trusted: bool = True  # the rule is built in and nothing overrides the layer, so needs no check
    needs_graph: bool = False  # the operands can be computed only until backward frees the graph
    outputs: list[Output | None] = field(default_factory=list)
    structure: Any = None  # of the outputs, for `unflatten`; None for a single tensor
    # Outputs that are views of an argument or of each other, with their versions at the time.
    aliases: list[tuple[Tensor, int]] = field(default_factory=list)
    # If all aliases are arguments that were returned as they are: `outputs`, with their own edges.
    returned_arguments: list[Output | None] | None = None

    @property
    def differentiable(self) -> list[Output]:
        return [output for output in self.outputs if output is not None]

    def as_call(self, gradients: Gradients) -> LayerCall:
        leaves = [None if out is None else out.gradient(gradients) for out in self.outputs]
        return LayerCall(self.args, self.kwargs, self.as_output(leaves))

    def as_output(self, leaves: list[Any]) -> Any:
        return leaves[0] if self.structure is None else unflatten(leaves, self.structure)

    def is_overwritten(self) -> bool:
        """Whether a write to an alias has rerouted its gradient past the recorded edge."""
        return any(version(view) != count for view, count in self.aliases)


def _begin_record(name: str, args: Any, kwargs: Any, pieces: Sequence[Piece]) -> Record:
    """Copy the arguments, since the caller or the layer itself may overwrite them.

    The copies keep their history, which a read with `create_graph` differentiates through.
    """
    if not kwargs and len(args) == 1 and isinstance(args[0], Tensor):  # much quicker than a pytree
        given, args, kwargs = [args[0]], (args[0].clone(),), {}
    else:
        leaves, structure = flatten((args, kwargs))
        given = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Tensor)))
        copies = {id(tensor): tensor.clone() for tensor in given}
        args, kwargs = unflatten([copies.get(id(leaf), leaf) for leaf in leaves], structure)
    record = Record(args, kwargs, name, pieces=pieces)
    record.sources = [edge_key(tensor) for tensor in given if tensor.requires_grad]
    record.autocast = module_calls.active_autocast(given)
    record.trusted = not is_overridden([*args, *(p for x in pieces for p in parameters_of(x))])
    return record


class CopiedView:
    """Watches a view that a layer returned, and the copy that its caller got. Holds neither."""

    def __init__(self, name: str, view: Tensor, copy: Tensor) -> None:
        self.name = name
        self._storage = StorageWeakRef(view.untyped_storage())
        # An optimizer's write to a parameter comes after the pass, so a leaf is not watched.
        watched = [copy] if root_of(view).is_leaf else [copy, view]
        self._counters = [tensor.detach() for tensor in watched]
        for counter in self._counters:
            counter.data = counter.new_empty(0)  # frees the data, and still shares the version
        self._versions = list(map(version, self._counters))

    def has_diverged(self) -> bool:
        """Whether one was written to, while something may expect to see that in the other."""
        pairs = zip(self._counters, self._versions, strict=True)
        copy_changed, *view_changed = (version(counter) != count for counter, count in pairs)
        return any(view_changed) or (copy_changed and not self._storage.expired())


class _LinearWatch(TorchFunctionMode):
    """Passes each `F.linear` on `parameters` to `report(input, pieces, output)`.

    It must not change which operators run, since a checkpoint recomputes them after the capture.
    """

    def __init__(self, parameters: Sequence[Tensor], report: Callable[..., Any]) -> None:
        super().__init__()
        self.watched, self.report = set(parameters), report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return module_calls.attention_body()(*args, **kwargs)
        output = func(*args, **kwargs)
        if func is not F.linear or not torch.is_grad_enabled() or not output.requires_grad:
            return output
        named = dict(zip(("input", "weight", "bias"), args, strict=False), **kwargs)
        pieces = self._pieces(named["weight"], named.get("bias"))
        if pieces and named["weight"].dim() == 2:
            return self.report(named["input"], pieces, output)
        return output

    def _pieces(self, weight_rows: Tensor, bias_rows: Tensor | None) -> list[Affine]:
        weight, weight_margins = self._locate(weight_rows)
        bias, bias_margins = self._locate(bias_rows)
        on_weight = functools.partial(_padded_operands, weight_margins)
        on_bias = functools.partial(_padded_operands, bias_margins)
        if weight_margins == bias_margins:
            pieces = [Affine(weight, bias, on_weight)]
        else:
            pieces = [Affine(weight, None, on_weight), Affine(None, bias, on_bias)]
        return [piece for piece in pieces if parameters_of(piece)]

    def _locate(self, part: Tensor | None) -> tuple[Tensor | None, tuple[int, int]]:
        """Return the parameter that `part` is some rows of, and how many come before and after."""
        if part is not None and part.dim() and root_of(part) in self.watched:
            whole = root_of(part)
            offset = int(part.storage_offset() - whole.storage_offset())
            before, within = divmod(offset, whole.stride(0))
            if not within and part.shape[1:] == whole.shape[1:] and part.stride() == whole.stride():
                return whole, (before, len(whole) - before - len(part))
        return None, (0, 0)


def _padded_operands(margins: tuple[int, int], call: LayerCall) -> tuple[Tensor, Tensor]:
    """Using some rows of a parameter is using all of them, with no gradient on the others."""
    return call.input, F.pad(call.grad_output, margins) if any(margins) else call.grad_output


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.open_calls: list[tuple[Record, _LinearWatch | None]] = []
        self.paused = False


class Recorder:
    """Collects a record for each differentiable call of the chosen modules."""

    def __init__(self, model: nn.Module, modules: dict[str, nn.Module]) -> None:
        self.model, self.modules = model, modules
        self.records: list[Record] = []
        self.copies: list[CopiedView] = []
        self.hidden: dict[str, nn.Module] = {}  # called in an autograd.Function, with no graph
        self._thread = _ThreadState()
        self._foreign_hooks = 0
        self._key: int | None = None  # of our hooks, while any may be installed

    def start(self) -> None:
        self._foreign_hooks = module_calls.foreign_hooks()
        self._key = key = module_hooks.new_key()
        for name, module in self.modules.items():
            module_hooks.add(key, module, functools.partial(self._before, name), self._after)
        module_hooks.bypass_compiler(key)

    def stop(self) -> None:
        """Undo `start`. After an interruption of either, this can be called again."""
        if self._key is None:
            return
        while self._thread.open_calls:  # KeyboardInterrupt skips `_after`
            self._close()
        module_hooks.restore_compiler(self._key)
        for module in self.modules.values():
            module_hooks.remove(self._key, module)
        self._key = None

    def may_have_hooks(self) -> bool:
        """Whether anyone may have put a hook on a tensor or a node since the recording began."""
        return module_calls.foreign_hooks() != self._foreign_hooks

    def name_of(self, parameter: Tensor) -> str:
        """Return a parameter's name in the model."""
        names = (name for name, p in self.model.named_parameters() if p is parameter)
        return next(names, f"<parameter of shape {tuple(parameter.shape)}>")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore this thread's calls: reading a saved tensor makes a checkpoint recompute it."""
        try:
            self._thread.paused = True
            yield
        finally:
            self._thread.paused = False

    def _before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        ignored = self._thread.paused or module_calls.is_side_computation()
        if ignored or module is not self.modules[name]:
            return
        if not _builds_graph():
            if module_calls.is_in_function_forward():
                self.hidden[name] = module
            return
        pieces, watched, is_built_in = describe(module)
        report = functools.partial(self._inner_linear, name)
        watch = _LinearWatch(watched, report) if watched else None
        record = _begin_record(name, args, kwargs, pieces)
        record.module = module
        record.trusted &= is_built_in
        self._thread.open_calls.append((record, watch))
        if watch is not None:
            watch.__enter__()  # type: ignore[no-untyped-call]

    def _after(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> Any:
        calls = self._thread.open_calls
        is_open = bool(calls) and calls[-1][0].module is module
        if not is_open or not _builds_graph() or module_calls.is_side_computation():
            return None
        record = self._close()
        # After an exception in `forward`, torch calls this hook with no output.
        return None if output is None else self._finish(record, (args, kwargs), output)

    def _close(self) -> Record:
        record, watch = self._thread.open_calls[-1]
        if watch is not None:
            module_calls.leave_mode(watch)
        self._thread.open_calls.pop()
        return record

    def _inner_linear(self, host: str, x: Tensor, pieces: list[Affine], output: Tensor) -> Any:
        record = _begin_record(host, (x,), {}, pieces)
        record.listed = False
        # A child that only lends its weight, like attention's `out_proj`, is listed as if called.
        for name, child in self.modules[host].named_modules(prefix=host):
            owned = set(child.parameters(recurse=False))
            if name != host and name in self.modules and pieces[0].weight in owned:
                record.name, record.listed = name, True
        return self._finish(record, x, output)

    def _finish(self, record: Record, arguments: Any, output: Any) -> Any:
        """Note the outputs' edges, and return what the layer's caller gets."""
        leaves = [output]
        if not isinstance(output, Tensor):
            leaves, record.structure = flatten(output)
        given = dict.fromkeys(x for x in leaves if isinstance(x, Tensor) and x.requires_grad)
        handed = {id(x): self._with_own_edge(record, x, arguments, leaves) for x in given}
        record.outputs = [_output_of(handed[id(x)]) if id(x) in handed else None for x in leaves]
        self.records.append(record)
        changed = [x for x in given if handed[id(x)] is not x]
        if not changed:
            return output
        returned = {id(x): _output_of(x) for x in changed if edge_key(x) in record.sources}
        if returned and len(returned) == len(record.aliases):
            pairs = zip(leaves, record.outputs, strict=True)
            record.returned_arguments = [returned.get(id(x), out) for x, out in pairs]
        return record.as_output([handed.get(id(x), x) for x in leaves])

    def _with_own_edge(self, record: Record, leaf: Tensor, arguments: Any, leaves: Any) -> Tensor:
        """Return the tensor to hand the caller, whose edge carries this output's gradient alone.

        Writing to a view reroutes its gradient past its edge, so the caller gets a copy. A view of
        an argument or of another output must stay a view, and is watched instead.
        """
        root = root_of(leaf)
        is_strided = leaf.layout == torch.strided and not leaf.is_nested
        if is_strided and edge_key(leaf) in record.sources:
            leaf = leaf.view_as(leaf)  # an argument may have other uses
        elif root is leaf and not leaf.is_leaf:
            return leaf
        else:
            others = tensors((arguments, [x for x in leaves if x is not leaf]))
            if all(root_of(other) is not root for other in others):
                copy = leaf.clone()
                if is_strided and not record.pieces:
                    self.copies.append(CopiedView(record.name, leaf, copy))
                return copy
        record.aliases.append((leaf.detach(), version(leaf)))
        return leaf


def _builds_graph() -> bool:
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
