"""Keeping operators out of a profile that is only after memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def no_operator_events() -> Iterator[None]:
    """Record allocations alone. Operator events slow a long step down, and there are millions."""
    autograd: Any = torch.autograd
    autograd._enable_record_function(False)
    try:
        yield
    finally:
        autograd._enable_record_function(True)
