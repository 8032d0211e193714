"""Run the forward of a call, and work out what its rules will need."""

import contextlib
import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from retape._core.errors import RetapeError
from retape._torch.custom_function import carries_derivative, known_now, versions
from retape.custom import closures, watch, writes
from retape.custom.call import Call
from retape.custom.frame import Frame
from retape.custom.results import OutputTaker, is_number, split_aux
from retape.custom.skeleton import (
    ATOMS,
    Container,
    Made,
    ModuleSkeleton,
    Opaque,
    copy_containers,
    fill,
    is_continuous,
    objects_in,
    walk,
)
from retape.custom.snapshot import Snapshot, Withheld, note_intermediates

_EXACT = (int, str, enum.Enum, type, slice, range, set, torch.Generator, Withheld)


def run(call: Call, inputs: Sequence[Tensor], detach: bool = True) -> list[Tensor]:
    """Run the forward on `inputs`, detached unless told otherwise, and return the pool."""
    forward, transformed = call.forward, call.transformed
    pool, shapes, differentiated = [], [], transformed or call.is_rerun
    for tensor in inputs:
        shapes.append(tensor.shape)
        if detach and (tensor.requires_grad or (transformed and is_continuous(tensor))):
            differentiated = differentiated or call.recording
            tensor = tensor.detach()  # see closures.py
        pool.append(tensor)
    for index in call.edited:  # by an earlier run
        pool[index] = pool[index].clone()
    rule = call.backward if differentiated else None
    names = rule.names if rule else ()
    if transformed and call.jvp:
        names += tuple([name for name in call.jvp.names if name not in names])

    made: Made = {}
    values = []
    if call.is_flat:
        for part in call.arguments:
            values.append(pool[part] if type(part) is int else part[0])  # type: ignore[index]
    else:
        values = _fill_arguments(call, inputs, pool, made)
    frame, before = Frame(forward, values, names), versions(pool)
    earlier = None
    if call.is_rerun or not call.recording or _is_self_contained(call):
        result = frame.run()
    elif is_dynamo_compiling():
        result = _run_compiled(call, frame)
    else:
        result, earlier = _run_watched(call, frame, inputs)
    call.shapes = shapes
    record(call, frame, result, inputs, pool, before, made)
    if rule and (earlier or call.keeps_objects) and not (call.is_rerun or is_dynamo_compiling()):
        _start_watch(call, *(earlier or ({}, ())))
    return pool


def record(
    call: Call, frame: Frame, result: Any, inputs: Any, pool: Any, before: list[int], made: Made
) -> None:
    """Add to `pool` and `call` what the forward made, given the inputs' versions `before` it."""
    forward, after = call.forward, versions(pool)
    edited = () if after == before else [k for k, old in enumerate(before) if after[k] != old]
    if forward.has_aux:
        result, call.aux = split_aux(forward.name, result)
    if isinstance(result, Tensor):
        call.output = len(pool)
        pool.append(result)
    else:
        call.output = OutputTaker(pool, forward.name).take(result)
    call.outputs = range(len(inputs), len(pool))

    assigned = writes.assignments(made) if made else None
    if assigned:
        note_intermediates(made, assigned)
    others = _keep_tensors(call, frame, pool)
    if others:
        _keep_others(call, frame, others, Snapshot(pool, inputs, edited, made))
    call.values, call.inputs, call.has_run = (), [], True
    if call.is_rerun:
        return
    if edited:
        _refuse_edits(call, edited, inputs)
    if made:
        named = call.named_arguments()
        named.pop(forward.keywords or "", None)  # a copy in any Python call
        writes.refuse_lost_edits(forward.name, named, made)
        writes.write_back(made, assigned or {})


def _fill_arguments(call: Call, inputs: Any, pool: list[Tensor], made: Made) -> list[Any]:
    if call.is_rerun:  # which must neither see later changes nor add to a log
        made.update({node: (copy_containers(node.before), None) for node in call.objects})
        return [fill(skeleton, pool, made) for skeleton in call.arguments]
    values = []
    for skeleton, value in zip(call.arguments, call.values, strict=True):
        is_intact = type(skeleton) is Container and not any(
            type(part) is ModuleSkeleton or (type(part) is int and pool[part] is not inputs[part])
            for _, part in walk(skeleton, "")
        )
        values.append(value if is_intact else fill(skeleton, pool, made))
    return values


def _is_self_contained(call: Call) -> bool:
    """Return whether the forward and its rule are known to reach no outside state."""
    if is_dynamo_compiling() or call.objects or call.kinds not in call.forward.reader.stateless:
        return False
    return call.backward is None or call.kinds in call.backward.reader.stateless


def _run_compiled(call: Call, frame: Frame) -> Any:
    """The rule is traced at once, so it sees outside state as the forward does."""
    has_callbacks = any(callable(node.value) for node in call.objects)
    if not (has_callbacks or known_now(closures.reaches_trainable, call.forward.reader)):
        return frame.run()
    with closures.UntrackedUsesCompiled():
        return frame.run()


