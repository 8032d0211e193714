"""Drawing the same random numbers again, without advancing any generator twice."""

import threading
from collections.abc import Mapping
from typing import Any

import torch

from retape._torch.generators import Follower, State
from retape._torch.interrupts import Steps, finally_, scope
from retape._torch.operators import Operator, with_generator

Saved = State | torch.Tensor


def state_of(device: torch.device) -> torch.Tensor:
    """Return the state of the default generator of `device`."""
    if device.type == "cpu":
        return torch.get_rng_state()
    state: torch.Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_state(device: torch.device, state: Saved) -> None:
    if device.type == "cpu":
        torch.set_rng_state(_expanded(state))
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def _expanded(state: Saved) -> torch.Tensor:
    return state.expand() if isinstance(state, State) else state


def _set_states(states: Mapping[torch.device, Saved]) -> None:
    for device, state in states.items():
        _set_state(device, state)


@scope
def rewound(states: Mapping[torch.device, Saved]) -> Steps:
    """Put default generators back to `states` for a while."""
    current = {device: state_of(device) for device in states}
    with finally_(lambda: _set_states(current)):
        _set_states(states)
        yield


class Draw:
    """The state of a generator just before an operator used it."""

    def __init__(self, op: Operator, device: torch.device, state: Saved) -> None:
        self.op, self.device, self.state = op, device, state

    def repeat(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if "generator" not in self.op.arguments:
            with rewound({self.device: self.state}):
                return self.op.call(*args, **kwargs)
        private = torch.Generator(self.device).set_state(_expanded(self.state))
        return self.op.call(*args, **{**kwargs, "generator": private})


class Draws:
    """Runs the random operators of one block."""

    def __init__(self) -> None:
        self._followers = {True: Follower(), False: Follower()}

    def shorten(self, device: torch.device, state: torch.Tensor) -> Saved:
        """Return a compact form of a state of the default generator."""
        return self._followers[True].shorten(state) if device.type == "cpu" else state

    @staticmethod
    def can_repeat(op: Operator, device: torch.device) -> bool:
        if device.type == "cpu":
            # A mask is far quicker to unpack from bits than to sample again.
            return op.base != "bernoulli" and with_generator(op) is not None
        return device.type != "meta"

    def run(
        self, op: Operator, device: torch.device, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Draw | None]:
        """Return the result, and how to repeat it unless another thread got in between."""
        twin, given = with_generator(op) or op, kwargs.get("generator")
        if device.type != "cpu":
            state = state_of(device) if given is None else given.get_state()
            return op.call(*args, **kwargs), Draw(twin, device, state)
        generator = torch.default_generator if given is None else given
        state = generator.get_state()
        draw = Draw(twin, device, self._followers[given is None].shorten(state))
        if threading.active_count() == 1:
            return op.call(*args, **kwargs), draw
        # Another thread could draw before the operator does. From a copy, none can.
        private = torch.Generator().set_state(state)
        out = twin.call(*args, **{**kwargs, "generator": private})
        if not torch.equal(generator.get_state(), state):
            return op.call(*args, **kwargs), None
        generator.set_state(private.get_state())
        return out, draw
