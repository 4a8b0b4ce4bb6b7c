"""The fields of each command's `--json`. Users' scripts read them, so these lists may only grow."""

import json

import pytest

from conformance.tests.traces import FIXTURES, TRACE, VECTOR, cli, run
from lion_core import SGD, Clip, Yogi

OUTCOME = "vector catches status detail difference flips error known hint"
DIFFERENCE = "step part tensor element expected actual count size allowed"
FILE = "kind format bytes rules tensors"


@pytest.fixture
def report(capsys):
    def without_common_fields(*arguments):
        code, fields = cli(capsys, *arguments, "--json")
        assert (fields.pop("version"), fields.pop("exit_code")) == (1, code)
        return fields

    return without_common_fields


def assert_fields(found, names):
    assert set(found) == set(names.split())


def test_check(report):
    found = report("check", "--backend", "numpy", "--vector", "sgd-zeros")
    assert_fields(found, "message device ways stale_known_failures")
    assert_fields(found["ways"][0], "backend backend_version way not_run outcomes")
    assert_fields(found["ways"][0]["outcomes"][0], OUTCOME)
    assert_fields(report("check", "--list")["vectors"][0], "name catches core")


def test_check_with_a_target(report):
    found = report("check", "conformance.tests.homemade:sgd")
    assert_fields(found, "target rule outcomes stale_known_failures")
    assert_fields(found["outcomes"][0], OUTCOME)
    assert_fields(found["outcomes"][0]["difference"], DIFFERENCE)


def test_identify(report):
    found = report("identify", "conformance.tests.homemade:chatty")
    assert_fields(found, "target rule nearest error dialects undetermined notes")


def test_translate(report):
    slots = {"exp_avg": "bfloat16"}
    found = report("translate", f"lion_core.Yogi(like='optax', slot_dtype={slots})", "--to", "jax")
    assert_fields(found, "source to rule code stock_code lacks notes")
    assert found["rule"] == json.loads(Yogi(like="optax", slot_dtype=slots).to_json())
    assert found["lacks"] == {"slot_dtype": {"source": slots, "stock": None}}


def test_diff(report, tmp_path):
    clipped = SGD(clip=Clip(value=0.5))
    found = report("diff", run(tmp_path / "a", SGD()), run(tmp_path / "b", clipped))
    assert_fields(
        found,
        "verdict step tensor layer part side summary message settings first_step last_step drift "
        "pairs notes",
    )
    clip = json.loads(clipped.to_json())["clip"]
    assert found["settings"] == [{"name": "clip", "a": None, "b": clip}]


@pytest.mark.parametrize(
    ("path", "names"),
    [
        (TRACE, "framework optimizer steps first_step last_step first_step_not_finite lrs"),
        (TRACE / "start.safetensors", "framework optimizer updates"),
        (TRACE / "step-000000002.safetensors", "step slots lrs"),
        (VECTOR, "name catches verified steps checkpoints"),
        (
            FIXTURES / "snapshot-v1.safetensors",
            "framework updates slots loss_scale untrained averages",
        ),
    ],
)
def test_inspect(report, path, names):
    found = report("inspect", path)
    assert_fields(found, f"{FILE} {names}")
    assert_fields(found["tensors"][0], "name shape dtype")
