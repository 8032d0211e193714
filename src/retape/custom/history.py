"""Run a rule for autograd, such that its results have the right history if they need one.

A stashed tensor has no history, so differentiating a rule that uses it would silently leave out a
term. When a rule may itself be differentiated, each such tensor is linked to the inputs again. Only
if a derivative really arrives there does the forward run once more, with autograd on. That run
stands in for the truth only where it can be shown to: see `_Stash`, and audit.py.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from retape._core.errors import RetapeError, RetapeWarning
from retape._torch import custom_function as engine
from retape._torch.modes import never_compile
from retape.custom import audit, autocast, rules
from retape.custom.call import Call
from retape.custom.derivatives import Tensors, as_tangents, deferred, gradients
from retape.custom.gradients import wanted_inputs
from retape.custom.objects import Withheld
from retape.custom.randomness import random_state_kept
from retape.custom.rules import Pool
from retape.custom.skeleton import is_continuous, paths

Run = Callable[[Call, Pool, Tensors], list[Tensor | None]]


@never_compile
def run_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    """Return None, for `ctx.call` itself, and then the gradient of each of its inputs."""
    call: Call = ctx.call
    pool = _saved(call, ctx)
    if not (torch.is_grad_enabled() or engine.forward_mode_active()):
        return None, *rules.pull(call, pool, grads, ctx)
    flags = wanted_inputs(ctx)
    # Under torch.func every backward builds a graph, whether or not anything will use it.
    asked = torch.is_grad_enabled() and not (call.transformed or engine.transforms_active())
    if asked:  # then any result of a differentiable rule has history
        grads = tuple(
            g if g.requires_grad or not is_continuous(g) else g.clone().requires_grad_()
            for g in grads
        )
    for index, reference, stamp in call.unsaved:
        tensor = reference()
        intact = tensor is not None and engine.version(tensor) == stamp
        if intact and tensor.requires_grad >= ctx.needs_input_grad[index + 1]:
            pool[index] = tensor

    def run(call: Call, pool: Pool, grads: Tensors) -> list[Tensor | None]:
        found = rules.pull(call, pool, grads, flags)
        return [g if flag else None for g, flag in zip(found, flags, strict=True)]

    return None, *_differentiably(run, call, pool, grads, asked)


def run_jvp(ctx: Any, given: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Return the tangents of the outputs of `ctx.call`, given those of its inputs."""
    call: Call = ctx.call
    tangents = {index: tangent for index, tangent in enumerate(given) if tangent is not None}
    saved, count = _saved(call, ctx), len(tangents)

    def run(call: Call, pool: Pool, values: Tensors) -> list[Tensor | None]:
        return rules.push(call, pool, dict(zip(tangents, values, strict=True)), ctx.blanks)

    def push(values: Tensors) -> Tensors:
        pool = dict(zip(saved, values[count:], strict=True))
        return [t for t in _differentiably(run, call, pool, values[:count], False) if t is not None]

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
    pool, position = {}, 0
    for index in call.saved:  # faster than `zip`
        pool[index], position = tensors[position], position + 1
    return pool


def _differentiably(run: Run, call: Call, pool: Pool, given: Tensors, asked: bool) -> list[Any]:
    """Run a rule, such that a derivative of its results is right or raises."""
    if call.backward and call.backward.flat:
        return run(call, pool, given)
    successors = {i: pool[later].detach() for i, later in (call.successors or {}).items()}
    pool, sources = {**successors, **pool}, range(len(call.shapes))
    lost = next((index for index in sources if index not in pool), None)
    if call.derived and lost is None:
        known = [pool[index] for index in call.derived]
        linked = deferred(_Stash(call), [pool[index] for index in sources], known)
        pool = {**pool, **dict(zip(call.derived, linked, strict=True))}
    elif lost is not None:
        reasons = {i: _lost(call, f"the stashed `{call.path(i)}`", lost) for i in call.derived}
        pool = {**pool, **{index: Withheld(reason) for index, reason in reasons.items()}}
    with audit.Trace() as trace:
        results = run(call, pool, given)

    flat = [k for k, x in enumerate(results) if x is not None and not audit.is_tracked(x)]
    for index in flat if asked else ():
        if results[index].any():  # type: ignore[union-attr]
            raise RetapeError(
                f"The backward rule of {call.forward.name} ran with create_graph=True, but its "
                f"gradient for `{call.path(index)}` has no history, so a higher derivative would "
                f"miss it. {_FIX}"
            )
    point = [*[x for x in pool.values() if isinstance(x, Tensor)], *given]
    cut = bool(trace.escaped or (flat and not asked and any(map(audit.is_tracked, point))))
    places, unchecked = [place for place, _ in call.loose], []
    if lost is not None:
        for place in [place for place, has_numbers in call.loose if has_numbers]:
            raise RetapeError(_lost(call, place, lost))
        places, unchecked = [], places
    # Another run of the forward would overwrite these, so they cannot be checked either.
    read = [path for path, tensor in call.left if tensor is None or trace.has_read(tensor())]
    unchecked += [f"`{path}`, which the forward set," for path in read]
    if unchecked:
        message = (
            f"A higher derivative of {call.forward.name} takes {unchecked[0]} for a constant, and "
            "is wrong if the rule uses it and it changes with the inputs. Stash it as a tensor."
        )
        warn = functools.partial(warnings.warn, message, RetapeWarning)
        if asked:
            warn()
        else:  # then most likely no derivative will come
            results = audit.audited(results, point, lambda *_: warn())
    if cut or places or trace.has_strangers(point):
        check = functools.partial(_check_rule, run, call, pool, trace.eps, cut, places)
        results = audit.audited(results, point, check)
    return results


