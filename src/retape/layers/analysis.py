"""The steps that per-example gradients and curvature have in common."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from retape._core.errors import RetapeError, UsageError
from retape._torch import module_calls
from retape._torch.backward_nodes import output_dtypes
from retape.layers.broadcasts import broadcast_lookup
from retape.layers.loss_graph import LossGraph, explaining_freed_graph, hidden_calls_error
from retape.layers.pieces import Lookup, parameters_of
from retape.layers.recorder import Gradients, Record, Recorder
from retape.layers.traced import trace
from retape.layers.uses import bind

# Enough for half precision. Where nothing overflows, as in bfloat16, a GradScaler's scale doubles
# without end, and the squares of its gradients would overflow long before they do.
_LARGEST_SCALE = 2.0**24

Hook = Callable[[Tensor], Tensor]


class Analysis:
    """How a per-example loss uses some parameters. Those that it does not reach are left out."""

    def __init__(
        self, recorder: Recorder, graph: LossGraph, parameters: Sequence[Tensor], scale: float
    ) -> None:
        self.recorder, self.graph = recorder, graph
        self.batch = len(graph.loss)
        self.scale = max(-_LARGEST_SCALE, min(scale, _LARGEST_SCALE))
        self.dtypes = output_dtypes(graph.consumers) | {graph.loss.dtype}
        self.tolerance = tolerance(self.dtypes)

        by_rules = bind(graph, set(parameters))
        ruled = {p for binding in by_rules for p in parameters_of(binding.piece)}
        rest = [p for p in parameters if p in graph.accumulators and p not in ruled]
        by_graph = trace(graph, rest)
        self.bindings = by_rules + by_graph
        self.traced = {p for binding in by_graph for p in parameters_of(binding.piece)}
        self.unbound = [p for p in rest if p not in self.traced]  # these need the fallback
        # What to try in place of a lookup, if it turns out that all examples share its rows.
        self.alternatives = {
            binding: broadcast_lookup(graph, binding)
            for binding in self.bindings
            if isinstance(binding.piece, Lookup) and binding.record.trusted
        }

    def backward(
        self, weights: Tensor, records: Sequence[Record], parameters: Sequence[Tensor] = ()
    ) -> Gradients:
        """Differentiate the weighted sum of the losses, times `scale` for half precision."""
        return self.graph.backward(weights.to(self.graph.loss) * self.scale, records, parameters)

    def hooks_of(self, parameter: Tensor, on_tensor: bool = True) -> Hook | None:
        """Return the hooks that a gradient passes on its way into `.grad`, as one function.

        Those of the tensor come first, and then the pre-hooks of the node that accumulates, which
        `autograd.grad` never runs. Later hooks, such as DDP's, act on `.grad`, and are left alone.
        """
        hooks = module_calls.tensor_hooks(parameter) if on_tensor else []
        prehooks = module_calls.node_hooks(self.graph.accumulators[parameter].register_prehook)

        def run(gradient: Tensor) -> Tensor:
            for hook in hooks:
                result = hook(gradient)
                gradient = gradient if result is None else result
            grads = (gradient,)
            for prehook in prehooks:
                grads = prehook(grads) or grads
            return torch.zeros_like(gradient) if grads[0] is None else grads[0]

        return run if hooks or prehooks else None


@contextlib.contextmanager
def analyze(
    recorder: Recorder,
    losses: Tensor,
    parameters: Sequence[Tensor],
    scale: float,
    create_graph: bool = False,
) -> Iterator[Analysis]:
    """Analyze the trainable ones of `parameters`, or refuse a loss whose examples cannot be split.

    In the block, nothing is recorded, autocast is off, and grad mode stands for `create_graph`.
    """
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    check_per_example(losses)
    check_unsharded(parameters)
    graph = LossGraph(recorder, losses)
    if "SyncBatchNormBackward" in graph.functions.values():
        raise RetapeError(
            "This loss passes through a SyncBatchNorm, whose backward mixes in the gradients of "
            "other processes, so they cannot be told apart by example. Use BatchNorm or GroupNorm, "
            "or put the layer in eval mode."
        )
    # A Function that takes the parameter as an input is fine: the fallback sees through it.
    unseen = set(parameters) - graph.unexplained
    hidden = [name for name, m in recorder.hidden.items() if unseen.intersection(m.parameters())]
    if hidden and graph.functions:
        raise hidden_calls_error(hidden)
    with recorder.paused(), full_precision(parameters, create_graph), explaining_freed_graph():
        yield Analysis(recorder, graph, parameters, scale)


def check_unsharded(parameters: Iterable[Tensor]) -> None:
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
