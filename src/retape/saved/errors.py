"""What can go wrong with saved tensors."""

import warnings

import torch

from retape._core.errors import RetapeError, RetapeWarning


class BudgetError(RetapeError):
    """A forward pass needed more than the budget.

    Attributes:
        minimum: The least budget that it would meet, in bytes. Backward may then replay a great
            deal. Later blocks that share the graph may need more. Rarely, so may the same pass,
            if it replays Functions, writes in place or computes a large tensor from a small input.
        usable: A budget at which backward replays about one forward pass.

    Example:
        ```py
        try:
            with tape:
                loss = model(x).sum()
        except retape.BudgetError as error:
            tape = retape.Tape(budget=error.usable)
        ```
    """

    def __init__(self, message: str, minimum: int = 0, usable: int = 0) -> None:
        super().__init__(message)
        self.minimum, self.usable = minimum, max(usable, minimum)


class RestoreError(RetapeError):
    """A saved tensor cannot be given back as it was. `refusals.explain` adds which one."""


class WarnOnce:
    """Gives one warning for each topic. A message without a topic is its own."""

    def __init__(self) -> None:
        self.topics: set[str] = set()

    def __call__(self, message: str, topic: str | None = None) -> None:
        topic = topic or message
        if topic not in self.topics:
            self.topics.add(topic)
            warnings.warn(message, RetapeWarning, stacklevel=2)


def is_out_of_memory(error: BaseException) -> bool:
    """Such an error is never wrapped, since a search for the batch size looks for it."""
    on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


def exclusion_advice(name: str) -> str:
    return f'If {name} is not repeatable, exclude it with Rule(Keep(), producer="{name}").'
