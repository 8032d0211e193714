"""What can go wrong with saved tensors."""

from retape._core.errors import RetapeError


class BudgetError(RetapeError):
    """A forward pass needed more than the budget.

    Attributes:
        minimum: The least budget that it would meet. Backward may then replay a great deal.
        usable: A budget at which backward replays about one forward pass.
    """

    def __init__(self, message: str, minimum: int = 0, usable: int = 0) -> None:
        super().__init__(message)
        self.minimum, self.usable = minimum, max(usable, minimum)


class RestoreError(RetapeError):
    """A saved tensor cannot be given back as it was. `restore` adds which one."""


def exclusion_advice(name: str) -> str:
    return f'If {name} is not repeatable, exclude it with Rule(Keep(), producer="{name}").'
