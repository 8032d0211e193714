"""Running a custom Function's forward pass again, as it first ran."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from retape._torch import function_calls
from retape._torch.interrupts import grad_mode
from retape.saved.errors import RestoreError, exclusion_advice, is_out_of_memory
from retape.saved.memory.packing import copy_of
from retape.saved.store import Action, Origin, Read, View

Tensor = torch.Tensor


class Argument(NamedTuple):
    """Stands for a tensor among the arguments of a Function."""

    view: View
    requires_grad: bool
    kind: type[Tensor]
    attributes: dict[str, Any]
    parameter: Tensor | None

    @staticmethod
    def of(tensor: Tensor, view: View) -> "Argument":
        if isinstance(tensor, torch.nn.Parameter):
            return Argument(view, tensor.requires_grad, Tensor, {}, tensor)
        return Argument(view, tensor.requires_grad, type(tensor), dict(vars(tensor)), None)


def with_tensors(tree: Any, replace: Callable[[Any], Any]) -> Any:
    """Copy tuples, lists and dicts. Unlike a pytree, this keeps any other container as it is."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([with_tensors(item, replace) for item in tree])
    if kind is dict:
        return {key: with_tensors(item, replace) for key, item in tree.items()}
    return replace(tree)


class _Derived(torch.autograd.Function):
    """Gives a tensor a history without copying it, since a leaf may not be overwritten."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, box: list[Tensor]) -> Tensor:
        return box[0]


class Rerun(Action):
    """`sizes` has the bytes of each result that is of use, by its place."""

    def __init__(
        self,
        function: Any,
        name: str,
        template: Any,
        views: list[View],
        overwritten: list[int],
        sizes: dict[int, int],
    ) -> None:
        self.function, self.name, self.views = function, name, views
        self._template, self._overwritten, self._sizes = template, overwritten, sizes
        # The arithmetic is unknown. Each weight matrix is taken to multiply the first argument.
        weights = [view.layout for view in views if view.value.origin is Origin.PARAMETER]
        others = [view.layout for view in views if view.value.origin is not Origin.PARAMETER]
        rows = next((math.prod(layout.size[:-1]) for layout in others if layout.size), 0)
        matrices = sum(math.prod(layout.size) for layout in weights if len(layout.size) > 1)
        read = sum(view.layout.nbytes for view in views)
        self.work = 2 * rows * matrices, read, sum(sizes.values())

    def run(self, read: Read) -> Sequence[Tensor]:
        copies: dict[int, Any] = {self.views[index].value.id: None for index in self._overwritten}
        tensors: list[Tensor] = []

        def rebuild(item: Any) -> Any:
            if type(item) is not Argument:
                return item
            tensor, name = read(item.view), item.view.value.id
            if name in copies:
                if copies[name] is None:
                    copies[name] = copy_of(tensor.untyped_storage())
                tensor = item.view.layout.on(copies[name])
            tensors.append(_as_argument(item, tensor, name in copies))
            return tensors[-1]

        with function_calls.unhooked(), grad_mode(True):
            args, kwargs = with_tensors(self._template, rebuild)
            try:
                out = function_calls.real_apply(self.function, args, kwargs)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                raise RestoreError(
                    f"Running {self.name} again failed. {exclusion_advice(self.name)}"
                ) from error
        outputs, _, slots = function_calls.inspect_call(self.function, out)
        dirty = [tensors[index] for index in self._overwritten]
        results = [*outputs, *dirty, *(slot.data for slot in slots)]
        for position, nbytes in self._sizes.items():
            found = results[position] if position < len(results) else None
            if not isinstance(found, Tensor) or found.untyped_storage().nbytes() != nbytes:
                advice = exclusion_advice(self.name)
                raise RestoreError(f"{self.name} gave other tensors when it ran again. {advice}")
        return results


def _as_argument(argument: Argument, tensor: Tensor, overwritten: bool) -> Tensor:
    """Make `tensor` look like the argument that it stands for."""
    parameter = argument.parameter
    if parameter is not None and parameter.untyped_storage() is tensor.untyped_storage():
        if parameter.requires_grad == argument.requires_grad:
            return parameter
        argument = argument._replace(attributes=vars(parameter))  # frozen or thawed since
    if argument.kind is not Tensor:
        tensor = tensor.as_subclass(argument.kind).detach()
    if argument.requires_grad and overwritten:
        anchor = torch.zeros((), requires_grad=True)
        tensor = function_calls.real_apply(_Derived, (anchor, [tensor]), {})
    elif argument.requires_grad:
        tensor.requires_grad_()
    vars(tensor).update(argument.attributes)
    return tensor
