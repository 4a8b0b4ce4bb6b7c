"""Any sharding gives the values of one process. The ranks are gloo processes on the loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from .ranks import SCENARIOS, UNAVAILABLE


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    for size in SCENARIOS:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.torch.ranks", str(rank), str(size), folder],
                cwd=Path(__file__).parents[2],
                env=environment,
            )
            for rank in range(size)
        ]
        try:
            for rank in ranks:
                rank.wait(400)
        finally:
            for rank in ranks:
                rank.kill()
    return folder


@pytest.mark.parametrize(
    ("size", "scenario"), [(size, s.__name__) for size, each in SCENARIOS.items() for s in each]
)
def test_scenario(folder, size, scenario):
    if scenario in [each.__name__ for each in UNAVAILABLE]:
        pytest.skip("this torch cannot run FSDP2's forward pass on a CPU")
    for rank in range(size):
        outcome = json.loads((folder / f"{size}-{rank}.json").read_text()).get(scenario, "not run")
        assert outcome == "passed", outcome
