"""Checking an argument that counts something."""

import operator
from typing import Any

from retape._core.errors import UsageError


def whole_number(value: Any, name: str, least: int = 1) -> int:
    """Return `value` as an int, if it is a whole number of at least `least`."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least:
        raise UsageError(f"`{name}` must be a whole number of at least {least}; got {value!r}.")
    return number
