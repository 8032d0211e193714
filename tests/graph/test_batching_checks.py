"""Steps that a `ContinuousBatch` must refuse, and the trace that finding out must not leave."""

import random

import pytest
import torch
from torch import nn

import retape

pytestmark = pytest.mark.usefixtures("cpp")
LENGTHS = (5, 19, 11, 3, 14, 9)


class Tagger(nn.Module):
    """Its inputs are tokens, which have no gradient to follow."""

    def __init__(self, before=None, **options):
        super().__init__()
        self.table, self.before = nn.Embedding(50, 3), before or nn.Identity()
        self.gru = nn.GRU(3, 4, **{"batch_first": True, **options})

    def forward(self, tokens, h):
        out, h = self.gru(self.before(self.table(tokens).mT).mT, h)
        return h, out.square().sum(2)

    def batch(self, rows=3):
        sequences = [torch.randint(50, (length,)) for length in LENGTHS]
        initial = torch.zeros(1 + self.gru.bidirectional, 4)
        return retape.ContinuousBatch(self, sequences, initial, rows=rows, chunk=8, state_dim=1)


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


FAULTS = {
    "bidirectional": ({"bidirectional": True}, "later ones"),
    "padded convolution": ({"before": nn.Conv1d(3, 3, 3, padding=1)}, "later ones"),
    "norm over time": ({"before": nn.InstanceNorm1d(3)}, "later ones"),
    "batch norm": ({"before": nn.BatchNorm1d(3)}, "affect one another"),
    "earlier rows": ({"before": Apply(lambda x: x.cumsum(0))}, "affect one another"),
    "later rows": ({"before": Apply(lambda x: x + x[-1].detach())}, "affect one another"),
    "hidden by dropout": (
        {"before": nn.Sequential(nn.Dropout(), Apply(lambda x: x - 0.01 * x.mean(0)))},
        "affect one another",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_step_that_mixes_rows_or_looks_ahead(fault):
    options, message = FAULTS[fault]
    model = Tagger(**options)
    with pytest.raises(retape.RetapeError, match=message):
        next(model.batch())
    assert all(weight.grad is None for weight in model.parameters())


def test_rows_that_are_alike_at_first():
    w, sequences = torch.ones((), requires_grad=True), torch.randn(2, 9)
    sequences[:, :5] = 0
    with pytest.raises(retape.RetapeError, match="affect one another"):
        next(retape.ContinuousBatch(lambda x, h: (h, w * x - x.mean()), sequences, (), rows=2))


def test_state_that_the_step_keeps_to_itself():
    generator = torch.Generator()
    model = Tagger(Apply(lambda x: x + torch.randn(x.shape, generator=generator)))
    with pytest.raises(retape.RetapeError, match="two results"):
        next(model.batch())


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.sizes, self.calls = torch.Generator(), [], 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.sizes.append(len(x))
        self.total += x.detach().sum()
        noise = torch.rand(x.shape, generator=self.generator) + random.random()
        return nn.functional.dropout(x) + noise


def test_the_check_leaves_no_trace(request):
    def train():
        torch.manual_seed(0)
        random.seed(0)
        model = Tagger(noisy := Noisy())
        losses = [finished.losses.tolist() for finished in model.batch()]
        state = noisy.calls, noisy.sizes, noisy.total.item(), torch.rand(()).item()
        return losses, state, [weight.grad.tolist() for weight in model.parameters()]

    checked = train()
    request.getfixturevalue("unchecked")
    assert checked == train()


@pytest.mark.parametrize("hidden_by", ["a prompt", "one loss at the end", "a head of zeros"])
def test_looking_ahead_that_the_first_steps_hide(hidden_by):
    gru, head = nn.GRU(3, 4, batch_first=True, bidirectional=True), nn.Linear(8, 1)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.01)
    first_loss = {"a prompt": 10, "one loss at the end": 21, "a head of zeros": 0}[hidden_by]
    if not first_loss:
        nn.init.zeros_(head.weight)

    def step(inputs, state):
        out, state = gru(inputs[0], state)
        return state, (head(out)[..., 0] - 1).square() * inputs[1]

    sequences = [(torch.randn(22, 3), torch.arange(22) >= first_loss) for _ in range(4)]
    batch = retape.ContinuousBatch(
        step, sequences, torch.zeros(2, 4), rows=2, merge=2, chunk=4, state_dim=1
    )
    with pytest.raises(retape.RetapeError, match="depends on later ones"):
        for _ in batch:
            optimizer.step()
