"""`CustomModule`: an `nn.Module` whose `backward` method is used."""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from retape._core.errors import UsageError
from retape._torch import module_state
from retape._torch.module_state import BUFFERS, MODULES, PARAMETERS
from retape.custom.dispatch import Operation, export_error
from retape.custom.frame import running
from retape.custom.signature import Forward, parse_rule
from retape.custom.skeleton import IMMUTABLE, INTERMEDIATES, Options

_RULES = ("backward", "jvp")


class CustomModule(nn.Module):
    """A module whose gradient comes from its `backward(self, grad, ...)` method.

    The method follows the rules of `retape.function`, and returns the gradients of parameters
    under their names, next to those of the arguments. Its `self` is the module as it was at that
    call, however options have changed since. An optional `jvp(self, tangents, ...)` gives forward
    mode, and `class Solver(CustomModule, has_aux=True)` lets `forward` return `(output, aux)`.

    `self` is a replica that is private to the call, so threads can share one module. What is
    assigned on it is copied to the real module, without history. The rule may use an attribute that
    the forward created, but not one whose value the forward changed: stash the value that you mean.
    The rule may record statistics too, but starts from the values of its own call, so append to a
    list rather than count.

    All of the module's tensors are saved for the rule. A buffer is copied if the forward changed it
    or it has at most 4,096 elements; changing any other before backward is an error. If an argument
    has the name of a parameter, the parameter is `"self.name"`. Under `weight_norm` and the like,
    the rule may give the gradient of the module's own `weight`.

    A subclass may replace `backward` alone. If it replaces `forward`, it must define `backward`.
    `retape.repeatable` on the class covers the subclasses that inherit its forward and rules.

    Example:
        ```python
        class Reverse(retape.CustomModule):
            scale = 0.1

            def forward(self, x):
                return x

            def backward(self, grad):
                return {"x": -self.scale * grad}
        ```
    """

    _operation: ClassVar[Operation | None] = None
    _has_aux: ClassVar[bool] = False
    _class_options: ClassVar[tuple[str, ...]] = ()  # these too are frozen for each call's rule

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().__new__(cls)
        module.__dict__[INTERMEDIATES] = ()
        return module

    def __setattr__(self, name: str, value: Any) -> None:
        if is_dynamo_compiling() and isinstance(value, torch.Tensor):
            buffers = module_state.store(self, BUFFERS)
            if name in buffers:  # `nn.Module`'s way to set one cannot be traced on a replica
                buffers[name] = value
                return
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> "CustomModule":
        if torch.is_grad_enabled():
            raise export_error("TorchScript", type(self).__qualname__)
        return self

    @classmethod
    def _function_classes(cls) -> list[type]:
        """What `retape.repeatable` declares."""
        if cls._operation is None or "_operation" not in vars(cls):
            raise UsageError(
                f"{cls.__qualname__} defines no forward or rule of its own. Give "
                "retape.repeatable the class that does, which covers those that inherit them all."
            )
        return cls._operation.function_classes()

    def __init_subclass__(cls, has_aux: bool | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        forward = _method(cls, "forward")
        rules = {kind: _method(cls, kind) for kind in _RULES}
        if has_aux is not None:
            cls._has_aux = has_aux
        names = [name for name in dir(cls) if not hasattr(CustomModule, name)]
        values = {name: inspect.getattr_static(cls, name) for name in names}
        cls._class_options = tuple(name for name in names if type(values[name]) in IMMUTABLE)
        if forward is nn.Module.forward:
            return  # an abstract class
        inherited = getattr(forward, "_operation", None)
        if inherited is not None and forward.__wrapped__ is inherited.forward.fn:
            forward = inherited.forward.fn
            if inherited.forward.has_aux == cls._has_aux and _uses(inherited, rules):
                return
        _check_rules_fit(cls, forward, rules)
        operation = Operation(Forward(forward, cls._has_aux, is_method=True), cls.__name__)
        operation.forward.name = cls.__qualname__
        for kind, rule in rules.items():
            setattr(operation, kind, rule and parse_rule(rule, operation.forward, kind))
        cls._operation = operation
        cls.forward = _entry_point(operation)


def _method(cls: type, name: str) -> Any:
    method = inspect.getattr_static(cls, name, None)
    if method is not None and not isinstance(method, types.FunctionType):
        raise UsageError(
            f"{cls.__qualname__}.{name} must be an ordinary method, which takes `self` first; "
            f"it is a {type(method).__name__}. Remove its decorator."
        )
    return method


def _uses(operation: Operation, rules: dict[str, Any]) -> bool:
    own = (operation.backward, operation.jvp)
    return all((r and r.fn) is rules[kind] for r, kind in zip(own, _RULES, strict=True))


def _check_rules_fit(cls: type[CustomModule], forward: Any, rules: dict[str, Any]) -> None:
    """Refuse a rule that is inherited along with a different forward."""
    parent = cls._operation
    if parent is None or parent.forward.fn is forward:
        return
    for kind, rule in rules.items():
        old = getattr(parent, kind)
        if old is not None and old.fn is rule and kind not in vars(cls):
            raise UsageError(
                f"{cls.__qualname__} replaces the forward of {parent.forward.name} but inherits "
                f"its {kind}, which is the derivative of the old forward. Define {kind} too; write "
                f"`{kind} = {parent.forward.name}.{kind}` if it still holds. To add ordinary "
                "operations around the module, make it a submodule instead."
            )


def _entry_point(operation: Operation) -> Callable[..., Any]:
    """Return the `forward` that callers see, so that calling it directly uses the rule too."""
    backward, jvp = (rule and rule.fn for rule in (operation.backward, operation.jvp))
    names = _attributes_read([fn for fn in (operation.forward.fn, backward, jvp) if fn])

    def forward(self: CustomModule, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(self)
        if kind._operation is not operation:
            frames = running.frames
            if frames and any(value is self for value in frames[-1].values[:1]):
                # super().forward(...): a part of the subclass's forward, and of its stash.
                return operation.forward.fn(self, *args, **kwargs)
        elif (
            "backward" in self.__dict__
            or getattr(kind, "backward", None) is not backward
            or (jvp and getattr(kind, "jvp", None) is not jvp)
        ):
            raise UsageError(
                f"A rule of {type(self).__qualname__} was assigned after the class was defined, "
                "and would be ignored. Define it in the class, or in a subclass."
            )
        owner = self if names is None or is_dynamo_compiling() else _options(self, names)
        return operation.call(operation.forward.bind(owner, *args, **kwargs))

    # The compiler caches, and limits recompilations, by code object: give each class its own.
    forward.__code__ = forward.__code__.replace()
    functools.update_wrapper(forward, operation.forward.fn)
    forward._operation = operation  # type: ignore[attr-defined]
    return forward


def _attributes_read(methods: list[Any]) -> set[str] | None:
    """Return the attributes that `methods` read, or None if one does anything else with `self`."""
    found = set()
    for code in [method.__code__ for method in methods]:
        name = code.co_varnames[0] if code.co_argcount else None
        if name is None or name in code.co_cellvars or {"super", "locals"} & {*code.co_names}:
            return None
        for step, following in itertools.pairwise(dis.get_instructions(code)):
            # Since Python 3.13, one instruction may handle two variables.
            variables = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if "FAST" in step.opname and name in variables:
                is_loaded = "STORE" not in step.opname and name not in variables[:-1]
                if not (is_loaded and following.opname == "LOAD_ATTR"):
                    return None
                found.add(following.argval)
    return found


def _options(module: CustomModule, names: set[str]) -> Options | CustomModule:
    """Return only the attributes `names`, if they are immutable and the module has no tensors.

    On a small tensor, replicas for the forward and the rule would add a third to the call's time.
    """
    options, state = Options(), module.__dict__
    if state[PARAMETERS] or state[BUFFERS] or state[MODULES]:
        return module
    for name in names:
        value = state[name] if name in state else getattr(type(module), name, module)
        if type(value) not in IMMUTABLE:
            return module
        setattr(options, name, value)
    options._retape_module = module
    return options
