"""`ContinuousBatch` with chunks, against a fused layer on each whole sequence, in float64."""

import copy
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import retape
from retape._core import pytree
from retape._core.errors import UsageError
from tests.graph.helpers import assert_same, fused_adam, grads_of, randn

pytestmark = pytest.mark.usefixtures("either")
LENGTHS = [9, 1, 4, 0, 17, 3, 8, 5, 2]


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(3, 4, num_layers=2, batch_first=True)
        self.h0 = nn.Parameter(torch.randn(2, 4))
        self.to(randn(1))

    def initial(self):
        return (self.h0, torch.zeros_like(self.h0)) if isinstance(self.rnn, nn.LSTM) else self.h0

    def one_row(self):
        return pytree.map_tensors(lambda leaf: leaf[:, None], self.initial())

    def forward(self, x, state):
        # Zeros for filler would make this NaN.
        out, state = self.rnn(x / x.norm(dim=2, keepdim=True), state)
        return state, out.square().sum(2)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    ("rows", "merge", "chunk"), [(1, 1, 4), (3, 2, 4), (3, 1, 1), (2, 4, 3), (20, 99, 32)]
)
def test_matches_whole_sequences(kind, rows, merge, chunk):
    model, sequences, seen = Tagger(kind), [randn(n, 3, grad=True) for n in LENGTHS], []
    options = {"rows": rows, "merge": merge, "chunk": chunk, "state_dim": 1, "reduction": "mean"}
    for finished in retape.ContinuousBatch(model, sequences, model.initial(), **options):
        seen += finished.indices
        assert finished.lengths == tuple(LENGTHS[i] for i in finished.indices)
        if xs := [sequences[i] for i in finished.indices if LENGTHS[i]]:
            losses = torch.stack([model(x[None], model.one_row())[1].sum() for x in xs])
            expected = torch.autograd.grad(
                losses.sum() / sum(finished.lengths), [*model.parameters(), *xs]
            )
            assert_same([*grads_of(model), *(x.grad for x in xs)], expected)
            assert_same([finished.losses[torch.tensor(finished.lengths) > 0]], [losses])
        model.zero_grad()
    assert sorted(seen) == list(range(len(LENGTHS)))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_each_chunk_uses_the_weights_it_ran_with(checkpointed, unchecked):
    model, ran_with = Tagger(nn.LSTM), defaultdict(list)
    sequences = [(randn(n, 3), torch.full((n,), i)) for i, n in enumerate([14, 2, 5, 3, 9, 1])]

    def step(inputs, state):
        x, owners = inputs
        for index in owners[:, 0].tolist():
            ran_with[index].append(copy.deepcopy(model))
        return checkpoint(model, x, state, use_reentrant=False) if checkpointed else model(x, state)

    update, options = fused_adam(model), {"rows": 2, "merge": 1, "chunk": 3, "state_dim": 1}
    for finished in retape.ContinuousBatch(step, sequences, model.initial(), **options):
        (index,) = finished.indices
        state, total = ran_with[index][0].one_row(), 0
        for version, x in zip(ran_with[index], sequences[index][0].split(3), strict=True):
            state, losses = version(x[None], state)
            total = total + losses.sum()
        total.backward()
        by_step = zip(*map(grads_of, ran_with[index]), strict=True)
        assert_same(grads_of(model), [sum(g for g in gs if g is not None) for gs in by_step])
        update()
        model.zero_grad()


def test_a_fused_float32_kernel_that_several_passes_go_through():
    """On a CPU only float32 takes the fused LSTM, which keeps a workspace for its backward."""
    model = Tagger(nn.LSTM).float()
    sequences = [randn(n, 3).float() for n in LENGTHS if n]
    options = {"rows": 3, "merge": 1, "chunk": 4, "state_dim": 1}
    for finished in retape.ContinuousBatch(model, sequences, model.initial(), **options):
        loss = model(sequences[finished.indices[0]][None], model.one_row())[1].sum()
        expected = torch.autograd.grad(loss, list(model.parameters()))
        torch.testing.assert_close(grads_of(model), expected, rtol=1e-4, atol=1e-5)
        model.zero_grad()


def test_a_scan_with_rows_first():
    w = torch.ones((), requires_grad=True)

    def step(x, h):
        sums = h[:, None] + (x * w).cumsum(1)
        return sums[:, -1], sums

    sequences = [torch.ones(n) for n in (5, 1, 3)]
    (finished,) = retape.ContinuousBatch(step, sequences, torch.zeros(()), rows=2, chunk=2)
    assert finished.losses.tolist() == [15, 1, 6] and w.grad == 22


def test_a_loss_summed_over_the_chunk_would_count_filler():
    batch = retape.ContinuousBatch(lambda x, h: (h, x.sum(1)), [torch.ones(3)], (), rows=1, chunk=2)
    with pytest.raises(UsageError, match=r"each row and time step, of shape \(1, 2\)"):
        next(batch)
