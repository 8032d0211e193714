"""The errors for a saved tensor that cannot be given back."""

from collections import deque
from typing import NoReturn

from retape.saved.errors import RestoreError, exclusion_advice
from retape.saved.info import place, tags_of_views, tags_on
from retape.saved.policies.base import policy_name
from retape.saved.store import Handle, Origin, Refusal, Value

_FIX = "Make such changes after backward, or keep the tensor with a Keep() rule."
_LONGEST_SEARCH = 64
_UNUSABLE = {
    "missing": "Its input {} is no longer stored. " + _FIX,
    "resized": "The storage of its input {} was freed or resized. " + _FIX,
    "modified": "It is recomputed from {}, which was modified in place after the forward pass used "
    "it. " + _FIX,
    "different": "Running its operator again gave other tensors than {}. " + _FIX,
    "freed": "Its storage was freed or resized. Do that after backward.",
}


def refuse(reason: Refusal, value: Value) -> NoReturn:
    what = "a parameter" if value.origin is Origin.PARAMETER else "a tensor"
    origin = f" from {value.producer}" if value.producer else ""
    described = f"{what} of shape {tuple(value.layout.size)}{origin}"
    raise RestoreError(_UNUSABLE[reason].format(described))


def refuse_written(handle: Handle, version: int) -> NoReturn:
    raise written(_place_of(handle), version, handle.version)


def explain(handle: Handle, error: BaseException) -> None:
    if isinstance(error, RestoreError):
        error.args = (f"Cannot restore {_place_of(handle)}. {error}",)


def _place_of(handle: Handle) -> str:
    tag = next(reversed(tags_on(handle.names, handle.layout)), None)
    return place(handle.module, handle.producer, tag)


def written(where: str, version: int, expected: int) -> RestoreError:
    return RestoreError(
        f"One of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {where} is at version {version}; expected version "
        f"{expected}. Write to a clone, or, for a buffer that is updated step by step, tag "
        "it and use an Undo() rule."
    )


class Mismatch:
    """The message for a failed checksum. The failure may be known only after the value is gone."""

    def __init__(self, value: Value) -> None:
        self.place, self.producer = value.place, value.producer
        self.policy = None if value.packed is None else policy_name(value.packed.policy)
        self.inverse = value.is_inverted
        self.suspect = None if self.policy or self.inverse else _nearest_foreign_code(value)

    def __call__(self) -> str:
        module, views = self.place
        tags = tags_of_views(views)
        where = place(module, self.producer, tags[-1] if tags else None)
        start = f"The checksum of {where} differs from the original's"
        if self.policy is not None:
            return (
                f"{start}: {self.policy} claims to be lossless, but its stored copy came back "
                "changed. If it moves tensors in the background, a write through NumPy or .data "
                "can do that."
            )
        if self.inverse:
            return (
                f"{start} after rebuilding. The inverse is not exact (undoing a float addition is "
                "not), or one of its inputs was changed. Use Undo(), or rebuild(..., exact=False) "
                "to allow drift."
            )
        if self.suspect is not None:
            return (
                f"{start} after running {self.suspect} again. {exclusion_advice(self.suspect)} "
                "Otherwise something that it reads was changed since the forward pass, or a "
                "thread that started since then drew random numbers at the same time."
            )
        return (
            f"{start} after recomputing. Something that it depends on was changed behind "
            "autograd's back (through .data, NumPy, a raw pointer or a fused optimizer), or a "
            f"backend setting such as the thread count changed. {_FIX}"
        )


def _nearest_foreign_code(value: Value) -> str | None:
    """Name a Function or custom operator that ran, unchecked, on the way to `value`."""
    queue, seen = deque([value]), {value.id}
    while queue and len(seen) < _LONGEST_SEARCH:
        recipe = queue.popleft().recipe
        if recipe is None:
            continue
        if not recipe.inverse and not recipe.name.startswith("aten."):
            return recipe.name
        unchecked = [p for p in recipe.parents if p.checksum is None and p.id not in seen]
        seen.update(parent.id for parent in unchecked)
        queue += unchecked
    return None
