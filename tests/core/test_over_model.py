"""Sums, norms and maxima over the model, and shared slots, against exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lion_core import Part, Partition
from lion_core import extend as ex
from lion_core._backend import Job, model_totals
from lion_core._backends.numpy_ops import NumpyOps
from lion_core._frontend import program_for
from tests.support.over_model import POOLED, Pooled

INF, NAN = np.inf, np.nan


class Measured(ex.Rule, name="tests.Measured"):
    slots = {name: ex.Slot(shared=True) for name in ("sum", "norm", "max", "positive")}

    def update(self, p, g, s):
        s.sum, s.norm, s.max = (f(g, over="model") for f in (ex.sum, ex.norm, ex.max))
        s.positive = ex.sum(g > 0, over="model")
        return 0.0


def measured(*grads, rule=Measured()):  # noqa: B008
    params = [np.zeros(3) if g is None else np.zeros_like(g) for g in grads]
    return rule.step(params, list(grads), rule.init(params))[1].slots


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_totals_are_accurate_and_the_same_however_the_model_is_cut(dtype):
    random = np.random.default_rng(0)
    x = (random.normal(size=3000) * 10.0 ** random.integers(-4, 4, 3000)).astype(dtype)
    whole, exact = measured(x), [Fraction(float(each)) for each in x]
    assert whole == measured(*np.split(np.sort(x), [0, 1, 700]))
    allowed = 2 * float(np.finfo(dtype).eps)
    assert whole["sum"] == pytest.approx(float(sum(exact)), rel=allowed)
    assert whole["norm"] == pytest.approx(math.sqrt(sum(y * y for y in exact)), rel=allowed)
    assert (whole["max"], whole["positive"]) == (x.max(), np.sum(x > 0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "values", [[-3, -2, -7], [-INF], [-INF, -1], [0, -1], [INF, 1], [1, NAN], [-NAN, INF], []]
)
def test_the_maximum(values, dtype):
    grads = [dtype(values[:1]), dtype(values[1:])]
    assert_array_equal(measured(*grads)["max"], np.max(dtype(values), initial=-INF))


def test_float32_and_float64_tensors_add_to_one_total():
    found = measured(np.float32([3, -(2**-20)]), np.float64([4 + 2**-40]))
    assert found["sum"].dtype == np.float64
    assert (found["sum"], found["max"]) == (7 - 2**-20 + 2**-40, 4 + 2**-40)
    assert found["norm"] == pytest.approx(5)


def test_a_tensor_without_a_gradient_adds_nothing():
    assert measured(np.ones(2), None)["sum"] == 2
    assert measured(None, rule=Pooled())["reach"] == 0.5


def test_parts_of_one_rule_share_their_totals():
    rule = Partition([Part(Measured(), "^0"), Part(Pooled(), "^1"), Measured(lr=1.0)])
    found = measured(np.ones(2), np.ones(4), np.ones(8), rule=rule)
    assert [x for name, x in found.items() if name.endswith("sum")] == [10, 10]


def test_a_formula_with_two_rounds_follows_plain_numpy():
    random, rule = np.random.default_rng(1), Pooled()
    params = [random.normal(size=shape) for shape in [(4, 3), (5,)]]
    state, expected, m, reach, elapsed = rule.init(params), params, [0, 0], 0.5, 0
    for step in (1, 2, 3):
        grads = [random.normal(size=p.shape) for p in params]
        params, state = rule.step(params, grads, state)
        m = [0.9 * old + g for old, g in zip(m, grads, strict=True)]
        top = max((-abs(x) - 1).max() for x in m)
        pairs = zip(expected, grads, strict=True)
        along = sum((p * g).sum() / (1 + np.linalg.norm(g)) for p, g in pairs)
        spread = math.sqrt(sum(((x * reach - top) ** 2).sum() for x in m))
        reach, elapsed = np.clip(reach + along / spread, 0.1, 2), elapsed + 0.1 / step
        expected = [p - elapsed * reach * x / spread for p, x in zip(expected, m, strict=True)]
    for found, wanted in zip(params, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-13)
    assert state.slots["reach"] == pytest.approx(reach, rel=1e-13)


def test_sums_and_maxima_of_one_tensor():
    class Reduced(ex.Rule):
        def update(self, p, g, s):
            return ex.sum(g, 0) + 100 * ex.max(g, 1) + 10_000 * (ex.sum(g) + ex.max(-g))

    g = np.float32([[1, -2, 3], [-4, -5, -6]])
    new, _ = Reduced().step(0 * g, g, Reduced().init(g))
    assert_array_equal(new, g.sum(0) + 100 * g.max(1, keepdims=True) + 10_000 * (-13 + 6))


def test_the_graph_shows_what_is_measured_and_what_is_shared():
    text = POOLED.graph()
    assert text.index("grad_norm <-") < text.index("param <-") < text.index("reach <-")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda self, g: ex.mean(g), "'d' is shared, but its new value differs between tensors"),
        (lambda self, g: ex.sum(self.lr, over="model"), "takes a tensor, not one number"),
        (lambda self, g: ex.sum(g, 0, over="model"), "either an axis or over='model'"),
        (lambda self, g: ex.sum(g, over="all"), "over must be 'tensor' or 'model'"),
        (lambda self, g: ex.sum(g - ex.mean(g, 0), over="model"), "element by element"),
        (lambda self, g: len(self.shape), "cannot depend on a tensor's shape"),
    ],
)
def test_mistakes(formula, message):
    class Mistaken(ex.Rule):
        slots = {"d": ex.Slot(shared=True)}

        def update(self, p, g, s):
            s.d = formula(self, g)
            return -s.d * g

    with pytest.raises(TypeError, match=message):
        Mistaken().init([np.ones((2, 2)), np.ones(2)])


def test_a_total_that_only_matrices_take_is_not_mistaken_for_the_next():
    class Skipping(ex.Rule):
        def update(self, p, g, s):
            first = ex.sum(1000 * g, over="model") if len(self.shape) == 2 else 1.0
            return ex.sum(g, over="model") / first

    with pytest.raises(ValueError, match="is taken for some tensors and not for others"):
        measured(np.ones((2, 2)), np.ones(2), rule=Skipping())


def test_tensors_must_agree_on_which_total_needs_which():
    class Uneven(ex.Rule):
        def update(self, p, g, s):
            first = ex.sum(g, over="model")
            return ex.sum(g * first if len(self.shape) == 2 else g, over="model")

    with pytest.raises(ValueError, match="depends on an earlier one for some tensors"):
        measured(np.ones((2, 2)), np.ones(2), rule=Uneven())


class Repeated(NumpyOps):
    """As if each element occurred 2**28 times."""

    def reduce_sum(self, x):
        return super().reduce_sum(x) * np.int64(2**28)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_model_of_270_billion_parameters_does_not_overflow(dtype):
    g = np.append(np.random.default_rng(0).uniform(-1e-4, 3e-4, 1000), 1).astype(dtype)
    with np.errstate(over="ignore"):
        totals = model_totals(Repeated(), [Job(program_for(Measured(), dtype), {"grad": g})], [{}])
    exact = [2**28 * math.fsum(g), 2**14 * math.hypot(*g), 1]
    allowed = max(4 * float(np.finfo(dtype).eps), g.size * 2.0**-48)  # The spec's bound.
    assert list(totals.values())[:3] == pytest.approx(exact, rel=allowed)
