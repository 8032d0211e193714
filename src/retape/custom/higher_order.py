"""Run a rule for autograd, such that its results have the right history if they need one.

A stashed tensor has no history, so differentiating a rule that uses it would silently leave out a
term. When a rule may itself be differentiated, each such tensor is linked to the inputs again. Only
if a derivative really arrives there does the forward run once more, with autograd on. Whatever
autograd cannot see, in that run or in the rule, makes such a derivative an error.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from retape._core.errors import RetapeError
from retape._torch import custom_function as engine
from retape._torch.modes import never_compile
from retape.custom import ambient, forward, rules
from retape.custom.call import Call
from retape.custom.derivatives import Tensors, as_tangents, deferred, differs, gradients, uneven
from retape.custom.gradients import wanted_inputs
from retape.custom.rules import Pool
from retape.custom.skeleton import paths
from retape.custom.snapshot import Unavailable
from retape.custom.trace import Trace

RunRule = Callable[[Call, Pool, Tensors], list[Tensor | None]]
_HIDES = "detaches a tensor, or computes with one under no_grad or in Python, NumPy or a kernel"


@never_compile
def run_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    """Return None, for `ctx.call` itself, and then the gradient of each of its inputs."""
    call: Call = ctx.call
    pool = _saved(call, ctx)
    if torch.is_grad_enabled() or engine.forward_mode_active():
        found = _differentiable_backward(call, pool, grads, ctx)
    else:
        found = rules.call_backward(call, pool, grads, ctx)
    if call.watch is not None and not engine.keeps_graph():
        call.watch.release()
    return None, *found


def _differentiable_backward(call: Call, pool: Pool, grads: Tensors, ctx: Any) -> list[Any]:
    wanted = wanted_inputs(ctx)

    def run(call: Call, pool: Pool, grads: Tensors) -> list[Tensor | None]:
        found = rules.call_backward(call, pool, grads, wanted)
        return [g if is_wanted else None for g, is_wanted in zip(found, wanted, strict=True)]

    return _differentiably(run, call, pool, grads)


def run_jvp(ctx: Any, given: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Return the tangents of the outputs of `ctx.call`, given those of its inputs."""
    call: Call = ctx.call
    saved = _saved(call, ctx)
    tangents = {index: tangent for index, tangent in enumerate(given) if tangent is not None}
    count = len(tangents)

    def run(call: Call, pool: Pool, values: Tensors) -> list[Tensor | None]:
        return rules.call_jvp(call, pool, dict(zip(tangents, values, strict=True)), ctx.metas)

    def push_forward(values: Tensors) -> Tensors:
        pool = dict(zip(saved, values[count:], strict=True))
        return [t for t in _differentiably(run, call, pool, values[:count]) if t is not None]

    found = iter(as_tangents(push_forward, [*tangents.values(), *saved.values()]))
    return tuple(next(found) if ctx.metas[index].is_continuous else None for index in call.outputs)


def _saved(call: Call, ctx: Any) -> Pool:
    """Return the saved tensors, or say by name what was changed since it was saved."""
    try:
        tensors = ctx.saved_tensors
    except RuntimeError as error:
        if isinstance(error, RetapeError) or "modified by an inplace" not in str(error):
            raise
        names = ", ".join(dict.fromkeys(f"`{call.path(index)}`" for index in call.saved))
        raise RetapeError(
            f"A rule of {call.forward.name} needs {names}, and one was changed in place after the "
            f"forward, so the gradient would be wrong. Change a clone, or wait until after "
            f"backward. ({error})"
        ) from error
    return dict(zip(call.saved, tensors))  # noqa: B905 (a keyword triples the time)


def _differentiably(run: RunRule, call: Call, pool: Pool, given: Tensors) -> list[Any]:
    """Run a rule, such that a derivative of its results is right or raises.

    `create_graph=True` alone is no mistake. So a doubtful result gets a zero added to it, whose
    derivative makes the checks.
    """
    if call.backward and call.backward.is_raw:
        return run(call, pool, given)
    pool = _with_history(call, pool)
    with Trace() as trace:
        results = run(call, pool, given)
    found = [x for x in results if x is not None]
    indices = [index for index, x in pool.items() if isinstance(x, Tensor)]
    unavailable = {index: x for index, x in pool.items() if index not in indices}
    operands = [*[pool[index] for index in indices], *given]
    hidden = trace.hidden(found, operands)
    has_unexplained = bool(trace.unexplained(found, operands))
    if not (hidden or has_unexplained or call.loose_number or call.loose_tensor):
        return results

    def checked_zero(values: Tensors, _: Any) -> Tensors:
        saved = unavailable | dict(zip(indices, values, strict=False))

        def rerun() -> Tensors:
            with ambient.random_state_kept(call.arguments.values()):
                again = run(call.for_rerun(), saved, values[len(indices) : -1])
            return [x for x in again if x is not None]

        if call.loose_tensor:
            raise _refusal(call, f"{call.loose_tensor} is or may hold a tensor with no history")
        if call.loose_number:  # a constant, unless a tracked value went to Python or NumPy
            inputs = [saved[index] for index in range(len(call.shapes))]
            with Trace() as of_forward:
                _rerun_forward(call, inputs, call.loose_number)
            if of_forward.hides([], inputs):
                raise _refusal(call, f"{call.loose_number} holds a Python number or NumPy array")
        is_lost = any(values[k].requires_grad for k in hidden)
        if is_lost or (has_unexplained and trace.uses_kernel(rerun, values)):
            raise _refusal(call, f"its rule {_HIDES}")
        return [torch.zeros(())]

    (zero,) = deferred(checked_zero, operands, [torch.zeros(())])
    return [x + zero if x is not None and x.layout == torch.strided else x for x in results]


