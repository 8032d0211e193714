"""`implicit`: the derivatives of a solver, from the residual that it drives to zero."""

import contextlib
import functools
import math
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from retape._core import pytree
from retape._core.errors import RetapeError, UsageError
from retape._torch import custom_function as engine
from retape._torch.tracing import leave_compiler
from retape.custom import autocast, roots
from retape.custom.audit import differs, is_tracked, uneven
from retape.custom.call import Call
from retape.custom.closures import leaves_behind
from retape.custom.decorator import Function, refuse_non_function
from retape.custom.derivatives import Tensors, linearize
from retape.custom.objects import Withheld
from retape.custom.outside import Reader
from retape.custom.randomness import random_states
from retape.custom.results import is_number, split_aux
from retape.custom.rules import Pool
from retape.custom.signature import Forward, Rule, signature_of, suggestion
from retape.custom.skeleton import (
    Made,
    ModuleSkeleton,
    Skeleton,
    Taker,
    describe,
    fill,
    is_continuous,
    paths,
    walk,
)
from retape.custom.unmapped import outside_transforms
from retape.custom.writes import with_own_buffers

P = ParamSpec("P")
R = TypeVar("R")
_REDRAWS = 32  # two draws of a small mask are often the same
_NONE = Parameter("nothing", Parameter.VAR_KEYWORD)


