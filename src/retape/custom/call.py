"""One call of a custom function: run its forward, and work out what its rules will need.

All the tensors of a call are numbered in one pool: first the inputs, then the extras (what the
forward made and a rule asks for), and last the outputs.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from retape._core import pytree
from retape._core.errors import RetapeError, UsageError
from retape._torch.custom_function import carries_derivative, versions
from retape.custom import autocast
from retape.custom.frame import Frame
from retape.custom.signature import Forward, Rule
from retape.custom.skeleton import ATOMS, Container, Skeleton, StandIn, Taker, fill, paths
from retape.custom.snapshot import Snapshot, note_intermediates
from retape.custom.variables import Stamp


class Call:
    """The state of one call. Once the forward has run, it holds no tensor."""

    input_count: int
    first_output: int
    output: Skeleton

    # Defaults for what most calls never set.
    stand_ins: dict[Any, StandIn] | None = None
    state: frozenset[int] = frozenset()  # the inputs that are buffers or attributes of a module
    precision: autocast.Settings | None = None
    stashed: Sequence[str] = ()  # the names in `kept` that came from `stash`
    derived: Sequence[int] = ()  # the extras that may depend on the inputs
    unsaved: Sequence[tuple[int, "weakref.ref[Tensor]", int]] = ()
    variables: Stamp | None = None
    aux: Any = None
    outcome: tuple[Any, ...] | None = None  # of a forward that the shortcut has run

    def __init__(
        self,
        forward: Forward,
        backward: Rule | None,
        jvp: Rule | None,
        values: Sequence[Any],
        transformed: bool,
    ) -> None:
        """With `transformed`, a tensor may be differentiated whatever its `requires_grad` says."""
        self.forward = forward
        self.backward = backward
        self.jvp = jvp
        self.transformed = self.differentiated = transformed
        self.recording = torch.is_grad_enabled()
        self.kept: dict[str, Skeleton] = {}  # what the rules ask for
        self.saved: list[int] = []  # the tensors in `kept`
        self.inputs: list[Tensor] = []
        self.shapes: list[torch.Size] = []
        self.pool: list[Tensor] = []
        self.arguments: list[Skeleton] = []
        self.values: list[Any] = []  # what the forward gets
        for value in values:
            if isinstance(value, Tensor):
                self.arguments.append(len(self.inputs))
                value = self._add_input(value)
            elif type(value) in ATOMS:
                self.arguments.append((value,))
            else:
                value = self._add_nested(value)
            self.values.append(value)

    def _add_input(self, tensor: Tensor) -> Tensor:
        self.inputs.append(tensor)
        self.shapes.append(tensor.shape)
        if tensor.requires_grad or (self.transformed and is_continuous(tensor)):
            self.differentiated = self.differentiated or self.recording
            tensor = tensor.detach()  # see closures.py
        self.pool.append(tensor)
        return tensor

    def _add_nested(self, value: Any) -> Any:
        """Return a copy of `value` around detached tensors, or itself if that changes nothing."""
        start = len(self.inputs)
        taker = Taker(list(self.inputs))
        skeleton = taker.take(value)
        self.arguments.append(skeleton)
        self.state = frozenset([*self.state, *taker.state])
        same = [self._add_input(tensor) is tensor for tensor in taker.pool[start:]]
        if all(same) and not taker.has_modules:
            return value
        if self.stand_ins is None:
            self.stand_ins = {}
        return fill(skeleton, self.pool, self.stand_ins)

    def run(self) -> list[Tensor]:
        """Run the forward, and hand over the pool. Its inputs are detached."""
        forward, pool, rule = self.forward, self.pool, self.backward
        names = rule.names if rule and self.differentiated else ()
        if self.transformed and self.jvp:
            names += tuple([name for name in self.jvp.names if name not in names])
        if autocast.any_enabled():
            self.precision = autocast.current()
        self.input_count = len(pool)
        if self.outcome is None:
            frame = Frame(names, forward.taken, self.values)
            stamp, result = versions(pool), frame.run(forward)
        else:
            (frame, stamp, result), self.outcome = self.outcome, None
        now = versions(pool)
        edited = [] if now == stamp else [i for i, new in enumerate(now) if new != stamp[i]]

        if self.stand_ins:
            for stand_in in self.stand_ins.values():
                note_intermediates(stand_in)
        others = []
        for name in names:
            skeleton = self.arguments[forward.index[name]] if name in forward.index else None
            if type(skeleton) is int:
                self.kept[name] = skeleton
                self.saved.append(skeleton)
            elif type(skeleton) is tuple and type(skeleton[0]) in ATOMS:
                self.kept[name] = skeleton
            elif name != "output":
                others.append(name)
        if others:
            self._keep(others, frame, edited)
        if self.stand_ins:
            for stand_in in self.stand_ins.values():
                stand_in.write_back()
            self.stand_ins = None
        if rule and rule.shared.places and not torch.compiler.is_dynamo_compiling():
            self.variables = rule.shared.stamp()
        if edited:
            self._refuse_edits(edited)

        if forward.has_aux:
            result = self._split_aux(result)
        self.first_output = len(pool)
        if isinstance(result, Tensor):
            self.output = len(pool)
            pool.append(result)
        else:
            self.output = _OutputTaker(pool, forward).take(result)
        if "output" in names:
            self.kept["output"] = self.output
            self.saved += range(self.first_output, len(pool))
        self.inputs = self.pool = self.values = []
        return pool

    def _keep(self, names: list[str], frame: Frame, edited: list[int]) -> None:
        """Keep stashed values, and arguments with parts, as they are after the forward."""
        forward, pool, values = self.forward, self.pool, self.values
        for name, (tensors, stamp) in frame.stamps.items():
            if versions(tensors) != stamp:
                raise RetapeError(
                    f"{forward.name} wrote to `{name}` in place after stashing it, so its rule "
                    "would see the later value. Stash it after the last write, or stash a clone."
                )
        snapshot = Snapshot(pool, self.inputs, edited, self.stand_ins or {})
        for name in names:
            if name in forward.index:
                value = values[forward.index[name]]
            elif name in frame.stashed:
                value = frame.stashed[name]
            elif forward.keywords and name in values[-1]:
                value = values[-1][name]
            else:
                for rule in (self.backward, self.jvp):
                    if rule and name in rule.names and name not in rule.optional:
                        raise rule.unknown(name, forward, frame.stashed)
                continue
            self.kept[name] = snapshot.take(value)
            if name in forward.index and isinstance(self.kept[name], Container):
                self._refuse_moves(name)
        self.stashed = list(frame.stashed)
        self.saved += [index for index in snapshot.taken if index not in self.saved]
        extras = range(self.input_count, len(pool))
        self.derived = [i for i in extras if is_continuous(pool[i]) and i not in snapshot.state]

    def _refuse_moves(self, name: str) -> None:
        """The rule sees a container as the forward left it, but gradients go by its first order."""
        before = dict(paths(self.arguments[self.forward.index[name]], name))
        for path, index in paths(self.kept[name], name):
            moved = index < self.input_count and index != before.get(path, index)
            if moved and self.pool[index] is not self.inputs[index]:
                raise RetapeError(
                    f"{self.forward.name} moved `{self.path(index)}` to `{path}`, so its gradient "
                    f"would go to the wrong tensor. Rearrange a copy of `{name}`."
                )

    def _refuse_edits(self, edited: list[int]) -> None:
        for index in edited:
            tracked = carries_derivative(self.inputs[index], self.recording)
            if tracked or index in self.saved:
                why = "autograd is tracking" if tracked else "its rule reads"
                raise RetapeError(
                    f"{self.forward.name} wrote in place to its argument `{self.path(index)}`, "
                    f"which {why}, so gradients would be computed from the wrong value. Work on "
                    "a clone."
                )

    def refuse_new_data(self, index: int, tensor: Tensor) -> None:
        """Raise for an input whose alias ended on another storage, as a subclass's always may."""
        if type(tensor) in (Tensor, torch.nn.Parameter):
            raise RetapeError(
                f"{self.forward.name} assigned to `{self.path(index)}.data`. The forward has only "
                "an alias of it, so the caller and the rule would keep the old value. Compute a "
                "new tensor, or make the assignment before the call."
            )

    def _split_aux(self, result: Any) -> Any:
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError(
                f"{self.forward.name} has has_aux=True, so it must return a pair (output, aux); "
                f"it returned {describe(result)}."
            )
        self.aux = without_history(result[1])
        return result[0]

    def finish(self, outputs: Sequence[Tensor]) -> Any:
        """Return what the caller gets, given the output tensors with their history."""
        if type(self.output) is int:
            result = outputs[0]
        else:
            result = fill(self.output, dict(enumerate(outputs, self.first_output)), {})
        if not self.forward.has_aux:
            return result
        aux, self.aux = self.aux, None
        return result, aux

    def path(self, index: int) -> str:
        """Return the name of a tensor in the pool, as a rule would spell it."""
        named = [*zip(self.forward.names, self.arguments, strict=True), *self.kept.items()]
        for name, skeleton in named:
            for path, found in paths(skeleton, name):
                if found == index:
                    spread = name in (self.forward.owner, self.forward.keywords)
                    return path[len(name) + 1 :] if spread else path
        raise AssertionError(index)


