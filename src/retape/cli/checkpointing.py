"""The baseline that people use today: `torch.utils.checkpoint` around each repeated block."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.utils.checkpoint import checkpoint

_LISTS = nn.ModuleList, nn.Sequential


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """Return the outermost modules that are made of layers, and repeat in a list.

    In a transformer those are the layers that its own checkpointing wraps. A stage that only
    holds a list of blocks, as in a ResNet, stands for those blocks.
    """
    children = list(module.children())
    kinds = Counter(map(type, children)) if isinstance(module, _LISTS) else Counter()
    found: list[nn.Module] = []
    for child in children:
        parts = list(child.children())
        is_stage = isinstance(child, _LISTS) or (len(parts) == 1 and isinstance(parts[0], _LISTS))
        # A layer with adapters has parts too, but it is one layer, with one weight.
        is_layer = not parts or hasattr(child, "weight") or isinstance(child, nn.ModuleList)
        if kinds[type(child)] < 2 or is_layer:
            found += blocks_of(child)
        else:
            found += (is_stage and blocks_of(child)) or [child]
    return list(dict.fromkeys(found))


@contextmanager
def applied(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Checkpoint each call of these blocks. The backward pass may come afterwards."""
    with ExitStack() as undo:
        for block in blocks:
            attributes = vars(block)
            if "forward" in attributes:
                undo.callback(attributes.update, forward=block.forward)
            else:
                undo.callback(attributes.pop, "forward")
            attributes["forward"] = functools.partial(
                checkpoint, block.forward, use_reentrant=False
            )
        yield
