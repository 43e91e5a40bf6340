"""Pooled models under DistributedDataParallel. Each list of scenarios shares one launch."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(HERE := Path(__file__).parent))
import pooled_ranks


def launch(scenarios, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {"PYTHONPATH": str(HERE.parent), "OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    job = [pooled_ranks.__file__, *(scenario.__name__ for scenario in scenarios)]
    options = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
    done = subprocess.run([*torchrun, *meeting, *job], timeout=600, **options)
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        failures = json.loads((folder / f"failures{rank}.json").read_text())
        assert len(failures) == len(scenarios)
        assert not any(failures.values()), "\n".join(failures.values())


def test_two_ranks_reach_the_weights_of_plain_ddp(tmp_path):
    launch(pooled_ranks.PLAIN, tmp_path)


@pytest.mark.long
def test_trainers_train_a_pooled_model_on_two_ranks(tmp_path):
    launch(pooled_ranks.TRAINERS, tmp_path)
