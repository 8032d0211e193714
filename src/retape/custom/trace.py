"""Find out whether autograd sees all of how some results depend on their operands.

It does, unless a value left its sight by `detach`, `no_grad`, Python or NumPy, or came from a
kernel that it knows nothing of. A value that went on only to a *step*, such as a comparison or
`round`, is not lost: the derivative of a step is zero.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from retape._core import pytree
from retape._torch.custom_function import carries_derivative, plain, unwrap_if_dead
from retape._torch.edges import base_of
from retape._torch.modes import forward_grad_enabled
from retape.custom.skeleton import is_continuous

_EXPORTS = ("item", "tolist", "numpy", "data_ptr", "__float__", "__array__", "__dlpack__")
_CUTS = ("detach", "detach_", "tensor", "new_tensor")
_STEPS = ("round", "floor", "ceil", "trunc", "sign", "heaviside")
_BRANCHES = ("__bool__", "equal", "allclose")
_SHAPE_ONLY = (
    Tensor.size,
    *[getattr(torch, f"{n}_like") for n in ("empty", "zeros", "ones", "full", "rand", "randn")],
    *[getattr(Tensor, f"new_{n}") for n in ("empty", "zeros", "ones", "full", "tensor")],
)
_FIRST_ONLY = (Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as)


def operands(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Return the tensors whose values an operation reads."""
    if func in _FIRST_ONLY:
        return [args[0]]
    values = [*(args[1:] if func in _SHAPE_ONLY else args), *(kwargs or {}).values()]
    return [tensor for value in values for tensor in pytree.tensors(value)]


class _Nesting(threading.local):
    depth = 0


_nesting = _Nesting()


@contextlib.contextmanager
def inside_function() -> Iterator[None]:
    """Tell any `Trace` around it that this is the inside of a custom function."""
    before = _nesting.depth
    try:
        _nesting.depth += 1
        yield
    finally:
        _nesting.depth = before


class Trace(TorchFunctionMode):
    """Notes how tensors are computed from one another. It knows each by its `plain` tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.parents: dict[Tensor, list[Tensor]] = {}
        self.cuts: set[Tensor] = set()  # results that lost their operands' history
        self.steps: set[Tensor] = set()
        self.exported: list[Tensor] = []  # values that went to Python, NumPy or a pointer
        self.conditions: list[Tensor] = []  # values that Python branched on
        self.untracked: set[Tensor] = set()  # the operands that had no history
        self.eps = 0.0  # of the coarsest precision that was used
        self._recording = torch.is_grad_enabled()
        self._depth = _nesting.depth
        self._outside_functions = forward_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        read = operands(func, args, kwargs)
        sources = [plain(tensor) for tensor in read]
        # A nested Function has its own rule, so it may compute its outputs as it likes.
        in_function = self._outside_functions and not forward_grad_enabled()
        judged = _nesting.depth == self._depth and not in_function
        if name in _EXPORTS or name in _BRANCHES:
            if judged:
                (self.exported if name in _EXPORTS else self.conditions).extend(sources)
            return result
        results = [args[0]] if name == "__setitem__" else pytree.tensors(result)
        if "empty" in name or not results:  # only a kernel can fill an empty tensor unseen
            return result
        smooth = [tensor for tensor in results if is_continuous(tensor)]
        for tensor in results:
            self.parents.setdefault(plain(tensor), []).extend(sources)
            base = base_of(plain(tensor))
            if base is not None and any(tensor is operand for operand in read):  # written in place
                self.parents.setdefault(base, []).append(plain(tensor))
        self.eps = max([self.eps, *[torch.finfo(tensor.dtype).eps for tensor in smooth]])
        if judged:
            self.untracked.update(plain(tensor) for tensor in read if not self._is_tracked(tensor))
            if name.rstrip("_") in _STEPS:
                self.steps.update(map(plain, smooth))
            elif self._is_cut(name, read, smooth) and not (kwargs and kwargs.get("create_graph")):
                self.cuts.update(map(plain, smooth))
        return result

    def _is_tracked(self, tensor: Tensor) -> bool:
        return carries_derivative(unwrap_if_dead(tensor), self._recording)

    def _is_cut(self, name: str, read: list[Tensor], smooth: list[Tensor]) -> bool:
        if not any(map(self._is_tracked, read)):
            return False
        # Under torch.func, a result may look tracked by one transform and be lost to another.
        is_paused = self._recording and not torch.is_grad_enabled()
        if is_paused and any(unwrap_if_dead(tensor).requires_grad for tensor in read):
            return True
        return name in _CUTS or not any(map(self._is_tracked, smooth))

    def is_step(self, tensor: Tensor) -> bool:
        return tensor in self.steps or not is_continuous(tensor)

    def ancestors(self, tensors: Iterable[Tensor], through_steps: bool = False) -> set[Tensor]:
        """Return `tensors`, and all that they were computed from, with or without history."""
        queue, found = [plain(tensor) for tensor in tensors], set()
        for tensor in queue:
            if tensor not in found and (through_steps or not self.is_step(tensor)):
                found.add(tensor)
                base = base_of(tensor)
                queue += [*self.parents.get(tensor, ()), *([] if base is None else [base])]
        return found

    def hidden(self, results: Iterable[Tensor], operands: Iterable[Tensor]) -> list[int]:
        """Return the positions of the operands that may move `results` unseen by autograd."""
        if not (self.cuts or self.exported):
            return []
        lost = self.ancestors([*(self.ancestors(results) & self.cuts), *self.exported])
        return [k for k, tensor in enumerate(operands) if plain(tensor) in lost]

    def hides(self, results: Iterable[Tensor], operands: Sequence[Tensor]) -> bool:
        """Return whether any operand that requires a gradient is `hidden`."""
        return any(operands[k].requires_grad for k in self.hidden(results, operands))

    def unexplained(self, results: Iterable[Tensor], operands: Iterable[Tensor]) -> set[Tensor]:
        """Return the sources of `results` that are no operand, and no operation's result."""
        unknown = self.untracked - self.parents.keys() - {plain(tensor) for tensor in operands}
        found = {x for x in unknown if base_of(x) is None and not _is_from_numpy(x)}
        return found and found & self.ancestors(results)

    def uses_kernel(
        self, rerun: Callable[[], Iterable[Tensor]], operands: Iterable[Tensor]
    ) -> bool:
        """Tell what an `unexplained` tensor is: a second run reads the same constants again, but
        gets new tensors from a kernel."""
        with Trace() as second:
            results = rerun()
        return bool(second.unexplained(results, operands) - self.untracked)


def _is_from_numpy(tensor: Tensor) -> bool:
    """NumPy can know a tracked value only by an export, which a trace sees."""
    return tensor.layout == torch.strided and not tensor.untyped_storage().resizable()
