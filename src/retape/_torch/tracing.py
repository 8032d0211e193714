"""What code needs in order to be traced by `torch.compile`.

A `comptime` callback runs in the compiler, and cannot return a value. It reads its caller's local
variables by name, and overwrites the one that is called `found`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

_OLD = torch.torch_version.TorchVersion(torch.__version__) < "2.13.0a0"


def leave_transform(reason: str) -> None:
    """Run the enclosing `torch.func` transform eagerly, or else fail with `reason`."""
    if _OLD:  # After any graph break inside it, a compiled `jacrev` returns zeros there.
        torch._dynamo.comptime.comptime(_abort)
    leave_compiler(reason)


def leave_compiler(reason: str) -> None:
    """Run the code that is being traced eagerly, or else fail with `reason`."""
    torch._dynamo.graph_break(msg=f"{reason} Without fullgraph=True it runs eagerly.")


def _abort(context: Any) -> None:
    reason = context.get_local("reason").as_python_constant()
    raise RuntimeError(f"{reason} Do not compile this transform, or use torch 2.13 or later.")


def traced_for_export() -> bool:
    """Older compilers trace `is_exporting()` as True under `torch.compile` too."""
    found = False
    torch._dynamo.comptime.comptime(_read_exporting)
    return found


def _read_exporting(context: Any) -> None:
    _set_found(context, torch.compiler.is_exporting())


def call_untraced(fn: Callable[..., Any], *args: Any) -> Any:
    """Put `fn(*args)` into the graph as a call. Only a backend that traces will look inside."""
    return torch._dynamo.nonstrict_trace(fn)(*args)


def untracked_effect(fn: Callable[[], object]) -> None:
    """Trace `fn`, whose side effect is later undone, even in a compiled checkpoint region."""
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(fn)


def call_while_tracing(fn: Callable[[Any], bool], value: Any) -> bool:
    """Return `fn(value)` without tracing it. `value` is from outside the trace."""
    found = False
    torch._dynamo.comptime.comptime(_evaluate)
    return found


def _evaluate(context: Any) -> None:
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    value = frame.symbolic_locals["value"].realize().value
    _set_found(context, context.get_local("fn").as_python_constant()(value))


def traced_version(tensor: torch.Tensor) -> int:
    """The compiler traces `_version` as an unknown, but its stand-in for a tensor counts writes."""
    found = 0
    torch._dynamo.comptime.comptime(_read_version)
    return found


def _read_version(context: Any) -> None:
    fake = context.get_local("tensor").as_fake()
    if not fake.is_inference():
        _set_found(context, fake._version)


def instance_dict(instance: Any) -> dict[str, Any]:
    """Return `vars(instance)`, to read from. Older compilers cannot list its keys."""
    if not (_OLD and is_dynamo_compiling()):
        return instance.__dict__  # type: ignore[no-any-return]
    found: tuple[str, ...] = ()
    torch._dynamo.comptime.comptime(_read_names)
    state = {}
    for name in found:  # A comprehension would hide `instance` in a cell.
        if name in instance.__dict__:
            state[name] = instance.__dict__[name]
    return state


def _read_names(context: Any) -> None:
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    variable = frame.symbolic_locals["instance"].realize()
    is_new = isinstance(variable.mutation_type, torch._dynamo.variables.base.AttributeMutationNew)
    if variable.source is not None and not is_new:
        guards, source = torch._dynamo.guards, torch._dynamo.source
        keys = source.AttrSource(variable.source, "__dict__")
        guards.install_guard(keys.make_guard(guards.GuardBuilder.DICT_KEYS_MATCH))
    assigned = frame.output.side_effects.store_attr_mutations.get(variable, {})
    _set_found(context, tuple({**vars(variable.value), **assigned}))


def _set_found(context: Any, value: Any) -> None:
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    frame.symbolic_locals["found"] = torch._dynamo.variables.ConstantVariable.create(value)
