"""The base classes of retape's errors and warnings."""


class RetapeError(RuntimeError):
    """Base class of every error that retape raises."""


class UsageError(RetapeError, ValueError, TypeError):
    """An argument that retape cannot accept. The message says what to pass instead."""


class RetapeWarning(UserWarning):
    """Gradients are right, but something is probably not what was meant."""
