"""Checkpoints, several devices, imports and the example."""

import json
import re
import runpy

import orbax.checkpoint as ocp
import pytest

import lion_jax

from . import other_process
from .helpers import ROOT, draw, run_python, train

#: Each has a like among the other checks.
SLOW = [
    "automatic sharding",
    "scalar slots",
    "int8 slots, automatic",
    "Muon beside AdamW",
    "one owner, explicit",
    "one owner, half replicated",
    "shared slots, automatic",
    "uneven shards",
]


def save(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, tree)


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    asking = (x for x in request.session.items if "outcomes" in getattr(x, "fixturenames", ()))
    names = [x.callspec.params["name"] for x in asking if x.module is request.module]
    folder = tmp_path_factory.mktemp("orbax") / "two_steps"
    params, stream = other_process.resumed_problem()
    save(folder, train(lion_jax.from_rule(other_process.RESUMED), params, stream[:2]))
    command = "-m", "tests.jax.other_process", folder, *names
    return json.loads(run_python(*command, JAX_NUM_CPU_DEVICES="4"))


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in other_process.checks(None)],
)
def test_in_another_process(outcomes, name):
    assert outcomes[name] == "passed", outcomes[name]


def test_orbax_refuses_the_checkpoint_of_another_rule(tmp_path):
    save(tmp_path / "yogi", lion_jax.yogi().init(draw(0)))
    with pytest.raises(ValueError, match=r"rule_name\.Yogi"):
        ocp.StandardCheckpointer().restore(tmp_path / "yogi", lion_jax.adam().init(draw(0)))


def test_without_jax_the_error_names_the_extra():
    code = (
        "import sys; sys.modules['jax'] = None\n"
        "try: import lion_jax\n"
        "except ModuleNotFoundError as error: print(error)"
    )
    assert 'pip install ".[jax]"' in run_python("-c", code)


def test_the_digits_example_reaches_95_percent(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / "digits_jax.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", printed)[1]) >= 95
