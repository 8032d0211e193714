"""What SR remembers, and its stored format.

Format 2 has each batch's "weights" in place of format 1's number of "examples", and adds "flipped"
to the terms of a gradient.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from msgspec import Meta, Struct
from torch import Tensor

from retape.layers.factored import ExampleGrads, Outer
from retape.optim.samples import Rows
from retape.optim.stored import WIDE, Groups, copied, open_state, read, read_groups, refuse

VERSION = 2
_Examples: Any = Annotated[int, Meta(ge=1, le=2**24)]


class State(NamedTuple):
    """The batches since the last step, and its flat direction by the index of each parameter."""

    batches: list[Rows]
    previous: dict[int, Tensor]


class _Term(Struct, forbid_unknown_fields=True):
    left: Tensor
    right: Tensor
    height: Annotated[int, Meta(ge=1)]
    flipped: bool


class _Batch(Struct, forbid_unknown_fields=True):
    weights: Tensor
    imaginary: bool
    gradients: list[Any]  # None, a tensor or terms, for each parameter


class _Stored(Struct, forbid_unknown_fields=True):
    previous: list[Tensor | None]
    batches: list[_Batch]


def dump(state: State, parameters: Sequence[Tensor]) -> dict[str, Any]:
    """Return only what `torch.load(weights_only=True)` accepts.

    Lists have an entry for each parameter, so that a lost entry shows.
    """

    def plain(grads: ExampleGrads | None) -> Any:
        return [term._asdict() for term in grads] if isinstance(grads, list) else grads

    indices = range(len(parameters))
    return {
        "version": VERSION,
        "shapes": [list(parameter.shape) for parameter in parameters],
        "previous": [state.previous.get(index) for index in indices],
        "batches": [
            batch._asdict() | {"gradients": [plain(batch.gradients.get(i)) for i in indices]}
            for batch in state.batches
        ],
    }


def restore(
    state_dict: Mapping[str, Any], groups: Groups, options: Collection[str]
) -> tuple[State, dict[str, Any]]:
    """Check all of a state_dict, and invert `dump` onto the parameters' devices."""
    raw, version = open_state(state_dict, "SR", VERSION, groups)
    if version < 2:
        entries = read(raw.get("batches"), list[dict[str, Any]], "curvature.batches")
        for entry in entries:
            examples = read(entry.pop("examples", None), _Examples, "curvature.batches")
            entry["weights"] = torch.ones((), dtype=torch.float64, device="cpu").expand(examples)
        raw["batches"] = entries
    stored = read(raw, _Stored, "curvature")
    usual = {"param_groups": read_groups(state_dict, groups, options)}
    if read(state_dict.get("state"), dict[Any, Any], "state"):
        refuse("state", "Expected an empty dict")
    parameters = [parameter for group in groups for parameter in group["params"]]

    def present(entries: list[Any], where: str) -> list[tuple[int, Any, str, Tensor]]:
        if len(entries) != len(parameters):
            refuse(where, f"Expected {len(parameters)} entries, got {len(entries)}")
        found = enumerate(entries)
        return [(i, x, f"{where}[{i}]", parameters[i]) for i, x in found if x is not None]

    previous = {
        index: copied(entry, where, [_elements(p)], [torch.float64], p.device)
        for index, entry, where, p in present(stored.previous, "curvature.previous")
    }
    batches: list[Rows] = []
    for place, batch in enumerate(stored.batches):
        where, examples = f"curvature.batches[{place}]", batch.weights.numel()
        found = present(batch.gradients, f"{where}.gradients")
        gradients = {
            i: _gradients(entry, path, examples, p, version) for i, entry, path, p in found
        }
        weights = copied(batch.weights, f"{where}.weights", [examples], [torch.float64], "cpu")
        if (weights < 0).any() or not weights.any():
            refuse(f"{where}.weights", "Expected none that are negative, and some that are not 0")
        is_second = bool(batches) and not batches[-1].imaginary
        if batch.imaginary and not (is_second and torch.equal(batches[-1].weights, weights)):
            refuse(where, "An imaginary part must follow the real part of the same examples")
        batches.append(Rows(weights, batch.imaginary, gradients))
    return State(batches, previous), usual


def _elements(parameter: Tensor) -> int:
    return parameter.numel() * (1 + parameter.is_complex())


def _gradients(
    stored: Any, where: str, examples: int, parameter: Tensor, version: int
) -> ExampleGrads:
    device, elements = parameter.device, _elements(parameter)
    if not isinstance(stored, list) or not stored:
        return copied(read(stored, Tensor, where), where, [examples, elements], WIDE, device)
    if version < 2:
        stored = [term | {"flipped": False} for term in read(stored, list[dict[str, Any]], where)]
    terms: list[Outer] = []
    for term in read(stored, list[_Term], where):
        groups, positions, width = term.right.shape[1:] if term.right.dim() == 4 else (0, 0, 0)
        right = copied(term.right, where, [examples, groups, positions, width], WIDE, device)
        if term.left.dim() == 3:
            left = copied(term.left, where, [examples, 1, positions], [torch.int64], device)
            if ((left < 0) | (left >= term.height)).any():
                refuse(where, f"Expected indices below {term.height}")
        else:
            left = copied(term.left, where, [*right.shape[:3], term.height], WIDE, device)
        terms.append(Outer(left, right, term.height, term.flipped))
        if groups * term.height * width != elements or terms[-1].shape != terms[0].shape:
            refuse(where, f"Expected the sides of one matrix of {elements} elements")
    return terms
