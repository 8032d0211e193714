"""Finding the largest size that fits, in few trials."""

from collections.abc import Callable

_MOST_TRIALS, _MOST_GROWTH = 20, 64
_TRIALS_ON_LINES = 5
"""After these the peak is plainly no line, and the search halves its interval."""
_NEAR_ENOUGH = 0.02


def largest(
    peak_at: Callable[[int], int], known: dict[int, int], limit: int, most: int | None = None
) -> int:
    """Return the largest size whose peak is within `limit`, or one up to 2% smaller, or 0.

    A peak grows about linearly with the size, so each trial is where the line through the last two
    reaches the limit. The size that is returned has been tried.

    Args:
        known: At least two sizes and their peaks. That of size 0 may be a guess.
        most: The largest size that is allowed.
    """
    peaks = dict(known)
    for trial in range(_MOST_TRIALS):
        fitting = _largest_fitting(peaks, limit)
        too_large = [size for size in peaks if size > fitting]
        highest = min(too_large) - 1 if too_large else _MOST_GROWTH * fitting
        *_, (a, peak_a), (b, peak_b) = peaks.items()
        slope = (peak_b - peak_a) / (b - a)
        guess = int(b + (limit - peak_b) / slope) if slope > 0 else highest
        near_enough = int((1 + _NEAR_ENOUGH) * fitting)
        # A peak can curve upward, so only a line from below shows that nothing larger fits.
        is_from_below = 0 < a <= fitting and b <= fitting
        if not is_from_below:
            guess = max(guess, near_enough + 1)
        if too_large and trial >= _TRIALS_ON_LINES:
            guess = max((fitting + highest + 1) // 2, fitting + 1)
        guess = min(guess, highest, most or highest)
        if guess <= near_enough and (guess != most or guess == fitting):
            break
        peaks[guess] = peak_at(guess)
    return _largest_fitting(peaks, limit)


def _largest_fitting(peaks: dict[int, int], limit: int) -> int:
    return max((size for size, peak in peaks.items() if peak <= limit), default=0)
