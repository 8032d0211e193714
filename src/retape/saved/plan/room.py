"""How much room a trace needs, for backward to replay each operator about once."""

import bisect
import itertools
import math

from retape.saved.trace import Trace

_MANY_READERS = 8
_SHARED_AT_ONCE = 4


def comfortable_room(trace: Trace) -> int:
    """Return bytes for the checkpoints, for one segment, and for what many operators read.

    With n bytes saved and checkpoints of c bytes, the first two take 2 * sqrt(n * c) at the least
    (Chen et al. 2016, arXiv 1604.06174). A greedy plan wants half as much again.
    """
    remade = [buffer for buffer in trace.buffers.values() if buffer.maker >= 0]
    sizes = sorted(buffer.nbytes for buffer in remade if buffer.position >= 0)
    total = sum(sizes)
    middle = bisect.bisect_left(list(itertools.accumulate(sizes)), total / 2)
    typical = sizes[middle] if sizes else 0  # the median, weighted by size
    shared = sorted(buffer.nbytes for buffer in remade if buffer.readers > _MANY_READERS)
    return min(int(3 * math.sqrt(total * typical)), total) + sum(shared[-_SHARED_AT_ONCE:])