def _check_rule(
    run: Run,
    call: Call,
    pool: Pool,
    eps: float,
    cut: bool,
    places: list[str],
    point: Tensors,
    order: int,
) -> None:
    """Raise unless autograd sees how a rule depends on `point`: the pool, then what it is given.

    With `cut`, a value left autograd's sight in the rule. The forward is run again for `places`.
    """
    indices = [index for index, x in pool.items() if isinstance(x, Tensor)]

    def inputs(values: Tensors) -> Tensors:
        return [values[indices.index(index)] for index in range(len(call.shapes))]

    def probe(values: Tensors) -> Tensors:
        twin = _rerun(call, [x.detach() for x in inputs(values)])[0] if places else call.again()
        with random_state_kept(call.arguments):
            found = run(
                twin, pool | dict(zip(indices, values, strict=False)), values[len(indices) :]
            )
        return [_dense(x) for x in found if x is not None]

    coarse = order == 1 and bool(places) and _is_rough(call, inputs(point))
    if audit.unseen_dependence(probe, point, eps, coarse, order) is not None:
        causes = [_DETACHES] * (cut or not places) + [f"{place} {_HOLDS}" for place in places]
        raise RetapeError(
            f"A higher derivative of {call.forward.name} would be wrong: its rule changes with its "
            f"inputs in a way that autograd cannot see, because {', or '.join(causes)}. Keep such "
            f"values as tensors, alone or in lists, tuples, dicts or dataclasses. {_FIX}"
        )
    audit.warn_if_blind(f"A higher derivative of {call.forward.name}", cut, eps, coarse)


_DETACHES = "it detaches a tensor, or computes with one under no_grad or in Python, NumPy or C"
_HOLDS = "holds a Python number or NumPy array, or hides a tensor, that changes with the inputs"
_UNSEEN = "autograd cannot see how it is computed."
_FIX = (
    "Write the rule without detach, no_grad or NumPy, and give an inner autograd.grad "
    "create_graph=True; or make that part a retape.function too."
)


def _lost(call: Call, place: str, lost: int) -> str:
    path = call.path(lost)
    return (
        f"{call.forward.name} may be differentiated twice (create_graph=True), which takes the "
        f"history of {place}, and so another run of the forward. But `{path}` has "
        "been freed or changed, since only what the rule names is saved. Add "
        f"`{path.partition('.')[0]}` to the parameters of the backward rule; it need not use it."
    )


def _dense(tensor: Any) -> Any:
    return tensor if tensor.layout == torch.strided else tensor.to_dense()  # which vmap may refuse


def _is_copy(tensor: Tensor, output: Tensor) -> bool:
    """Return whether `tensor` has the values of `output`, whatever its shape and dtype."""
    if tensor.numel() != output.numel() or not is_continuous(tensor):
        return False
    first, second = (_dense(x).detach().flatten().to(output) for x in (tensor, output))
    return bool(engine.plain(first == second).all())


def _rerun(call: Call, inputs: Tensors) -> tuple[Call, list[Tensor]]:
    """Run the forward on copies of `inputs`, with whatever history they have."""
    twin, copies = call.again(), [x.clone() for x in inputs]
    with random_state_kept(call.arguments):
        pool = autocast.run_under(call.precision or {}, lambda: twin.run(copies, detach=False))
    return twin, pool


def _ruled(twin: Call, pool: Tensors, grads: Tensors, inputs: Tensors) -> list[Tensor | None]:
    """Return what the rule gives, after `_rerun`, for the `inputs` that require a gradient."""
    values = {index: pool[index] for index in twin.saved}
    with torch.no_grad(), random_state_kept(twin.arguments):
        found = rules.pull(twin, values, grads, [x.requires_grad for x in inputs])
    return [None if gradient is None else _dense(gradient) for gradient in found]


def _is_rough(call: Call, inputs: Tensors) -> bool:
    """Return whether the forward is a solver, in Python or NumPy, of low accuracy."""

    def outputs(values: Tensors) -> Tensors:
        twin, pool = _rerun(call, [x.detach() for x in values])
        return [_dense(pool[index]) for index in twin.outputs]

    with audit.Trace() as trace:
        twin, pool = _rerun(call, [x.detach() for x in inputs])
    if not (call.backward and trace.may_have_solved() and any(x.requires_grad for x in inputs)):
        return False
    pool[: len(inputs)] = inputs  # on which the rule may run autograd
    return audit.is_staircase(outputs, lambda g: _ruled(twin, pool, g, inputs), inputs, trace.eps)


