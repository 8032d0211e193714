"""What a tape saved, what it did with it, and why. Nothing else in the tape reads it back."""

from retape.saved.report.data import Moves, Resident, Row, Total
from retape.saved.report.views import Report

__all__ = ["Moves", "Report", "Resident", "Row", "Total"]
