"""Under `peak=`, the stock cross-entropy runs in slices."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from retape import RetapeError, Tape
from retape._torch.memory_events import cpu_peak
from tests.saved.oracle import same

ROWS, CLASSES = 512, 4096
LOGITS = ROWS * CLASSES * 4
pytestmark = pytest.mark.filterwarnings("ignore:The peak of")
head = nn.Linear(8, CLASSES)


def tight():
    """Room for two buffers of float32 logits, where the stock loss takes three."""
    return Tape(peak=2 * LOGITS, model=head)


def classify(finish=torch.autograd.grad, dtype=torch.float32, **options):
    def scenario(context):
        x, target = torch.randn(ROWS, 8, requires_grad=True), torch.randint(CLASSES, (ROWS,))
        target[::7] = options.get("ignore_index", -100)
        with context:
            loss = F.cross_entropy(head(x).to(dtype), target, **options)
        return loss, finish((loss * 3).sum(), [x, head.weight])

    return scenario


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "sum"}, {"reduction": "none", "ignore_index": 3}, {"label_smoothing": 0.1}],
    ids=str,
)
def test_a_sliced_cross_entropy_has_the_same_bits(options, dtype):
    same(classify(dtype=dtype, **options), tight(), replays=False)


def test_a_loss_that_fits_is_the_stock_one():
    with Tape(peak="auto", model=head):
        loss = F.cross_entropy(head(torch.randn(ROWS, 8)), torch.randint(CLASSES, (ROWS,)))
    assert loss.grad_fn.name() == "NllLossBackward0"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_is_sliced_too(mode):
    x, target, losses = torch.randn(ROWS, 8), torch.randint(CLASSES, (ROWS,)), []

    def evaluate(context):
        with context, mode():
            losses.append(F.cross_entropy(head(x), target))

    assert cpu_peak(lambda: evaluate(nullcontext())) >= 2 * LOGITS
    assert cpu_peak(lambda: evaluate(tight())) <= 1.25 * LOGITS
    assert torch.equal(*losses)


def test_a_cross_entropy_takes_about_one_buffer_in_place_of_three():
    assert cpu_peak(lambda: classify()(nullcontext())) >= 3 * LOGITS
    assert cpu_peak(lambda: classify()(tight())) <= 1.25 * LOGITS


@pytest.mark.parametrize(
    "kept", ["by the caller", "detached", "by another node", "for a second pass"]
)
def test_logits_that_somebody_needs_are_not_overwritten(kept):
    def scenario(context):
        x, target = torch.randn(ROWS, 8, requires_grad=True), torch.randint(CLASSES, (ROWS,))
        with context:
            logits = head(x)
            extra = logits.sin().mean() if kept == "by another node" else 0
            loss = F.cross_entropy(logits, target) + extra
        logits = {"by the caller": logits, "detached": logits.detach()}.get(kept)
        passes = [True, False] if kept == "for a second pass" else [False]
        return [torch.autograd.grad(loss, x, retain_graph=keep) for keep in passes], logits

    same(scenario, tight(), replays=False)


def test_logits_that_are_held_by_their_storage_are_not_overwritten():
    with tight():
        logits = head(torch.randn(ROWS, 8))
        loss = F.cross_entropy(logits, torch.randint(CLASSES, (ROWS,)))
    storage, expected = logits.untyped_storage(), logits.detach().clone()
    del logits
    torch.autograd.grad(loss, head.weight)
    assert torch.equal(torch.empty(0).set_(storage).view_as(expected), expected)


def test_an_unseen_write_to_the_logits_is_an_error():
    with tight():
        logits = head(torch.randn(ROWS, 8))
        loss = F.cross_entropy(logits, torch.randint(CLASSES, (ROWS,)))
    logits.data.div_(2)
    with pytest.raises(RetapeError, match="logits or targets were changed"):
        torch.autograd.grad(loss, head.weight)


@pytest.mark.parametrize("with_loss", [False, True])
def test_higher_derivatives_have_the_same_bits(with_loss):
    def penalised(loss, leaves):
        total = loss if with_loss else 0
        for _ in range(2):
            (slope, _) = torch.autograd.grad(loss, leaves, create_graph=True)
            total = total + 100 * slope.square().sum()
        return torch.autograd.grad(total, leaves)

    same(classify(penalised), tight(), replays=False)


@pytest.mark.parametrize("seen", [True, False])
def test_a_write_to_an_ignored_row_names_the_loss(seen):
    target = torch.randint(CLASSES, (ROWS,)).index_fill(0, torch.tensor(0), -100)
    with tight():
        logits = head(torch.randn(ROWS, 8))
        loss = F.cross_entropy(logits, target)
    (logits.detach() if seen else logits.data)[0] = -torch.inf
    with pytest.raises(RetapeError, match=r"cross_entropy.*Under peak="):
        torch.autograd.grad(loss, head.weight)
