"""The steps that per-example gradients and curvature have in common."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

from retape._core.errors import RetapeError, UsageError
from retape._torch.module_calls import active_autocast, is_sharded
from retape.layers.audit import audit, hidden_calls_error
from retape.layers.pieces import parameters_of
from retape.layers.record import Record, explaining_freed_graph
from retape.layers.recorder import Recorder
from retape.layers.traced import consumers_in, trace
from retape.layers.uses import Binding, bind


class Analysis(NamedTuple):
    """How a per-example loss depends on some parameters. Those that it ignores are absent."""

    records: list[Record]
    bindings: list[Binding]
    unruled: list[Tensor]
    claimed: set[int]  # parameters with a rule, even if it does not explain all their uses
    traced: set[int]  # parameters whose bindings were read from the graph
    accumulators: dict[int, Node]
    wrappers: list[DistributedDataParallel]  # for `unnoticed_by`


def analyse(recorder: Recorder, per_example: Tensor, parameters: Sequence[Tensor]) -> Analysis:
    """Split `parameters` into those that layer rules or the graph account for, and the rest."""
    check_loss(per_example)
    if per_example.dim() != 1 or not len(per_example):
        raise UsageError(
            f"Expected one loss for each example, of shape (B,); got {tuple(per_example.shape)}. "
            "A batch's sum or mean does not determine its examples' gradients. Compute the loss "
            "with reduction='none', and sum over every dimension but the batch."
        )
    check_whole(parameters)
    found = audit(recorder, per_example)
    if found.synchronized:
        raise RetapeError(
            "This loss passes through a SyncBatchNorm, whose backward mixes in the gradients of "
            "other processes, so they cannot be told apart by example. Use BatchNorm or GroupNorm, "
            "or put the layer in eval mode."
        )
    wanted = {id(parameter): parameter for parameter in parameters}
    if found.has_functions:
        # A Function that takes the parameter as an input is fine: the fallback sees through it.
        unseen = wanted.keys() - found.unexplained
        hidden = recorder.hidden.items()
        if names := [name for name, m in hidden if any(id(p) in unseen for p in m.parameters())]:
            raise hidden_calls_error(names)
    bindings = bind(found, wanted, len(per_example))
    claimed = {key for _, key in found.explained}
    ruled = {id(p) for binding in bindings for p in parameters_of(binding.piece)}
    unruled = (claimed | found.unexplained) - ruled
    more: list[Binding] = []
    if unruled:
        titles = {id(p): name for name, p in recorder.model.named_parameters()}
        rest = {
            titles.get(id(p), f"<parameter {i}>"): p
            for i, p in enumerate(parameters)
            if id(p) in unruled
        }
        with recorder.paused(), full_precision(parameters), explaining_freed_graph():
            more = trace(consumers_in(per_example), rest, len(per_example))
    traced = {id(p) for binding in more for p in parameters_of(binding.piece)}
    left = [p for p in parameters if id(p) in unruled and id(p) not in traced]
    records = found.records + [binding.record for binding in more]
    return Analysis(
        records, bindings + more, left, claimed, traced, found.accumulators, found.wrappers
    )


def check_whole(parameters: Iterable[Tensor]) -> None:
    """Refuse parameters that are split over processes."""
    if any(map(is_sharded, parameters)):
        raise UsageError(
            "Some parameters are sharded (FSDP or DTensor), so the layers run on other tensors "
            "than these, and their gradients cannot be told apart by example. Keep whole "
            "parameters in each process, as DistributedDataParallel does."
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


def full_precision(tensors: Iterable[Tensor]) -> contextlib.AbstractContextManager[None]:
    """Switch off grad mode, and autocast on the devices of `tensors`."""
    devices = active_autocast(tensors)
    return _without_autocast(devices) if devices else torch.no_grad()


@contextlib.contextmanager
def _without_autocast(devices: Iterable[str]) -> Iterator[None]:
    with torch.no_grad(), contextlib.ExitStack() as stack:
        for device in devices:
            stack.enter_context(torch.autocast(device, enabled=False))
        yield
