"""K-FAC, with curvature and gradient from any two losses."""

from retape.optim.fisher import sampled_cross_entropy, sampled_squared_error
from retape.optim.kfac import KFAC
from retape.optim.statistics import NonFiniteError
from retape.optim.summary import Block

__all__ = ["KFAC", "Block", "NonFiniteError", "sampled_cross_entropy", "sampled_squared_error"]
