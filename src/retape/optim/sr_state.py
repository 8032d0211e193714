"""What SR remembers, and its stored format."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from retape.layers.shares import Outer, Share
from retape.optim.samples import Rows
from retape.optim.stored import WIDE, Stored, check_groups, open_state

VERSION = 1


@dataclass(frozen=True)
class Memory:
    """The batches since the last step, and its flat direction by the index of each parameter.

    Neither it nor its tensors ever change: the optimizer replaces it in one assignment.
    """

    batches: tuple[Rows, ...] = ()
    previous: dict[int, Tensor] = field(default_factory=dict)


def dump(memory: Memory, parameters: Sequence[Tensor]) -> dict[str, Any]:
    """Return only what `torch.load(weights_only=True)` accepts.

    Lists have an entry for each parameter, so that a lost entry shows.
    """

    def plain(share: Share | None) -> Any:
        return [term._asdict() for term in share] if isinstance(share, list) else share

    indices = range(len(parameters))
    return {
        "version": VERSION,
        "shapes": [list(parameter.shape) for parameter in parameters],
        "previous": [memory.previous.get(index) for index in indices],
        "batches": [
            batch._asdict() | {"gradients": [plain(batch.gradients.get(i)) for i in indices]}
            for batch in memory.batches
        ],
    }


def restore(
    state_dict: object, groups: Sequence[Mapping[str, Any]], options: Collection[str]
) -> tuple[Memory, dict[int, Any]]:
    """Check all of a state_dict. Invert `dump` onto the parameters' devices, and add "state"."""
    stored, _ = open_state(state_dict, "SR", [VERSION], groups)
    stored.having(["version", "shapes", "previous", "batches"])
    check_groups(Stored(state_dict), groups, options)
    Stored(state_dict)["state"].having([])
    parameters = [parameter for group in groups for parameter in group["params"]]

    def present(entries: Stored) -> list[tuple[int, Stored, Tensor]]:
        found = enumerate(entries.items(len(parameters)))
        return [(i, entry, parameters[i]) for i, entry in found if entry.value is not None]

    previous = {
        index: entry.tensor([_elements(p)], [torch.float64], p.device)
        for index, entry, p in present(stored["previous"])
    }
    batches: list[Rows] = []
    for batch in stored["batches"].items():
        examples = batch.having(Rows._fields)["examples"].integer(1)
        follows_real = bool(batches) and batches[-1][:2] == (examples, False)
        imaginary = batch["imaginary"].among([False, True] if follows_real else [False])
        found = {i: _share(entry, examples, p) for i, entry, p in present(batch["gradients"])}
        batches.append(Rows(examples, imaginary, found))
    return Memory(tuple(batches), previous), {}


def _elements(parameter: Tensor) -> int:
    return parameter.numel() * (1 + parameter.is_complex())


def _share(stored: Stored, examples: int, parameter: Tensor) -> Share:
    device, elements = parameter.device, _elements(parameter)
    if not isinstance(stored.value, list) or not stored.value:
        return stored.tensor([examples, elements], WIDE, device)
    terms: list[Outer] = []
    for term in stored.items():
        right = term.having(Outer._fields)["right"].tensor([examples, *[None] * 3], WIDE, device)
        height = term["height"].among([terms[0].height]) if terms else term["height"].integer(1)
        if right.shape[1] * height * right.shape[3] != elements:
            term["right"].refuse(f"one side of a matrix of {elements} elements and height {height}")
        if isinstance(term["left"].value, Tensor) and term["left"].value.dim() == 3:
            left = term["left"].tensor([examples, 1, right.shape[2]], [torch.int64], device)
            if ((left < 0) | (left >= height)).any():
                term["left"].refuse(f"made of indices below {height}")
        else:
            left = term["left"].tensor([*right.shape[:3], height], WIDE, device)
        terms.append(Outer(left, right, height))
    return terms