def _run_watched(call: Call, frame: Frame, inputs: Sequence[Tensor]) -> tuple[Any, Any]:
    """Run a forward that can reach outside state. Return its result, and for `_start_watch`, what
    the rule could read beforehand and the slots that the forward can."""
    rule = call.backward
    objects = {path: node.value for path, node in objects_in(call.named_arguments()).items()}
    places = call.forward.reader.survey(objects, call.kinds)
    readings = watch.read(rule.reader.survey(objects, call.kinds)) if rule else {}
    uses = closures.UntrackedUses(closures.trainable(places, inputs))
    with uses if uses.suspects and not (rule and rule.flat) else contextlib.nullcontext():
        result = frame.run()
    for path in uses.used:
        raise closures.closure_error(call.forward.name, f"`{path}`, under no_grad")
    earlier = {reading.place.slot: reading for reading in readings.values()}
    return result, (earlier, {place.slot for place in places.values()})


def _start_watch(call: Call, earlier: dict[Any, watch.Reading], used: Any) -> None:
    assert call.backward is not None
    reader, objects = call.backward.reader, objects_in(call.kept)
    if not objects and call.kinds in reader.stateless:
        return
    call.watch, written = watch.Watch(reader, objects, call.kinds), set()
    for path, reading in call.watch.readings.items():
        place = reading.place
        if watch.differ(earlier.get(place.slot), reading, {}):
            written.add(place.slot)
            _note_loose(call, f"`{path}`, which the forward set,", place.value)
    call.watch.used = written.union(used)


def _keep_tensors(call: Call, frame: Frame, pool: list[Tensor]) -> list[str]:
    """Keep the tensors and atoms that the rules name, and return the other names."""
    kept: dict[str, Any] = {}
    call.kept = kept
    call.saved = saved = []
    positions, others = call.forward.index, []
    for name in frame.wanted:
        part = call.arguments[positions[name]] if name in positions else None
        if type(part) is int:
            saved.append(part)
        elif name == "output":
            part = call.output
            saved += call.outputs
        elif name in frame.stashed and isinstance(frame.stashed[name][0], Tensor):
            part = _keep_stashed(call, frame.value(name), pool)
        elif type(part) is not tuple:
            others.append(name)
            continue
        kept[name] = part
    return others


def _keep_stashed(call: Call, tensor: Tensor, pool: list[Tensor]) -> int:
    """A stashed input or output keeps its index, and so has the right derivative."""
    index = 0
    while index < len(pool) and pool[index] is not tensor:
        index += 1
    if index == len(pool):
        pool.append(tensor)
        if is_continuous(tensor):
            call.derived = [*call.derived, index]
    call.saved.append(index)
    return index


def _keep_others(call: Call, frame: Frame, names: list[str], snapshot: Snapshot) -> None:
    """Keep stashed values, and arguments with parts, as they are after the forward."""
    forward, pool, values = call.forward, snapshot.pool, frame.values
    call.kept = kept = dict(call.kept)
    for name in names:
        if name in forward.index:
            kept[name] = snapshot.take(values[forward.index[name]])
        elif name in frame.stashed:
            kept[name] = snapshot.take(frame.value(name))
            _note_loose_parts(call, f"the stashed `{name}`", kept[name])
        elif forward.keywords and name in values[-1]:
            kept[name] = snapshot.take(values[-1][name])
        else:
            for rule in (call.backward, call.jvp):
                if rule and name in rule.names and name not in rule.optional:
                    raise rule.unknown(name, forward, frame.stashed)
    if snapshot.assigned and not is_dynamo_compiling():
        readers = [rule.reader for rule in (call.backward, call.jvp) if rule]
        for name, part in snapshot.assigned:
            if any(reader.may_read(name, call.kinds) for reader in readers):
                _note_loose_parts(call, f"the attribute `{name}`, which the forward set,", part)
    call.successors, call.keeps_objects = snapshot.successors, bool(snapshot.objects)
    call.saved += [index for index in snapshot.taken if index not in call.saved]
    extras = [k for k in range(call.outputs.stop, len(pool)) if k not in snapshot.copies]
    call.derived = [index for index in extras if is_continuous(pool[index])]


def _note_loose_parts(call: Call, where: str, skeleton: Any) -> None:
    if is_dynamo_compiling():  # where there are no higher derivatives
        return
    for _, part in walk(skeleton, ""):
        if type(part) is tuple:
            _note_loose(call, where, part[0])
        elif type(part) is Opaque and not any(part.value is old.value for old in call.objects):
            _note_loose(call, where, part.value)


def _note_loose(call: Call, where: str, value: Any) -> None:
    """Note a value that a higher derivative would take for a constant, if it may hold floats."""
    if isinstance(value, _EXACT):
        return
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            _note_loose(call, where, item)
    elif is_number(value):
        call.numbers = where
    elif isinstance(value, Tensor):
        if is_continuous(value):
            call.hidden = where
    elif not (type(value) in ATOMS or hasattr(value, "dtype")):
        call.hidden = where


def _refuse_edits(call: Call, edited: Sequence[int], inputs: Sequence[Tensor]) -> None:
    call.edited = edited
    for index in edited:
        tracked = carries_derivative(inputs[index], call.recording)
        if tracked or index in call.saved:
            why = "autograd is tracking" if tracked else "its rule reads"
            raise RetapeError(
                f"{call.forward.name} wrote in place to its argument `{call.path(index)}`, "
                f"which {why}, so gradients would be computed from the wrong value. Work on "
                "a clone."
            )
