"""What happened, as plain data: operators and buffers by integer id. Nothing here is a tensor."""

from retape.saved.trace.facts import Buffer, Entry, News, Op, Trace

__all__ = ["Buffer", "Entry", "News", "Op", "Trace"]
