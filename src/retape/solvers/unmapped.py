"""Run code that knows nothing of `torch.func`, such as a solver, under any transform."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from retape._core import pytree
from retape._core.errors import RetapeError
from retape._torch.custom_function import transforms_active
from retape.custom.skeleton import Copies, Flattener, unflatten
from retape.custom.snapshot import assignments, write_back


def outside_transforms(fn: Callable[[Sequence[Any]], Any], values: Sequence[Any]) -> Any:
    """Return `fn(values)`, run on plain tensors: under `vmap`, once for each example.

    The values must carry no derivative. A result that is not a tensor and differs between the
    examples becomes a list.
    """
    if not transforms_active():
        return fn(values)
    flattener, grad_enabled = Flattener([]), torch.is_grad_enabled()
    skeletons = [flattener.flatten(value) for value in values]

    def run(tensors: Sequence[Tensor]) -> Any:
        copies: Copies = {}
        pool = [x.detach() for x in tensors]
        with torch.set_grad_enabled(grad_enabled):
            result = fn([unflatten(skeleton, pool, copies) for skeleton in skeletons])
        write_back(copies, assignments(copies))
        return result

    return _apply(run, flattener.pool)


def _apply(run: Callable[[Sequence[Tensor]], Any], tensors: Sequence[Tensor]) -> Any:
    job = _Job(run)
    try:
        found = iter(_Untransformed.apply(job, *tensors))  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        if isinstance(error, RetapeError) or "escaped" not in str(error):
            raise
        raise RetapeError(
            "A solver or its residual used a tensor that torch.func maps or differentiates, and "
            "that is not among its arguments. A solver runs outside the transform: pass the tensor "
            "as an argument."
        ) from error
    return pytree.unflatten([next(found) if x is Tensor else x for x in job.leaves], job.spec)


class _Job:
    """Holds the part of the result that a Function cannot return: all but its tensors."""

    def __init__(self, run: Callable[[Sequence[Tensor]], Any]) -> None:
        self.run = run

    def split(self, leaves: list[Any], spec: pytree.Spec | None) -> tuple[Tensor, ...]:
        self.leaves, self.spec = [Tensor if isinstance(x, Tensor) else x for x in leaves], spec
        return tuple(x.detach() for x in leaves if isinstance(x, Tensor))


class _Untransformed(torch.autograd.Function):
    @staticmethod
    def forward(job: _Job, *tensors: Tensor) -> tuple[Tensor, ...]:
        return job.split(*pytree.flatten(job.run(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, dims: Any, job: _Job, *tensors: Tensor) -> Any:
        pairs = list(zip(tensors, dims[1:], strict=True))
        examples = [
            pytree.flatten(_apply(job.run, [x if d is None else x.select(d, k) for x, d in pairs]))
            for k in range(info.batch_size)
        ]
        if not examples or any(spec != examples[0][1] for _, spec in examples):
            raise RetapeError(
                "Under vmap a solver must have at least one example, and return the same structure "
                "for each, in its aux too."
            )
        columns = zip(*[leaves for leaves, _ in examples], strict=True)
        return job.split([_joined(list(column)) for column in columns], examples[0][1]), 0


def _joined(column: list[Any]) -> Any:
    if isinstance(column[0], Tensor):
        return torch.stack(column)
    same = all(
        x is column[0] or (isinstance(x, (int, float, str)) and x == column[0]) for x in column
    )
    return column[0] if same else column
