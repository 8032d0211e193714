"""True per-example gradients of parameters that neither a rule nor the graph accounts for.

The replay runs the parameter's module again under `vmap`, with a copy of the parameter for each
example. That presumes a lot (batch first, no randomness, no use elsewhere), so it is checked
against autograd every time. What fails takes the loop: a backward pass for each example.
"""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from retape._core.errors import RetapeError, RetapeWarning
from retape._core.pytree import flatten, unflatten
from retape._torch.module_calls import own_parameters
from retape._torch.module_hooks import has_other_hooks
from retape.layers.analysis import Analysis
from retape.layers.factored import norm, widened
from retape.layers.recorder import Gradients, Record

_CHUNK_ELEMENTS = 1 << 24
_IMMUTABLE = (bool, int, float, complex, str, type(None), torch.dtype, torch.device)
_BOOKKEEPING = frozenset(vars(nn.Module()))  # the attributes that every module has
_FEW_PASSES = 8  # that are not worth a warning

_warned = WeakTensorKeyDictionary()  # parameters that are known to take the loop

Parts = dict[Tensor, list[Tensor]]  # for each parameter, tensors to concatenate


def irregular_weights(batch: int) -> Tensor:
    """Return fixed weights near 1 and -1, under which examples' gradients do not cancel."""
    index = torch.arange(batch, device="cpu")
    return (0.5 + index * math.pi % 1) * (1 - 2 * (index % 2))


def listed(names: Sequence[str]) -> str:
    """Name a few parameters, for a message."""
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return "Parameters " + ", ".join(map(repr, names[:5])) + more


def fallback_gradients(
    analysis: Analysis, parameters: Sequence[Tensor], weights: Tensor | None = None
) -> tuple[dict[Tensor, Tensor], dict[Tensor, Tensor]]:
    """Return the examples' gradients by parameter: those from the replay, and those from the loop.

    Given `weights`, each result is instead the weighted sum of the gradients' squares.
    """
    batch = analysis.batch
    replayed = _by_replay(analysis, parameters, weights)
    looped: Parts = {p: [] for p in parameters if p not in replayed}
    for example in range(batch if looped else 0):
        gradients = analysis.backward(torch.arange(batch) == example, (), list(looped))
        for p, parts in looped.items():
            gradient = widened(gradients[p] if p in gradients else torch.zeros_like(p))
            _collect(parts, gradient[None] / analysis.scale, weights, slice(example, example + 1))
    results = _joined(looped)
    new = [p for p in results if p not in _warned and batch > _FEW_PASSES]
    # A batch that is not finite fails every check, and says nothing about the next one.
    if new and all(result.isfinite().all() for result in results.values()):
        _warned.update((p, True) for p in new)
        warnings.warn(
            f"{listed(list(map(analysis.recorder.name_of, new)))} take one backward pass for each "
            f"example, here {batch}. The result is exact, but slow. If examples interact, as under "
            "BatchNorm in training mode, use eval mode or GroupNorm. If the loss holds derivatives "
            "of the network, take the curvature from its output. For a fused layer such as LSTM, "
            "use its cell. Otherwise register a layer rule, or freeze the parameters.",
            RetapeWarning,
            stacklevel=4,
        )
    return _joined(replayed), results


def _collect(parts: list[Tensor], rows: Tensor, weights: Tensor | None, examples: slice) -> None:
    if weights is None:
        parts.append(rows)
    else:
        term = torch.tensordot(weights[examples].to(rows), rows.square(), 1)
        parts[:] = [sum(parts, term)]


def _joined(parts: Parts) -> dict[Tensor, Tensor]:
    """Empty `parts` on the way, so that only one parameter's gradients are held twice."""
    return {p: torch.cat(parts.pop(p)) if len(parts[p]) > 1 else parts[p][0] for p in list(parts)}


