import collections
import dataclasses

import pytest
import torch

from retape._core import pytree

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: object
    b: object = None


@dataclasses.dataclass
class Derived:
    a: int
    never_set: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.a *= 2
        self.extra = self.a + 1


@pytest.mark.parametrize(
    "tree, leaves, keys",
    [
        ([1, (2, [3])], [1, 2, 3], [0, 1]),
        ({"b": 1, "a": {"c": None}}, [1, None], ["b", "a"]),
        (collections.OrderedDict(z=1), [1], ["z"]),
        (Point(1, [2]), [1, 2], ["x", "y"]),
        (Frozen(1, Frozen("s")), [1, "s", None], ["a", "b"]),
        ([], [], []),
    ],
)
def test_round_trip(tree, leaves, keys):
    found, spec = pytree.flatten(tree)
    rebuilt = pytree.unflatten(found, spec)
    assert (found, rebuilt, type(rebuilt)) == (leaves, tree, type(tree))
    assert pytree.child_keys(tree, len(pytree.split(tree)[0])) == keys


def test_dataclass_keeps_what_post_init_did():
    assert vars(pytree.unflatten(*pytree.flatten(Derived(1)))) == {"a": 2, "extra": 3}


def test_classes_and_modules_are_leaves():
    @dataclasses.dataclass(eq=False)
    class Layer(torch.nn.Module):
        size: int

    for value in (Frozen, Layer(1), "text"):
        assert pytree.flatten(value) == ([value], None)


def test_map_tensors():
    x = torch.ones(())
    assert pytree.map_tensors(lambda t: t.item() + 1, Frozen([x, 5], {"k": x})) == Frozen(
        [2, 5], {"k": 2}
    )
    assert pytree.tensors({"a": [x, 1]}) == [x]
