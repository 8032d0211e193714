"""Byte counts as people type and read them."""

import math
import numbers
import re
from fractions import Fraction

from retape._core.errors import UsageError

_SIZE = re.compile(r"\+?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?\s*(?:([kmgt])(i?)b?|b|bytes?)?")
_LEAST_ROUNDED = 1024
_LARGEST_PEAK = 2**62
_HINT = 'Give a whole number of bytes, or a size such as "512MiB" or "1.5GB".'


def parse_size(size: int | str, what: str = "size") -> int:
    """Return `size` in bytes. KiB, MiB, ... are powers of 1024; K, kB, M, MB, ... of 1000."""
    if isinstance(size, float) and _LEAST_ROUNDED <= size < math.inf:
        return int(size)  # the result of some arithmetic, such as 0.3 * 16 * 2**30
    if isinstance(size, bool) or not isinstance(size, str | numbers.Real):
        raise UsageError(f"The {what} {size!r} is not a size. {_HINT}")
    text = str(size).strip().lower().replace("_", "")
    if text.startswith(("-", "\N{MINUS SIGN}")):
        raise UsageError(f"The {what} {size!r} is negative. {_HINT}")
    if "," in text:
        raise UsageError(
            f"The {what} {size!r} is ambiguous: a comma may mark thousands or decimals. "
            f'Write "{str(size).replace(",", "")}" or "{str(size).replace(",", ".")}".'
        )
    match = _SIZE.fullmatch(text)
    fractional = text.endswith("%")
    if match is not None:
        digits, exponent, prefix, binary = match.groups()
        number = Fraction(digits + (exponent or ""))
        if prefix:
            return int(number * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1))
        # 1.0 is far more likely to mean "all of it" than one byte.
        fractional = number.denominator != 1 or (number == 1 and "." in digits)
        if not fractional:
            return int(number)
    if fractional:
        raise UsageError(
            f"The {what} {size!r} is a fraction, but the total is not known in advance. {_HINT} "
            'For a share of the device, use peak="80%". `retape profile` shows what a step saves.'
        )
    raise UsageError(f"The {what} {size!r} is not a size. {_HINT}")


def parse_peak(peak: int | str) -> int | float | str:
    """Return bytes as an int, a share of the device as a float, or "auto"."""
    text = peak.strip().lower() if isinstance(peak, str) else ""
    if text == "auto":
        return text
    if text.endswith("%"):
        return parse_share(text, "peak")
    is_number = isinstance(peak, numbers.Real) and not isinstance(peak, bool)
    number = float(peak) if is_number or re.fullmatch(r"\d*\.?\d+", text) else 0.0
    if 0 < number <= 1:
        raise UsageError(f'The peak {peak!r} has no unit. For a share, write peak="{number:.0%}".')
    if 1 < number < _LEAST_ROUNDED:
        raise UsageError(
            f'The peak {peak!r} has no unit, and no step fits in so few bytes. Write "{peak}GiB" '
            f'or "{peak}%".'
        )
    return min(parse_size(peak, "peak"), _LARGEST_PEAK)


def parse_share(text: str, what: str) -> float:
    try:
        share = float(text.strip().removesuffix("%")) / 100
    except ValueError:
        share = 0.0
    if not 0 < share <= 1:
        raise UsageError(f'The {what} {text!r} is not a share above 0% and up to 100%. Try "50%".')
    return share


def format_size(nbytes: float) -> str:
    """Return `nbytes` in binary units, to one decimal."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if nbytes >= 1024**power:
            return f"{nbytes / 1024**power:.1f} {unit}"
    return f"{nbytes:.0f} B"


def size_at_least(nbytes: int) -> str:
    """Return a short size for pasting into code, rounded up."""
    for unit, scale in (("MiB", 1024**2), ("KiB", 1024)):
        if nbytes >= 10 * scale:
            return f"{-(-nbytes // scale)}{unit}"
    return f"{nbytes}B"
