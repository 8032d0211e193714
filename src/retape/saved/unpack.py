"""Giving a saved tensor back to autograd."""

import functools
import time

import torch

from retape._torch import modes
from retape._torch.storage import version, with_counter_of
from retape.saved import moves, placement, planner, replay
from retape.saved.errors import RestoreError
from retape.saved.handles import Handle, Hooks, Saves
from retape.saved.ledger import Ledger
from retape.saved.values import Packed, Value


@modes.never_compile
def unpack(handle: Handle) -> torch.Tensor:
    ledger, saves = handle.ledger, handle.saves
    backward = modes.backward_id()
    with ledger.lock:
        if backward != -1:
            if ledger.observer is not None:
                ledger.observer.stop()  # a few backward formulas change under any dispatch mode
            if backward != ledger.backward:
                _begin_backward(ledger, backward)
                saves = handle.saves
        frozen = saves is not None and saves.frozen and saves.writes == handle.writes
        if not frozen and version(handle.watch) != handle.version:
            raise RestoreError(
                f"One of the variables needed for gradient computation has been modified by an "
                f"inplace operation: {handle.place()} is at version {version(handle.watch)}; "
                f"expected version {handle.version}. Write to a clone, or, for a buffer that is "
                "updated step by step, tag it and use an Undo() rule."
            )
        if handle.tensor is not None:
            return handle.tensor
        if saves is not None and backward != -1 and _is_at_hand(ledger, saves):
            _enter_node(ledger, handle, backward)
            saves.count_use(handle, backward)
            _lend(ledger, saves.value)
            ledger.tally.sample(ledger.held.total - ledger.in_use, True)
            if handle.aliased and not saves.evicted:
                return handle.watch.detach()  # another thread may empty the alias itself
            assert handle.layout is not None and saves.value.storage is not None
            return with_counter_of(handle.watch, handle.layout.on(saves.value.storage))
        with moves.working(ledger):
            try:
                tensor = _restore(ledger, handle, backward)
                if backward == -1:
                    ledger.checker.finish()
            except RestoreError as error:
                message = f"Cannot restore {handle.place()}. {error}"
                raise RestoreError(message) from error.__cause__
            if frozen or handle.hooks is not None:
                return tensor
            # So that autograd notices if a backward formula writes to it.
            return with_counter_of(handle.watch, tensor)


def _is_at_hand(ledger: Ledger, saves: Saves) -> bool:
    """Whether restoring is only a matter of viewing a storage: the common, quick case."""
    value = saves.value
    if value.restored or saves.frozen or ledger.stored or ledger.held.total > ledger.limit:
        return False
    return value.storage is not None and value.storage.nbytes() >= value.nbytes


def _enter_node(ledger: Ledger, handle: Handle, backward: int) -> None:
    if ledger.node != (node := (backward, handle.position)):
        ledger.node, ledger.in_use = node, 0


def _lend(ledger: Ledger, value: Value) -> None:
    """What the running node uses comes on top of the budget."""
    if value.charge is not None and value.node != ledger.node:
        value.node = ledger.node
        ledger.in_use += value.nbytes


def _restore(ledger: Ledger, handle: Handle, backward: int) -> torch.Tensor:
    if handle.packed is not None:
        return _from_packed(handle, handle.packed)
    assert handle.layout is not None
    if handle.saves is None:
        dtype, size, stride = handle.layout[:3]  # only the shape is read
        return torch.empty_strided(size, stride, dtype=dtype, device=handle.watch.device)
    saves, value = handle.saves, handle.saves.value
    if backward != -1:
        _enter_node(ledger, handle, backward)
    if value.storage is not None and value.storage.nbytes() >= value.nbytes:
        storage = value.storage
    else:
        start = time.perf_counter()
        storage = replay.fetch(ledger, value)
        ledger.tally.replay_seconds += time.perf_counter() - start
    if storage.nbytes() < value.nbytes:
        raise RestoreError("Its storage was freed or resized. Do that after backward.")
    if backward != -1:
        saves.count_use(handle, backward)
    last = backward == -1 or saves.is_spent(backward)
    if last and value.restored and not _is_still_needed(saves):
        moves.drop(value)
    if backward != -1:
        _lend(ledger, value)
    planner.make_room(ledger)
    if ledger.stored:
        moves.prefetch(ledger, handle.position)
    ledger.tally.sample(ledger.held.total - ledger.in_use, True)
    return handle.layout.on(storage)


def _is_still_needed(saves: Saves) -> bool:
    value = saves.value
    if value.packed is None and (value.recipe is None or value.lineage is not None):
        return True
    return replay.is_awaited(value)


def _from_packed(handle: Handle, packed: Packed) -> torch.Tensor:
    tensor = moves.call_unpack(packed)
    layout = handle.layout
    if layout is None or isinstance(packed.policy, Hooks):
        return tensor
    if not packed.layout.is_dense():
        return tensor.to(handle.watch.device).expand(layout.size)
    storage = moves.as_storage(tensor, packed.layout, handle.watch.device)
    return layout._replace(offset=0).on(storage)


def _begin_backward(ledger: Ledger, backward: int) -> None:
    ledger.backward = backward
    if ledger.end_forward is not None:
        ledger.end_forward()
    elif ledger.young or ledger.old:
        placement.poll(ledger, everything=True)
    modes.after_backward(functools.partial(_end_backward, ledger))


def _end_backward(ledger: Ledger) -> None:
    with moves.working(ledger):
        ledger.node, ledger.in_use = None, 0
        planner.make_room(ledger)
        ledger.tally.sample(ledger.held.total, True)
        ledger.checker.finish()
