"""DistributedDataParallel and FSDP2, in two gloo processes that one torchrun launch starts."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.saved import distributed_worker as worker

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
        *(worker.__file__, str(folder)),
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def outcomes(ranks, wrapper, tape):
    found = [results[f"{wrapper}-{tape}"] for results in ranks]
    for outcome in found:
        assert "error" not in outcome, outcome["error"]
    return found


@pytest.mark.parametrize(("wrapper", "tape"), worker.CASES)
def test_gradients_are_identical_and_no_weights_stay_gathered(wrapper, tape, ranks):
    for outcome in outcomes(ranks, wrapper, tape):
        assert outcome["same"]
        assert outcome["replayed"] or tape in ("offload_all", "hooks")
        assert outcome["taped"]["gathered"] == outcome["plain"]["gathered"]
        assert wrapper != "fsdp" or not any(outcome["taped"]["gathered"])


@pytest.mark.parametrize(("wrapper", "tape"), [case for case in worker.PROFILED if case[1]])
def test_the_peak_falls(wrapper, tape, ranks):
    for outcome in outcomes(ranks, wrapper, tape):
        share = outcome["taped"]["peak"] / outcome["plain"]["peak"]
        print(f"{wrapper}, {tape}: {share:.2f} of {outcome['plain']['peak']} bytes")
        assert share < 0.6
