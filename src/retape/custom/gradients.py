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
from retape.custom.skeleton import Container, ModuleSkeleton, Options, Skeleton, describe, paths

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
        skeleton = _find_argument(call, name)
        if skeleton is not None:
            return any(self._wanted[index] for _, index in paths(skeleton, name))
        if call.forward.keywords and "." not in str(name):  # a keyword that this call left out
            return False
        raise UsageError(
            f"The backward rule of {call.forward.name} asked whether {name!r} is in `needs`, "
            f"but it has no such input.{suggestion(name, _input_names(call))}"
        )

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
    shapes = call.shapes
    if type(result) is dict and len(result) == len(shapes):  # usually, a tensor for each argument
        found: list[Tensor | None] = [None] * len(shapes)
        for name, value in result.items():
            index = call.arguments.get(name)
            if type(index) is not int or type(value) is not Tensor or value.shape != shapes[index]:
                break
            found[index] = value
        else:
            return found
    author = f"The backward rule of {call.forward.name}"
    if not isinstance(result, Mapping):
        example = ", ".join(f'"{name}": ...' for name in _input_names(call)[:2])
        raise RetapeError(
            f"{author} returned {describe(result)}. Gradients go back by name: "
            f"return {{{example}}}."
        )
    matcher = Matcher(author, "gradient", shapes)
    for name, value in result.items():
        skeleton = _find_argument(call, name)
        if skeleton is None:
            raise matcher.unknown(name, name, _input_names(call))
        matcher.put(skeleton, value, name)
    for index, is_wanted in enumerate(wanted_inputs(ctx)):
        if matcher.found[index] is LEFT_OUT:
            if is_wanted and index not in call.optional:
                raise RetapeError(
                    f"{author} returned no gradient for `{call.path(index)}`, which needs one. "
                    "Return it, or return None for it if it is zero."
                )
            matcher.found[index] = None
    return matcher.found


class Matcher:
    """Sorts nested derivatives into `found`, by the indices in a skeleton."""

    def __init__(self, author: str, noun: str, shapes: Sequence[torch.Size]) -> None:
        self.author = author
        self.noun = noun
        self.shapes = shapes
        self.found = [LEFT_OUT] * len(shapes)

    def put(self, skeleton: Skeleton, value: Any, path: str) -> None:
        """A constant takes any value, since it may be a tensor in the next call."""
        if value is None:
            for _, index in paths(skeleton, path):
                if self.found[index] is LEFT_OUT:
                    self.found[index] = None
        elif isinstance(skeleton, int):
            if not isinstance(value, Tensor):
                raise self._wrong_type(value, path, "a tensor, or None for zero")
            if value.shape != self.shapes[skeleton]:
                raise RetapeError(
                    f"{self.author} returned a {self.noun} of shape {tuple(value.shape)} for "
                    f"`{path}`, which has shape {tuple(self.shapes[skeleton])}. They must be "
                    "equal; where the forward broadcast a tensor, use .sum_to_size()."
                )
            earlier = self.found[skeleton]  # a tied parameter may be given under each of its names
            is_first = earlier is LEFT_OUT or earlier is None
            self.found[skeleton] = value if is_first else earlier + value
        elif isinstance(skeleton, (Container, ModuleSkeleton)):
            for key, part in self._items(skeleton, value, path):
                child = _find_child(skeleton, key)
                if child is None:
                    raise self.unknown(f"{path}.{key}", key, list(skeleton.children))
                self.put(child, part, f"{path}.{key}")

    def _items(self, skeleton: Any, value: Any, path: str) -> list[tuple[Any, Any]]:
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(skeleton, ModuleSkeleton):
            raise self._wrong_type(value, path, "a dict by parameter name")
        count = len(skeleton.children)
        parts = None if isinstance(value, Tensor) else pytree.split(value)
        if parts is not None and type(value) not in (list, tuple):
            return list(zip(pytree.child_keys(value, len(parts[0])), parts[0], strict=True))
        # The order of a dict is the caller's choice, so a rule cannot go by position there.
        if parts is None or len(value) != count or skeleton.is_mapping:
            raise self._wrong_type(value, path, f"a container like it, of length {count}")
        return list(zip(skeleton.children, value, strict=True))

    def _wrong_type(self, value: Any, path: str, expected: str) -> RetapeError:
        return RetapeError(
            f"{self.author} returned {describe(value)} as the {self.noun} of `{path}`. "
            f"Return {expected}."
        )

    def unknown(self, path: Any, key: Any, known: Sequence[Any]) -> RetapeError:
        return RetapeError(
            f"{self.author} returned a {self.noun} for `{path}`, which does not exist."
            f"{suggestion(key, known)} The names are: {', '.join(map(str, known))}."
        )


def _find_child(skeleton: Skeleton, key: Any) -> Skeleton | None:
    """Return the part of `skeleton` under a key or dotted path, or None."""
    if isinstance(skeleton, int):
        return None
    if not isinstance(skeleton, (Container, ModuleSkeleton)):
        return skeleton
    if key in skeleton.children:
        return skeleton.children[key]
    head, _, rest = str(key).partition(".")
    for name, child in skeleton.children.items():
        if str(name) == head:
            return _find_child(child, rest) if rest else child
    is_option = isinstance(skeleton, ModuleSkeleton) and head in skeleton.state
    return (None,) if is_option else None


def _find_argument(call: Call, name: Any) -> Skeleton | None:
    if name in call.arguments:
        return call.arguments[name]
    head, _, rest = str(name).partition(".")
    if head in call.arguments:
        return _find_child(call.arguments[head], rest)
    for holder in call.forward.spread:
        skeleton = call.arguments[holder]
        if isinstance(skeleton, tuple) and type(skeleton[0]) is Options:
            found: Skeleton | None = (None,) if hasattr(skeleton[0]._retape_module, head) else None
        else:
            found = _find_child(skeleton, name)
        if found is not None:
            return found
    return None


def _input_names(call: Call) -> list[str]:
    return [call.path(index) for index in range(len(call.shapes))]
