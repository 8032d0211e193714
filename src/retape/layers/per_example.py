"""Exact per-example gradients from captured calls."""

from collections.abc import Mapping

import torch
from torch import Tensor

from retape.layers.analysis import analyse, full_precision
from retape.layers.fallback import fallback_gradients
from retape.layers.pieces import parameters_of
from retape.layers.probe import probe, rounding
from retape.layers.record import pull_back
from retape.layers.recorder import Recorder
from retape.layers.uses import example_gradients, make_use


def per_example_gradients(
    recorder: Recorder, per_example: Tensor, parameters: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Use the layer rules where each row provably serves one example, else the fallback."""
    records, bindings, unruled, _ = analyse(recorder, per_example, list(parameters.values()))
    batch = len(per_example)
    totals: dict[int, Tensor] = {}
    rest = {id(parameter): parameter for parameter in unruled}
    with full_precision(parameters.values()):
        plain = pull_back(per_example, torch.ones_like(per_example), [b.record for b in bindings])
        layouts = probe(per_example, bindings, plain, 1.0, rounding(per_example, records))
        for binding in bindings:
            use, layout = make_use(binding, plain), layouts.get(binding.key)
            if layout is not None and layout.exact:
                for parameter, share in example_gradients(use, layout, batch):
                    key = id(parameter)
                    totals[key] = totals[key] + share if key in totals else share
            elif binding.key in layouts or use.grad.any():
                rest.update((id(p), p) for p in parameters_of(binding.piece))
        collected = fallback_gradients(per_example, records, list(rest.values()), 1.0, False)
        totals.update((key, collector.result()) for key, collector in collected.items())
        return {
            name: totals[id(p)].to(p.dtype) if id(p) in totals else p.new_zeros(batch, *p.shape)
            for name, p in parameters.items()
        }
