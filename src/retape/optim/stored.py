"""Read a stored optimizer state, trusting none of it.

msgspec checks the structure and the numbers. Tensors, and what must fit the parameters, are checked
here. A failure names the place, and comes before any change.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import msgspec
import torch
from torch import Tensor

from retape._core.errors import UsageError
from retape._core.pytree import map_tensors
from retape.optim.options import Count, check_options, described, is_plain

T = TypeVar("T")
Groups = Sequence[Mapping[str, Any]]

WIDE = (torch.float32, torch.float64)


class StoredTensor:
    """Hides a tensor from msgspec, which would take one in a struct's place for a mapping."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def refuse(where: str, problem: str) -> NoReturn:
    """Raise for the entry at `where`, a path such as "curvature.estimates[0]"."""
    raise UsageError(
        f"state_dict.{where}: {problem}. The state is damaged, or is for another optimizer, and "
        "none of it was loaded. Load an earlier one."
    )


def read(value: object, kind: type[T], where: str) -> T:
    """Return `value` as the type `kind`. Tensors are not copied."""
    try:
        return msgspec.convert(value, kind, dec_hook=_unwrap)
    except Exception as error:  # an object that only looks like a mapping raises its own errors
        problem, _, path = str(error).partition(" - at `$")
        refuse(where + path.rstrip("`"), problem)


def _unwrap(kind: type, value: object) -> object:
    return value.tensor if isinstance(value, StoredTensor) else value


def copied(
    value: Tensor,
    where: str,
    shape: Sequence[int],
    dtypes: Collection[torch.dtype],
    device: torch.device | str,
    cast: torch.dtype | None = None,
) -> Tensor:
    """Return a copy on `device`, which is finite even after any `cast`."""
    if not is_plain(value) or value.dtype not in dtypes or value.shape != tuple(shape):
        kinds = " or ".join(map(str, dtypes))
        refuse(where, f"Expected a dense {kinds} {tuple(shape)}, got {described(value)}")
    copy = value.detach().to(device, cast, copy=True)
    if not copy.isfinite().all():
        refuse(where, f"Holds NaN or infinity in {copy.dtype}")
    return copy


def open_state(
    state_dict: Mapping[str, Any], title: str, latest: int, groups: Groups
) -> tuple[dict[str, Any], int]:
    """Return the rest of the "curvature" entry and its format, if it fits these parameters."""
    curvature = state_dict.get("curvature")
    stored = dict(curvature) if isinstance(curvature, Mapping) else {}
    version = stored.pop("version", None)
    if type(version) is not int or not 1 <= version <= latest:
        found = f"no {title} curvature" if version is None else f"curvature in format {version!r}"
        raise UsageError(
            f"This state_dict holds {found}, and this retape reads up to format {latest}. "
            "Load all of what the optimizer's state_dict() returned, with the version of retape "
            "that wrote it or a later one."
        )
    found_shapes = read(stored.pop("shapes", None), list[list[Count]], "curvature.shapes")
    shapes = [list(parameter.shape) for group in groups for parameter in group["params"]]
    if found_shapes != shapes:
        raise UsageError(
            f"This state_dict is for parameters of shapes {found_shapes}, but the optimizer "
            f"has {shapes}. Build it on the same model, with the same parameter groups."
        )
    return map_tensors(StoredTensor, stored), version


def read_groups(
    state_dict: Mapping[str, Any], groups: Groups, options: Collection[str], **added: Any
) -> list[dict[str, Any]]:
    """Check "param_groups", which torch does not, and fill in the options `added` since."""
    stored = read(state_dict.get("param_groups"), list[dict[str, Any]], "param_groups")
    indices = itertools.count()
    expected = [[next(indices) for _ in group["params"]] for group in groups]
    if read([own.get("params") for own in stored], list[list[int]], "param_groups") != expected:
        refuse("param_groups", f"Expected groups of the parameters {expected}")
    stored = [added | own for own in stored]
    for place, own in enumerate(stored):
        check_options(f"state_dict.param_groups[{place}]", options, own)
    return stored
