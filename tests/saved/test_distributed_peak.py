"""Two gloo ranks, each with a batch size and a `peak=` of its own."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.saved import distributed_peak_worker as worker
from tests.support import ROOT

pytestmark = [
    pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="needs gloo"),
    pytest.mark.xdist_group("torchrun"),
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("--module", "tests.saved.distributed_peak_worker", str(folder)),
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("wrapper", worker.WRAPPERS)
def test_each_rank_meets_its_own_peak_with_identical_gradients(wrapper, ranks):
    first, second = (results[wrapper] for results in ranks)
    for outcome in first, second:
        assert outcome["same"] and all(outcome["replayed"])
        assert max(outcome["peaks"]) <= outcome["limit"]
    assert second["peaks"][-1] > first["limit"]