class _OutputTaker(Taker):
    def __init__(self, pool: list[Tensor], forward: Forward) -> None:
        super().__init__(pool)
        self.forward = forward

    def opaque(self, value: Any) -> Skeleton:
        if isinstance(value, (int, float, str, torch.SymInt)):
            return (value,)
        raise UsageError(
            f"{self.forward.name} returned {describe(value)}, and any tensor inside it would get "
            "no gradient. Return tensors in lists, tuples, dicts or dataclasses, and other "
            "objects as aux, with has_aux=True."
        )

    def module(self, module: torch.nn.Module, seen: dict[Any, Skeleton]) -> Skeleton:
        return self.opaque(module)


def without_history(aux: Any) -> Any:
    """Return `aux`, detached if something closed over has given a tensor in it a derivative."""
    try:
        tensors = pytree.tensors(aux)
    except RecursionError:  # it refers to itself, so it is no tree
        return aux
    for tensor in tensors:
        if carries_derivative(tensor, True):
            return pytree.map_tensors(torch.detach, aux)
    return aux


def is_continuous(tensor: Tensor) -> bool:
    """Return whether `tensor` has a dtype that can have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


def describe(value: Any) -> str:
    """Say what `value` is, for an error message."""
    if isinstance(value, (list, tuple)):
        return f"a {type(value).__name__} of length {len(value)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"
