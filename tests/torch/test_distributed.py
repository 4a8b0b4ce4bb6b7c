"""Any sharding gives the values of one process. The ranks are gloo processes on the loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from . import deepspeed_ranks, ranks


def run(module, folder, most=4):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    environment["DS_ACCELERATOR"] = "cpu"
    for size in (x for x in module.SCENARIOS if x <= most):  # Some resume a smaller size's run.
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", module.__name__, str(rank), str(size), folder],
                cwd=Path(__file__).parents[2],
                env=environment,
            )
            for rank in range(size)
        ]
        try:
            for process in processes:
                process.wait(900)
        finally:
            for process in processes:
                process.kill()
    return folder


def each_scenario(module):
    cases = [
        pytest.param(size, x.__name__, marks=[pytest.mark.slow] * (size > 2))
        for size, each in module.SCENARIOS.items()
        for x in each
    ]
    return pytest.mark.parametrize(("size", "scenario"), cases)


def assert_passed(folder, size, scenario):
    for rank in range(size):
        outcome = json.loads((folder / f"{size}-{rank}.json").read_text()).get(scenario, "not run")
        assert outcome == "passed", outcome


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    asking = (x for x in request.session.items if x.originalname == "test_scenario")
    most = max(x.callspec.params["size"] for x in asking)
    return run(ranks, tmp_path_factory.mktemp("ranks"), most)


@pytest.fixture(scope="module")
def deepspeed_folder(tmp_path_factory):
    return run(deepspeed_ranks, tmp_path_factory.mktemp("deepspeed"))


@each_scenario(ranks)
def test_scenario(folder, size, scenario):
    if scenario in [each.__name__ for each in ranks.UNAVAILABLE]:
        pytest.skip("this torch cannot run FSDP2's forward pass on a CPU")
    assert_passed(folder, size, scenario)


@pytest.mark.slow
@each_scenario(deepspeed_ranks)
def test_deepspeed(deepspeed_folder, size, scenario):
    assert_passed(deepspeed_folder, size, scenario)
