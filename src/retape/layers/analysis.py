"""The steps that per-example gradients and curvature have in common."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from retape._core.errors import RetapeError, UsageError
from retape._torch import module_calls
from retape.layers.audit import Audit, audit, hidden_calls_error, pull_back
from retape.layers.pieces import Lookup, parameters_of
from retape.layers.record import Gradients, Record, explaining_freed_graph
from retape.layers.recorder import Recorder
from retape.layers.spreads import spread_lookup
from retape.layers.traced import trace
from retape.layers.uses import Binding, bind

# Enough for half precision. Where nothing overflows, as in bfloat16, a GradScaler's scale doubles
# without end, and the squares of its gradients would overflow long before they do.
_LARGEST_SCALE = 2.0**24

Hook = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Analysis:
    """How a per-example loss depends on some parameters. Those that it ignores are absent."""

    recorder: Recorder
    graph: Audit
    scale: float  # carried by every backward pass, to keep half precision in range
    bindings: list[Binding]
    spares: dict[Binding, list[Binding]]  # other forms of a binding, for if examples share its rows
    unruled: list[Tensor]
    dtypes: set[torch.dtype]  # of the backward pass
    traced: set[int]  # parameters whose bindings were read from the graph

    @property
    def batch(self) -> int:
        return len(self.graph.loss)

    @property
    def noise(self) -> float:
        return tolerance(self.dtypes)

    def pull(
        self, weights: Tensor, records: Sequence[Record], parameters: Sequence[Tensor] = ()
    ) -> Gradients:
        """Differentiate `scale` times the weighted sum of the losses."""
        return pull_back(self.graph, weights.to(self.graph.loss) * self.scale, records, parameters)

    def hooks_of(self, parameter: Tensor, on_tensor: bool = True) -> Hook | None:
        """Return the hooks that a gradient passes on its way into `.grad`, as one function.

        Those of the tensor come first, and then the pre-hooks of the node that accumulates, which
        `autograd.grad` never runs. Later hooks, such as DDP's, act on `.grad`, and are left alone.
        """
        first = on_tensor and module_calls.has_gradient_hooks(parameter)
        prehooks = module_calls.node_hooks(self.graph.accumulators[id(parameter)].register_prehook)

        def run(gradient: Tensor) -> Tensor:
            grads = (module_calls.run_gradient_hooks(parameter, gradient) if first else gradient,)
            for hook in prehooks:
                grads = hook(grads) or grads
            return torch.zeros_like(gradient) if grads[0] is None else grads[0]

        return run if first or prehooks else None


@contextlib.contextmanager
def analysed(
    recorder: Recorder,
    per_example: Tensor,
    parameters: Sequence[Tensor],
    scale: float = 1.0,
    create_graph: bool = False,
) -> Iterator[Analysis]:
    """Split `parameters` into those that layer rules or the graph account for, and the rest.

    In the block, nothing is recorded, autocast is off, and grad mode stands for `create_graph`.
    """
    check_per_example(per_example)
    check_whole(parameters)
    found = audit(recorder, per_example)
    if "SyncBatchNormBackward" in found.functions:
        raise RetapeError(
            "This loss passes through a SyncBatchNorm, whose backward mixes in the gradients of "
            "other processes, so they cannot be told apart by example. Use BatchNorm or GroupNorm, "
            "or put the layer in eval mode."
        )
    wanted = {id(parameter) for parameter in parameters}
    if found.functions:
        # A Function that takes the parameter as an input is fine: the fallback sees through it.
        unseen = wanted - found.unexplained
        hidden = recorder.hidden.items()
        if names := [name for name, m in hidden if any(id(p) in unseen for p in m.parameters())]:
            raise hidden_calls_error(names)
    bindings = bind(found, wanted)
    unbound = found.accumulators.keys() - _parameters_in(bindings)
    rest = [p for p in parameters if id(p) in unbound]
    scale = max(-_LARGEST_SCALE, min(scale, _LARGEST_SCALE))
    with recorder.paused(), full_precision(parameters, create_graph), explaining_freed_graph():
        more = trace(found, rest)
        tables = [b for b in bindings + more if isinstance(b.piece, Lookup) and b.record.stock]
        spares = {table: spread_lookup(found, table) for table in tables}
        traced = _parameters_in(more)
        unruled = [p for p in rest if id(p) not in traced]
        dtypes = module_calls.output_dtypes(found.consumers) | {per_example.dtype}
        yield Analysis(recorder, found, scale, bindings + more, spares, unruled, dtypes, traced)


def _parameters_in(bindings: Iterable[Binding]) -> set[int]:
    return {id(p) for binding in bindings for p in parameters_of(binding.piece)}


def check_whole(parameters: Iterable[Tensor]) -> None:
    """Refuse parameters that are split over processes."""
    if any(map(module_calls.is_sharded, parameters)):
        raise UsageError(
            "Some parameters are sharded (FSDP or DTensor), so the layers run on other tensors "
            "than these, and their gradients cannot be told apart by example. Keep whole "
            "parameters in each process, as DistributedDataParallel does."
        )


def check_per_example(per_example: Tensor) -> None:
    """Refuse what is not a loss for each example."""
    check_loss(per_example)
    if per_example.dim() != 1 or not len(per_example):
        raise UsageError(
            f"Expected one loss for each example, of shape (B,); got {tuple(per_example.shape)}. "
            "A batch's sum or mean does not determine its examples' gradients. Compute the loss "
            "with reduction='none', and sum over every dimension but the batch."
        )


def check_loss(loss: object) -> None:
    """Refuse what cannot be differentiated."""
    if not isinstance(loss, Tensor) or not loss.is_floating_point():
        got = loss.dtype if isinstance(loss, Tensor) else type(loss).__name__
        raise UsageError(f"The loss must be a real floating-point tensor; got {got}.")
    if not loss.requires_grad:
        raise UsageError(
            "The loss does not require a gradient, so it has no graph to read. Compute it from "
            "the captured forward pass, outside no_grad and without detach()."
        )


@contextlib.contextmanager
def full_precision(tensors: Iterable[Tensor], grad: bool = False) -> Iterator[None]:
    """Switch off autocast on the devices of `tensors`, and set grad mode."""
    with torch.set_grad_enabled(grad), contextlib.ExitStack() as stack:
        for device in module_calls.active_autocast(tensors):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def tolerance(dtypes: Iterable[torch.dtype]) -> float:
    """Return the relative error that a backward pass in the least precise of `dtypes` can have."""
    bits = min(torch.finfo(dtype).bits for dtype in dtypes)
    return 1e-9 if bits >= 64 else 1e-4 if bits >= 32 else 3e-2
