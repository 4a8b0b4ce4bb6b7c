"""The shipped vectors: they regenerate, cover the spec, and are what formats.md says."""

import json
import struct
from fnmatch import filter as matching

import numpy as np
import pytest

from conformance.generate import catalogue, digits
from lion_conformance._harness import vectors
from lion_conformance._harness.vectors import checksums
from lion_conformance._harness.vectors.streams import Noise
from lion_core import Lion
from lion_core._util.checks import OneOf, flag
from lion_core._util.dtypes import SUPPORTED
from tests.support.rules import BUILT_IN

VECTORS = {vector.name: vector for vector in vectors.shipped()}


@pytest.mark.slow
def test_the_generator_writes_the_shipped_files_byte_for_byte(tmp_path):
    checksums.write(tmp_path, catalogue.write(tmp_path))
    fresh = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    shipped = {path.name: path.read_bytes() for path in vectors.FOLDER.iterdir()}
    assert sorted(fresh) == sorted(shipped), "run `python -m conformance.generate`"
    assert [name for name in fresh if fresh[name] != shipped[name]] == []


def test_they_take_at_most_425_kb_a_rule():
    assert sum(path.stat().st_size for path in vectors.FOLDER.iterdir()) <= 425_000 * len(BUILT_IN)


def test_the_core_set_has_every_rule_and_no_idle_pattern():
    assert {vector.rule._name for vector in VECTORS.values() if vector.core} == set(BUILT_IN)
    assert [pattern for pattern in catalogue.CORE if not matching(VECTORS, pattern)] == []


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_dialect_and_every_value_of_every_option_has_a_vector(name):
    own = [vector for vector in VECTORS.values() if vector.rule._name == name]
    assert {vector.rule.like for vector in own} == {None, *BUILT_IN[name].dialects}
    assert max(vector.stream.steps for vector in own) == 1000
    for setting, about in BUILT_IN[name]._settings().items():
        seen = {getattr(vector.rule, setting) for vector in own}
        if isinstance(about.check, OneOf):
            assert seen == set(about.check.choices), setting
        elif about.check is flag or about.term:
            assert set(map(bool, seen)) == {False, True}, setting


def test_every_dtype_has_a_vector():
    params = [param for vector in VECTORS.values() for param in vector.stream.params.values()]
    assert {param.dtype.name for param in params} == set(SUPPORTED)


def test_no_vector_starts_with_what_torch_takes_for_a_trainers_dummy_step():
    for vector in VECTORS.values():
        _, grads, lr = next(iter(vector.stream))
        assert (vector.rule.lr if lr is None else lr) or any(map(np.any, grads.values()))


def test_nan_appears_only_where_it_is_the_point():
    on_purpose = ("non-finite", "overflow", "hidden-nan", "16-ties", "int8-edges")
    for vector in VECTORS.values():
        last = vector.expected[vector.stream.steps].values()
        finite = all(np.isfinite(x.astype(np.complex128)).all() for x in last)
        assert finite != vector.name.endswith(on_purpose), vector.name


@pytest.mark.parametrize(
    ("name", "expected", "tolerance"),
    [
        ("lion-case-decay-in-sign", 1.09, 1e-6),
        ("lion-case-sign-of-zero", 1, 0),
        ("lion-case-hidden-nan", [np.nan, 0.9], 1e-6),
        ("lion-case-complex-sign", -0.1 - 0.1j, 1e-6),
        ("lion-case-lost-steps", 0.9, 0.004),
        ("lamb-case-zero-tensor", [-0.1, 0.1], 1e-5),
        ("lamb-case-zero-update", [3, 4], 0),
        ("lamb-case-decay-and-ratio", [2.546020, 4.209529], 1e-6),
        ("lamb-case-decay-and-ratio-like-keras", [2.619982, 4.310018], 1e-6),
        ("lamb-case-whole-norm", [2.646447, 4.353553], 1e-6),
        ("yogi-case-second-moment", -0.00732581, 1e-5),
        ("yogi-case-second-moment-like-optax", -0.00944458, 1e-5),
        ("adam-case-eps", -9.090909e-5, 1e-5),
        ("adam-case-eps-like-keras", -3.152309e-6, 1e-5),
        ("adam-case-eps-underflow", [1, -2], 0),
        ("adam-case-rounded-betas", -0.01, 0.004),
        ("adamw-case-decay-order", 0.85, 1e-6),
        ("rmsprop-case-eps", -0.05, 1e-6),
        ("rmsprop-case-eps-like-optax", -0.00995037, 1e-6),
        ("sgd-case-momentum-form", -0.119, 1e-6),
        ("sgd-case-momentum-form-like-keras", -0.2, 1e-6),
        ("sgd-case-schedule", -0.3, 1e-6),
        ("sgd-case-clip-eps", [-0.02 * 0.5, 0], 1e-6),
        ("sgd-case-clip-eps-like-torch", [-0.02 * 0.499975, 0], 1e-6),
    ],
)
def test_the_small_cases_end_at_the_values_of_plain_arithmetic(name, expected, tolerance):
    vector = VECTORS[name]
    actual = vector.expected[vector.stream.steps]["param", "p"].astype(np.complex128)
    np.testing.assert_allclose(actual, np.broadcast_to(expected, 2), rtol=tolerance)


def test_a_reader_needs_only_the_documented_format():
    """Plain SGD from the bytes of its vector, without safetensors or any code of ours."""
    data = (vectors.FOLDER / "sgd-defaults.safetensors").read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    index, body = json.loads(data[8 : 8 + length]), data[8 + length :]
    header = json.loads(index["__metadata__"]["lion-suite"])

    def read(key):
        assert index[key]["dtype"] == "F32"
        start, end = index[key]["data_offsets"]
        return np.frombuffer(body[start:end], "<f4").reshape(index[key]["shape"])

    assert set(header) == {
        *("kind", "version", "complex", "name", "catches", "core"),
        *("rule", "tensors", "slots", "steps", "checkpoints"),
    }
    for name in header["tensors"]:
        param, grads, seen = read(f"param/{name}"), read(f"grad/{name}"), []
        for step in range(1, header["steps"] + 1):
            param = param + -np.float32(header["rule"]["lr"]) * grads[(step - 1) % len(grads)]
            if step in header["checkpoints"]:
                seen.append(param)
        np.testing.assert_array_equal(seen, read(f"expected/param/{name}"))


def test_the_noise_is_splitmix64():
    """Its published first outputs from state 0, which is where the empty seed starts."""
    first = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert Noise("").integers(0, 2**62, (3,)).tolist() == [x % 2**62 for x in first]


def test_the_digits_network_learns():
    losses = digits.train(Lion(lr=0.01)).losses
    assert losses[-1] < losses[0] / 2


def test_the_digits_gradients_are_those_of_its_loss():
    noise = Noise("slopes")
    shapes = {"weight": (64, 8), "bias": (8,), "output": (8, 10)}
    params = {name: noise.uniform(shape) / 2 for name, shape in shapes.items()}
    batch = noise.uniform((5, 64)), np.arange(5)
    loss, grads = digits.loss_and_gradients(params, *batch)
    for name, shape in shapes.items():
        nudge = noise.uniform(shape) * 1e-7
        moved, _ = digits.loss_and_gradients({**params, name: params[name] + nudge}, *batch)
        assert moved - loss == pytest.approx(np.sum(grads[name] * nudge), rel=1e-4)
