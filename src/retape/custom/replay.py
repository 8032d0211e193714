"""Run a call's forward again, to learn how what it stashed depends on its inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from retape._core.errors import RetapeError
from retape._torch.custom_function import plain
from retape.custom import autocast
from retape.custom.call import Call, is_continuous
from retape.custom.frame import Frame
from retape.custom.randomness import random_state_kept
from retape.custom.skeleton import Skeleton, Taker, fill, paths, walk
from retape.custom.snapshot import Snapshot

Tensors = Sequence[Tensor]


class Replay:
    """The stashed tensors of a call as a function of its inputs."""

    def __init__(self, call: Call, indices: list[int], stashed: list[int]) -> None:
        self.call = call
        self.indices = indices  # where each operand of the link belongs in the pool
        self.stashed = [indices.index(index) for index in stashed]

    def function(
        self, operands: Tensors, varied: list[int], used: list[int]
    ) -> Callable[..., tuple[Tensor, ...]]:
        """Return the map from the `varied` operands to the `used` ones, which are stashed."""

        def run(values: Tensors) -> list[Tensor]:
            replaced = {**dict(enumerate(operands)), **dict(zip(varied, values, strict=True))}
            return self._run({self.indices[k]: x.clone() for k, x in replaced.items()}, used)

        def checked(*values: Tensor) -> tuple[Tensor, ...]:
            results = run(values)
            flat = [k for k, result in enumerate(results) if not result.requires_grad]
            for k, result in enumerate(results):
                if k not in flat and _differs(result, operands[used[k]]):
                    raise self._error(used[k], "it came out different: is it random?")
            if flat:
                # Noise and masks have no history, but nor has what NumPy or a kernel computed.
                # Only the latter changes in both of two small steps.
                with torch.no_grad():
                    near, far = (run([_nudge(x, steps) for x in values]) for steps in (1, 2))
                for k in flat:
                    if plain((results[k] != near[k]) & (near[k] != far[k])).any():
                        raise self._error(used[k], "autograd cannot see how it is computed.")
            return tuple(results)

        return checked

    def _run(self, pool: dict[int, Tensor], used: list[int]) -> list[Tensor]:
        call = self.call
        try:
            named = _run_again(call, pool)
        except RuntimeError as error:
            raise self._error(used[0], f"that failed with: {error}") from error
        snapshot = Snapshot([], [], [], {})
        found = {
            path: snapshot.pool[index]
            for name in call.kept
            if name in named
            for path, index in paths(snapshot.take(named[name]), name)
        }
        labels = {i: path for name, kept in call.kept.items() for path, i in paths(kept, name)}
        for position in used:
            if labels[self.indices[position]] not in found:
                raise self._error(position, "this time it was not stashed.")
        return [found[labels[self.indices[position]]] for position in used]

    def _error(self, position: int, what_happened: str) -> RetapeError:
        return RetapeError(
            f"A higher derivative of {self.call.forward.name} needs the history of the stashed "
            f"`{self.call.path(self.indices[position])}`. The forward was run again with autograd "
            f"on, but {what_happened} Compute the value in the rule from the arguments, or return "
            "it as an output, whose derivative the rule gives."
        )


def numbers(skeleton: Skeleton) -> list[Any]:
    """Return the floats and the floating-point NumPy arrays in a value."""
    constants = [part[0] for _, part in walk(skeleton, "") if isinstance(part, tuple)]
    return [
        value
        for value in constants
        if isinstance(value, float | complex)
        or getattr(getattr(value, "dtype", None), "kind", None) in ("f", "c")
    ]


def varying(call: Call, pool: dict[int, Tensor], names: list[str]) -> str | None:
    """Return one of the stashed `names` in which a number changes along with the inputs."""
    inputs = {index: pool[index].detach() for index in needed(call)}
    moved = [i for i, x in inputs.items() if pool[i].requires_grad and is_continuous(x)]
    runs = []
    for steps in (1, 2):
        nudged = {i: _nudge(x, steps) if i in moved else x.clone() for i, x in inputs.items()}
        named = _run_again(call, nudged)
        runs.append({name: numbers(Taker([]).take(named.get(name))) for name in names})
    for name in names:
        for first, near, far in zip(
            numbers(call.kept[name]), *(r[name] for r in runs), strict=False
        ):
            if len({getattr(value, "shape", ()) for value in (first, near, far)}) == 1:
                # As for tensors, a step function changes in at most one of two small steps.
                steady = (first == near) | (near == far) | (first != first)
                if not torch.as_tensor(steady).all():
                    return name
    return None


def _run_again(call: Call, pool: dict[int, Tensor]) -> dict[str, Any]:
    """Return the arguments and the stashed values by name."""
    forward = call.forward
    values = [fill(skeleton, pool, {}) for skeleton in _arguments(call)]
    frame = Frame(call.kept, forward.taken, values)
    with random_state_kept(call.arguments):
        autocast.run_under(call.precision or {}, lambda: frame.run(forward))
    return {**dict(zip(forward.names, values, strict=True)), **frame.stashed}


def _arguments(call: Call) -> list[Any]:
    """Return the skeleton of each argument, its snapshot if there is one."""
    named = zip(call.forward.names, call.arguments, strict=True)
    return [
        skeleton if name == "output" else call.kept.get(name, skeleton) for name, skeleton in named
    ]


def needed(call: Call) -> set[int]:
    """Return the tensors that it takes to run the forward again."""
    return {index for skeleton in _arguments(call) for _, index in paths(skeleton, "")}


def _differs(again: Tensor, first: Tensor) -> bool:
    if again.shape != first.shape:
        return True
    tolerance = torch.finfo(first.dtype).eps ** 0.5  # reductions on a GPU are not repeatable
    size = first.abs()
    return bool(plain((again - first).abs() > tolerance * (size + size.nanmean())).any())


def _nudge(tensor: Tensor, steps: int) -> Tensor:
    """Move each element up a little, unevenly, since many functions ignore a shift or a scale."""
    uneven = 2 + torch.arange(tensor.numel(), device=tensor.device).cos().view(tensor.shape)
    step: float = steps * torch.finfo(tensor.dtype).eps ** 0.5 / 4
    return tensor + (step * uneven * (tensor.abs() + 1)).to(tensor.dtype)
