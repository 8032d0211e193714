"""Match what a rule returns, by name, with the tensors that it is about."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from retape._core import pytree
from retape._core.errors import RetapeError, UsageError
from retape._torch.custom_function import engine_wants
from retape.custom.call import Call
from retape.custom.signature import suggestion
from retape.custom.skeleton import (
    Container,
    ModuleSkeleton,
    Node,
    Options,
    Skeleton,
    describe,
    paths,
)

LEFT_OUT: Any = object()


class Needs:
    """The inputs that this backward pass wants gradients for: `if "x" in needs`.

    A name is an argument, or a dotted path into one, such as "net.0.weight". Asking about a name
    that does not exist is an error, since a silent False would become a missing gradient.
    """

    def __init__(self, call: Call, wanted: list[bool]) -> None:
        self._call = call
        self._wanted = wanted

    def __contains__(self, name: str) -> bool:
        call = self._call
        skeleton = _find(call, name)
        if skeleton is None:
            if call.forward.keywords and "." not in str(name):
                return False
            raise UsageError(
                f"The backward rule of {call.forward.name} asked whether {name!r} is in `needs`, "
                f"but it has no such input.{suggestion(name, _input_names(call))}"
            )
        if isinstance(skeleton, int):
            return self._wanted[skeleton]
        return any(self._wanted[index] for _, index in paths(skeleton, name))

    def __iter__(self) -> Iterator[str]:
        return iter([self._call.path(i) for i, wanted in enumerate(self._wanted) if wanted])

    def __len__(self) -> int:
        return sum(self._wanted)

    def __repr__(self) -> str:
        return f"needs({', '.join(self)})"


def wanted_inputs(ctx: Any) -> list[bool]:
    """Return, for each input, whether this backward pass has a use for its gradient.

    Outside the engine, `ctx` is that list itself.
    """
    if type(ctx) is list:
        return ctx
    flags = ctx.needs_input_grad[1 : len(ctx.call.shapes) + 1]
    if torch.compiler.is_dynamo_compiling():
        return list(flags)
    edges = ctx.next_functions
    return [flag and engine_wants(edges[index][0]) for index, flag in enumerate(flags)]


def input_gradients(call: Call, result: Any, ctx: Any) -> list[Tensor | None]:
    """Return one gradient for each input, from the dict that the backward rule returned."""
    shapes, arguments, positions = call.shapes, call.arguments, call.forward.index
    gradients = [LEFT_OUT] * len(shapes)
    if type(result) is dict and len(result) == len(shapes):  # usually, a tensor for each argument
        for name, value in result.items():
            index = arguments[positions[name]] if name in positions else None
            if type(index) is not int or type(value) is not Tensor or value.shape != shapes[index]:
                break
            gradients[index] = value
        else:
            return gradients
    gradients = _matched(call, result)
    for index, wanted in enumerate(wanted_inputs(ctx)):
        if gradients[index] is LEFT_OUT:
            if wanted and index not in call.optional:
                raise RetapeError(
                    f"The backward rule of {call.forward.name} returned no gradient for "
                    f"`{call.path(index)}`, which needs one. Return it, or return None for it "
                    "if it is zero."
                )
            gradients[index] = None
    return gradients


def _matched(call: Call, result: Any) -> list[Any]:
    author = f"The backward rule of {call.forward.name}"
    if not isinstance(result, Mapping):
        example = ", ".join(f'"{name}": ...' for name in _input_names(call)[:2])
        raise RetapeError(
            f"{author} returned {describe(result)}. Gradients go back by name: "
            f"return {{{example}}}."
        )
    gradients = [LEFT_OUT] * len(call.shapes)
    matcher = Matcher(author, "gradient", call.shapes, gradients)
    for name, value in result.items():
        skeleton = _find(call, name)
        if skeleton is None:
            raise matcher.unknown(name, name, _input_names(call))
        matcher.put(skeleton, value, name)
    return gradients


class Matcher:
    """Sorts nested derivatives into `found`, by the indices in a skeleton."""

    def __init__(self, author: str, noun: str, shapes: Any, found: Any) -> None:
        self.author = author
        self.noun = noun
        self.shapes = shapes
        self.found = found

    def put(self, skeleton: Skeleton, value: Any, path: str) -> None:
        if value is None:
            for _, index in paths(skeleton, path):
                if self.found[index] is LEFT_OUT:
                    self.found[index] = None
        elif isinstance(skeleton, int):
            self._put_tensor(skeleton, value, path)
        elif isinstance(skeleton, Node):  # a constant takes anything: it may be a tensor next time
            for key, part in self._parts(skeleton, value, path):
                child = descend(skeleton, key)
                if child is None:
                    raise self.unknown(f"{path}.{key}", key, list(skeleton.children))
                self.put(child, part, f"{path}.{key}")

    def _put_tensor(self, index: int, value: Any, path: str) -> None:
        if not isinstance(value, Tensor):
            raise RetapeError(
                f"{self.author} returned {describe(value)} as the {self.noun} of `{path}`. "
                "Return a tensor, or None for zero."
            )
        if value.shape != self.shapes[index]:
            raise RetapeError(
                f"{self.author} returned a {self.noun} of shape {tuple(value.shape)} for `{path}`, "
                f"which has shape {tuple(self.shapes[index])}. They must be equal; where the "
                "forward broadcast a tensor, use .sum_to_size()."
            )
        earlier = self.found[index]  # a tied parameter may be given under each of its names
        self.found[index] = earlier + value if isinstance(earlier, Tensor) else value

    def _parts(self, skeleton: Node, value: Any, path: str) -> list[tuple[Any, Any]]:
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(skeleton, ModuleSkeleton):
            expected = "a dict by parameter name"
        else:
            expected = f"a container like it, of length {len(skeleton.children)}"
            parts = None if isinstance(value, Tensor) else pytree.split(value)
            if parts is not None:
                keys = pytree.child_keys(value, len(parts[0]))
                if type(value) not in (list, tuple):
                    return list(zip(keys, parts[0], strict=True))
                if len(keys) == len(skeleton.children) and not _is_dict(skeleton):
                    return list(zip(skeleton.children, parts[0], strict=True))
        raise RetapeError(
            f"{self.author} returned {describe(value)} as the {self.noun} of `{path}`. "
            f"Return {expected}."
        )

    def unknown(self, path: Any, key: Any, known: Sequence[Any]) -> RetapeError:
        return RetapeError(
            f"{self.author} returned a {self.noun} for `{path}`, which does not exist."
            f"{suggestion(key, known)} The names are: {', '.join(map(str, known))}."
        )


def descend(skeleton: Skeleton, key: Any) -> Skeleton | None:
    """Return the part of `skeleton` under a key or dotted path, or None."""
    if not isinstance(skeleton, Node):
        return None if isinstance(skeleton, int) else skeleton
    if key in skeleton.children:
        return skeleton.children[key]
    head, _, rest = str(key).partition(".")
    for name, child in skeleton.children.items():
        if str(name) == head:
            return descend(child, rest) if rest else child
    return (None,) if isinstance(skeleton, ModuleSkeleton) and head in skeleton.state else None


def _find(call: Call, name: Any) -> Skeleton | None:
    forward = call.forward
    if name in forward.index:
        return call.arguments[forward.index[name]]
    head, _, rest = str(name).partition(".")
    if head in forward.index:
        return descend(call.arguments[forward.index[head]], rest)
    for position in forward.spread:
        holder = call.arguments[position]
        found: Skeleton | None
        if isinstance(holder, tuple) and type(holder[0]) is Options:
            found = (None,) if hasattr(holder[0]._retape_module, head) else None
        else:
            found = descend(holder, name) if isinstance(holder, Node) else None
        if found is not None:
            return found
    return None


def _input_names(call: Call) -> list[str]:
    return [call.path(index) for index in range(len(call.shapes))]


def _is_dict(skeleton: Node) -> bool:
    """The order of a dict is the caller's choice, so a rule cannot go by position."""
    return isinstance(skeleton, Container) and skeleton.keyed
