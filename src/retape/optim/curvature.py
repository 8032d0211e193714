"""Everything that K-FAC knows about curvature, and its stored format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from retape._core.errors import UsageError
from retape.layers.uses import Layout
from retape.optim.blocks import Estimate, average, normalize
from retape.optim.statistics import Form, Sums

VERSION = 1


@dataclass(frozen=True)
class Curvature:
    """Running averages, and the sums of the batches since the last step.

    Neither it nor its tensors ever change. The optimizer replaces it in one assignment, so a
    refused batch or Ctrl-C cannot leave half an update.
    """

    estimates: list[Estimate] = field(default_factory=list)
    pending: dict[Form, Sums] = field(default_factory=dict)
    examples: int = 0  # in `pending`
    updates: int = 0
    layouts: dict[str, Layout | None] = field(default_factory=dict)

    def with_batch(
        self, blocks: dict[Form, Sums], examples: int, layouts: dict[str, Layout | None]
    ) -> "Curvature":
        """Count one more batch toward the next step. `blocks` become the new totals."""
        for form, earlier in self.pending.items():
            if form in blocks:
                blocks[form].absorb(earlier)
        pending = self.pending | blocks
        return Curvature(
            self.estimates, pending, self.examples + examples, self.updates + 1, layouts
        )

    def averaged(
        self, pending: Mapping[Form, Sums], examples: int, decay: Callable[[int], float]
    ) -> list[Estimate]:
        """Return the estimates with `pending` folded in, changing nothing."""
        known = {estimate.form: estimate for estimate in self.estimates}
        fresh = [
            average(known.get(new.form), new, decay(new.form.members[0]))
            for new in normalize(pending, examples)
        ]
        renewed = {index for estimate in fresh for index in estimate.form.members}
        return [old for old in self.estimates if renewed.isdisjoint(old.form.members)] + fresh


def dump(curvature: Curvature, parameters: Sequence[Tensor]) -> dict[str, Any]:
    """Return only what `torch.load(weights_only=True)` accepts. Later steps do not change it."""
    return {
        "version": VERSION,
        "shapes": [list(parameter.shape) for parameter in parameters],
        "estimates": [vars(e) | {"form": e.form._asdict()} for e in curvature.estimates],
        "pending": [
            {
                "form": form._asdict(),
                "tensors": dict(sums.tensors),
                "counts": dict(sums.counts),
                "note": sums.note,
            }
            for form, sums in curvature.pending.items()
        ],
        "examples": curvature.examples,
        "updates": curvature.updates,
        "layouts": {key: layout and list(layout) for key, layout in curvature.layouts.items()},
    }


def restore(stored: Any, parameters: Sequence[Tensor]) -> Curvature:
    """Invert `dump`, onto the parameters' devices and without changing any dtype."""
    version = stored.get("version") if isinstance(stored, Mapping) else None
    if version != VERSION:
        found = "no K-FAC curvature" if version is None else f"curvature in format {version!r}"
        raise UsageError(
            f"This state_dict holds {found}, and this retape reads format {VERSION}. Load one "
            "from KFAC.state_dict(), with the version of retape that wrote it or a later one."
        )
    shapes = [list(parameter.shape) for parameter in parameters]
    if stored["shapes"] != shapes:
        raise UsageError(
            f"This state_dict is for parameters of shapes {stored['shapes']}, but the optimizer "
            f"has {shapes}. Build it on the same model, with the same parameter groups."
        )

    def moved(form: Form, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        device = parameters[form.members[0]].device
        return {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}

    estimates, pending = [], {}
    for entry in stored["estimates"]:
        form = Form(**entry["form"])
        tensors = {name: moved(form, entry[name]) for name in ("factors", "inverses")}
        estimates.append(Estimate(**entry | tensors | {"form": form}))
    for entry in stored["pending"]:
        form = Form(**entry["form"])
        pending[form] = Sums(moved(form, entry["tensors"]), dict(entry["counts"]), entry["note"])
    layouts = {key: found and Layout(*found) for key, found in stored["layouts"].items()}
    return Curvature(estimates, pending, stored["examples"], stored["updates"], layouts)
