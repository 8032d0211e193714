"""Custom gradients, written like ordinary functions and modules."""

from retape.custom.check import check_gradients
from retape.custom.decorator import function
from retape.custom.frame import stash
from retape.custom.module import CustomModule
from retape.custom.solver import implicit

__all__ = ["CustomModule", "check_gradients", "function", "implicit", "stash"]
