"""Read a stored optimizer state, trusting none of it.

Every read says what it expects. A failure names the place, and comes before any change.
"""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from retape._core.errors import UsageError
from retape.optim.options import check_options, is_plain_tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Stored:
    """A value from a state_dict, and the path to it."""

    value: Any
    path: str = "state_dict"

    def refuse(self, expected: str) -> NoReturn:
        value = self.value
        if is_plain_tensor(value):
            found = f"a {value.dtype} tensor of shape {tuple(value.shape)}"
        else:
            found = f"a dict of {list(value)}" if isinstance(value, Mapping) else repr(value)
        raise UsageError(
            f"{self.path} should be {expected}, but is {found[:200]}. The state is damaged, or is "
            "for another optimizer, and none of it was loaded. Load an earlier one."
        )

    def __getitem__(self, key: Any) -> "Stored":
        if not isinstance(self.value, Mapping) or key not in self.value:
            self.refuse(f"a dict with the key {key!r}")
        return Stored(self.value[key], f"{self.path}[{key!r}]")

    def having(self, keys: Iterable[Any]) -> "Stored":
        """Expect a dict with exactly these keys."""
        keys = list(keys)
        if not isinstance(self.value, Mapping) or set(self.value) != set(keys):
            self.refuse(f"a dict of {keys}")
        return self

    def entries(self) -> list[tuple["Stored", "Stored"]]:
        """Expect a dict, and return its keys and values."""
        if not isinstance(self.value, Mapping):
            self.refuse("a dict")
        return [(Stored(key, f"A key of {self.path}"), self[key]) for key in self.value]

    def items(self, length: int | None = None) -> list["Stored"]:
        """Expect a list."""
        if not isinstance(self.value, list | tuple) or length not in (None, len(self.value)):
            self.refuse("a list" if length is None else f"a list of {length}")
        return [Stored(item, f"{self.path}[{i}]") for i, item in enumerate(self.value)]

    def of_type(self, kind: type[T]) -> T:
        if type(self.value) is not kind:
            self.refuse(f"of type {kind.__name__}")
        return self.value

    def among(self, choices: Collection[T]) -> T:
        if not any(type(self.value) is type(c) and self.value == c for c in choices):
            self.refuse(" or ".join(map(repr, choices)))
        return self.value  # type: ignore[no-any-return]

    def integer(self, low: int = 0, high: float = sys.maxsize) -> int:
        if type(self.value) is not int or not low <= self.value <= high:
            self.refuse(f"an integer from {low} to {high}")
        return self.value

    def number(self, low: float = 0.0) -> float:
        real = isinstance(self.value, int | float) and not isinstance(self.value, bool)
        if not real or not low <= self.value <= sys.float_info.max:
            self.refuse(f"a finite number of at least {low}")
        return self.value  # type: ignore[no-any-return]

    def tensor(
        self,
        shape: Sequence[int | None],
        dtypes: Collection[torch.dtype],
        device: torch.device,
        cast: torch.dtype | None = None,
    ) -> Tensor:
        """Expect a tensor, and return a copy on `device`, which is finite even after any `cast`.

        In `shape`, None stands for any size.
        """
        value = self.value
        if not is_plain_tensor(value) or value.dtype not in dtypes:
            self.refuse(f"a dense tensor of {' or '.join(map(str, dtypes))}")
        sizes = zip(shape, value.shape, strict=False)
        if value.dim() != len(shape) or any(wanted not in (None, size) for wanted, size in sizes):
            self.refuse(f"of shape {tuple(shape)}")
        copy: Tensor = value.detach().to(device, cast, copy=True)
        if not copy.isfinite().all():
            self.refuse(f"free of NaN and infinity in {copy.dtype}")
        return copy


WIDE = (torch.float32, torch.float64)


def open_state(
    state_dict: object, title: str, versions: Sequence[int], groups: Sequence[Mapping[str, Any]]
) -> tuple[Stored, int]:
    """Return the "curvature" entry and its format, if it is for parameters like these."""
    curvature = state_dict.get("curvature") if isinstance(state_dict, Mapping) else None
    version = curvature.get("version") if isinstance(curvature, Mapping) else None
    if type(version) is not int or version not in versions:
        found = f"no {title} curvature" if version is None else f"curvature in format {version!r}"
        raise UsageError(
            f"This state_dict holds {found}, and this retape reads up to format {max(versions)}. "
            "Load all of what the optimizer's state_dict() returned, with the version of retape "
            "that wrote it or a later one."
        )
    stored = Stored(state_dict)["curvature"]
    found_shapes = [[n.integer() for n in shape.items()] for shape in stored["shapes"].items()]
    shapes = [list(parameter.shape) for group in groups for parameter in group["params"]]
    if found_shapes != shapes:
        raise UsageError(
            f"This state_dict is for parameters of shapes {found_shapes}, but the optimizer "
            f"has {shapes}. Build it on the same model, with the same parameter groups."
        )
    return stored, version


def check_groups(
    state: Stored,
    groups: Sequence[Mapping[str, Any]],
    options: Collection[str],
    optional: Collection[str] = (),
) -> None:
    """Check the entry "param_groups", which torch loads without a look."""
    first = 0
    for stored, group in zip(state["param_groups"].items(len(groups)), groups, strict=True):
        size = len(group["params"])
        for index, entry in enumerate(stored["params"].items(size), first):
            entry.among([index])
        first += size
        names = [name for name in options if name in stored.value or name not in optional]
        check_options(stored.path, names, stored.value)
