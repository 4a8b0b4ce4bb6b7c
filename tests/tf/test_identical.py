"""Every execution mode reaches the values of the NumPy reference."""

import numpy as np
import pytest
import tensorflow as tf

from lion_core import SGD, Adagrad, Adam, AdamW, Clip, Lamb, Lion, NoDecay, RMSprop, Schedule, Yogi
from lion_core._util.dtypes import SUPPORTED
from tests.support.own_rules import OWN_RULES, Everything, NovoGrad
from tests.support.rules import SHAPELESS

from .runs import MODES, SHAPE, assert_follows, assert_same, normal, reference, run, stream

COSINE = Schedule("cosine", 5, warmup_steps=2, start=0.1)

# Between them they have every kind of clipping and decay, and a schedule.
CHOSEN = [
    Lion(weight_decay=0.1),
    Lamb(weight_decay=0.1),
    SGD(momentum=0.9, nesterov=True, weight_decay=0.1, like="keras", clip=Clip(value=1)),
    Yogi(maximize=True),
    Adagrad(like="torch", lr_decay=0.1, weight_decay=0.1),
    Adam(amsgrad=True, like="keras", clip=Clip(norm=3)),
    AdamW(schedule=COSINE, clip=Clip(global_norm=3)),
    RMSprop(momentum=0.9, centered=True, like="optax"),
]
# Every other rule without shapes comes with its defaults.
OTHERS = [kind() for kind in SHAPELESS.values() if kind not in map(type, CHOSEN)]
TABLE = [*CHOSEN, *OTHERS, *OWN_RULES]
LRS = [0.1, 0.03, 0.0, 0.007, 0.2, 0.01]

# Eager steps and graphs call one compiled function, so the rules take turns at those two.
CASES = [
    pytest.param(rule, mode, id=f"{rule._name}-{mode}")
    for at, rule in enumerate(TABLE)
    for mode in (("eager", "graph")[at % 2], "xla", "functional")
]


@pytest.mark.sampled
@pytest.mark.parametrize(("rule", "mode"), CASES)
def test_rule(rule, mode):
    """Beside an ordinary tensor, one whose gradients span float32, subnormals included.

    NaN and infinities go into a third, since through a norm they fill the whole tensor.
    """
    params = {"plain": normal(0), "wide": normal(1), "broken": normal(2)}
    gradients = stream(params, len(LRS))
    sizes = np.logspace(-44, 15 if rule.clip is None else 0, np.prod(SHAPE)).reshape(SHAPE)
    for grads in gradients:
        grads["wide"] = (grads["wide"] * sizes).astype(np.float32)
    gradients[-1]["broken"][0, :4] = [0, np.nan, np.inf, -np.inf] if rule.clip is None else 0
    expected = reference(rule, params, gradients, LRS)
    assert np.isfinite(expected[0]["wide"]).all()
    assert_same(run(rule, params, gradients, mode, LRS), expected)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("mode", ["graph", "xla", "functional"])
def test_every_dtype_in_one_optimizer(mode):
    params = {dtype: normal(0, dtype) for dtype in SUPPORTED}
    assert_follows(Lion(weight_decay=0.1), params, stream(params, len(LRS)), mode, LRS)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("rule", "dtypes"),
    [(Everything(), ["float64", "float16"]), (NovoGrad(), ["bfloat16", "complex128"])],
    ids=["Everything", "NovoGrad"],
)
def test_own_rules_in_other_dtypes(rule, dtypes):
    params = {dtype: normal(0, dtype) for dtype in dtypes}
    assert_follows(rule, params, stream(params, 3))


def test_norms_over_mixed_precisions():
    params = {dtype: normal(0, dtype) for dtype in ("bfloat16", "complex128")}
    rule = Lamb(lr=0.1, clip=Clip(global_norm=1))
    assert_follows(rule, params, stream(params, 3), "xla")


def test_narrow_slots_and_wider_gradients_without_kahan():
    rule = Lion(lr=0.01, slot_dtype="bfloat16", kahan=False)
    params, gradients = {"w": normal(0, "float16")}, stream({"w": normal(0)}, 3)
    assert_follows(rule, params, gradients, "xla")


@pytest.mark.parametrize("mode", ["graph", "functional"])
def test_scalar_and_empty_tensors_with_no_decay(mode):
    params = {"w": normal(0), "scalar": normal(1, shape=()), "empty": normal(2, shape=(0, 3))}
    rule = Lamb(lr=0.1, weight_decay=0.1, no_decay=NoDecay(["^sc"]))
    assert_follows(rule, params, stream(params, 3), mode)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("mode", ["eager", "functional"])
def test_none_leaves_a_tensor_alone(mode):
    params = {"a": normal(0), "b": normal(1)}
    gradients = stream(params, 3)
    gradients[1]["b"] = None
    assert_follows(AdamW(schedule=COSINE, clip=Clip(global_norm=3)), params, gradients, mode)


@pytest.mark.parametrize("mode", MODES)
def test_repeated_rows_are_summed_before_clipping_and_squaring(mode):
    rule, params = Adam(amsgrad=True, like="keras", clip=Clip(norm=3)), {"w": normal(0)}
    rows, values = [3, 0, 3, 3], normal(1, shape=(4, SHAPE[1]))
    dense = np.zeros(SHAPE, np.float32)
    np.add.at(dense, rows, values)
    sparse = tf.IndexedSlices(tf.constant(values), tf.constant(rows))
    expected = reference(rule, params, [{"w": dense}] * 2)
    assert_same(run(rule, params, [{"w": sparse}] * 2, mode), expected)


def test_transposed_and_sliced_arrays():
    params = {"w": normal(0, shape=SHAPE[::-1]).T}
    gradients = [{"w": normal(1, shape=(2 * SHAPE[0], SHAPE[1]))[::2]}]
    assert_follows(Lion(weight_decay=0.1), params, gradients, "functional")


def test_sparse_tensor():
    rule, params, dense = Lion(weight_decay=0.1), {"w": normal(0)}, np.maximum(normal(1), 0)
    actual = run(rule, params, [{"w": tf.sparse.from_dense(dense)}])
    assert_same(actual, reference(rule, params, [{"w": dense}]))
