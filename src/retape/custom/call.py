"""One call of a custom function: run its forward, and work out what its rules will need.

All the tensors of a call are numbered in one pool: first the inputs, then the outputs, and last the
extras, which are what else the forward made and a rule asks for. Once the forward has run, a call
holds no tensor, and `again` gives a twin that can run it once more and records nothing.
"""

import contextlib
import copy
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from retape._core.errors import RetapeError
from retape._torch.custom_function import carries_derivative, known_now, versions
from retape.custom import autocast, writes
from retape.custom.closures import UntrackedUses, UntrackedUsesCompiled, reaches_trained
from retape.custom.frame import Stashed, run_forward
from retape.custom.objects import Remembered
from retape.custom.outside import Stamp, marked, rewritten
from retape.custom.results import OutputTaker, is_number, loose_parts, split_aux
from retape.custom.signature import Forward, Rule
from retape.custom.skeleton import (
    ATOMS,
    INTERMEDIATES,
    Container,
    Made,
    ModuleSkeleton,
    Skeleton,
    Taker,
    fill,
    is_continuous,
    paths,
    walk,
)
from retape.custom.snapshot import Snapshot, freeze_class_options, note_intermediates


class Call:
    """The state of one call."""

    output: Skeleton
    outputs: range
    shapes: list[torch.Size]  # of the inputs
    kept: dict[str, Skeleton]  # what the rules ask for
    saved: list[int]  # the tensors in `kept`

    # Defaults for what most calls never set.
    has_run = is_rerun = False
    is_simple = True  # no argument holds more than tensors, atoms and stateless modules
    has_objects = has_callbacks = False
    precision: autocast.Settings | None = None
    edited: Sequence[int] = ()  # the inputs that the forward wrote to
    optional: Sequence[int] = ()  # the inputs that the rule may leave out
    successors: Mapping[int, int] | None = None  # saved in the place of some inputs: see Snapshot
    derived: Sequence[int] = ()  # the extras that may depend on the inputs
    # What else the forward made that a rule can see, and that can have no history. Each number,
    # array or object in the stash or on a module: its place, and whether it surely holds numbers.
    loose: Sequence[tuple[str, bool]] = ()
    # And what it left in outside state: the path of a tensor and a reference, or of a number alone.
    left: Sequence[tuple[str, "weakref.ref[Tensor] | None"]] = ()
    unsaved: Any = ()  # of each other input: its index, a weak reference and its version
    stamp: Stamp | None = None  # of the outside state that the backward rule shares
    aux: Any = None

    def __init__(
        self, forward: Forward, backward: Rule | None, jvp: Rule | None, values: Any, moving: bool
    ) -> None:
        """With `moving`, a transform may differentiate a tensor whatever its `requires_grad`."""
        self.forward, self.backward, self.jvp, self.transformed = forward, backward, jvp, moving
        self.recording = torch.is_grad_enabled()
        self.values = values
        self.inputs: list[Tensor] = []
        self.arguments: list[Skeleton] = []
        inputs, arguments, taker = self.inputs, self.arguments, None
        for value in values:
            if type(value) in ATOMS:
                arguments.append((value,))
            elif isinstance(value, Tensor):
                arguments.append(len(inputs))
                inputs.append(value)
            else:
                if taker is None:
                    taker = Taker(inputs)
                    taker.owner = values[0] if forward.owner else None
                arguments.append(taker.take(value))
                if type(arguments[-1]) is not ModuleSkeleton or taker.has_state:
                    self.is_simple, self.optional = False, taker.optional
                    self.has_objects = len(taker.objects + taker.attributes) > 0
                    self.has_callbacks = any(callable(item) for item in taker.objects)
        if autocast.any_enabled():
            self.precision = autocast.current()

    def again(self) -> "Call":
        """Return a twin whose forward and rules leave no trace on the arguments."""
        twin = copy.copy(self)
        twin.is_rerun, twin.stamp, twin.derived, twin.loose = True, None, (), ()
        twin.arguments = list(self.arguments)
        return twin

    def run(self, inputs: Sequence[Tensor], detach: bool = True) -> list[Tensor]:
        """Run the forward on `inputs`, detached unless told otherwise, and return the pool.

        It is one function of plain loops, because every call of every custom function pays for it.
        """
        forward, rule, transformed = self.forward, self.backward, self.transformed
        pool, shapes, differentiated = [], [], transformed or self.is_rerun
        for tensor in inputs:
            shapes.append(tensor.shape)
            if detach and (tensor.requires_grad or (transformed and is_continuous(tensor))):
                differentiated = differentiated or self.recording
                tensor = tensor.detach()  # see closures.py
            pool.append(tensor)
        for index in self.edited:  # by an earlier run
            pool[index] = pool[index].clone()
        names = rule.names if rule and differentiated else ()
        if transformed and self.jvp:
            names += tuple([name for name in self.jvp.names if name not in names])

        made: Made = {}
        values = []
        for skeleton in self.arguments:
            if type(skeleton) is int:
                values.append(pool[skeleton])
            elif type(skeleton) is tuple:
                values.append(skeleton[0])
            elif type(skeleton) is Container and self._needs_no_copy(skeleton, inputs, pool):
                values.append(self.values[len(values)])
            else:
                values.append(fill(skeleton, pool, made))
        if self.is_rerun:
            writes.with_own_logs(made)
        marks = {} if self.is_simple else writes.marks(made)
        stashed: Stashed = {}
        before, shared = versions(pool), None
        reaches_out = self.has_objects or is_dynamo_compiling() or forward.reader.has_state
        if self.is_rerun or not reaches_out:
            result = run_forward(forward, values, names, stashed)
        else:
            result, shared = self._run_watched(inputs, values, names, stashed)
        after = versions(pool)
        edited = [] if after == before else [i for i, new in enumerate(after) if new != before[i]]

        if forward.has_aux:
            result, self.aux = split_aux(forward.name, result)
        if isinstance(result, Tensor):
            self.output = len(pool)
            pool.append(result)
        else:
            self.output = OutputTaker(pool, forward.name).take(result)
        self.outputs, self.shapes = range(len(inputs), len(pool)), shapes

        assigned = writes.assignments(made) if made else {}
        if assigned:
            note_intermediates(made, assigned)
        self.kept, self.saved, others = {}, [], []
        kept, saved = self.kept, self.saved
        for name in names:
            part: Any = self.arguments[forward.index[name]] if name in forward.index else None
            if name == "output":
                part = self.output
                saved += self.outputs
            elif type(part) is int:
                saved.append(part)
            elif name in stashed and isinstance(stashed[name][0], Tensor):
                part = self._keep_tensor(name, stashed, pool)
            elif part is None or assigned or not self.is_simple:
                others.append(name)
                continue
            elif type(part) is ModuleSkeleton:  # as it was before the forward
                _freeze(part, saved)
            kept[name] = part
        if others:
            self._keep(others, values, stashed, Snapshot(pool, inputs, edited, made, marks))
        self.values, self.inputs, self.has_run = (), [], True
        if self.is_rerun:
            return pool
        if edited:
            self._refuse_edits(edited, inputs)
        if assigned or not self.is_simple:
            self._pass_on_writes(made, assigned)
        if shared is not None and differentiated and rule:
            objects = {name: values[forward.index[name]] for name in self.objects()}
            self.stamp = Stamp(rule.reader, objects, shared)
        return pool

    def _pass_on_writes(self, made: Made, assigned: dict[Any, list[str]]) -> None:
        writes.write_back(made, assigned)
        for node, changed in assigned.items():  # a CustomModule's rule sees only intermediates
            state = made[node][0].__dict__
            visible = [name for name in changed if name in state.get(INTERMEDIATES, changed)]
            if any(loose_parts(state.get(name)) for name in visible):
                self.loose = [*self.loose, ("an attribute that the forward set", False)]
        if not self.is_simple:
            named = dict(zip(self.forward.names, self.arguments, strict=True))
            named.pop(self.forward.keywords or "", None)  # a copy in any Python call
            writes.warn_of_lost_edits(self.forward.name, named, made)

    def _needs_no_copy(self, skeleton: Skeleton, inputs: Any, pool: Any) -> bool:
        return not self.is_rerun and not any(
            type(part) is ModuleSkeleton or (type(part) is int and pool[part] is not inputs[part])
            for _, part in walk(skeleton, "")
        )

    def _run_watched(self, inputs: Any, values: Any, names: Any, stashed: Stashed) -> Any:
        """Run a forward that can reach outside state. Return its result, and that state's slots."""
        forward, rule = self.forward, self.backward
        if not self.recording:
            return run_forward(forward, values, names, stashed), None
        if is_dynamo_compiling():
            watch = self.has_callbacks or known_now(reaches_trained, forward.reader)
            compiled = UntrackedUsesCompiled(forward.name, self.has_callbacks)
            with compiled if watch else contextlib.nullcontext():
                return run_forward(forward, values, names, stashed), None
        arguments = zip(forward.names, self.arguments, strict=True)
        parts = [(path, part) for name, value in arguments for path, part in walk(value, name)]
        objects = {p: s[0] for p, s in parts if type(s) is tuple and type(s[0]) not in ATOMS}
        words = rule.reader.words if rule else frozenset()
        places = marked(forward.reader.survey(objects), words)
        uses = UntrackedUses(places, inputs)
        with uses if uses.suspects and not (rule and rule.flat) else contextlib.nullcontext():
            result = run_forward(forward, values, names, stashed)
        modules = tuple(f"{path}." for path, part in parts if type(part) is ModuleSkeleton)
        callbacks = [
            f"{p}." for p, v in objects.items() if callable(v) and not p.startswith(modules)
        ]
        uses.report(forward.name, rule.reader if rule else None, callbacks)
        made = rewritten(places, marked(forward.reader.survey(objects), words))
        self.left = []
        for path, (value, (_, key), *_) in made.items():
            if type(value) is Tensor and is_continuous(value):
                self.left.append((path, weakref.ref(value)))
            elif is_number(value) and key in words:
                self.left.append((path, None))
        named = [at.slot for at in made.values() if rule and at.slot[1] in rule.reader.own]
        return result, {*[at.slot for at in places.values()], *named}

    def objects(self) -> list[str]:
        """Return the arguments of the backward rule that are plain objects, not functions."""
        named = [n for n in self.kept if self.backward and n in self.backward.names]
        kept = {name: self.kept[name] for name in named if name in self.forward.index}
        return [name for name, node in kept.items() if type(node) is Remembered and node.plain]

    def _unchanged(self, name: str, stashed: Stashed) -> Any:
        value, tensors, stamp = stashed[name]
        if versions(tensors) != stamp:
            raise RetapeError(
                f"{self.forward.name} wrote to `{name}` in place after stashing it, so its rule "
                "would see the later value. Stash it after the last write, or stash a clone."
            )
        return value

    def _keep_tensor(self, name: str, stashed: Stashed, pool: list[Tensor]) -> int:
        """A stashed input or output keeps its index, and so has the right derivative."""
        tensor, index = self._unchanged(name, stashed), 0
        while index < len(pool) and pool[index] is not tensor:
            index += 1
        if index == len(pool):
            pool.append(tensor)
            if is_continuous(tensor):
                self.derived = [*self.derived, index]
        self.saved.append(index)
        return index

    def _keep(self, names: list[str], values: Any, stashed: Stashed, snapshot: Snapshot) -> None:
        """Keep stashed values, and arguments with parts, as they are after the forward."""
        forward, pool = self.forward, snapshot.pool
        for name in names:
            if name in forward.index:
                value = values[forward.index[name]]
            elif name in stashed:
                value = self._unchanged(name, stashed)
                if loose := loose_parts(value):
                    self.loose = [
                        *self.loose,
                        (f"the stashed `{name}`", any(map(is_number, loose))),
                    ]
            elif forward.keywords and name in values[-1]:
                value = values[-1][name]
            else:
                for rule in (self.backward, self.jvp):
                    if rule and name in rule.names and name not in rule.optional:
                        raise rule.unknown(name, forward, stashed)
                continue
            self.kept[name] = kept = snapshot.take(value)
            if name in forward.index and type(kept) is Container:
                self._refuse_moves(name, snapshot)
            elif name in forward.index and type(self.arguments[forward.index[name]]) is tuple:
                self.arguments[forward.index[name]] = kept  # for a second run
        self.successors = snapshot.successors
        self.saved += [index for index in snapshot.taken if index not in self.saved]
        extras, copies = range(self.outputs.stop, len(pool)), snapshot.copies
        self.derived = [i for i in extras if is_continuous(pool[i]) and i not in copies]

    def _refuse_moves(self, name: str, snapshot: Snapshot) -> None:
        """The rule sees a container as the forward left it, but gradients go by its first order."""
        before = dict(paths(self.arguments[self.forward.index[name]], name))
        for path, index in paths(self.kept[name], name):
            moved = index < len(self.shapes) and index != before.get(path, index)
            if moved and snapshot.pool[index] is not snapshot.inputs[index]:
                raise RetapeError(
                    f"{self.forward.name} moved `{self.path(index)}` to `{path}`, so its gradient "
                    f"would go to the wrong tensor. Rearrange a copy of `{name}`."
                )

    def _refuse_edits(self, edited: list[int], inputs: Sequence[Tensor]) -> None:
        self.edited = edited
        for index in edited:
            tracked = carries_derivative(inputs[index], self.recording)
            if tracked or index in self.saved:
                why = "autograd is tracking" if tracked else "its rule reads"
                raise RetapeError(
                    f"{self.forward.name} wrote in place to its argument `{self.path(index)}`, "
                    f"which {why}, so gradients would be computed from the wrong value. Work on "
                    "a clone."
                )

    def finish(self, outputs: Sequence[Tensor]) -> Any:
        """Return what the caller gets, given the output tensors with their history."""
        if type(self.output) is int:
            result = outputs[0]
        else:
            result = fill(self.output, dict(zip(self.outputs, outputs, strict=True)), {})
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
        return "a buffer"  # one that the forward changed, and so the rule may not use


def _freeze(skeleton: Any, saved: list[int], above: tuple[Any, ...] = ()) -> None:
    """Keep a stateless module that the forward left alone. Its first skeleton will do."""
    freeze_class_options(skeleton)
    for child in skeleton.children.values():
        if type(child) is int:
            saved.append(child)
        elif type(child) is ModuleSkeleton and child not in above:
            _freeze(child, saved, (*above, skeleton))
