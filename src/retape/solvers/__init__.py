"""Solver layers: the derivatives of any solver, from the equation that it solves."""

from retape.solvers.decorator import implicit

__all__ = ["implicit"]
