import itertools
import random
from collections import Counter

import torch

from retape._core.layout import Layout, layout_of
from retape._torch.storage import kind_of


def byte_list(layout):
    item = layout.dtype.itemsize
    indices = itertools.product(*map(range, layout.size))
    starts = (sum(i * s for i, s in zip(index, layout.stride, strict=True)) for index in indices)
    return [(layout.offset + start) * item + byte for start in starts for byte in range(item)]


def arbitrary(rng):
    rank = rng.randrange(4)
    size = tuple(rng.choice([0, 1, 2, 2, 3, 3, 4, 4]) for _ in range(rank))
    stride = tuple(rng.choice([0, 1, 1, 2, 3, 4, 6, 8]) for _ in range(rank))
    return Layout(rng.choice([torch.uint8, torch.int16]), size, stride, rng.randrange(4))


def sliced(rng):
    x = torch.empty(3, 4, 4, dtype=torch.int16).permute(rng.sample(range(3), 3))
    starts = [rng.choice([0, 0, 1]) for _ in range(3)]
    x = x[tuple(slice(i, rng.choice([None, None, 2]), rng.choice([1, 1, 2])) for i in starts)]
    return layout_of(x, kind_of(x))


def test_contains_agrees_with_a_list_of_bytes():
    rng, answers = random.Random(0), Counter()
    for draw in [arbitrary] * 8000 + [sliced] * 2000:
        outer, inner = draw(rng), draw(rng)
        wanted = set(byte_list(inner))
        expected = outer == inner or (bool(wanted) and wanted <= set(byte_list(outer)))
        assert outer.contains(inner) == expected, (outer, inner)
        answers[expected] += 1
    assert min(answers[True], answers[False]) > 500


def test_density_agrees_with_a_list_of_bytes():
    rng = random.Random(0)
    for layout in (arbitrary(rng) for _ in range(3000)):
        found = sorted(byte_list(layout))
        dense = not found or found == list(range(found[0], found[0] + len(found)))
        assert layout.is_dense() == dense, layout
        assert set(byte_list(layout.unexpanded())) == set(found)


def test_a_layout_remakes_its_view(device):
    base = torch.randn(4, 6, dtype=torch.complex64, device=device)
    for view in (base.mH[1:, ::2], base.conj().imag, base[2].expand(3, 6), base[1, 1], base[:0]):
        layout = layout_of(view, kind_of(view))
        again = layout.on(base.untyped_storage())
        assert torch.equal(again, view) and layout_of(again, kind_of(again)) == layout
