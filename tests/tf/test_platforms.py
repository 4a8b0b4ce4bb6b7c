"""The forms of a step for other devices, run on the CPU. `tests/cuda_ptx` compiles a GPU's."""

import re

import numpy as np
import pytest
import tensorflow as tf

import lion_tf
from lion_core import Adam, Clip, Lamb, Schedule
from lion_engines.tensorflow import custom_calls
from lion_engines.tensorflow.ops import TF
from tests.keras.runs import variable

from .runs import SHAPE, assert_follows, normal, stream, traced

RECIPE = Lamb(0.1, weight_decay=0.1, schedule=Schedule("cosine", 9), clip=Clip(global_norm=1.0))


def step_on(platform, mode, monkeypatch):
    monkeypatch.setattr(TF, "platform", platform)
    optimizer, w = lion_tf.Adam(0.1), variable()
    optimizer.build([w])
    return traced(lambda grad: optimizer.apply([grad], [w]), mode)


@pytest.mark.parametrize("platform", ["gpu", pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("rule", "mode"),
    [
        (Adam(0.1), "graph"),
        *(
            pytest.param(RECIPE, x, marks=pytest.mark.slow)
            for x in ("eager", "graph", "functional")
        ),
    ],
)
def test_the_values_are_the_same(rule, mode, platform, monkeypatch):
    monkeypatch.setattr(TF, "platform", platform)
    params = {"plain": normal(0), "wide": normal(1)}
    gradients, sizes = stream(params, 4), np.logspace(-44, 0, np.prod(SHAPE)).reshape(SHAPE)
    for grads in gradients:
        grads["wide"] = (grads["wide"] * sizes).astype(np.float32)
    assert_follows(rule, params, gradients, mode)


@pytest.mark.parametrize(("platform", "found"), [("cpu", 3), ("gpu", 0)])
def test_a_gpu_gets_no_loop_and_no_float32_quotient_or_root(platform, found, monkeypatch):
    monkeypatch.setattr(custom_calls, "_is_usable", lambda: False)
    step = step_on(platform, "xla", monkeypatch)
    hlo = step.experimental_get_compiler_ir(tf.ones(SHAPE))(stage="hlo")
    assert len(set(re.findall(r" (while)\(|f32\S* (divide|sqrt)\(", hlo))) == found


@pytest.mark.parametrize("platform", ["cpu", None])
def test_a_device_without_xla_is_not_asked_for_it(platform, monkeypatch):
    graph = step_on(platform, "graph", monkeypatch).get_concrete_function(tf.ones(SHAPE)).graph
    functions = graph.as_graph_def().library.function
    forced = [x for x in functions if "_XlaMustCompile" in x.attr and x.attr["_XlaMustCompile"].b]
    assert bool(forced) == (platform == "cpu")


@pytest.mark.parametrize(
    ("gpus", "is_cuda", "platform"),
    [([], True, "cpu"), (["it"], True, "gpu"), (["it"], False, None)],
)
def test_a_plugins_gpu_counts_as_one_without_xla(gpus, is_cuda, platform, monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: gpus)
    monkeypatch.setattr(tf.test, "is_built_with_gpu_support", lambda: is_cuda)
    assert type(TF)().platform == platform