def _by_replay(analysis: Analysis, parameters: Sequence[Tensor], weights: Tensor | None) -> Parts:
    """Return the results for those parameters whose replay agrees with autograd."""
    wanted = set(parameters)
    calls: dict[Record, dict[str, Tensor]] = {}
    for record in analysis.graph.records if wanted else ():
        if record.module is not None and not record.is_overwritten():
            calls[record] = {n: p for n, p in own_parameters(record.module).items() if p in wanted}
    calls = {record: chosen for record, chosen in calls.items() if chosen}
    parts: Parts = {p: [] for chosen in calls.values() for p in chosen.values()}
    if not parts:
        return {}

    batch, scale = analysis.batch, analysis.scale
    plain = analysis.backward(torch.ones(batch), list(calls))
    # The check: under these weights, the replayed gradients must add up to autograd's.
    irregular = irregular_weights(batch).to(analysis.graph.loss.dtype)
    with torch.no_grad():
        expected = analysis.backward(irregular, (), list(parts))
    errors = {p: widened(expected.get(p, torch.zeros_like(p))) / scale for p in parts}
    sizes = {p: norm(total) for p, total in errors.items()}
    step = max(1, _CHUNK_ELEMENTS // max(1, sum(p.numel() for p in parts)))
    for start in range(0, batch, step):
        chunk = slice(start, min(start + step, batch))
        totals: dict[Tensor, Tensor] = {}
        for record, chosen in calls.items():
            if parts.keys().isdisjoint(chosen.values()):
                continue
            try:
                results = _replay(record, chosen, plain, chunk, batch)
            except Exception:  # whatever cannot be replayed takes the loop
                for p in chosen.values():
                    parts.pop(p, None)
                continue
            for p, rows in zip(chosen.values(), results, strict=True):
                totals[p] = totals.get(p, 0) + widened(rows) / scale
        for p in parts:
            _collect(parts[p], totals[p], weights, chunk)
            rows = totals[p].detach()
            errors[p] -= torch.tensordot(irregular[chunk].to(rows), rows, 1)
            sizes[p] = math.hypot(sizes[p], norm(rows))

    def agrees(p: Tensor) -> bool:
        # A replay that gives only zeros may still have wrong derivatives, which this cannot see.
        is_exact = not errors[p].any() and not torch.is_grad_enabled()
        return is_exact or norm(errors[p]) < analysis.tolerance * sizes[p]

    return {p: own for p, own in parts.items() if agrees(p)}


def _replay(
    record: Record, chosen: Mapping[str, Tensor], gradients: Gradients, chunk: slice, batch: int
) -> tuple[Tensor, ...]:
    """Return one call's gradients of the `chosen` parameters, for the examples in `chunk`."""
    module = record.module
    assert module is not None
    leaves, structure = flatten((record.args, record.kwargs))
    if has_other_hooks(module) or not all(isinstance(x, (Tensor, *_IMMUTABLE)) for x in leaves):
        raise RetapeError("A second call would be noticed, by a hook or by a cache argument.")
    tensors = {i: x for i, x in enumerate(leaves) if isinstance(x, Tensor)}
    batched = {i: x[chunk] for i, x in tensors.items() if x.shape[:1] == (batch,)}
    outputs = enumerate(record.outputs)
    grads = {i: gradients[out.key][chunk] for i, out in outputs if out and out.key in gradients}
    state: dict[str, Tensor] = dict(module.named_parameters())
    state.update((name, buffer.clone()) for name, buffer in module.named_buffers())

    def one_example(own: dict[str, Tensor], rows: dict[int, Tensor]) -> dict[int, Tensor]:
        given = list(leaves)
        for i, x in tensors.items():
            given[i] = (rows[i][None] if i in rows else x).clone()
        output = torch.func.functional_call(module, state | own, *unflatten(given, structure))
        returned = flatten(output)[0]
        return {i: returned[i].squeeze(0) for i in grads}

    with torch.enable_grad(), _as_recorded(module, record.autocast):
        copies = {name: p.expand(chunk.stop - chunk.start, *p.shape) for name, p in chosen.items()}
        results = torch.vmap(one_example)(copies, batched)
    live = [i for i in grads if results[i].requires_grad]
    return torch.autograd.grad(
        [results[i] for i in live],
        list(copies.values()),
        [grads[i] for i in live],
        create_graph=torch.is_grad_enabled(),
        materialize_grads=True,
    )


@contextlib.contextmanager
def _as_recorded(module: nn.Module, autocast: dict[str, torch.dtype]) -> Iterator[None]:
    """Restore the call's autocast, and afterwards undo what `forward` did to its attributes."""
    tables = [vars(child) for child in module.modules()]
    values = [x for table in tables for name, x in table.items() if name not in _BOOKKEEPING]
    containers = tables + [x for x in values if type(x) in (list, dict, set)]
    with contextlib.ExitStack() as stack:
        for container in containers:
            stack.callback(_restore, container, container.copy())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "There is a performance drop")
        for device, dtype in autocast.items():
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        yield


def _restore(container: Any, content: Any) -> None:
    """Never leave the container empty on the way: it may be a module's `__dict__`."""
    if isinstance(container, list):
        container[:] = content
        return
    remove = container.pop if isinstance(container, dict) else container.remove
    for key in set(container).difference(content):
        remove(key)
    container.update(content)
