"""Hugging Face transformers: a sliced loss, a bounded cache, and a tape for `Trainer`."""

from retape.integrations.transformers.cache import BoundedCache
from retape.integrations.transformers.eviction import KeepRecent, KeepSmallKeys
from retape.integrations.transformers.loss import chunked_loss
from retape.integrations.transformers.slicing import slice_head
from retape.integrations.transformers.stream import read_chunk
from retape.integrations.transformers.trainer import TapeCallback

__all__ = [
    "BoundedCache",
    "KeepRecent",
    "KeepSmallKeys",
    "TapeCallback",
    "chunked_loss",
    "read_chunk",
    "slice_head",
]
