"""Everything that K-FAC knows about curvature."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from retape.layers.uses import Layout
from retape.optim.blocks import Estimate, average, normalize
from retape.optim.form import Form
from retape.optim.statistics import Sums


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
