"""`lion_torch.audit` under DDP, FSDP2 and ZeRO, on two CPU ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "scenarios",
    [
        "ddp fsdp2",
        pytest.param("fsdp2_with_whole_tensors", marks=pytest.mark.slow),
        pytest.param("prodigy", marks=pytest.mark.slow),
        pytest.param("zero", marks=pytest.mark.slow),
    ],
)
def test_ranks(scenarios, tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.porting.audited_ranks", tmp_path, *scenarios.split()],
        cwd=Path(__file__).parents[2],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-3000:]
