"""The table of layer rules."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from retape._core.errors import UsageError
from retape._torch.module_calls import is_parametrized
from retape.layers.pieces import FunctionalLinear, Piece

Rule = Callable[[Any], Sequence[Piece | FunctionalLinear]]
R = TypeVar("R", bound=Rule)

_STEPS = ("forward", "_conv_forward", "_apply_instance_norm")  # of torch's layers
_rules: dict[type | str, Rule] = {}


def register_rule(*layer_types: type[nn.Module] | str) -> Callable[[R], R]:
    """Decorate a function that lists how a layer of one of these types uses its parameters.

    The function takes the layer, just before each captured call, and returns a list of `Affine`,
    `Lookup`, `ScaleShift` or `FunctionalLinear`. Parameters that it leaves out get the general
    fallback. A type may be given by its full dotted name, to avoid importing it. The rule extends
    to subclasses that leave the forward pass alone, and replaces any earlier rule for the type.
    Pruned and parametrized weights get no rule.

    A piece's `operands(call)` returns an input `(*rows, *features)` and a gradient
    `(*rows, outputs)`. The rows are the batch and all positions that share the weights, in any
    order. These rules are built in:

    | Layers | Piece |
    |---|---|
    | `Linear`, `Conv1d` to `Conv3d`, transformers' `Conv1D` | `Affine` |
    | `Embedding` | `Lookup` |
    | `LayerNorm`, `RMSNorm`, `GroupNorm`, `BatchNorm`, `InstanceNorm` | `ScaleShift` |
    | `MultiheadAttention` | `FunctionalLinear` |

    Args:
        *layer_types: module classes, or their dotted names.

    Examples:
        >>> class Sine(nn.Linear):
        ...     def forward(self, x):
        ...         return super().forward(x.sin())
        >>> @register_rule(Sine)
        ... def _(layer):
        ...     return [Affine(layer.weight, layer.bias, lambda c: (c.input.sin(), c.grad_output))]
    """
    for kind in layer_types or (None,):
        if not (isinstance(kind, str) or (isinstance(kind, type) and issubclass(kind, nn.Module))):
            raise UsageError(
                f"register_rule() takes Module classes or their dotted names; got {kind!r}. "
                "Write @register_rule(MyLayer) above the rule."
            )

    def register(rule: R) -> R:
        _rules.update(dict.fromkeys(layer_types, rule))
        _rule_for.cache_clear()
        return rule

    return register


def describe(module: nn.Module) -> tuple[list[Piece], list[Tensor], bool]:
    """Return a module's pieces, the parameters it passes to `F.linear`, and whether they are ours.

    The lists are empty if no rule can be trusted to fit.
    """
    pieces: list[Piece] = []
    watched: list[Tensor] = []
    rule = _rule_for(type(module))  # type: ignore[arg-type]
    # Merely reading a parametrized weight runs code: spectral norm would take a power step.
    if rule is None or "forward" in vars(module) or is_parametrized(module):
        return pieces, watched, False
    listed = rule(module)
    for piece in listed if isinstance(listed, (list, tuple)) else [None]:
        if isinstance(piece, Piece):
            pieces.append(piece)
        elif isinstance(piece, FunctionalLinear):
            watched.extend(p for p in piece.parameters if p is not None and p.requires_grad)
        else:
            raise UsageError(
                f"The layer rule for {type(module).__name__} returned {type(listed).__name__}. It "
                "must return a list of Affine, Lookup, ScaleShift or FunctionalLinear."
            )
    # A library may have replaced what a built-in rule describes. The rule is then checked.
    steps = [getattr(module, name) for name in _STEPS if hasattr(type(module), name)]
    homes = [getattr(step, "__globals__", {}).get("__name__", "") for step in steps]
    original = all(home.startswith(("torch.nn.", "transformers.")) for home in homes)
    return pieces, watched, original and rule.__module__ == "retape.layers.builtin_rules"


@functools.lru_cache(maxsize=512)
def _rule_for(kind: type) -> Rule | None:
    for base in kind.__mro__:
        rule = _rules.get(base) or _rules.get(f"{base.__module__}.{base.__qualname__}")
        if rule is not None:
            steps = [name for name in dir(base) if name == "forward" or name.endswith("_forward")]
            lookup = inspect.getattr_static
            return rule if all(lookup(kind, n) is lookup(base, n) for n in steps) else None
    return None
