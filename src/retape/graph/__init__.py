"""Drop the history behind a tensor after it has been used, and train on streams that way."""

from retape.graph.batching import ContinuousBatch
from retape.graph.cutting import cut
from retape.graph.window import Window

__all__ = ["ContinuousBatch", "Window", "cut"]
