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
from retape.custom.call import Call, is_continuous
from retape.custom.replay import Replay, Tensors, needed, numbers, varying
from retape.custom.withheld import Withheld


def restore(call: Call, pool: dict[int, Any], ctx: Any) -> None:
    """Replace the stashed tensors in `pool` with equal ones that can be differentiated."""
    derived = [index for index in call.derived if is_continuous(pool[index])]
    if not derived:
        return
    known, lost = _gather(call, pool, ctx)
    if lost is not None:
        pool.update({index: Withheld(_lost(call, call.path(index), lost)) for index in derived})
        return
    for index in derived:
        known[index] = known[index].detach()
    linked = _Link.apply(Replay(call, list(known), derived), *known.values())  # type: ignore[no-untyped-call]
    pool.update(zip(derived, linked, strict=True))


def refuse_varying_numbers(call: Call, pool: dict[int, Any], ctx: Any) -> None:
    """Raise if a stashed float or NumPy array, which can have no history, depends on the inputs."""
    names = [name for name in call.stashed if numbers(call.kept[name])]
    if not names:
        return
    known, lost = _gather(call, pool, ctx)
    if lost is not None:
        raise RetapeError(_lost(call, names[0], lost))
    if name := varying(call, known, names):
        raise RetapeError(
            f"{call.forward.name} may be differentiated twice (create_graph=True), but the stashed "
            f"`{name}` holds a Python number or NumPy array that changes with the inputs, and a "
            "higher derivative would take it for a constant. Stash it as a tensor, or compute it "
            "in the rule from the arguments."
        )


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


def _gather(call: Call, pool: dict[int, Any], ctx: Any) -> tuple[dict[int, Tensor], int | None]:
    """Return what is left of the inputs and extras, and one that the forward would lack."""
    known = {index: tensor for index, tensor in pool.items() if index < call.first_output}
    for index, reference, stamp in call.unsaved:
        tensor = reference()
        intact = tensor is not None and version(tensor) == stamp
        if (
            tensor is not None
            and intact
            and tensor.requires_grad >= ctx.needs_input_grad[index + 1]
        ):
            known[index] = tensor
    return known, min(needed(call) - known.keys(), default=None)


def _lost(call: Call, stashed: str, lost: int) -> str:
    path = call.path(lost)
    return (
        f"{call.forward.name} may be differentiated twice (create_graph=True), which takes the "
        f"history of the stashed `{stashed}`, and so another run of the forward. But `{path}` has "
        "been freed or changed, since only what the rule names is saved. Add "
        f"`{path.partition('.')[0]}` to the parameters of the backward rule; it need not use it."
    )


class _Link(torch.autograd.Function):
    """Returns the stashed operands, as functions of the input operands."""

    generate_vmap_rule = True

    @staticmethod
    def forward(replay: Replay, *operands: Tensor) -> tuple[Tensor, ...]:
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
        varied = [k for k, flag in enumerate(ctx.needs_input_grad[1:]) if flag]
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