def implicit(
    residual: Callable[..., Any],
    *,
    has_aux: bool = False,
    tolerance: float | None = None,
    batch_dims: int | None = None,
    linear_solve: str | Callable[[Callable[[Tensor], Tensor], Tensor], Tensor] = "auto",
    linear_tolerance: float | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a solver, whose derivatives then come from the equation that it solves.

    The solver may be any code, NumPy or C included, and is never differentiated. Reverse and
    forward derivatives of any order follow from the residual, by the implicit function theorem.

    Args:
        residual: `residual(solution, ...)` is zero at the solution, and has its shapes. Further
            parameters are filled by name from the solver's arguments; the rest get no gradient.
        has_aux: Whether the solver returns `(solution, aux)`. Aux gets no gradient.
        tolerance: The largest residual that counts as zero, relative to how much it would change if
            each unknown moved by its own size plus one. By default 1e-3, and 1/32 in bfloat16.
            Lower it for unknowns far below one. Infinity accepts any solution.
        batch_dims: How many leading dimensions of the solution index independent problems. By
            default a few products with the Jacobian find out.
        linear_solve: `"direct"` builds and factors each problem's matrix. `"gmres"` needs only
            products, and keeps 33 vectors. `"auto"` is direct up to 32 unknowns a problem; above
            that it iterates while that converges fast, then tries GMRES, and last the direct method
            up to 2,048. Or a function `(product, b)` that returns `x` with `product(x) = b`, each
            real and `(problems, unknowns)`. It may be called again on what is left of `b`.
        linear_tolerance: The relative residual that a linear solve must reach. By default it aims
            for two thirds of the precision's digits, and must reach half. Equations in far smaller
            units than the rest are rescaled if they were left unsolved.

    Example:
        ```python
        @retape.implicit(lambda z, a: z * z - a)
        def sqrt(a, *, steps=20):
            z = torch.ones_like(a)
            for _ in range(steps):
                z = (z + a / z) / 2
            return z
        ```
    """
    if isinstance(residual, torch.nn.Module):
        raise UsageError(
            "The residual is a module, whose parameters would get no gradient. Pass it to the "
            "solver, and write a function: `lambda z, module, x: module(z, x)`."
        )
    if not (callable(linear_solve) or linear_solve in ("auto", "direct", "gmres")):
        raise UsageError(
            f"linear_solve is 'auto', 'direct', 'gmres' or a function; got {linear_solve!r}."
        )
    for name, value in {"tolerance": tolerance, "linear_tolerance": linear_tolerance}.items():
        if value is not None and not (isinstance(value, (int, float)) and value > 0):
            raise UsageError(f"{name} must be a positive number, or None; got {value!r}.")
    if batch_dims is not None and not (type(batch_dims) is int and batch_dims >= 0):
        raise UsageError(f"batch_dims counts leading dimensions, or is None; got {batch_dims!r}.")
    options = {"batch_dims": batch_dims, "method": linear_solve, "tolerance": linear_tolerance}
    return lambda solver: _Problem(residual, solver, has_aux, tolerance, options).function()


class _Problem:
    """A solver and its residual, as the forward and the rules of a `function`."""

    def __init__(
        self, residual: Any, solver: Any, has_aux: bool, tolerance: float | None, options: Any
    ) -> None:
        refuse_non_function(solver, "retape.implicit(residual)")
        self.residual, self.tolerance, self.options = residual, tolerance, {**options, "known": {}}
        self.options["audited"] = set()
        self.solver, self.reader = Forward(solver, has_aux), Reader(residual)
        self.name, known = self.solver.name, self.solver.index
        first, *self.parameters = [*signature_of(residual).parameters.values()] or [_NONE]
        if first.kind > first.POSITIONAL_OR_KEYWORD or first.name in known:
            raise UsageError(
                f"The residual of {self.name} must take the solution first, under a name that is "
                "not one of the solver's arguments, as in `lambda z, a: z * z - a`."
            )
        for p in self.parameters:
            filled = p.name in known or self.solver.keywords or p.default is not p.empty
            if not filled or p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
                raise UsageError(
                    f"The residual of {self.name} takes `{p}`, which is not the name of one of the "
                    f"solver's arguments ({', '.join(known)}).{suggestion(p.name, known)}"
                )

    def function(self) -> Any:
        solver = self.solver

        @functools.wraps(solver.fn)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                leave_compiler("A solver under retape.implicit cannot be compiled.")
            values = solver.bind(*args, **kwargs)
            named = {**(values[-1] if solver.keywords else {}), **dict(zip(solver.names, values))}  # noqa: B905
            result = outside_transforms(lambda values: solver.invoke(solver.fn, *values), values)
            solution, aux = split_aux(self.name, result) if solver.has_aux else (result, None)
            solution = self._checked(solution, named)
            return (solution, aux) if solver.has_aux else solution

        function = Function(forward, solver.has_aux)
        operation = function._operation
        operation.forward.reader = self.reader  # what the solver reaches cannot move the root
        operation.backward, operation.jvp = self._rule(self._pull), self._rule(self._push)
        return function

    def _rule(self, fn: Callable[..., Any]) -> Rule:
        keyword = Parameter.KEYWORD_ONLY
        head = [Parameter("_grad", Parameter.POSITIONAL_ONLY), Parameter("output", keyword)]
        flat: Any = functools.partial(fn)
        flat.__signature__ = Signature([*head, *[p.replace(kind=keyword) for p in self.parameters]])
        rule = Rule(flat, self.solver, "backward")
        rule.flat, rule.reader = True, self.reader
        return rule

    def _pull(self, call: Call, pool: Pool, grads: Tensors, wanted: list[bool]) -> list[Any]:
        system, order = self._system(call.output, call.kept, pool, call.precision, call)
        varied = [k for k, index in enumerate(order) if index < len(wanted) and wanted[index]]
        given = [grads[index - call.outputs.start] for index in order[: system.count]]
        found = roots.pull(system, [pool[i] for i in order], varied, given) if varied else ()
        by_index = {order[k]: gradient for k, gradient in zip(varied, found, strict=True)}
        return [by_index.get(index) for index in range(len(wanted))]

    def _push(self, call: Call, pool: Pool, tangents: Pool) -> dict[int, Tensor]:
        system, order = self._system(call.output, call.kept, pool, call.precision, call)
        given = {k: tangents[index] for k, index in enumerate(order) if index in tangents}
        return dict(zip(order, roots.push(system, [pool[i] for i in order], given), strict=False))

    def _system(
        self, output: Skeleton, kept: Any, pool: Pool, precision: Any, call: Call | None = None
    ) -> tuple[roots.System, list[int]]:
        """Return the residual as a function of flat tensors, and their indices in `pool`."""
        root = [index for _, index in paths(output, "") if is_continuous(pool[index])]
        if not root or any(type(p) is tuple and is_number(p[0]) for _, p in walk(output, "")):
            what = "a Python number or an array" if root else "no floating-point tensor"
            raise UsageError(
                f"{self.name} returned {what}. Return all of the solution as tensors, as with "
                "torch.from_numpy, and a report as aux, with has_aux=True."
            )
        order = root + [index for index in pool if index not in root]
        names = [p.name for p in self.parameters if p.name in kept]

        def residual(point: Tensors) -> Tensors:
            values: Pool = dict(zip(order, point, strict=True))
            values.update({index: values[index].clone() for index in root})  # it may write to them
            for index in call.derived if call else ():
                values[index] = self._withheld(call, index)
            made: Made = {}
            named = {name: fill(kept[name], values, made) for name in names}
            with_own_buffers(made)
            run = functools.partial(self.residual, fill(output, values, made), **named)
            if call and call.stamp:
                objects = {name: named[name] for name in call.objects()}
                who = f"The residual of {self.name} uses"
                run = functools.partial(call.stamp.guard, who, objects, run)
            return self._like(autocast.run_under(precision or {}, run), point[: len(root)])

        dtypes = [pool[index].dtype for index in root]
        if precision and torch.float64 not in dtypes:  # which autocast leaves alone
            dtypes += precision.values()
        coarsest = max(map(torch.finfo, dtypes), key=lambda info: info.eps)
        # A module may keep part of a weight from autograd on purpose, as spectral_norm does.
        modules = [p for n in names for _, p in walk(kept[n], "") if type(p) is ModuleSkeleton]
        weights = {i for part in modules for i in part.children.values() if type(i) is int}
        watched = [k for k, index in enumerate(order) if index not in weights]
        return roots.System(
            self.name, residual, len(root), coarsest, watched, **self.options
        ), order

    def _withheld(self, call: Any, index: int) -> Withheld:
        return Withheld(
            f"The residual of {self.name} uses `{call.path(index)}`, which the solver has set, so "
            "its derivative is unknown. Compute it in the residual, or before the call."
        )

    def _like(self, result: Any, root: Tensors) -> Tensors:
        found = pytree.tensors(result)
        if [x.shape for x in found] != [z.shape for z in root]:
            shapes = [tuple(x.shape) for x in found] if found else describe(result)
            raise UsageError(
                f"The residual of {self.name} returned {shapes} for a solution of shapes "
                f"{[tuple(z.shape) for z in root]}. There must be one equation for each unknown: "
                "return a tensor of the same shape for each, in the same order."
            )
        return [x.to(z.dtype) for x, z in zip(found, root, strict=True)]

    def _checked(self, solution: Any, named: dict[str, Any]) -> Any:
        """Return `solution`, or raise if the residual there is not small next to its own scale."""
        for p in self.parameters:
            if p.name not in named and p.default is p.empty:
                raise UsageError(f"The residual of {self.name} takes `{p.name}`: pass it.")
        taker = Taker([])
        # A copy, since a solver may reuse its memory, and NumPy's or C's writes are not counted.
        output = taker.take(pytree.map_tensors(lambda x: x.detach().clone(), solution))
        kept = {p.name: taker.take(named[p.name]) for p in self.parameters if p.name in named}
        pool = dict(enumerate(taker.pool))
        system, order = self._system(output, kept, pool, autocast.current())
        point, count = [pool[index] for index in order], system.count
        states = random_states(kept.values())
        residuals = _evaluate(system, point)
        # The scale is how much the residual would change if the solution were wholly wrong.
        step = max(system.precision.eps**0.5, 1e-3)
        moved = [z + step * uneven(z) * (z.abs() + 1) for z in point[:count]]
        limit = self.tolerance or max(1e-3, 4 * system.precision.eps)
        with torch.no_grad():
            others = _evaluate(system, moved := [*moved, *point[count:]])
            _refuse_random(system, moved, others, random_states(kept.values()) != states)
            for residual, other in zip(residuals, others, strict=True):
                change = ((other - residual).abs() / step).nan_to_num(0, 0, 0)
                size = residual.abs()
                relative = engine.plain((size / (change + change.mean())).where(size != 0, 0))
                if not (relative <= limit).all() and limit < math.inf:
                    raise RetapeError(
                        f"{self.name} did not solve its equation, so its derivatives would be "
                        f"wrong: the residual is up to {engine.plain(size).max():.3g}, which is "
                        f"{relative.max():.3g} of its scale, above the tolerance of {limit:.3g}. "
                        "Run the solver for longer, check that the residual is the equation that "
                        "it solves, or pass a larger `tolerance` to `implicit`."
                    )
        # If a tensor from outside took part, so that the residual has history, pass that on to the
        # solution, where the call finds it.
        outside = [r.sum().real * 0 for r in residuals if is_tracked(r)]
        for index in order[:count] if outside else ():
            pool[index] = pool[index] + sum(outside)
        return fill(output, pool, {})


def _refuse_random(system: roots.System, point: Tensors, first: Tensors, drew: bool) -> None:
    """Raise unless the residual at `point` is `first` again. At the root, noise may not show.

    With `drew`, a generator has advanced. That may have been another thread, so values decide.
    """
    if drew:  # noise that multiplies a zero would not show either
        dense = [is_continuous(x) and x.layout == torch.strided for x in point]
        point = [x.where(x != 0, 1e-3) if ok else x for x, ok in zip(point, dense, strict=True)]
        first = _evaluate(system, point)
    tolerance = system.precision.eps**0.25  # above the noise of a kernel that sums in any order
    for _ in range(_REDRAWS if drew else 1):
        if any(map(differs, _evaluate(system, point), first, [tolerance] * len(first))):
            raise RetapeError(
                f"The residual of {system.name} is random, so its derivative would be that of "
                "another equation than the one solved. Draw a dropout mask or noise once, before "
                "the call, and pass it as an argument."
            )


def _evaluate(system: roots.System, point: Tensors) -> Tensors:
    """Return the residual, with a history only if a tensor from outside gives it one."""
    with contextlib.suppress(RuntimeError):
        return system.residual(point)
    # Either it fails again, or it runs autograd on the solution.
    results = linearize(system.residual, point, range(system.count))[0]
    if engine.transforms_active() or len(leaves_behind(list(results), set())) > system.count:
        return results
    return [result.detach() for result in results]
