"""Run the forward of a call, and work out what its rules will need."""

import contextlib
import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from retape._core import pytree
from retape._core.errors import RetapeError, UsageError
from retape._torch.custom_function import carries_derivative, versions
from retape._torch.tracing import call_while_tracing
from retape.custom import closures, snapshot
from retape.custom.call import Call
from retape.custom.frame import Frame
from retape.custom.skeleton import (
    IMMUTABLE,
    Container,
    Copies,
    Flattener,
    ModuleSkeleton,
    Opaque,
    Skeleton,
    copy_containers,
    describe,
    is_continuous,
    is_number,
    objects_in,
    unflatten,
    walk,
)
from retape.custom.snapshot import Snapshot, Unavailable
from retape.custom.watch import Watch

_OUTPUTS = (Tensor, torch.SymInt, *IMMUTABLE)
_DISCRETE = (int, str, enum.Enum, type, slice, range, set, torch.Generator, Unavailable)


def run(call: Call, inputs: Sequence[Tensor], detach: bool = True) -> list[Tensor]:
    """Run the forward on `inputs`, detached unless told otherwise, and return the pool."""
    pool = []
    call.shapes = []
    is_differentiated = call.transformed or call.is_rerun
    for tensor in inputs:
        call.shapes.append(tensor.shape)
        if detach and (tensor.requires_grad or (call.transformed and is_continuous(tensor))):
            is_differentiated = is_differentiated or call.grad_enabled
            tensor = tensor.detach()  # see closures.py
        pool.append(tensor)
    for index in call.edited:  # by an earlier run
        pool[index] = pool[index].clone()
    rule = call.backward if is_differentiated else None
    wanted = rule.names if rule else ()
    if call.transformed and call.jvp:
        wanted += tuple([name for name in call.jvp.names if name not in wanted])

    copies: Copies = {}
    frame = Frame(call.forward, _arguments(call, pool, copies), wanted)
    before = versions(pool)
    result, watch = _run_guarded(call, frame, inputs)
    after = versions(pool)
    edited = [] if after == before else [k for k, old in enumerate(before) if after[k] != old]

    if call.forward.has_aux:
        result, call.aux = split_aux(call.forward.name, result)
    if isinstance(result, Tensor):
        call.output = len(pool)
        pool.append(result)
    else:
        call.output = _flatten_output(call.forward.name, result, pool)
    call.outputs = range(len(inputs), len(pool))
    assigned = snapshot.assignments(copies) if copies else {}
    if assigned:
        snapshot.note_intermediates(copies, assigned)
    others = _keep_simple(call, frame, pool)
    has_objects = False
    if others:
        taken = Snapshot(pool, inputs, edited, copies, assigned)
        _keep_others(call, frame, others, taken)
        has_objects = len(taken.objects) > 0
    call.values, call.inputs, call.has_run = (), [], True
    if call.is_rerun:
        return pool

    if edited:
        call.edited = edited
        _refuse_writes(call, inputs)
    if copies:
        snapshot.refuse_edits(call.forward.name, call.arguments, copies)
    if assigned:
        snapshot.write_back(copies, assigned)
    if rule and (watch or has_objects) and not is_dynamo_compiling():
        watch = watch or Watch(rule.finder, call.classes)
        for path, value in watch.after_forward(objects_in(call.kept)).items():
            _note_loose(call, f"`{path}`, which the forward set,", value)
        call.watch = watch if watch.readings or watch.objects else None
    return pool


def split_aux(name: str, result: Any) -> tuple[Any, Any]:
    """Return the output of a function with `has_aux`, and its aux with no history."""
    if not isinstance(result, tuple) or len(result) != 2:
        raise UsageError(
            f"{name} has has_aux=True, so it must return a pair (output, aux); "
            f"it returned {describe(result)}."
        )
    output, aux = result
    if type(aux) is dict and all(type(item) in IMMUTABLE for item in aux.values()):
        return output, aux
    try:
        tensors = pytree.tensors(aux)
    except RecursionError:  # it refers to itself, so it is no tree
        tensors = []
    if any(carries_derivative(x, True) for x in tensors):  # from something closed over
        aux = pytree.map_tensors(torch.detach, aux)
    return output, aux


def _arguments(call: Call, pool: list[Tensor], copies: Copies) -> list[Any]:
    """Return the values that the forward is called with."""
    if call.is_rerun:  # which must neither see later changes nor add to a log
        copies.update({node: (copy_containers(node.before), None) for node in call.objects})
    values: list[Any] = []
    for skeleton in call.arguments.values():
        if type(skeleton) is int:
            values.append(pool[skeleton])
        elif type(skeleton) is tuple:
            values.append(skeleton[0])
        elif type(skeleton) is Container and not _needs_copy(call, skeleton, pool):
            values.append(call.values[len(values)])
        else:
            values.append(unflatten(skeleton, pool, copies))
    return values


def _needs_copy(call: Call, container: Container, pool: list[Tensor]) -> bool:
    """Return whether a container holds a module, or a tensor that was detached."""
    return call.is_rerun or any(
        type(part) is ModuleSkeleton or (type(part) is int and pool[part] is not call.inputs[part])
        for _, part in walk(container, "")
    )


