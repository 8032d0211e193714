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
from retape.custom.snapshot import Withheld
from retape.custom.trace import Trace

Run = Callable[[Call, Pool, Tensors], list[Tensor | None]]


@never_compile
def run_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    """Return None, for `ctx.call` itself, and then the gradient of each of its inputs."""
    call: Call = ctx.call
    pool = _saved(call, ctx)
    if torch.is_grad_enabled() or engine.forward_mode_active():
        found = _pull_differentiably(call, pool, grads, ctx)
    else:
        found = rules.pull(call, pool, grads, ctx)
    if call.watch is not None and not engine.keeps_graph():
        call.watch.release()
    return None, *found


def _pull_differentiably(call: Call, pool: Pool, grads: Tensors, ctx: Any) -> list[Tensor | None]:
    flags = wanted_inputs(ctx)
    for index, reference, stamp in call.unsaved:
        tensor = reference()
        intact = tensor is not None and engine.version(tensor) == stamp
        if intact and tensor.requires_grad >= ctx.needs_input_grad[index + 1]:
            pool[index] = tensor

    def run(call: Call, pool: Pool, grads: Tensors) -> list[Tensor | None]:
        found = rules.pull(call, pool, grads, flags)
        return [g if flag else None for g, flag in zip(found, flags, strict=True)]

    return _differentiably(run, call, pool, grads)


