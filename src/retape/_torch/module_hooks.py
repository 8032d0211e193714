"""Forward hooks that last for one block, and stay out of copies and pickles meanwhile.

A block's hooks all go by one key, chosen beforehand. Unlike with handles, a half-finished
installation or removal can therefore be undone, wherever Ctrl-C fell.
"""

import functools
import itertools
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as _module

new_key: Callable[[], int] = itertools.count(-1, -1).__next__
"""Returns an unused key. Those of torch's handles are never negative."""


def add(key: int, module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Add hooks that take kwargs, next to `forward`. `after` also runs after an `Exception`."""
    for table, entry in zip(_tables(module), (True, True, True, after, before), strict=True):
        table.__reduce_ex__ = functools.partial(_reduce_public, table)
        table[key] = entry
    module._forward_hooks.move_to_end(key, last=False)  # type: ignore[attr-defined]


def remove(key: int, module: nn.Module) -> None:
    """Undo as much of `add` as has happened."""
    for table in reversed(_tables(module)):
        table.pop(key, None)
        if not table or not any(map(_is_private, table)):
            table.__dict__.pop("__reduce_ex__", None)


def has_other_hooks(module: nn.Module) -> bool:
    """Whether calling `module` would run a forward hook that was not added here."""
    tables = [t for m in module.modules() for t in (m._forward_pre_hooks, m._forward_hooks)]
    return not all(_is_private(key) for table in tables for key in table)


def has_global_hooks() -> bool:
    """Whether a hook for all modules may change an output before the hooks from `add` see it."""
    return bool(_module._global_forward_hooks)


def runs_class_forward_only(module: nn.Module) -> bool:
    """Whether `module(x)` is its class's `forward`, with no hook of the user's and no override."""
    tables = (
        module._backward_pre_hooks,
        module._backward_hooks,
        _module._global_forward_pre_hooks,
        _module._global_forward_hooks,
        _module._global_backward_pre_hooks,
        _module._global_backward_hooks,
    )
    return not (any(tables) or has_other_hooks(module) or "forward" in vars(module))


def _tables(module: nn.Module) -> tuple[Any, ...]:
    return (
        module._forward_pre_hooks_with_kwargs,
        module._forward_hooks_with_kwargs,
        module._forward_hooks_always_called,
        module._forward_hooks,
        module._forward_pre_hooks,
    )


def _is_private(key: object) -> bool:
    return isinstance(key, int) and key < 0


def _reduce_public(table: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    public = [item for item in table.items() if not _is_private(item[0])]
    return OrderedDict, (), None, None, iter(public)


# The compiler's stance is process-wide, and blocks in several threads end in any order.
_lock = threading.RLock()
_eager_keys: set[int] = set()
_usual_stance: Any = None


def bypass_compiler(key: int) -> None:
    """Run compiled code eagerly: it does not notice hooks that were added after it was built."""
    global _usual_stance
    if (frames := sys.modules.get("torch._dynamo.eval_frame")) is not None:
        with _lock:
            if not _eager_keys:
                _usual_stance = frames._stance
            _eager_keys.add(key)
            vars(frames)["_stance"] = frames.DynamoStance("force_eager")


def restore_compiler(key: int) -> None:
    """Undo as much of `bypass_compiler` as has happened, unless another block still needs it."""
    with _lock:
        if _eager_keys == {key}:
            vars(sys.modules["torch._dynamo.eval_frame"])["_stance"] = _usual_stance
        _eager_keys.discard(key)
