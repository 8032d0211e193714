"""A dispatch mode that skips the kernels of large CPU tensors, and only allocates their results.

Small tensors and tables of integers are computed as usual, so that code which looks at token ids,
positions or masks takes its usual path. Meta kernels give the shapes of everything else.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree, flop_counter
from torch.utils._python_dispatch import TorchDispatchMode

_LARGE_DATA, _LARGE_TABLE = 2**14, 2**25
"""The bytes from which a tensor is not computed: of numbers, and of indices or truth values."""
_TABLES = torch.bool, torch.int32, torch.int64
_UNDECLARED_VIEWS = "aten._unsafe_view", "aten.unsafe_split"
_aten = torch.ops.aten
_CHOICES = _aten.topk.default, _aten.argmax.default, _aten.max.dim, _aten.sort.default
"""A router chooses experts with these. On zeros, it would give every token to the first."""
_COUNTED_AS = {
    _aten._scaled_dot_product_flash_attention_for_cpu: _aten._scaled_dot_product_flash_attention,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        _aten._scaled_dot_product_flash_attention_backward
    ),
}
"""torch has formulas only for the GPU's attention, whose first arguments are the same."""


class Work(NamedTuple):
    """What one call would have done."""

    name: str
    flops: int = 0
    read: int = 0
    written: int = 0
    itemsize: int = 4


class _Plan(NamedTuple):
    work: Work
    results: list[Any] | None = None
    """Meta tensors and plain values, or None if the kernel has to run."""
    structure: Any = None
    arguments: dict[int, int] | None = None
    """For each result that is an argument, its place among the arguments."""


class SkipLargeKernels(TorchDispatchMode):
    def __init__(self, after_call: Callable[[Work], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._after_call = after_call
        self._plans: dict[object, _Plan] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a wrapper comes back with its inner tensors
        if _computes_nothing(op):
            return op(*args, **kwargs)
        if op in _CHOICES and _stands_for_scores(args[0]):
            generator = torch.Generator().manual_seed(0)  # a second run must choose the same
            scores = torch.rand(args[0].shape, dtype=args[0].dtype, generator=generator)
            return op(scores, *args[1:], **kwargs)
        key = op, _signature(args), _signature(list(kwargs.items()))
        if key not in self._plans:
            self._plans[key] = _plan(op, args, kwargs)
        plan = self._plans[key]
        result = op(*args, **kwargs) if plan.results is None else _allocate(plan, args, kwargs)
        self._after_call(plan.work)
        return result


@functools.cache
def _computes_nothing(op: Any) -> bool:
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return is_view or str(op).startswith((*_UNDECLARED_VIEWS, "aten.empty", "profiler."))


def _signature(value: Any) -> object:
    """Return all that decides the shapes of a call's results."""
    if isinstance(value, torch.Tensor):
        return _is_ordinary(value) and (value.shape, value.stride(), value.dtype)
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def _stands_for_scores(tensor: torch.Tensor) -> bool:
    return _is_ordinary(tensor) and tensor.is_floating_point() and tensor.nbytes < _LARGE_TABLE


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.nbytes >= (_LARGE_TABLE if tensor.dtype in _TABLES else _LARGE_DATA)


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _plan(op: Any, args: Any, kwargs: Any) -> _Plan:
    name = str(op.overloadpacket)
    leaves, structure = _pytree.tree_flatten((args, kwargs))
    is_on_cpu = kwargs.get("device") is None or kwargs["device"].type == "cpu"
    if not (is_on_cpu and all(map(_is_ordinary, _tensors(leaves)))):
        return _Plan(Work(name))
    leaves = [_on_meta(leaf) for leaf in leaves]
    meta_args, meta_kwargs = _pytree.tree_unflatten(leaves, structure)
    try:
        result = op(*meta_args, **meta_kwargs)
    except (
        RuntimeError,
        AssertionError,
    ):  # it needs the data, or its kernel will say what is wrong
        return _Plan(Work(name))
    results, structure = _pytree.tree_flatten(result)
    inputs, outputs = _tensors(leaves), _tensors(results)
    work = Work(
        name,
        flops=_flops(op.overloadpacket, meta_args, meta_kwargs, result),
        read=sum(tensor.nbytes for tensor in inputs),
        written=sum(tensor.nbytes for tensor in outputs),
        itemsize=inputs[0].itemsize if inputs else 4,
    )
    if not any(map(_is_large, inputs + outputs)):
        return _Plan(work)
    places = {id(leaf): i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
    arguments = {i: places[id(item)] for i, item in enumerate(results) if id(item) in places}
    return _Plan(work, results, structure, arguments)


def _flops(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    if op in _COUNTED_AS:
        # The formulas of torch 2.11 need keys and values with as many heads as the queries have.
        heads = args[0].shape[1]
        op, tensors = _COUNTED_AS[op], (t for t in _tensors(list(args)) if t.dim() == 4)
        args = [tensor[:, :1].expand(-1, heads, -1, -1) for tensor in tensors]
    formula = flop_counter.flop_registry.get(op)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def _tensors(leaves: list[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _allocate(plan: _Plan, args: Any, kwargs: Any) -> Any:
    leaves = _pytree.arg_tree_leaves(*args, **kwargs) if plan.arguments else []
    results = []
    for index, result in enumerate(plan.results or ()):
        if plan.arguments and index in plan.arguments:
            argument = leaves[plan.arguments[index]]
            is_resized = argument.shape != result.shape  # as an `out=` may be
            results.append(argument.resize_(result.shape) if is_resized else argument)
        elif isinstance(result, torch.Tensor):
            made = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype)
            # Large allocations are zeros already. Small ones may be read, perhaps as indices.
            results.append(made if made.nbytes >= _LARGE_DATA else made.zero_())
        else:
            results.append(result)
    return _pytree.tree_unflatten(results, plan.structure)
