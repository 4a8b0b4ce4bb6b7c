"""lion_tf's steps compiled for an H100. TensorFlow's graph reaches the compiler through JAX."""

import os
import re

import pytest

from lion_core import AdamW, Clip, Lamb, Schedule
from tests.cuda_ptx.conftest import assert_exact
from tests.support.rules import BUILT_IN

os.environ["KERAS_BACKEND"] = "jax"

SHAPE = (768, 3072)
RECIPE = {"schedule": Schedule("cosine", 100, warmup_steps=10), "clip": Clip(global_norm=1.0)}
RULES = {name: kind(0.01, weight_decay=0.1) for name, kind in BUILT_IN.items()}
RULES["recipe"] = Lamb(0.01, weight_decay=0.1, **RECIPE)


def on_jax(rule, monkeypatch):
    import keras

    import lion_tf

    optimizer, w = lion_tf.from_rule(rule), keras.Variable(keras.ops.ones(SHAPE))
    optimizer.build([w])
    return optimizer.stateless_apply, [v.value for v in optimizer.variables], [w.value], [w.value]


def on_tensorflow(rule, monkeypatch):
    import tensorflow as tf
    from jax.experimental.jax2tf import call_tf

    import lion_tf
    from lion_engines.tensorflow.ops import TF

    optimizer, w = lion_tf.functional(rule), tf.ones(SHAPE)
    state = optimizer.initialize(w)
    monkeypatch.setattr(TF, "platform", "gpu")

    def step(count, slots, w, grad):
        new, w = optimizer.next(state._replace(count=count, slots=slots), w, grad)
        return new.slots, w

    arguments = tf.nest.map_structure(lambda x: x.numpy(), (state.count, state.slots, w, w))
    return call_tf(step, has_side_effects=False), *arguments


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("step_of", [on_jax, on_tensorflow])
def test_each_rule(step_of, name, compile_for_h100, monkeypatch):
    assert_exact(*compile_for_h100(*step_of(RULES[name], monkeypatch)))


@pytest.mark.parametrize("step_of", [on_jax, on_tensorflow])
def test_bias_correction_takes_few_kernels_and_is_not_repeated_for_each_element(
    step_of, compile_for_h100, monkeypatch
):
    hlo, ptx = compile_for_h100(*step_of(AdamW(), monkeypatch))
    *fusions, entry = re.split(r"\n\n(?=%|ENTRY)", hlo)
    assert 0 < entry.count(" fusion(") <= 10
    over_elements = [x for x in fusions if "f32[768,3072]" in x]
    assert over_elements
    assert max(x.count(" multiply(") for x in over_elements) < 31
    assert "div.rn.f64" in ptx
