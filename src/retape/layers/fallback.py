"""True per-example gradients of parameters that no layer rule accounts for.

The quick way runs the parameter's module again under `vmap`, with a copy of the parameter for
each example. That presumes a lot (batch first, no randomness, no use elsewhere), so the result
is checked against autograd every time. The sure way is one backward pass for each example.
"""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.utils.weak import WeakTensorKeyDictionary

from retape._core.errors import RetapeError, RetapeWarning
from retape._core.pytree import flatten, unflatten
from retape._torch.module_hooks import has_other_hooks
from retape.layers.analysis import Analysis
from retape.layers.audit import is_overwritten
from retape.layers.record import Gradients, Record, widened
from retape.layers.recorder import Recorder
from retape.layers.selection import own_parameters

_CHUNK_ELEMENTS = 1 << 24
_IMMUTABLE = (bool, int, float, complex, str, type(None), torch.dtype, torch.device)
_TABLES = frozenset(vars(nn.Module()))  # every module's own bookkeeping
_FEW_PASSES = 8  # that are not worth a warning

_warned = WeakTensorKeyDictionary()  # parameters that are known to take the slow way


@dataclass
class Collector:
    """Gathers one parameter's gradients, or, given weights, the weighted sum of their squares."""

    weights: Tensor | None
    replayed: bool = False
    parts: list[Tensor] = field(default_factory=list)

    def add(self, gradients: Tensor, examples: slice) -> None:
        if self.weights is None:
            self.parts.append(gradients)
        else:
            term = torch.tensordot(self.weights[examples].to(gradients), gradients.square(), 1)
            self.parts = [sum(self.parts, term)]

    def result(self) -> Tensor:
        return self.parts[0] if len(self.parts) == 1 else torch.cat(self.parts)


def irregular_weights(batch: int) -> Tensor:
    """Return fixed weights near 1 and -1, under which examples' gradients do not cancel."""
    index = torch.arange(batch, device="cpu")
    return (0.5 + index * math.pi % 1) * (1 - 2 * (index % 2))


def fallback_gradients(
    analysis: Analysis, parameters: Sequence[Tensor], weights: Tensor | None = None
) -> dict[int, Collector]:
    """Collect the examples' gradients by id(parameter), or their squares under `weights`."""
    if not parameters:
        return {}
    recorder, batch = analysis.recorder, analysis.batch
    done = _by_replay(analysis, parameters, weights)
    rest = [parameter for parameter in parameters if id(parameter) not in done]
    done.update((id(parameter), Collector(weights)) for parameter in rest)
    for example in range(batch if rest else 0):
        gradients = analysis.pull(torch.arange(batch) == example, (), rest)
        for p in rest:
            gradient = gradients[id(p)] if id(p) in gradients else torch.zeros_like(p)
            done[id(p)].add(widened(gradient)[None] / analysis.scale, slice(example, example + 1))
    fresh = [p for p in rest if p not in _warned and batch > _FEW_PASSES]
    # A batch that is not finite fails every check, and says nothing about the next one.
    if fresh and all(part.isfinite().all() for p in rest for part in done[id(p)].parts):
        _warned.update((p, True) for p in fresh)
        warnings.warn(_slowness(recorder, fresh, batch), RetapeWarning, stacklevel=4)
    return done


def _slowness(recorder: Recorder, parameters: Sequence[Tensor], batch: int) -> str:
    names = ", ".join(repr(recorder.name_of(parameter)) for parameter in parameters[:5])
    more = f" and {len(parameters) - 5} more" * (len(parameters) > 5)
    return (
        f"Parameters {names}{more} take one backward pass for each example, here {batch}. The "
        "result is exact, but slow. If examples interact, as under BatchNorm in training mode, use "
        "eval mode or GroupNorm. If the loss holds derivatives of the network, take the curvature "
        "from its output. For a fused layer such as LSTM, use its cell. Otherwise register a layer "
        "rule, or freeze the parameters."
    )


def _by_replay(
    analysis: Analysis, parameters: Sequence[Tensor], given_weights: Tensor | None
) -> dict[int, Collector]:
    wanted = {id(parameter) for parameter in parameters}
    calls: dict[Record, dict[str, nn.Parameter]] = {}
    for record in analysis.graph.records:
        if record.module is not None and not is_overwritten(record):
            owned = own_parameters(record.module).items()
            if chosen := {name: p for name, p in owned if id(p) in wanted}:
                calls[record] = chosen
    involved = {id(p): p for chosen in calls.values() for p in chosen.values()}
    if not involved:
        return {}

    batch, scale = analysis.batch, analysis.scale
    weights = irregular_weights(batch).to(analysis.graph.loss.dtype)
    plain = analysis.pull(torch.ones(batch), list(calls))
    with torch.no_grad():
        expected = analysis.pull(weights, (), list(involved.values()))
    collectors = {key: Collector(given_weights, replayed=True) for key in involved}
    errors = {k: widened(expected.get(k, torch.zeros_like(p))) / scale for k, p in involved.items()}
    sizes = {key: vector_norm(total).square() for key, total in errors.items()}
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
            collector.add(totals[key], chunk)
            rows = totals[key].detach()
            errors[key] -= torch.tensordot(weights[chunk].to(rows), rows, 1)
            sizes[key] += vector_norm(rows).square()
    fit = [k for k, e in errors.items() if vector_norm(e) < analysis.noise * sizes[k].sqrt()]
    if not torch.is_grad_enabled():  # a wrong replay of zeros shows only in their derivatives
        fit += [key for key, error in errors.items() if not error.any()]
    return {key: collectors[key] for key in fit if key in collectors}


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
    state: dict[str, Tensor] = dict(module.named_parameters())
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

    count, create_graph = chunk.stop - chunk.start, torch.is_grad_enabled()
    with torch.enable_grad(), _as_recorded(module, record.autocast):
        copies = {name: p.expand(count, *p.shape) for name, p in chosen.items()}
        outputs = torch.vmap(one_example)(copies, [leaves[index][chunk] for index in split])
    pairs = [(y, g[chunk]) for y, (_, g) in zip(outputs, live, strict=True) if y.requires_grad]
    ys, grads = zip(*pairs, strict=True)
    wanted = list(copies.values())
    return torch.autograd.grad(ys, wanted, grads, create_graph=create_graph, materialize_grads=True)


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
