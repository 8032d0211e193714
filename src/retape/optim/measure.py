"""The backward passes that turn a capture and a per-example loss into curvature sums."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from retape.layers.analysis import analyse, full_precision
from retape.layers.fallback import fallback_gradients
from retape.layers.probe import probe, rounding
from retape.layers.record import listen, pull_back, uniform, widened
from retape.layers.recorder import Recorder
from retape.layers.selection import own_parameters
from retape.layers.uses import Layout, make_use
from retape.optim.statistics import Form, Sums, block_sums, magnitude

# Enough for half precision. Where nothing overflows, as in bfloat16, a GradScaler's scale doubles
# without end, and the squares of its gradients would overflow long before they do.
_LARGEST_SCALE = 2.0**24


def measure(
    recorder: Recorder,
    per_example: Tensor,
    parameters: Sequence[Tensor],
    options: Callable[[int], Mapping[str, Any]],
    layouts: dict[str, Layout | None],
    *,
    seed: int,
    scale: float,
    backward: Callable[[], object] | None,
) -> dict[Form, Sums]:
    """Return the batch's sums, and add newly found layouts to `layouts`.

    Every backward pass carries `scale` on each example's loss. If given, `backward` is such a
    pass that the caller wants run anyway; it comes last, since it frees the graph.
    """
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    records, bindings, unruled, claimed = analyse(recorder, per_example, trainable)
    batch, index = len(per_example), {id(p): i for i, p in enumerate(parameters)}
    given, scale = scale, math.copysign(min(abs(scale), _LARGEST_SCALE), scale)
    with full_precision(trainable):
        plain = None
        calls = [binding.record for binding in bindings]
        if any(binding.key not in layouts for binding in bindings):
            plain = pull_back(per_example, uniform(per_example, scale), calls)
            layouts.update(
                probe(per_example, bindings, plain, scale, rounding(per_example, records))
            )

        # Where rows cannot be assigned to examples, give each loss a random sign: the products
        # of different examples' gradients then cancel in expectation.
        signed = {}
        if shared := [b.record for b in bindings if b.key in layouts and layouts[b.key] is None]:
            generator = torch.Generator().manual_seed(seed)
            signs = 1 - 2 * torch.randint(2, (batch,), generator=generator, device="cpu")
            signed = pull_back(per_example, signs.to(per_example) * scale, shared)
        collected = fallback_gradients(per_example, records, unruled, scale, squares=True)

        if backward is not None:
            with torch.enable_grad():
                plain = listen(backward, calls)
            if scale != given:
                plain = {key: widened(grad) * (scale / given) for key, grad in plain.items()}
        elif plain is None:
            plain = pull_back(per_example, uniform(per_example, scale), calls)
        uses = []
        for binding in bindings:
            if binding.key in layouts:
                layout = layouts[binding.key]
                uses.append(make_use(binding, signed if layout is None else plain, layout))
            else:  # its gradient is zero, so any layout that fits will do, or it is not finite
                use = make_use(binding, plain)
                fits = [dim for dim, length in enumerate(use.rows) if length % batch == 0]
                uses.append(make_use(binding, plain, Layout(fits[0], False, True)) if fits else use)
        blocks = block_sums(uses, batch, index, options, scale)

    called = {r.module for r in records if r.module is not None} if collected else set()
    owned = {id(p) for module in called for p in own_parameters(module).values()}
    for key, collector in collected.items():
        note = "no layer rule" if key in owned else "no captured call of its layer"
        note = "also used outside its layer" if key in claimed else note
        note += "" if collector.replayed else "; one backward pass per example"
        sums = Sums({"diagonal": collector.result()}, {"examples": batch}, note)
        blocks[Form("diagonal", index[key])] = sums
    return blocks


def non_finite(blocks: Mapping[Form, Sums]) -> list[int]:
    """Return the parameters whose sums are not finite."""
    sizes = to_floats([magnitude(form, sums) for form, sums in blocks.items()])
    bad = [form for form, size in zip(blocks, sizes, strict=True) if not math.isfinite(size)]
    return sorted(index for form in bad for index in form.members)


def to_floats(scalars: Sequence[Tensor]) -> list[float]:
    """Read scalars with a single wait for the device."""
    if all(scalar.is_cpu for scalar in scalars):
        return [scalar.item() for scalar in scalars]
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).tolist()
