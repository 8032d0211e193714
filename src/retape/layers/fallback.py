"""True per-example gradients of parameters that no layer rule accounts for.

The quick way runs the parameter's module again under `vmap`, with a copy of the parameter for
each example. That presumes a lot (batch first, no randomness, no use elsewhere), so the result
is checked against autograd every time. The sure way is one backward pass for each example.
"""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from retape._core.errors import RetapeError, RetapeWarning
from retape._core.pytree import flatten, unflatten
from retape._torch.module_hooks import has_other_hooks
from retape.layers.audit import is_overwritten
from retape.layers.probe import probe_weights, rounding
from retape.layers.record import Gradients, Record, pull_back, uniform, widened
from retape.layers.recorder import Recorder
from retape.layers.selection import own_parameters

_CHUNK_ELEMENTS = 1 << 24
_IMMUTABLE = (bool, int, float, complex, str, type(None), torch.dtype, torch.device)
_TABLES = frozenset(vars(nn.Module()))  # every module's own bookkeeping
_FEW_PASSES = 8  # that are not worth a warning

_warned = WeakTensorKeyDictionary()  # parameters that are known to take the slow way


@dataclass
class Collector:
    """Gathers one parameter's gradients, or, to save memory, only the sum of their squares."""

    squares: bool
    replayed: bool = False
    parts: list[Tensor] = field(default_factory=list)

    def add(self, gradients: Tensor) -> None:
        if self.squares:
            self.parts = [sum(self.parts, gradients.square().sum(0))]
        else:
            self.parts.append(gradients)

    def result(self) -> Tensor:
        return self.parts[0] if len(self.parts) == 1 else torch.cat(self.parts)


def fallback_gradients(
    recorder: Recorder,
    per_example: Tensor,
    records: Sequence[Record],
    parameters: Sequence[Tensor],
    scale: float,
    squares: bool,
) -> dict[int, Collector]:
    """Collect the gradients of `per_example`, by id(parameter). Backward passes carry `scale`."""
    if not parameters:
        return {}
    done = _by_replay(per_example, records, parameters, scale, squares)
    rest = [parameter for parameter in parameters if id(parameter) not in done]
    done.update((id(parameter), Collector(squares)) for parameter in rest)
    for example in range(len(per_example) if rest else 0):
        weights = torch.zeros_like(per_example)
        weights[example] = 1
        gradients = pull_back(per_example, weights * scale, (), rest)
        for p in rest:
            gradient = gradients[id(p)] if id(p) in gradients else torch.zeros_like(p)
            done[id(p)].add(widened(gradient)[None] / scale)
    fresh = [p for p in rest if p not in _warned and len(per_example) > _FEW_PASSES]
    # A batch that is not finite fails every check, and says nothing about the next one.
    if fresh and all(part.isfinite().all() for p in rest for part in done[id(p)].parts):
        _warned.update((p, True) for p in fresh)
        warnings.warn(_slowness(recorder, fresh, len(per_example)), RetapeWarning, stacklevel=4)
    return done


def _slowness(recorder: Recorder, parameters: Sequence[Tensor], batch: int) -> str:
    names = ", ".join(repr(recorder.name_of(parameter)) for parameter in parameters[:5])
    more = f" and {len(parameters) - 5} more" * (len(parameters) > 5)
    return (
        f"Parameters {names}{more} take one backward pass for each example, here {batch}. The "
        "result is exact, but slow. If examples interact, as under BatchNorm in training mode, use "
        "eval mode or GroupNorm. If the losses of several forward passes were concatenated, pass "
        "each on its own. If sequences are packed end to end, pad them. If the loss holds "
        "derivatives of the network, take the curvature from its output. For a fused layer such as "
        "LSTM, use its cell. Otherwise register a layer rule, or freeze the parameters."
    )


