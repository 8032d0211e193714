"""Naming and packing the tensors that autograd saves."""

from retape.saved.errors import BudgetError
from retape.saved.hooks import saved_tensors_hooks
from retape.saved.info import SavedInfo
from retape.saved.placing import place
from retape.saved.policies.base import Keep, Recompute, Undo
from retape.saved.policies.lossy import Cast, Quantize
from retape.saved.policies.offload import Offload
from retape.saved.rebuild import rebuild
from retape.saved.record.declarations import repeatable
from retape.saved.report import Report
from retape.saved.rules import Rule
from retape.saved.tape import Tape

__all__ = [
    "BudgetError",
    "Cast",
    "Keep",
    "Offload",
    "Quantize",
    "Recompute",
    "Report",
    "Rule",
    "SavedInfo",
    "Tape",
    "Undo",
    "place",
    "rebuild",
    "repeatable",
    "saved_tensors_hooks",
]
