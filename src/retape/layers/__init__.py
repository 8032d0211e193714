"""Each layer's input and output gradient, for any loss."""

from retape.layers.capture import Capture, capture_layers
from retape.layers.pieces import Affine, FunctionalLinear, LayerCall, Lookup, ScaleShift
from retape.layers.rules import register_rule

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