def _by_replay(
    per_example: Tensor,
    records: Sequence[Record],
    parameters: Sequence[Tensor],
    scale: float,
    squares: bool,
) -> dict[int, Collector]:
    wanted = {id(parameter) for parameter in parameters}
    calls: dict[Record, dict[str, nn.Parameter]] = {}
    for record in records:
        if record.module is not None and not is_overwritten(record):
            owned = own_parameters(record.module).items()
            if chosen := {name: p for name, p in owned if id(p) in wanted}:
                calls[record] = chosen
    involved = {id(p): p for chosen in calls.values() for p in chosen.values()}
    if not involved:
        return {}

    batch, weights = len(per_example), probe_weights(per_example)
    plain = pull_back(per_example, uniform(per_example, scale), list(calls))
    expected = pull_back(per_example, weights * scale, (), list(involved.values()))
    collectors = {key: Collector(squares, replayed=True) for key in involved}
    errors = {key: widened(expected.get(key, torch.zeros_like(p))) for key, p in involved.items()}
    errors = {key: gradient / scale for key, gradient in errors.items()}
    sizes = {key: torch.linalg.vector_norm(total).square() for key, total in errors.items()}
    step = max(1, _CHUNK_ELEMENTS // max(1, sum(p.numel() for p in involved.values())))
    for start in range(0, batch, step):
        chunk = slice(start, min(start + step, batch))
        totals: dict[int, Tensor] = {}
        for record, chosen in calls.items():
            if not any(id(p) in collectors for p in chosen.values()):
                continue
            try:
                shares = _replay(record, chosen, plain, chunk, batch)
            except Exception:  # whatever cannot be replayed takes the sure way
                for parameter in chosen.values():
                    collectors.pop(id(parameter), None)
                continue
            for parameter, share in zip(chosen.values(), shares, strict=True):
                totals[id(parameter)] = totals.get(id(parameter), 0) + widened(share) / scale
        for key, collector in collectors.items():
            collector.add(totals[key])
            errors[key] -= torch.tensordot(weights[chunk].to(totals[key]), totals[key], 1)
            sizes[key] += torch.linalg.vector_norm(totals[key]).square()
    noise = rounding(per_example, records)
    return {
        key: collector
        for key, collector in collectors.items()
        if torch.linalg.vector_norm(errors[key]) <= noise * sizes[key].sqrt()
    }


def _replay(
    record: Record, chosen: Mapping[str, Tensor], gradients: Gradients, chunk: slice, batch: int
) -> tuple[Tensor, ...]:
    module = record.module
    assert module is not None
    leaves, structure = flatten((record.args, record.kwargs))
    if has_other_hooks(module) or not all(isinstance(x, (Tensor, *_IMMUTABLE)) for x in leaves):
        raise RetapeError("A second call would be noticed, by a hook or by a cache argument.")
    split = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.shape[:1] == (batch,)]
    live = [(i, gradients[o.key]) for i, o in enumerate(record.outputs) if o and o.key in gradients]
    state = {name: parameter.detach() for name, parameter in module.named_parameters()}
    state.update((name, buffer.clone()) for name, buffer in module.named_buffers())

    def one_example(own: dict[str, Tensor], rows: list[Tensor]) -> list[Tensor]:
        given = [
            x.clone() if isinstance(x, Tensor) and i not in split else x
            for i, x in enumerate(leaves)
        ]
        for index, row in zip(split, rows, strict=True):
            given[index] = row[None].clone()
        output = torch.func.functional_call(module, state | own, *unflatten(given, structure))
        returned = flatten(output)[0]
        return [returned[index].squeeze(0) for index, _ in live]

    count = chunk.stop - chunk.start
    copies = {n: p.detach().expand(count, *p.shape).requires_grad_() for n, p in chosen.items()}
    with torch.enable_grad(), _as_recorded(module, record.autocast):
        outputs = torch.vmap(one_example)(copies, [leaves[index][chunk] for index in split])
    pairs = [(y, g[chunk]) for y, (_, g) in zip(outputs, live, strict=True) if y.requires_grad]
    return torch.autograd.grad(
        [y for y, _ in pairs], list(copies.values()), [g for _, g in pairs], materialize_grads=True
    )


@contextlib.contextmanager
def _as_recorded(module: nn.Module, autocast: dict[str, torch.dtype]) -> Iterator[None]:
    """Restore the call's autocast, and afterwards undo what `forward` did to its attributes."""
    attributes = [(vars(child), dict(vars(child))) for child in module.modules()]
    public = [x for _, before in attributes for name, x in before.items() if name not in _TABLES]
    held = [x for x in public if type(x) in (list, dict, set)]
    contents = [(container, container.copy()) for container in held]
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "There is a performance drop")
        for device, dtype in autocast.items():
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        try:
            yield
        finally:
            for current, before in attributes:
                for name in current.keys() - before.keys():
                    del current[name]
                current.update(before)
            for container, content in contents:
                if isinstance(container, list):
                    container[:] = content
                elif container or content:
                    container.clear()
                    container.update(content)