def run_jvp(ctx: Any, given: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Return the tangents of the outputs of `ctx.call`, given those of its inputs."""
    call: Call = ctx.call
    tangents = {index: tangent for index, tangent in enumerate(given) if tangent is not None}
    saved, count = _saved(call, ctx), len(tangents)

    def run(call: Call, pool: Pool, values: Tensors) -> list[Tensor | None]:
        return rules.push(call, pool, dict(zip(tangents, values, strict=True)), ctx.blanks)

    def push(values: Tensors) -> Tensors:
        pool = dict(zip(saved, values[count:], strict=True))
        return [t for t in _differentiably(run, call, pool, values[:count]) if t is not None]

    found = iter(as_tangents(push, [*tangents.values(), *saved.values()]))
    return tuple(next(found) if ctx.blanks[index].continuous else None for index in call.outputs)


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


def _differentiably(run: Run, call: Call, pool: Pool, given: Tensors) -> list[Any]:
    """Run a rule, such that a derivative of its results is right or raises."""
    if call.backward and call.backward.flat:
        return run(call, pool, given)
    pool = _linked(call, pool)
    with Trace() as trace:
        results = run(call, pool, given)
    found = [x for x in results if x is not None]
    point = [*[x for x in pool.values() if isinstance(x, Tensor)], *given]
    hidden, strangers = trace.hidden(found, point), trace.strangers(found, point)
    if not (hidden or strangers or call.numbers or call.hidden):
        return results
    indices = [index for index, x in pool.items() if isinstance(x, Tensor)]
    withheld = {index: x for index, x in pool.items() if index not in indices}

    def check(values: Tensors, _: Any) -> Tensors:
        """Return zero, as a function of `point` that runs only when it is differentiated."""
        moved = withheld | dict(zip(indices, values, strict=False))
        if call.hidden:
            raise _refusal(call, f"{call.hidden} is or may hold a tensor with no history")
        if call.numbers:
            _check_numbers(call, [moved[index] for index in range(len(call.shapes))])
        is_lost = any(values[k].requires_grad for k in hidden)
        if strangers and not is_lost:
            with Trace() as second, ambient.random_state_kept(call.arguments):
                again = run(call.again(), moved, values[len(indices) : -1])
            new = second.strangers([x for x in again if x is not None], values) - trace.untracked
            is_lost = bool(new)
        if is_lost:
            raise _refusal(call, f"its rule {_HIDES}")
        return [torch.zeros(())]

    (zero,) = deferred(check, point, [torch.zeros(())])
    return [x + zero if x is not None and x.layout == torch.strided else x for x in results]


def _linked(call: Call, pool: Pool) -> Pool:
    """Return the pool, with a history for each tensor that the forward made."""
    successors = {i: pool[later].detach() for i, later in (call.successors or {}).items()}
    pool, sources = successors | pool, range(len(call.shapes))
    lost = [index for index in sources if index not in pool]
    if lost and (call.numbers or call.hidden):
        raise RetapeError(_lost(call, call.numbers or call.hidden, lost[0]))
    if lost:
        reasons = {i: _lost(call, f"the stashed `{call.path(i)}`", lost[0]) for i in call.derived}
        return pool | {index: Withheld(reason) for index, reason in reasons.items()}
    if not call.derived:
        return pool
    known = [pool[index] for index in call.derived]
    linked = deferred(functools.partial(_stash, call), [pool[index] for index in sources], known)
    return pool | dict(zip(call.derived, linked, strict=True))


_HIDES = "detaches a tensor, or computes with one under no_grad or in Python, NumPy or a kernel"


def _refusal(call: Call, cause: str) -> RetapeError:
    return RetapeError(
        f"A higher derivative of {call.forward.name} could miss a term that autograd cannot see, "
        f"because {cause}. Compute what the rule needs in PyTorch operations, from the arguments "
        "and `output`, and give an inner autograd.grad create_graph=True. Other code can be a "
        "retape.function of its own, and a solver needs no rule with retape.implicit."
    )


def _lost(call: Call, place: str, lost: int) -> str:
    path = call.path(lost)
    return (
        f"{call.forward.name} may be differentiated twice (create_graph=True), which takes the "
        f"history of {place.rstrip(',')}, and so another run of the forward. But `{path}` has "
        "been freed or changed, since only what the rule names is saved. Add "
        f"`{path.partition('.')[0]}` to the parameters of the backward rule; it need not use it."
    )


def _rerun(call: Call, inputs: Tensors, subject: str) -> tuple[Call, list[Tensor], Trace]:
    """Run the forward on copies of `inputs`, with whatever history they have."""
    twin = call.again()
    with ambient.random_state_kept(call.arguments), Trace() as trace:
        run = functools.partial(forward.run, twin, [x.clone() for x in inputs], detach=False)
        try:
            return twin, ambient.with_autocast(call.precision or {}, run), trace
        except RuntimeError as error:
            cause = f"{subject} needs a history, and with autograd on the forward fails: {error}"
            raise _refusal(call, cause.rstrip(".")) from error


def _check_numbers(call: Call, inputs: Tensors) -> None:
    """A number is a constant, unless a tracked value went to Python or NumPy."""
    if _rerun(call, inputs, call.numbers)[2].hides([], inputs):
        raise _refusal(call, f"{call.numbers} holds a Python number or NumPy array")


def _stash(call: Call, operands: Tensors, used: Sequence[int] | None) -> Tensors:
    """Return the stashed tensors at `used`, given the inputs and then their first values."""
    inputs, known = operands[: len(call.shapes)], operands[len(call.shapes) :]
    used = range(len(known)) if used is None else used
    labels = {i: path for name, kept in call.kept.items() for path, i in paths(kept, name)}
    subjects = {k: f"the stashed `{call.path(call.derived[k])}`" for k in used}
    twin, pool, trace = _rerun(call, inputs, subjects[used[0]])
    places = {path: i for name, kept in twin.kept.items() for path, i in paths(kept, name)}
    results = []
    for k, subject in subjects.items():
        label = labels[call.derived[k]]
        result = pool[places[label]] if label in places else None
        if result is None or (result.requires_grad and differs(result, known[k], trace.eps**0.5)):
            raise _refusal(call, f"{subject} came out different on a second run of the forward")
        strangers = trace.strangers([result], inputs)
        if strangers:
            _, again, second = _rerun(call, inputs, subject)
            strangers = second.strangers([again[places[label]]], inputs) - trace.untracked
        if strangers or trace.hides([result], inputs):
            raise _refusal(call, f"on the way to {subject}, the forward {_HIDES}")
        if not _moves_as_ruled(twin, pool, trace, result):
            cause = "is computed along with the output, whose own derivative is not the rule's"
            raise _refusal(call, f"{subject} {cause}")
        results.append(result)
    return results


def _moves_as_ruled(twin: Call, pool: list[Tensor], trace: Trace, stashed: Tensor) -> bool:
    """Return whether the rule bears out the derivative that the forward gives a stashed tensor.

    A tensor that shares work with the output has the forward's derivative built in. If that is not
    the rule's, as in a solver's iterations, then neither can be taken for the truth.
    """
    inputs, outputs = pool[: len(twin.shapes)], [pool[index] for index in twin.outputs]
    varied = [k for k, x in enumerate(inputs) if x.requires_grad]
    given, sources = trace.ancestors(inputs, True), trace.ancestors([stashed], True)
    shared = (sources & trace.ancestors(outputs, True)) - given
    branched = not given.isdisjoint(trace.ancestors(trace.conditions, True))
    is_apart = not branched and given.isdisjoint(trace.ancestors(shared, True))
    if is_apart or not (twin.backward and varied):
        return True
    grads = [uneven(output) for output in outputs]
    own = gradients(outputs, [inputs[k] for k in varied], grads, False)
    is_smooth = not branched and not any(map(trace.is_step, sources - given))
    if is_smooth and not any(engine.plain(x).any() for x in own):
        return True  # a surrogate gradient: the output is a step, which came after the stash
    with torch.no_grad(), ambient.random_state_kept(twin.arguments):
        saved = {index: pool[index] for index in twin.saved}
        ruled = rules.pull(twin, saved, grads, [x.requires_grad for x in inputs])
    for k, found in zip(varied, own, strict=True):
        expected = ruled[k]
        expected = torch.zeros_like(found) if expected is None else expected.to_dense()
        if differs(found, expected, trace.eps ** (1 / 3)):
            return False
    return True
