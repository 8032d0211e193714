"""What can go wrong with saved tensors."""

from retape._core.errors import RetapeError


class BudgetError(RetapeError):
    """A forward pass needed more than the budget. `minimum` is a budget that it would meet."""

    def __init__(self, message: str, minimum: int = 0) -> None:
        super().__init__(message)
        self.minimum = minimum


class RestoreError(RetapeError):
    """A saved tensor cannot be given back as it was. `restore` adds which one."""
