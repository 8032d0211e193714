"""Checks that each step of a `Window` starts from the last push, and from no other old state."""

from typing import Any

from retape._core.errors import RetapeError
from retape._torch import edges, modes
from retape._torch.edges import Node
from retape._torch.saved_slots import node_number
from retape.graph.state import cache_tensors, recurrent_states, tensors_in

_CHECKED_PUSHES = 4
"""A chain that goes around the gates needs two steps to show, and the first step may share what
it makes with all later ones, as autocast does its copies of the weights."""


class PushChecks:
    """What the latest pushes have left behind for the next one to be checked against."""

    def __init__(self) -> None:
        self._pushes: list[tuple[list[Node], int]] | None = []  # Gates, and the nodes made by then.
        self._recurrent: list[Node] = []
        self._gate: list[Node] = []
        self._has_seen_cache = False

    def before_push(self, leaves: list[Any], caches: list[Any]) -> None:
        """Refuse a state that has not come through the window."""
        if caches and not self._has_seen_cache:
            for cache in caches:
                _refuse_empty(cache)
            self._has_seen_cache = True
        if not (self._pushes or self._recurrent):
            return
        nodes = edges.nodes_of(tensors_in(leaves))
        if self._pushes:
            _refuse_detour(self._pushes, nodes)
        if ignores_state(self._recurrent, self._gate, nodes):
            raise RetapeError(
                "This step did not continue from the recurrent state in the cache, as some "
                "state-space models do not when they are given several tokens. Call the model "
                "through retape.integrations.transformers.read_chunk, with a BoundedCache."
            )

    def after_push(self, gate: list[Node], caches: list[Any]) -> None:
        self._recurrent = [n for cache in caches for n in edges.nodes_of(recurrent_states(cache))]
        self._gate = gate if self._recurrent else []
        if self._pushes is not None and gate:
            self._pushes.append((gate, modes.sequence_number()))
            if len(self._pushes) == _CHECKED_PUSHES:
                self._pushes = None


def ignores_state(recurrent: list[Node], old: list[Node], new: list[Node]) -> bool:
    """Tell whether a `new` state comes from the `old` one, but not from all its `recurrent` part.

    If it comes from none of it, the cache has been reset.
    """
    if not recurrent:
        return False
    stops, seen = set(old), set(new)
    stack = list(seen - stops)
    while stack:
        fresh = set(edges.edges_with_gradient(stack.pop())) - seen
        seen |= fresh
        stack.extend(fresh - stops)
    return not seen.isdisjoint(stops) and not seen.issuperset(recurrent)


def _refuse_detour(pushes: list[tuple[list[Node], int]], starts: list[Node]) -> None:
    gates = {node for gate, _ in pushes for node in gate}
    reached = set(edges.walk(starts, gates.__contains__))
    latest = pushes[-1][0]
    uses_result = any(child in latest for node in reached for child, _ in node.next_functions)
    sources = {node.next_functions[0][0] for node in latest}
    computed = {node for node in reached - gates if not edges.is_accumulator(node)}
    if not uses_result and not computed.isdisjoint(sources):
        raise RetapeError(
            "This state was computed from what the previous push was given, and not from what it "
            "returned, so the window cannot limit its history. Write `state = window.push(state)`."
        )
    if len(pushes) < _CHECKED_PUSHES - 1:
        return
    first, second, third = (count for _, count in pushes)
    in_third = [node for node in computed if second <= node_number(node) < third]
    if any(first <= node_number(n) < second for n in edges.walk(in_third, gates.__contains__)):
        raise RetapeError(
            "A tensor is carried from step to step without being pushed, as an LSTM's cell state "
            "is if only `h` is pushed, so the window cannot limit its history. Push all of the "
            "state in one call, or detach that tensor."
        )


def _refuse_empty(cache: Any) -> None:
    if not any(tensor.is_floating_point() and tensor.numel() for tensor in cache_tensors(cache)):
        raise RetapeError(
            f"The {type(cache).__name__} that was pushed is empty, so the next step would see "
            "nothing of this one. transformers leaves out the cache when gradient checkpointing is "
            "on: turn that off, and give a Tape a budget instead. It also ignores a cache that is "
            "passed under the wrong name; read_chunk finds the right one."
        )