class _Stash:
    """The stashed tensors of a call as a function of its inputs, followed by their first values."""

    def __init__(self, call: Call) -> None:
        self.call, self.count = call, len(call.shapes)
        self.doubtful, self.eps = False, 0.0  # as the latest run found

    def __call__(self, operands: Tensors, used: Sequence[int] | None) -> Tensors:
        inputs, known = operands[: self.count], operands[self.count :]
        used = range(len(known)) if used is None else used
        with audit.Trace() as trace:
            twin, pool, results = self._run(inputs, used)
        self.eps = trace.eps
        for k, result in zip(used, results, strict=True):
            if result.requires_grad and audit.differs(result, known[k], self.eps**0.5):
                raise self._error(k, "it came out different: is it random?")
        self._refuse_iterations(twin, pool, dict(zip(used, results, strict=True)), trace)
        flat = not all(x.requires_grad for x in results)
        escaped, unknown = bool(trace.escaped), trace.has_strangers(pool[: self.count])
        self.doubtful = escaped or unknown or trace.decisions > 0 or flat
        if self.doubtful:
            coarse = trace.may_have_solved() and _is_rough(self.call, inputs)
            self._audit(used, inputs, 1, coarse)
            subject = f"A higher derivative of {self.call.forward.name}, through its stash,"
            audit.warn_if_blind(subject, escaped, self.eps, coarse)
        return results

    def audited(self, results: Tensors, operands: Tensors, used: Sequence[int] | None) -> Tensors:
        """One Newton step from a detached root has the right slope, but not the right curvature."""
        if not self.doubtful:
            return results
        check = functools.partial(self._audit, used or range(len(self.call.derived)))
        return audit.audited(results, operands[: self.count], check, 2)

    def _audit(self, used: Sequence[int], point: Tensors, order: int, coarse: bool = False) -> None:
        def stash(inputs: Tensors) -> Tensors:
            return self._run(inputs, used)[2]

        if (position := audit.unseen_dependence(stash, point, self.eps, coarse, order)) is not None:
            raise self._error(used[position if order == 1 else 0], _UNSEEN)

    def _run(self, inputs: Tensors, used: Sequence[int]) -> tuple[Call, list[Tensor], Tensors]:
        try:
            twin, pool = _rerun(self.call, inputs)
        except RuntimeError as error:
            raise self._error(used[0], f"that failed with: {error}") from error
        found = {path: pool[i] for name, kept in twin.kept.items() for path, i in paths(kept, name)}
        labels = {i: p for name, kept in self.call.kept.items() for p, i in paths(kept, name)}
        for k in used:
            if labels[self.call.derived[k]] not in found:
                raise self._error(k, "this time it was not stashed.")
        return twin, pool, [found[labels[self.call.derived[k]]] for k in used]

    def _refuse_iterations(self, twin: Call, pool: Any, stash: Any, trace: audit.Trace) -> None:
        """A stash that was computed along with the output has the forward's derivative built in,
        so that must be the rule's. A solver's iterations often have another."""
        inputs = {i: x for i, x in enumerate(pool[: self.count]) if x.requires_grad}
        outputs = [pool[i] for i in twin.outputs if is_continuous(pool[i])]
        steps, given = trace.ancestors(outputs), trace.ancestors(pool[: self.count])
        sources = {k: trace.ancestors([x]) - given for k, x in stash.items()}
        after = [k for k in stash if any(_is_copy(x, y) for x in sources[k] for y in outputs)]
        beside = [k for k in stash if any(x.requires_grad for x in sources[k] & steps)]
        if not (twin.backward and inputs and (after or beside)):
            return
        grads = [audit.uneven(pool[index]) for index in twin.outputs]
        actual = gradients([pool[i] for i in twin.outputs], [*inputs.values()], grads, False)
        ruled = _ruled(twin, pool, grads, pool[: self.count])
        for index, found in zip(inputs, actual, strict=True):
            expected = torch.zeros_like(found) if ruled[index] is None else ruled[index]
            if not audit.differs(found, expected, self.eps ** (1 / 3)):  # type: ignore[arg-type]
                continue
            what = "the forward's own derivative, as of a solver's iterations, is not the rule's"
            if after:
                what = f"it is computed from the output, and {what}."
                raise self._error(after[0], what if stash[after[0]].requires_grad else _UNSEEN)
            if engine.plain(found).any():
                error = self._error(beside[0], f"the output is computed from it, and {what}.")
                warnings.warn(f"{error} A surrogate gradient is not affected.", RetapeWarning, 2)

    def _error(self, position: int, what_happened: str) -> RetapeError:
        return RetapeError(
            f"A higher derivative of {self.call.forward.name} needs the history of the stashed "
            f"`{self.call.path(self.call.derived[position])}`. The forward was run again with "
            f"autograd on, but {what_happened} Compute the value in the rule, from the arguments "
            "and `output`. For a solver, retape.implicit needs no rule."
        )
