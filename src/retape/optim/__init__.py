"""Natural gradient descent, with curvature and gradient from any two losses."""

from retape.optim.base import NonFiniteError
from retape.optim.fisher import sampled_cross_entropy, sampled_squared_error
from retape.optim.kfac import KFAC
from retape.optim.operator import CurvatureOperator
from retape.optim.sr import SR
from retape.optim.summary import Block

__all__ = [
    "KFAC",
    "SR",
    "Block",
    "CurvatureOperator",
    "NonFiniteError",
    "sampled_cross_entropy",
    "sampled_squared_error",
]
