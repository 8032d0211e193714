"""Each layer's input and output gradient, for any loss."""

from retape.layers import builtin_rules as _builtin_rules  # noqa: F401
from retape.layers.capture import Capture, capture_layers
from retape.layers.pieces import Affine, FunctionalLinear, LayerCall, Lookup, ScaleShift
from retape.layers.registry import register_rule

__all__ = [
    "Affine",
    "Capture",
    "FunctionalLinear",
    "LayerCall",
    "Lookup",
    "ScaleShift",
    "capture_layers",
    "register_rule",
]
