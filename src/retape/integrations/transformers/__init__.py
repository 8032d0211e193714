"""Hugging Face transformers: long texts through a bounded cache, and a tape for `Trainer`."""

from retape.integrations.transformers.cache import BoundedCache
from retape.integrations.transformers.eviction import KeepRecent, KeepSmallKeys
from retape.integrations.transformers.loss import chunked_loss
from retape.integrations.transformers.trainer import TapeCallback

__all__ = ["BoundedCache", "KeepRecent", "KeepSmallKeys", "TapeCallback", "chunked_loss"]
