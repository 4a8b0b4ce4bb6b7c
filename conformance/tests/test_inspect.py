"""`lion-suite inspect`, and the stored files that every later version must open."""

import numpy as np
import pytest

from conformance.tests.traces import FIXTURES, TRACE, VECTOR, cli
from lion_conformance._harness import vectors
from lion_core import SGD, Lion, Schedule
from lion_core._files import container
from lion_porting.trace import Trace


def lists(arrays):
    return {key: array.tolist() for key, array in arrays.items()}


def test_the_stored_trace():
    """Steps 2 and 3 of torch's SGD. Before step 3 the loop halved the lr and clamped "w"."""
    trace = Trace(TRACE)
    start = trace.start
    assert (start.framework, start.optimizer, start.updates) == ("torch", "torch.SGD", 0)
    assert lists(start.weights) == {"w": [[1, -2]], "b": [0.5]}
    second, third = trace
    for loaded, number, lr in ((second, 2, 0.5), (third, 3, 0.25)):
        rule = SGD(lr, momentum=0.5, like="torch")
        assert (loaded.step.number, loaded.step.whole) == (number, number == 2)
        assert loaded.step.entries == dict.fromkeys("wb", (rule, lr, 1))
        assert {array.dtype.name for array in loaded.after.values()} == {"float32"}
    assert list(second.step.slots) == ["momentum_buffer"]
    assert lists(second.step.slots["momentum_buffer"]) == {"w": [[1, 2]], "b": [1]}
    assert lists(second.before) == {"w": [[0.5, -3]], "b": [0]}
    assert lists(second.grads) == {"w": [[-1, 1]], "b": [2]}
    assert lists(second.after) == {"w": [[0.75, -4]], "b": [-1.25]}
    assert (third.changed, third.step.slots) == (["w"], {})
    assert lists(third.before) == {"w": [[0.75, -1]], "b": [-1.25]}
    assert lists(third.grads) == {"w": [[2, 0]]}
    assert lists(third.after) == {"w": [[0.3125, -1.25]], "b": [-1.25]}


def test_the_stored_vector():
    vector = vectors.read(VECTOR)
    assert (vector.name, vector.catches, vector.core) == ("tiny", "A reader that forgets.", False)
    assert vector.rule == Lion(0.25, betas=(0.5, 0.75))
    assert (vector.stream.steps, vector.stream.lrs) == (2, (0.25, 0.5))
    assert vector.stream.params["w"].dtype == np.float32
    assert lists(vector.stream.params) == {"w": [1, -1]}
    assert lists(vector.stream.grads) == {"w": [[4, -8], [-2, 2]]}
    assert {step: lists(values) for step, values in vector.expected.items()} == {
        1: {("param", "w"): [0.75, -0.75], ("exp_avg", "w"): [1, -2]},
        2: {("param", "w"): [1.25, -0.75], ("exp_avg", "w"): [0.25, -1]},
    }


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (TRACE, {"kind": "trace", "first_step": 2, "last_step": 3, "lrs": [0.25]}),
        (TRACE / "start.safetensors", {"kind": "trace start", "optimizer": "torch.SGD"}),
        (TRACE / "step-000000002.safetensors", {"step": 2, "slots": ["momentum_buffer"]}),
        (VECTOR, {"kind": "vector", "steps": 2, "checkpoints": [1, 2]}),
        (FIXTURES / "snapshot-v1.safetensors", {"kind": "snapshot"}),
    ],
)
def test_each_kind_is_summarised(capsys, path, expected):
    code, summary = cli(capsys, "inspect", path, "--json")
    assert (code, summary["version"], summary["format"]) == (0, 1, 1)
    assert {key: summary[key] for key in expected} == expected
    tensor = summary["tensors"][0]
    row = f"{tensor['name']} {tuple(tensor['shape'])} {tensor['dtype']}"
    assert row in cli(capsys, "inspect", path)[1]


def test_a_rule_is_known_by_its_content(tmp_path, capsys):
    rule = Lion(schedule=Schedule("cosine", 10))
    (tmp_path / "rule").write_text(rule.to_json())
    assert repr(rule) in cli(capsys, "inspect", tmp_path / "rule")[1]
    assert cli(capsys, "inspect", tmp_path / "rule", "--json")[1]["rules"] == [rule._to_saved()]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty or truncated"),
        (b"PK\3\4 and the rest of an archive", "not a lion-suite file"),
        (b'{"rule": "Lion", "version": 2}', "upgrade"),
        (b'{"rule": "Lion", "lr"', "not valid JSON"),
        (VECTOR.read_bytes()[:-5], "truncated"),
    ],
    ids=range(5),
)
def test_a_bad_file_gets_one_line(tmp_path, capsys, content, message):
    (tmp_path / "file").write_bytes(content)
    code, error = cli(capsys, "inspect", tmp_path / "file")
    assert (code, error.count("\n")) == (2, 1)
    assert message in error


@pytest.mark.parametrize(
    ("header", "tensors"),
    [({"tensors": ["x"]}, {}), ({"steps": 5}, {}), ({}, {"grad/w": np.ones((2, 3), np.float32)})],
)
def test_a_vector_that_contradicts_itself(tmp_path, capsys, header, tensors):
    file = container.File(VECTOR)
    container.write(tmp_path / "file", "vector", file.header | header, {**file, **tensors})
    assert "not a sound vector" in cli(capsys, "inspect", tmp_path / "file")[1]