def _with_history(call: Call, pool: Pool) -> Pool:
    """Return the pool, with a history for each tensor that the forward made."""
    successors = {i: pool[later].detach() for i, later in (call.successors or {}).items()}
    pool = successors | pool
    inputs = range(len(call.shapes))
    lost = [index for index in inputs if index not in pool]
    if lost and (call.loose_number or call.loose_tensor):
        raise RetapeError(_lost_input(call, call.loose_number or call.loose_tensor, lost[0]))
    if lost:
        for index in call.derived:
            pool[index] = Unavailable(
                _lost_input(call, f"the stashed `{call.path(index)}`", lost[0])
            )
    elif call.derived:
        recompute = functools.partial(_recompute_stash, call)
        linked = deferred(recompute, [pool[i] for i in inputs], [pool[i] for i in call.derived])
        pool.update(zip(call.derived, linked, strict=True))
    return pool


def _refusal(call: Call, cause: str) -> RetapeError:
    return RetapeError(
        f"A higher derivative of {call.forward.name} could miss a term that autograd cannot see, "
        f"because {cause}. Compute what the rule needs in PyTorch operations, from the arguments "
        "and `output`, and give an inner autograd.grad create_graph=True. Other code can be a "
        "retape.function of its own, and a solver needs no rule with retape.implicit."
    )


def _lost_input(call: Call, subject: str, lost: int) -> str:
    path = call.path(lost)
    return (
        f"{call.forward.name} may be differentiated twice (create_graph=True), which takes the "
        f"history of {subject.rstrip(',')}, and so another run of the forward. But `{path}` is "
        "gone, since only what the rule names is saved. Add "
        f"`{path.partition('.')[0]}` to the parameters of the backward rule; it need not use it."
    )


def _rerun_forward(call: Call, inputs: Tensors, subject: str) -> tuple[Call, list[Tensor]]:
    """Run the forward on copies of `inputs`, with whatever history they have."""
    rerun = call.for_rerun()
    run = functools.partial(forward.run, rerun, [x.clone() for x in inputs], detach=False)
    try:
        with ambient.random_state_kept(call.arguments.values()):
            return rerun, ambient.with_autocast(call.autocast, run)
    except RuntimeError as error:
        cause = f"{subject} needs a history, and with autograd on the forward fails: {error}"
        raise _refusal(call, cause.rstrip(".")) from error


def _recompute_stash(call: Call, operands: Tensors, used: Sequence[int] | None) -> Tensors:
    """Return the stashed tensors at `used`, given the inputs and then their first values."""
    inputs, known = operands[: len(call.shapes)], operands[len(call.shapes) :]
    used = range(len(known)) if used is None else used
    subjects = {k: f"the stashed `{call.path(call.derived[k])}`" for k in used}
    with Trace() as trace:
        rerun, pool = _rerun_forward(call, inputs, subjects[used[0]])
    # The second run may number its tensors differently, so they are matched by path.
    first = {i: path for name, kept in call.kept.items() for path, i in paths(kept, name)}
    second = {path: i for name, kept in rerun.kept.items() for path, i in paths(kept, name)}

    def checked(index: int | None, expected: Tensor, subject: str) -> Tensor:
        tolerance = trace.eps**0.5
        if index is None or (
            pool[index].requires_grad and differs(pool[index], expected, tolerance)
        ):
            raise _refusal(call, f"{subject} came out different on a second run of the forward")
        result = pool[index]
        uses_kernel = trace.unexplained([result], inputs) and trace.uses_kernel(
            lambda: [_rerun_forward(call, inputs, subject)[1][index]], inputs
        )
        if uses_kernel or trace.hides([result], inputs):
            raise _refusal(call, f"on the way to {subject}, the forward {_HIDES}")
        if not _agrees_with_rule(rerun, pool, trace, result):
            cause = "is computed along with the output, whose own derivative is not the rule's"
            raise _refusal(call, f"{subject} {cause}")
        return result

    return [checked(second.get(first[call.derived[k]]), known[k], subjects[k]) for k in used]


def _agrees_with_rule(call: Call, pool: list[Tensor], trace: Trace, stashed: Tensor) -> bool:
    """Return whether the rule bears out the derivative that the forward gives a stashed tensor.

    A tensor that shares work with the output has the forward's derivative built in. If that is not
    the rule's, as in a solver's iterations, then neither can be taken for the truth.
    """
    inputs = pool[: len(call.shapes)]
    outputs = [pool[index] for index in call.outputs]
    varied = [k for k, x in enumerate(inputs) if x.requires_grad]
    ancestors = functools.partial(trace.ancestors, through_steps=True)
    given, sources = ancestors(inputs), ancestors([stashed])
    shared = (sources & ancestors(outputs)) - given
    branches_on_inputs = not given.isdisjoint(ancestors(trace.conditions))
    shares_work = branches_on_inputs or not given.isdisjoint(ancestors(shared))
    if not (shares_work and call.backward and varied):
        return True
    grads = [uneven(output) for output in outputs]
    by_autograd = gradients(outputs, [inputs[k] for k in varied], grads, False)
    is_smooth = not branches_on_inputs and not any(map(trace.is_step, sources - given))
    if is_smooth and not any(engine.plain(x).any() for x in by_autograd):
        return True  # a surrogate gradient: the output is a step, which came after the stash
    with torch.no_grad(), ambient.random_state_kept(call.arguments.values()):
        saved = {index: pool[index] for index in call.saved}
        by_rule = rules.call_backward(call, saved, grads, [x.requires_grad for x in inputs])
    for k, found in zip(varied, by_autograd, strict=True):
        expected = by_rule[k]
        expected = torch.zeros_like(found) if expected is None else expected.to_dense()
        if differs(found, expected, trace.eps ** (1 / 3)):
            return False
    return True
