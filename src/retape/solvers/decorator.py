"""`implicit`: the derivatives of a solver, from the residual that it drives to zero."""

import functools
from collections.abc import Callable
from inspect import Parameter
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from retape._core import pytree
from retape._core.errors import RetapeError, UsageError
from retape._torch import custom_function as engine
from retape._torch.function_calls import unhooked
from retape._torch.module_state import BUFFERS
from retape._torch.tracing import leave_compiler
from retape.custom import ambient, closures
from retape.custom.call import Call
from retape.custom.decorator import Function, refuse_non_function
from retape.custom.derivatives import Tensors, differs, linearize, uneven
from retape.custom.forward import split_aux
from retape.custom.outside import StateFinder
from retape.custom.rules import Pool
from retape.custom.signature import RESERVED, Forward, Rule, signature_of, suggestion
from retape.custom.skeleton import (
    Copies,
    Flattener,
    ModuleSkeleton,
    Opaque,
    Skeleton,
    describe,
    is_continuous,
    is_number,
    paths,
    unflatten,
    walk,
)
from retape.custom.snapshot import Unavailable
from retape.solvers import newton, roots
from retape.solvers.jacobian import Jacobian, Settings, System
from retape.solvers.unmapped import outside_transforms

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

    Under `vmap` the solver runs once for each example, and a number in aux that differs between
    them becomes a list. The residual is also evaluated near the solution, so give any
    `torch.distributions` object in it `validate_args=False`. A module's weight that it detaches is
    a constant, as `spectral_norm` intends.

    Args:
        residual: `residual(solution, ...)` is zero at the solution, and has its shapes. Further
            parameters are filled by name from the solver's arguments; the rest get no gradient.
        has_aux: Whether the solver returns `(solution, aux)`. Aux gets no gradient.
        tolerance: The error that a solution may have, relative to its own norm. Pass it to accept
            an inexact gradient; infinity accepts any solution. By default, a solution within 1e-3
            is refined to working precision by Newton's method, and any other is an error. A root
            at or near zero is refined under a finite tolerance too.
        batch_dims: How many leading dimensions of the solution index independent problems. By
            default a few products with the Jacobian find out.
        linear_solve: `"direct"` builds and factors each problem's matrix. `"gmres"` needs only
            products, and keeps 33 vectors. `"auto"` is direct up to 32 unknowns a problem; above
            that it iterates while that converges fast, then tries GMRES, and last the direct method
            up to 4,096 unknowns, or 2**27 entries a batch. Iteration may refuse a singular system,
            and cannot always tell one from a badly conditioned one. Or a function `(product, b)`
            that returns `x` with `product(x) = b`, each real and `(problems, unknowns)`. It may be
            called again on what is left of `b`.
        linear_tolerance: The relative residual at which a derivative's linear solve may stop, for
            an inexact gradient. By default it goes on until it is as accurate as a direct solve.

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

    def decorate(solver: Any) -> Any:
        refuse_non_function(solver, "retape.implicit(residual)")
        forward = Forward(solver, has_aux)
        settings = Settings(forward.name, tolerance, batch_dims, linear_solve, linear_tolerance)
        return _Problem(residual, forward, settings).function()

    return decorate


