"""Every differentiable operator in PyTorch's own database, with everything evicted.

A twelfth of them by default; all with RETAPE_LONG_TESTS=1.
"""

import itertools
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from retape import Recompute, Rule, Tape
from tests.saved.oracle import assert_identical, reseed
from tests.support import DEVICE, LONG

SAMPLES = 6 if LONG else 2
PARTS = 12
VARIANTS = ["real", "complex", "autocast", "inside", "constant"]


@pytest.fixture(scope="module")
def operators():
    # Importing the database takes seconds, and freezes torch's backend flags.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if op.supports_autograd]


def gradients(function, sample, context, variant):
    """Return outputs and gradients. Inputs are copies made in the block, so they are replayed."""
    leaves = []

    def copy(x):
        if not isinstance(x, torch.Tensor):
            return x
        if x.requires_grad:
            x = x.detach().requires_grad_(variant != "constant")
            leaves.append(x)
        return x.clone()

    def forward():
        first, args, kwargs = tree_map(copy, (sample.input, sample.args, sample.kwargs))
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=variant == "autocast"):
            result = sample.output_process_fn_grad(function(first, *args, **kwargs))
        outputs = [x.to_dense() for x in tree_leaves(result) if torch.is_tensor(x)]
        if variant == "constant":
            # Some operators take another route when no gradient is needed.
            leaves[:] = [torch.ones(x.shape, device=DEVICE, requires_grad=True) for x in outputs]
            outputs = [x * weight for x, weight in zip(outputs, leaves, strict=True)]
        return [x.sin().sum() for x in outputs if x.requires_grad]

    def backward(losses):
        if not losses or not leaves:
            return []
        grads = torch.autograd.grad(sum(x.real for x in losses), leaves, allow_unused=True)
        return [*(x.detach() for x in losses), *grads]

    reseed()
    with context:
        losses = forward()
        if variant == "inside":
            return backward(losses)
    return backward(losses)


def compare(op, dtype, variant):
    """Yield the replay count of each sample, or its error."""
    samples = list(itertools.islice(op.sample_inputs(DEVICE, dtype, requires_grad=True), 60))
    spread = samples[:: -(-len(samples) // SAMPLES) or 1]
    for sample, function in itertools.product(spread, filter(None, [op.op, op.inplace_variant])):
        try:
            expected = gradients(function, sample, nullcontext(), variant)
        except (RuntimeError, TypeError, ValueError):
            continue  # torch itself refuses, as for an in-place form that would broadcast
        tape = Tape(Rule(Recompute()))
        try:
            found = gradients(function, sample, tape, variant)
            assert_identical(found, expected)
        except (AssertionError, RuntimeError) as error:
            yield error
        else:
            yield tape.report().replayed_ops


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("part", range(PARTS if LONG else 1))
def test_gradients_are_the_same(operators, part, variant):
    dtype = torch.complex64 if variant == "complex" else torch.float32
    chosen = [op for op in operators if dtype in op.supported_backward_dtypes(DEVICE.type)]
    chosen, failures, replays = chosen[part::PARTS], {}, []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in chosen:
            for outcome in compare(op, dtype, variant):
                if isinstance(outcome, int):
                    replays.append(outcome)
                else:
                    failures[op.full_name] = " ".join(str(outcome).split())[:260]
    print(f"{len(chosen)} operators, {len(replays)} calls, {sum(map(bool, replays))} with replays")
    assert not failures, "\n".join(f"{name}: {why}" for name, why in failures.items())
    assert sum(map(bool, replays)) > len(replays) // 2
