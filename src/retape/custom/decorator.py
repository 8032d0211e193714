"""`function`: a custom gradient for an ordinary Python function."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

import torch

from retape._core.errors import UsageError
from retape._torch.modes import never_compile
from retape.custom.dispatch import Operation
from retape.custom.signature import Forward, Rule, parse_rule

P = ParamSpec("P")
R = TypeVar("R")
RuleT = TypeVar("RuleT", bound=Callable[..., Any])


class Function(Generic[P, R]):
    """What `function` returns: call it like the function, and give it rules."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[P, R]

    def __init__(self, fn: Callable[P, R], has_aux: bool) -> None:
        refuse_non_function(fn, "retape.function")
        forward = Forward(fn, has_aux)
        self.__name__ = self.__qualname__ = forward.name
        functools.update_wrapper(self, fn)
        self._operation = Operation(forward, self.__name__)

    @never_compile
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        operation = self._operation
        return operation.call(operation.forward.bind(*args, **kwargs))  # type: ignore[no-any-return]

    def backward(self, rule: RuleT) -> RuleT:
        """Set the reverse-mode rule, `rule(grad, ...)`, and return it.

        `grad` has the structure of the output. Each further parameter is filled by its name: an
        argument, a stashed value, `output` or `needs`. The rule returns a dict from argument names
        to gradients, each in the structure and shape of its argument; None is zero.

        A key may be a dotted path, such as `"net.0.weight"`. A module's gradients go by the names
        in `named_parameters()`, also under `weight_norm`, `spectral_norm` or `prune`. A tied
        parameter may be given once, as its total, or under each of its names. A dataclass's may be
        a dict by field name. Every tensor in `needs` must be covered.

        `needs` supports `in`, for an argument or a path, and iterates over paths. Unlike
        `ctx.needs_input_grad`, it leaves out what this backward pass has no use for.

        The rule may call `torch.autograd.grad` on its arguments, and gets partial derivatives even
        if one was computed from another. It must not write to `grad`, or edit its copy of a
        container. An object that has changed since the call arrives as a copy with the old values.
        """
        self._operation.backward = self._rule(rule, "backward")
        return rule

    def jvp(self, rule: RuleT) -> RuleT:
        """Set the forward-mode rule, `rule(tangents, ...)`, and return it.

        `tangents` is a dict by argument name, and further parameters are filled as for `backward`,
        but for `needs`. A tensor with no tangent has zeros, and a module a dict by parameter name.
        The rule returns the tangent of the output, in the structure of the output.
        """
        self._operation.jvp = self._rule(rule, "jvp")
        return rule

    def _rule(self, rule: Callable[..., Any], kind: str) -> Rule:
        name = self.__qualname__
        if getattr(rule, "__qualname__", None) == name and not name.endswith(("<lambda>", "_")):
            raise UsageError(
                f"The {kind} rule of {name} has the same name as the function, and would replace "
                "it. Name the rule `_`."
            )
        return parse_rule(rule, self._operation.forward, kind)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__

    def _function_classes(self) -> list[type]:
        """What `retape.repeatable` declares."""
        return self._operation.function_classes()

    def __repr__(self) -> str:
        return f"<retape.function {self.__qualname__}>"


def refuse_non_function(fn: Any, decorator: str) -> None:
    """Raise unless `fn` is something that `decorator` can give a gradient."""
    if isinstance(fn, type | torch.nn.Module) or not callable(fn):
        raise UsageError(
            f"{decorator} decorates a function, but got {fn!r}. Options go by keyword, as in "
            "has_aux=True; for a module, subclass retape.CustomModule, or pass it as an argument."
        )
    if isinstance(fn, Function):
        raise UsageError(f"{fn.__qualname__} is a retape.function already.")
    if inspect.isgeneratorfunction(fn) or inspect.iscoroutinefunction(fn):
        raise UsageError(f"{fn!r} returns before it computes. Decorate an ordinary function.")


@overload
def function(fn: Callable[P, R], /, *, has_aux: bool = False) -> Function[P, R]: ...
@overload
def function(*, has_aux: bool = False) -> Callable[[Callable[P, R]], Function[P, R]]: ...
def function(fn: Any = None, /, *, has_aux: bool = False) -> Any:
    """Decorate a function whose gradient comes from a rule, set with `@fn.backward`.

    Arguments bind as in any Python function. Tensors get gradients wherever they are: alone, or
    in lists, tuples, dicts, dataclasses, modules and containers registered with torch's pytrees.
    The output may be tensors, numbers, strings and None, alone or in such containers, but no
    module. An output that shares memory with an input or another output is copied. A module
    argument must not be compiled, scripted or still lazy.

    The forward must not write to an argument that is tracked or that the rule reads. It gets a copy
    of each container that holds a tracked tensor or a module, and must not edit that copy.

    Under `vmap`, the forward and the rule must be PyTorch operations, and tensors in aux must be in
    containers. In compiled code, `needs` is fixed and saved tensors carry no tags. A compiled
    `torch.func` transform runs eagerly, or is an error with `fullgraph=True` or before torch 2.13.

    The result has the signature, name and docstring of `fn`, which may be a method. It can be
    copied, and pickles by name.

    Args:
        fn: The forward. Leave it out to pass options: `@retape.function(has_aux=True)`.
        has_aux: Whether `fn` returns `(output, aux)`. Aux is any object, and gets no gradient.

    Example:
        ```python
        @retape.function
        def round_through(x):
            return x.round()

        @round_through.backward
        def _(grad):
            return {"x": grad}
        ```
    """
    if fn is None:
        return functools.partial(Function, has_aux=has_aux)
    return Function(fn, has_aux)
