"""Higher derivatives through stashed values.

A stashed tensor has no history, so differentiating a rule that uses it would silently leave out a
term. When a rule may itself be differentiated, `restore` links each such tensor to the inputs
again. Only if a derivative really arrives there does the forward run once more, with autograd on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from retape._core.errors import RetapeError
from retape._torch.custom_function import plain, transforms_active, version
from retape.custom import autocast
from retape.custom.call import Call, is_continuous
from retape.custom.frame import Frame
from retape.custom.randomness import random_state_kept
from retape.custom.skeleton import fill, paths
from retape.custom.snapshot import Snapshot
from retape.custom.withheld import Withheld

Tensors = Sequence[Tensor]


def restore(call: Call, pool: dict[int, Any]) -> None:
    """Replace the stashed tensors in `pool` with equal ones that can be differentiated."""
    known = {index: tensor for index, tensor in pool.items() if index < call.first_output}
    for index, reference, stamp in call.unsaved:
        tensor = reference()
        if tensor is not None and version(tensor) == stamp:
            known[index] = tensor
        elif index in _needed(call):
            _withhold(call, pool, index)
            return
    for index in call.derived:
        known[index] = known[index].detach()
    linked = _Link.apply(_Replay(call, list(known)), *known.values())  # type: ignore[no-untyped-call]
    pool.update(zip(call.derived, linked, strict=True))


def tracked(grads: Tensors) -> list[Tensor]:
    """Return `grads`, requiring grad. Any result of a differentiable rule then does, too."""
    return [
        g if g.requires_grad or not is_continuous(g) else g.clone().requires_grad_() for g in grads
    ]


def refuse_untracked(call: Call, gradients: Sequence[Tensor | None]) -> None:
    """Raise if a rule that got `tracked` gradients computed one out of autograd's sight."""
    for index, gradient in enumerate(gradients):
        if gradient is not None and not gradient.requires_grad and plain(gradient).any():
            raise RetapeError(
                f"The backward rule of {call.forward.name} ran with create_graph=True, but its "
                f"gradient for `{call.path(index)}` has no history, so a higher derivative would "
                "miss it. Write the rule without detach, no_grad or NumPy, and give an inner "
                "autograd.grad create_graph=True; or make that part a retape.function too."
            )


def _arguments(call: Call) -> list[Any]:
    """Return the skeleton of each argument, its snapshot if there is one."""
    named = zip(call.forward.names, call.arguments, strict=True)
    return [
        skeleton if name == "output" else call.kept.get(name, skeleton) for name, skeleton in named
    ]


def _needed(call: Call) -> set[int]:
    return {index for skeleton in _arguments(call) for _, index in paths(skeleton, "")}


def _withhold(call: Call, pool: dict[int, Any], lost: int) -> None:
    path = call.path(lost)
    for index in call.derived:
        pool[index] = Withheld(
            f"A higher derivative of {call.forward.name} needs the history of the stashed "
            f"`{call.path(index)}`. That takes another run of the forward, but `{path}` has been "
            f"freed or changed. Add `{path.partition('.')[0]}` to the parameters of the backward "
            "rule, so that it is saved."
        )


class _Replay:
    """The stashed tensors of a call as a function of its inputs."""

    def __init__(self, call: Call, indices: list[int]) -> None:
        self.call = call
        self.indices = indices  # where each operand of the link belongs in the pool
        self.stashed = [indices.index(index) for index in call.derived]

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
        call, forward = self.call, self.call.forward
        values = [fill(skeleton, pool, {}) for skeleton in _arguments(call)]
        frame = Frame(call.kept, forward.taken, values)
        try:
            with random_state_kept(call.arguments):
                autocast.run_under(call.precision or {}, lambda: frame.run(forward))
        except RuntimeError as error:
            raise self._error(used[0], f"that failed with: {error}") from error
        named = {**dict(zip(forward.names, values, strict=True)), **frame.stashed}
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


class _Link(torch.autograd.Function):
    """Returns the stashed operands, as functions of the input operands."""

    generate_vmap_rule = True

    @staticmethod
    def forward(replay: _Replay, *operands: Tensor) -> tuple[Tensor, ...]:
        return tuple(operands[position].detach() for position in replay.stashed)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.replay = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        operands, replay = ctx.saved_tensors, ctx.replay
        varied = [k for k, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        given = {k: g for k, g in zip(replay.stashed, grads, strict=True) if g is not None}
        found = {}
        if given:
            fn = replay.function(operands, varied, list(given))
            pulled = _vjp(fn, [operands[k] for k in varied], list(given.values()))
            found = dict(zip(varied, pulled, strict=True))
        return None, *[found.get(k) for k in range(len(operands))]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        operands, replay = ctx.saved_tensors, ctx.replay
        given = {k: tangent for k, tangent in enumerate(tangents) if tangent is not None}
        fn = replay.function(operands, list(given), replay.stashed)
        # Forward mode cannot nest here. But a vjp is linear, so its own vjp is the jvp.
        return _vjp(
            lambda *cotangents: _vjp(fn, [operands[k] for k in given], cotangents),
            [torch.zeros_like(operands[k]) for k in replay.stashed],
            list(given.values()),
        )


def _vjp(fn: Callable[..., Tensors], primals: Tensors, cotangents: Tensors) -> tuple[Tensor, ...]:
    if transforms_active():
        return tuple(torch.func.vjp(fn, *primals)[1](tuple(cotangents)))
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():  # torch.func would refuse to run under saved-tensor hooks
        variables = [primal.clone().requires_grad_() for primal in primals]
        pairs = [(y, g) for y, g in zip(fn(*variables), cotangents, strict=True) if y.requires_grad]
    if not pairs:
        return tuple(torch.zeros_like(primal) for primal in primals)
    outputs, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(
        outputs, variables, grads, create_graph=create_graph, materialize_grads=True
    )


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