def _run_guarded(call: Call, frame: Frame, inputs: Any) -> tuple[Any, Watch | None]:
    """Return the forward's result, and a watch if it or its rule can reach outside state."""
    finder, rule = call.forward.finder, call.backward
    if call.is_rerun or not call.grad_enabled:
        return frame.run(), None
    if is_dynamo_compiling():  # the rule is traced at once, so outside state cannot change first
        has_callbacks = any(callable(node.value) for node in call.objects)
        if not (has_callbacks or call_while_tracing(closures.reaches_trainable, finder)):
            return frame.run(), None
        with closures.UsesUnderNoGrad({}):
            return frame.run(), None
    is_stateless = call.classes in finder.stateless and not call.objects
    if is_stateless and (rule is None or call.classes in rule.finder.stateless):
        return frame.run(), None

    objects = {path: node.value for path, node in objects_in(call.arguments).items()}
    places = finder.find(objects, call.classes)
    watch = Watch(rule.finder, call.classes) if rule else None
    if watch:
        watch.before_forward(objects, places)
    uses = closures.UsesUnderNoGrad(closures.trainable(places, inputs))
    with uses if uses.suspects and not (rule and rule.is_raw) else contextlib.nullcontext():
        result = frame.run()
    if uses.found:
        raise closures.closure_error(call.forward.name, f"`{min(uses.found)}`, under no_grad")
    return result, watch


def _flatten_output(name: str, output: Any, pool: list[Tensor]) -> Skeleton:
    """Flatten the output, and refuse whatever could hide a tensor."""
    for leaf in pytree.flatten(output)[0]:
        if not isinstance(leaf, _OUTPUTS):
            raise UsageError(
                f"{name} returned {describe(leaf)}, and any tensor inside it would get "
                "no gradient. Return tensors in lists, tuples, dicts or dataclasses, and other "
                "objects as aux, with has_aux=True."
            )
    return Flattener(pool).flatten(output)


def _keep_simple(call: Call, frame: Frame, pool: list[Tensor]) -> list[str]:
    """Keep what the rules name and needs no Snapshot, and return the other names."""
    call.kept, call.saved = {}, []
    others = []
    for name in frame.wanted:
        part: Any = call.arguments.get(name)
        if name == "output":
            part = call.output
            call.saved += call.outputs
        elif type(part) is int:
            call.saved.append(part)
        elif name in frame.stashed and isinstance(frame.stashed[name][0], Tensor):
            part = _keep_stashed(call, frame.value(name), pool)
        elif type(part) is not tuple:
            others.append(name)
            continue
        call.kept[name] = part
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


def _keep_others(call: Call, frame: Frame, others: list[str], taken: Snapshot) -> None:
    """Keep containers, modules and objects as they are after the forward."""
    kept = call.kept
    forward = call.forward
    rules = [rule for rule in (call.backward, call.jvp) if rule]
    for name in others:
        if name in forward.index:
            kept[name] = taken.flatten(frame.values[forward.index[name]])
        elif name in frame.stashed:
            kept[name] = taken.flatten(frame.value(name))
            _note_loose_parts(call, f"the stashed `{name}`", kept[name])
        elif forward.keywords and name in frame.values[-1]:
            kept[name] = taken.flatten(frame.values[-1][name])
        else:
            for rule in rules:
                if name in rule.names and name not in rule.optional:
                    raise rule.unknown_name(name, forward, frame.stashed)
    for name, part in () if is_dynamo_compiling() else taken.set_attributes:
        if any(rule.finder.may_read(name, call.classes) for rule in rules):
            _note_loose_parts(call, f"the attribute `{name}`, which the forward set,", part)
    call.saved = list(dict.fromkeys(call.saved + taken.saved))
    call.derived = [*call.derived, *[k for k in taken.derived if is_continuous(taken.pool[k])]]
    call.successors = taken.successors


def _note_loose_parts(call: Call, where: str, skeleton: Skeleton) -> None:
    if is_dynamo_compiling():  # which has no higher derivatives
        return
    for _, part in walk(skeleton, ""):
        if type(part) is tuple:
            _note_loose(call, where, part[0])
        elif type(part) is Opaque and not any(part.value is old.value for old in call.objects):
            _note_loose(call, where, part.value)


def _note_loose(call: Call, where: str, value: Any) -> None:
    """Note a value that a higher derivative would take for a constant, if it may hold floats."""
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            _note_loose(call, where, item)
    elif isinstance(value, _DISCRETE):
        return
    elif is_number(value):
        call.loose_number = where
    elif isinstance(value, Tensor):
        if is_continuous(value):
            call.loose_tensor = where
    elif not (type(value) in IMMUTABLE or hasattr(value, "dtype")):
        call.loose_tensor = where


def _refuse_writes(call: Call, inputs: Sequence[Tensor]) -> None:
    for index in call.edited:
        is_tracked = carries_derivative(inputs[index], call.grad_enabled)
        if is_tracked or index in call.saved:
            why = "autograd is tracking" if is_tracked else "its rule reads"
            raise RetapeError(
                f"{call.forward.name} wrote in place to its argument `{call.path(index)}`, "
                f"which {why}, so gradients would be computed from the wrong value. Work on "
                "a clone."
            )
