"""One of two DDP ranks. It fails unless its gradients are the mean of the stock loss's."""

import itertools
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from retape import Tape
from retape.integrations.transformers import BoundedCache, chunked_loss, slice_head
from tests.integrations.test_bounded_cache import UNDO, assert_close, outcome, text
from tests.integrations.test_long_text_training import make_model


def chunked(wrapped, ids):
    with Tape(UNDO, budget="200KiB"):
        return chunked_loss(wrapped, ids, BoundedCache(wrapped.module.config, 32), chunk_size=8)


def spilled(wrapped, ids):
    cache = BoundedCache(wrapped.module.config, 32)
    return chunked_loss(wrapped, ids, cache, chunk_size=3, peak="1KiB", spill="disk")


def sliced(wrapped, ids):
    with slice_head(wrapped):
        return wrapped(input_ids=ids, labels=ids).loss


def main(folder, rank):
    store = Path(folder, "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=200), world_size=2, rank=rank)
    modes = [{}, {"find_unused_parameters": True}, {"static_graph": True}]
    warnings.filterwarnings("ignore", "The peak of")
    cases = itertools.product([chunked, sliced], [False, True], modes)
    for loss_of, lora, options in [*cases, (spilled, False, {})]:
        torch.manual_seed(0)
        model = make_model(lora)
        texts = text(model, 29), text(model, 11)
        losses = [model(input_ids=ids, labels=ids).loss for ids in texts]
        expected = list(outcome(sum(losses) / 2, model)[1:])
        del losses
        wrapped = DistributedDataParallel(model, **options)
        for _ in range(2):
            model.zero_grad()
            loss_of(wrapped, texts[rank]).backward()
            assert_close([p.grad for p in model.parameters() if p.requires_grad], expected)
    # Freeing a group straight after a backward pass can deadlock in torch, on the GIL.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
