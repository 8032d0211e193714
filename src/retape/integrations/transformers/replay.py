"""Reads a text with the graph of only one chunk alive at a time.

A graph takes host memory for each of its nodes, whatever becomes of its tensors. So the forward
pass drops each chunk's graph, and logs what the chunk took from the cache: the evicted
tokens and the old recurrent states. Backward takes the cache back by one chunk, runs that chunk
again, and hands the cache's gradient on to the chunk before it.
"""

import weakref
from collections.abc import MutableMapping
from typing import Any

import torch

from retape._core.errors import RetapeError
from retape._torch import edges, modes, module_watch
from retape._torch.saved_slots import node_number
from retape.graph.isolation import isolated, rng_states, set_rng_states
from retape.graph.state import cache_tensors, map_cache
from retape.integrations.transformers.cache import attention_layers, copy_of, empty_like
from retape.integrations.transformers.chunk_log import ChunkLog
from retape.integrations.transformers.gradient_sums import at_least_float32, diverted
from retape.integrations.transformers.head_call import HeadCall
from retape.integrations.transformers.model import current_autocast, devices_of, precision
from retape.integrations.transformers.peak import PeakTape
from retape.integrations.transformers.reader import ChunkReader

Tensor = torch.Tensor


class Replay:
    """The forward pass over one text, and what its backward pass needs."""

    def __init__(self, reader: ChunkReader, cache: Any, tape: PeakTape, log: ChunkLog) -> None:
        self._reader, self._tape, self._log = reader, tape, log
        self._final = cache  # As it is after the last chunk, once the text has been read.
        self._needs_grad: list[bool] = []  # For each of its tensors.
        self._devices = devices_of(reader.causal)
        self._autocast = current_autocast(reader.ids.device)
        self._rounding = precision(reader.causal)
        self._joins_other_graph = False  # As when a hook adds a tensor that has a history.
        self._settings: list[tuple[dict[str, Any], str, Any]] = []

    # Backward runs outside any torch.compile of the whole model, and must get the same results.
    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def read_all(self) -> Tensor:
        """Return the total of all chunks, as the result of one node."""
        # Weak, since the leaves that a chunk has made for itself are no weights.
        leaves: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        total = self._read(0, leaves)
        for index in range(1, len(self._reader.sizes)):
            total += self._read(index, leaves)
        self._needs_grad = [tensor.requires_grad for tensor in cache_tensors(self._final)]
        self._settings = _settings(self._reader.causal)
        weights = list(leaves.values())
        result: Tensor = _Replayed.apply(self, total, *weights)  # type: ignore[no-untyped-call]
        return result

    def _read(self, index: int, leaves: MutableMapping[int, Tensor]) -> Tensor:
        """Read a chunk and log what undoes it. Add the leaves of its graph to `leaves`."""
        cache = self._final
        evicted: dict[int, tuple[Tensor, ...]] = {}
        entry = {
            "rng": list(rng_states(self._devices).values()),
            "recurrent": [state.detach().clone() for state in _recurrent(cache)],
            "evicted": evicted,
        }
        for layer in attention_layers(cache):
            layer.on_eviction = evicted.__setitem__
        first_node = modes.sequence_number()
        # With gradients on, the model takes the same path as it will in backward.
        with torch.autograd.graph.saved_tensors_hooks(_forget, _never_saved):
            _make_writable(cache)
            sums, call = self._reader.read(index, cache)
        for layer in attention_layers(cache):
            layer.on_eviction = None
        for node in edges.walk(edges.nodes_of([sums, *cache_tensors(cache)])):
            if edges.is_accumulator(node):
                leaves[id(node.variable)] = node.variable
            elif node_number(node) < first_node:
                self._joins_other_graph = True
        self._log.append(entry | {"sample": _sample(sums, call)})
        map_cache(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), cache)
        return sums.detach()

    def backward(self, grad: Tensor, weights: tuple[Tensor, ...]) -> list[Tensor | None]:
        totals = [torch.zeros_like(w, dtype=at_least_float32(w.dtype)) for w in weights]
        reached = [False] * len(weights)

        def add(index: int, part: Tensor) -> None:
            totals[index] += part
            reached[index] = True

        cache = copy_of(self._final)
        state_grads: list[Tensor | None] = [None] * len(self._needs_grad)
        with isolated(self._devices, self._reader.causal.modules()), diverted(weights, add):
            for table, name, value in self._settings:
                table[name] = value
            for index in reversed(range(len(self._reader.sizes))):
                entry = self._log[index]
                cache = self._rewound(cache, index, entry)
                held = [*totals, *cache_tensors([cache, self._final, state_grads])]
                outputs = self._read_again(index, cache, entry, held)
                state_grads = self._differentiate(outputs, [grad, *state_grads], cache, weights)
                del outputs
        for index, weight in enumerate(weights):  # One by one, so that only one exists twice.
            totals[index] = totals[index].to(weight.dtype)
        return [total if is_used else None for total, is_used in zip(totals, reached, strict=True)]

    def _rewound(self, cache: Any, index: int, entry: Any) -> Any:
        """Return the cache as it was before the chunk `index`, given the one from after it."""
        if index == 0:
            return empty_like(cache)
        for layer in attention_layers(cache):
            if layer.seen:
                layer.undo(self._reader.sizes[index], entry["evicted"].get(layer.index))
        old = dict(zip(map(id, _recurrent(cache)), entry["recurrent"], strict=True))
        needs_grad = iter(self._needs_grad)

        def as_leaf(tensor: Tensor) -> Tensor:
            value: Tensor = old.get(id(tensor), tensor).to(tensor.device)
            return value.detach().requires_grad_(next(needs_grad))

        map_cache(as_leaf, cache)
        return cache

    def _read_again(self, index: int, cache: Any, entry: Any, held: list[Tensor]) -> list[Tensor]:
        """Return a chunk's sums and then the state after it, with a graph."""
        after = copy_of(cache)
        set_rng_states(dict(zip(rng_states(self._devices), entry["rng"], strict=True)))
        with torch.enable_grad(), self._autocast(), self._tape.block(self._reader.causal, held):
            _make_writable(after)
            sums, call = self._reader.read(index, after)
        self._require_same(_sample(sums, call), entry["sample"], call)
        return [sums, *cache_tensors(after)]

    def _differentiate(
        self, outputs: list[Tensor], grads: list[Any], cache: Any, weights: tuple[Tensor, ...]
    ) -> list[Tensor | None]:
        """Run backward through one chunk. Return the gradients of the state in `cache`."""
        pairs = zip(outputs, grads, strict=True)
        given = [(out, grad) for out, grad in pairs if out.requires_grad and grad is not None]
        state = cache_tensors(cache)
        inputs = [tensor for tensor in state if tensor.requires_grad]
        found = torch.autograd.grad(
            [out for out, _ in given],
            [*inputs, *weights],
            [grad for _, grad in given],
            retain_graph=self._joins_other_graph,
            allow_unused=True,
        )
        by_tensor = dict(zip(inputs, found, strict=False))
        return [by_tensor.get(tensor) for tensor in state]

    def _require_same(self, found: list[Tensor], expected: list[Tensor], call: HeadCall) -> None:
        # Some kernels sum in no fixed order, so the bits may differ.
        tolerance = max(1e-4, 8 * max(self._rounding, torch.finfo(call.last.dtype).eps))
        for now, before in zip(found, expected, strict=True):
            if (now.to(before.device) - before).norm() > tolerance * before.norm():
                raise RetapeError(
                    "Backward ran a chunk again and got another result. The model's weights, hooks "
                    "or adapters have changed since chunked_loss was called, or it keeps state "
                    "from chunk to chunk. Run backward first, or leave out peak=."
                )


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, total: Tensor, *weights: Tensor) -> Tensor:
        ctx.replay = replay
        ctx.save_for_backward(*weights)  # So that autograd notices an update.
        ctx.weights = weights  # Under saved-tensor hooks, the saved ones are other objects.
        return total.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RetapeError(
                "create_graph=True needs the graph of the whole text, which chunked_loss does not "
                "keep under peak=. Leave out peak=."
            )
        _ = ctx.saved_tensors
        replay = ctx.replay
        if not edges.keeps_graph():
            ctx.replay = None
        # As in any graph, a weight that has been frozen since gets no gradient.
        trained = tuple(weight for weight in ctx.weights if weight.requires_grad)
        found = iter(replay.backward(grad, trained) if trained else ())
        return None, None, *(next(found) if w.requires_grad else None for w in ctx.weights)


