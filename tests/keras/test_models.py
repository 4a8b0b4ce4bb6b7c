"""`Partition.muon()` learns from a model's layers what each variable is."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import lion_tf
from lion_core import AdamW, Muon, Partition
from tests.support.identical import assert_identical

MUON = Muon(0.02, ns_steps=1, weight_decay=0.0)
RULE = Partition.muon(muon=MUON, others=AdamW(weight_decay=0.0))
#: By path, the axes that Muon must take. All other variables are AdamW's.
HIDDEN = {
    **{f"attention/{name}/kernel": {"out_axes": (1, 2)} for name in ("query", "key", "value")},
    "attention/attention_output/kernel": {"out_axes": 2},
    "mix/kernel": {"out_axes": 2},
    "experts/kernel": {"out_axes": 2, "batch_axes": 0},
    "adapted/lora_kernel_a": {"out_axes": 1},
    "adapted/lora_kernel_b": {"out_axes": 1},
}


def network():
    tokens = keras.Input((3,), dtype="int32")
    x = layers.Embedding(9, 6, name="table")(tokens)
    x = layers.MultiHeadAttention(2, 3, name="attention")(x, x)
    x = layers.Conv1D(6, 2, padding="same", name="mix")(x)
    x = layers.EinsumDense("bei,eio->beo", (3, 6), bias_axes="eo", name="experts")(x)
    x = layers.Dense(6, lora_rank=2, name="adapted")(x)
    return keras.Model(tokens, layers.Dense(9, name="last")(x))


def test_each_variable_gets_its_rule_without_names():
    model, random = network(), np.random.default_rng(0)
    variables, expected = model.trainable_variables, []
    assert HIDDEN.keys() <= {x.path for x in variables}
    grads = [random.standard_normal(x.shape, np.float32) for x in variables]
    for x, g in zip(variables, grads, strict=True):
        rule = MUON.replace(**HIDDEN[x.path]) if x.path in HIDDEN else RULE.parts[-1].rule
        expected.append(rule.step(p := ops.convert_to_numpy(x), g, rule.init(p))[0])
    optimizer = lion_tf.from_rule(RULE, model)
    optimizer = type(optimizer).from_config(optimizer.get_config())
    optimizer.apply(list(map(ops.convert_to_tensor, grads)), variables)
    for x, values in zip(variables, expected, strict=True):
        assert_identical(ops.convert_to_numpy(x), values)


def test_normuon_keeps_a_variance_for_each_output():
    layer, rule = layers.Dense(5, use_bias=False), MUON.replace(normuon_beta=0.9)
    layer.build((None, 3))
    p, optimizer = ops.convert_to_numpy(layer.kernel).T, lion_tf.from_rule(rule)
    state = rule.init(p)
    for g in np.random.default_rng(0).standard_normal((2, 5, 3), np.float32):
        p, state = rule.step(p, g, state)
        optimizer.apply([ops.convert_to_tensor(g.T)], layer.trainable_variables)
    assert_identical(ops.convert_to_numpy(layer.kernel).T, p)


def test_a_model_that_is_not_built_is_refused():
    with pytest.raises(ValueError, match="build it"):
        lion_tf.from_rule(RULE, keras.Sequential([layers.Dense(2)]))
