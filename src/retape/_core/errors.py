"""The base classes of retape's errors and warnings."""


class RetapeError(RuntimeError):
    """Base class of every error that retape raises.

    Errors for bad arguments are also a `ValueError` and a `TypeError`.

    Example:
        ```py
        try:
            loss.backward()
        except retape.RetapeError:
            optimizer.zero_grad()  # the gradients of a failed pass are of no use
            raise
        ```
    """


class UsageError(RetapeError, ValueError, TypeError):
    """An argument that retape cannot accept. The message says what to pass instead."""


class RetapeWarning(UserWarning):
    """Gradients are right, but something is probably not what was meant.

    For example, a peak was missed, backward thrashed, a rule matched nothing, an attached model ran
    without its tape, or the C++ could not be built.

    Example:
        ```py
        warnings.simplefilter("error", retape.RetapeWarning)
        ```
    """