def _settings(model: torch.nn.Module) -> list[tuple[dict[str, Any], str, Any]]:
    """Return the modes, numbers and buffers of `model`, which may be replaced before backward.

    Comparing results would miss some: with LoRA's initial zeros, dropout changes only the gradient.
    """

    def is_setting(value: object) -> bool:
        if type(value) is Tensor:
            return not value.requires_grad
        return isinstance(value, int | float | str)

    entries = (entry for module in model.modules() for entry in module_watch.entries(module))
    return [(table, name, value) for table, name, value in entries if is_setting(value)]


def _recurrent(cache: Any) -> list[Tensor]:
    """Return the tensors of `cache` other than keys and values."""
    buffers = {id(x) for layer in attention_layers(cache) for x in (layer.keys, layer.values)}
    return [tensor for tensor in cache_tensors(cache) if id(tensor) not in buffers]


def _make_writable(cache: Any) -> None:
    """Clone the recurrent states, which are leaves, and which the model writes to in place."""
    recurrent = set(map(id, _recurrent(cache)))
    map_cache(lambda tensor: tensor.clone() if id(tensor) in recurrent else tensor, cache)


def _sample(sums: Tensor, call: HeadCall) -> list[Tensor]:
    return [sums[:2].detach(), call.hidden[:, -1].detach().float()]


def _forget(tensor: Tensor) -> None:
    return None


def _never_saved(packed: None) -> Tensor:
    raise RetapeError(
        "The model ran backward inside its forward, or through a tensor of an earlier chunk. Under "
        "peak=, chunked_loss keeps no graph for that. Leave out peak=."
    )