class _Problem:
    """A solver and its residual, as the forward and the rules of a `function`."""

    def __init__(self, residual: Any, solver: Forward, settings: Settings) -> None:
        self.residual, self.settings = residual, settings
        self.solver, self.finder = solver, StateFinder(residual)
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
            if p.name in RESERVED:
                raise UsageError(
                    f"The residual of {self.name} takes `{p.name}`, a reserved name. Rename it."
                )

    def function(self) -> Any:
        solver = self.solver

        @functools.wraps(solver.fn)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                leave_compiler("A solver under retape.implicit cannot be compiled.")
            values = solver.bind(*args, **kwargs)
            solution, aux = outside_transforms(self._solve, values)
            if engine.transforms_active():
                solution = self._with_outside_derivatives(solution, values)
            return (solution, aux) if solver.has_aux else solution

        function = Function(forward, solver.has_aux)
        operation = function._operation
        operation.forward.finder = self.finder  # what the solver reaches cannot move the root
        operation.backward, operation.jvp = (
            self._rule(self._pullback),
            self._rule(self._pushforward),
        )
        return function

    def _rule(self, fn: Callable[..., Any]) -> Rule:
        """Return a rule that asks for the solution and for what the residual names."""
        names = ("output", *[p.name for p in self.parameters])
        optional = frozenset(p.name for p in self.parameters if p.default is not p.empty)
        return Rule(fn, f"The residual of {self.name}", names, optional, self.finder, is_raw=True)

    def _pullback(self, call: Call, pool: Pool, grads: Tensors, wanted: list[bool]) -> list[Any]:
        system, order = self._system(call.output, call.kept, pool, call.autocast, call)
        varied = [k for k, index in enumerate(order) if index < len(wanted) and wanted[index]]
        given = [grads[index - call.outputs.start] for index in order[: system.count]]
        found = roots.pullback(system, [pool[i] for i in order], varied, given) if varied else ()
        by_index = {order[k]: gradient for k, gradient in zip(varied, found, strict=True)}
        return [by_index.get(index) for index in range(len(wanted))]

    def _pushforward(self, call: Call, pool: Pool, tangents: Pool) -> dict[int, Tensor]:
        system, order = self._system(call.output, call.kept, pool, call.autocast, call)
        given = {k: tangents[index] for k, index in enumerate(order) if index in tangents}
        return dict(
            zip(order, roots.pushforward(system, [pool[i] for i in order], given), strict=False)
        )

    def _system(
        self, output: Skeleton, kept: Any, pool: Pool, precision: Any, call: Call | None = None
    ) -> tuple[System, list[int]]:
        """Return the residual as a function of flat tensors, and their indices in `pool`."""
        root = [index for _, index in paths(output, "") if is_continuous(pool[index])]
        constants = [
            unflatten(p, pool, {}) for _, p in walk(output, "") if type(p) in (tuple, Opaque)
        ]
        if not root or any(map(is_number, constants)):
            what = "a Python number or an array" if root else "no floating-point tensor"
            raise UsageError(
                f"{self.name} returned {what}. Return all of the solution as tensors, as with "
                "torch.from_numpy, and a report as aux, with has_aux=True."
            )
        order = root + [index for index in pool if index not in root]
        names = [p.name for p in self.parameters if p.name in kept]
        stores = _module_stores([kept[name] for name in names])
        buffers = [index for index, store in stores.items() if store == BUFFERS]

        def evaluate(point: Tensors, copies: Copies) -> Tensors:
            values: Pool = dict(zip(order, point, strict=True))
            # Copies, since it may write to the solution, and a module to its statistics.
            values.update({index: values[index].clone() for index in (*root, *buffers)})
            for index in call.derived if call else ():
                values[index] = self._unavailable(call, index)
            named = {name: unflatten(kept[name], values, copies) for name in names}
            run = functools.partial(self.residual, unflatten(output, values, copies), **named)
            return self._like(ambient.with_autocast(precision or {}, run), point[: len(root)])

        def residual(point: Tensors) -> Tensors:
            if call is None or call.watch is None:
                return evaluate(point, {})
            who = f"The residual of {self.name}"
            return call.watch.guard(who, functools.partial(evaluate, point))  # type: ignore[no-any-return]

        dtypes = [pool[index].dtype for index in root]
        if precision and torch.float64 not in dtypes:  # which autocast leaves alone
            dtypes += precision.values()
        coarsest = max(map(torch.finfo, dtypes), key=lambda info: info.eps)
        # A module may keep part of a weight from autograd on purpose, as spectral_norm does.
        watched = [k for k, index in enumerate(order) if index not in stores]
        return System(self.settings, residual, len(root), coarsest, watched), order

    def _unavailable(self, call: Any, index: int) -> Unavailable:
        return Unavailable(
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

    def _equation(self, solution: Any, values: Any) -> tuple[System, Tensors, Callable[..., Any]]:
        """Return the system, its point, and a function from a root to a solution like this one."""
        named = dict(values[-1] if self.solver.keywords else {})
        named.update(zip(self.solver.index, values, strict=True))
        for p in self.parameters:
            if p.name not in named and p.default is p.empty:
                raise UsageError(f"The residual of {self.name} takes `{p.name}`: pass it.")
        flattener = Flattener([])
        output = flattener.flatten(solution)
        kept = {
            p.name: flattener.flatten(named[p.name]) for p in self.parameters if p.name in named
        }
        pool = dict(enumerate(flattener.pool))
        system, order = self._system(output, kept, pool, ambient.autocast_settings())

        def rebuild(root: Tensors) -> Any:
            return unflatten(output, pool | dict(zip(order, root, strict=False)), {})

        return system, [pool[index] for index in order], rebuild

    def _solve(self, values: Any) -> tuple[Any, Any]:
        """Return a solution that is as accurate as was asked, and aux. All tensors are plain."""
        result = self.solver.invoke(self.solver.fn, *values)
        solution, aux = split_aux(self.name, result) if self.solver.has_aux else (result, None)
        # A copy, since a solver may reuse its memory, and NumPy's or C's writes are not counted.
        solution = pytree.map_tensors(lambda x: x.detach().clone(), solution)
        system, point, rebuild = self._equation(solution, values)
        if torch.is_inference_mode_enabled():  # which has no derivatives, even for a check
            return solution, aux
        # Hooks would flatten these graphs for the caller's, and a checkpoint would recompute them.
        with unhooked(), engine.forward_grad_on():
            residuals = self._residuals(system, point)
            with torch.no_grad():
                _refuse_random(system, point, ambient.generators(map(Opaque, values)))
                root = ambient.with_autocast(
                    {}, lambda: newton.refined_root(system, point, residuals)
                )
        return rebuild(root), aux

    def _with_outside_derivatives(self, solution: Any, values: Any) -> Any:
        """If the residual closes over a tensor that a transform differentiates, pass that
        derivative on to the solution, where the call refuses it."""
        system, point, rebuild = self._equation(solution, values)
        residuals = linearize(system.residual, point, range(system.count))[0]
        zeros = [r.sum().real * 0 for r in residuals if engine.carries_derivative(r, True)]
        return rebuild([z + sum(zeros) for z in point[: system.count]])

    def _residuals(self, system: System, point: Tensors) -> Tensors:
        """Return the residual, and raise if a tensor from outside gives it a derivative."""
        jacobian = Jacobian(system, point)
        own = {id(tensor) for tensor in (*jacobian.variables, *jacobian.results)}
        suspects = closures.leaves_behind(jacobian.results, own) if torch.is_grad_enabled() else []
        if any(engine.carries_derivative(y, False) for y in jacobian.results):
            raise closures.closure_error(self.name)
        residuals = [y.detach() for y in jacobian.results]
        del jacobian  # and with it any leaf that the residual made for its own use
        for leaf in (suspect() for suspect in suspects):
            if leaf is not None:
                raise closures.closure_error(self.name, closures.describe_leaf(leaf, self.finder))
        return residuals


def _module_stores(arguments: list[Skeleton]) -> dict[int, str]:
    """Return, by index, where each tensor of a module belongs: see module_state.py."""
    stores: dict[int, str] = {}
    for argument in arguments:
        for _, part in walk(argument, ""):
            if type(part) is ModuleSkeleton:
                stores |= {i: part.stores[n] for n, i in part.children.items() if type(i) is int}
    return stores


def _refuse_random(system: System, point: Tensors, generators: list[torch.Generator]) -> None:
    """Raise unless the residual is the same each time.

    A generator that has advanced may be another thread's doing, so values decide. They are taken
    away from the root and from zero, where noise may not show.
    """

    def evaluate(point: Tensors) -> Tensors:
        return [y.detach() for y in Jacobian(system, point).results]

    root, parameters = point[: system.count], point[system.count :]
    step = max(system.precision.eps**0.5, 1e-3)
    moved = [*[newton.nudged(z, step * uneven(z) * (z.abs() + 1)) for z in root], *parameters]
    states = [generator.get_state() for generator in generators]
    first = evaluate(moved)
    drew = any(not g.get_state().equal(state) for g, state in zip(generators, states, strict=True))
    if drew:
        dense = [is_continuous(x) and x.layout == torch.strided for x in moved]
        moved = [x.where(x != 0, 1e-3) if ok else x for x, ok in zip(moved, dense, strict=True)]
        first = evaluate(moved)
    tolerance = system.precision.eps**0.25  # above the noise of a kernel that sums in any order
    for _ in range(_REDRAWS if drew else 1):
        if any(differs(a, b, tolerance) for a, b in zip(evaluate(moved), first, strict=True)):
            raise RetapeError(
                f"The residual of {system.settings.name} is random, so its derivative would be "
                "that of another equation than the one solved. Draw a dropout mask or noise once, "
                "before the call, and pass it as an argument."
            )
