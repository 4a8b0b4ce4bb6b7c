"""The bound of "close" holds for correct arithmetic that rounds in another way."""

import dataclasses
from functools import partial

import numpy as np
import pytest

from lion_conformance._common.drivers.reference import Function, Reference
from lion_conformance._common.rounding import ROUNDINGS, Bounded, RoundingOps
from lion_conformance._harness import vectors
from lion_conformance._harness.check.close import check_close
from lion_conformance._harness.check.outcome import Differs
from lion_conformance._harness.vectors import streams
from lion_core import _reference
from lion_core import extend as ex
from lion_core._backends.numpy_ops import NumpyOps

U = 2.0**-24
NAMES = [
    vector.name
    for vector in vectors.shipped()
    if vector.core or any(word in vector.name for word in ("clip", "kahan", "slot", "mixed"))
]


class ApproximateOps(NumpyOps):
    """As on a GPU: the quotients and roots of arrays are one unit in the last place off."""

    def divide(self, a, b):
        return self._nudged(a / b)

    def sqrt(self, x):
        return self._nudged(np.sqrt(x))

    def _nudged(self, x):
        if not isinstance(x, np.ndarray):
            return x
        return np.where(np.isfinite(x) & (x != 0), np.nextafter(x, x.dtype.type(0)), x)


@pytest.mark.parametrize("name", NAMES)
def test_approximate_division_and_roots_are_close(name, monkeypatch):
    vector = vectors.load(name)
    monkeypatch.setattr(_reference, "NUMPY", ApproximateOps())
    found = check_close(Reference(vector.rule, vector.stream.params), vector.rule, vector.stream)
    assert found.flips == 0


def test_the_reference_has_no_error_and_the_approximation_has_some(monkeypatch):
    vector = vectors.load("adam-sign-changes")
    stream = dataclasses.replace(vector.stream, steps=4)
    assert check_close(Reference(vector.rule, stream.params), vector.rule, stream) == (0, 0)
    monkeypatch.setattr(_reference, "NUMPY", ApproximateOps())
    assert 0 < check_close(Reference(vector.rule, stream.params), vector.rule, stream).error < 1e-5


def test_a_carried_weight_may_be_flushed_to_zero():
    vector = vectors.load("sgd-bfloat16-subnormals")
    driver = Reference(vector.rule, vector.stream.params)
    assert check_close(driver, vector.rule, vector.stream).flips == 0


def test_8_bit_codes_that_are_one_level_off_are_not_close():
    vector = vectors.load("adam-int8-slots")
    driver = Reference(vector.rule, vector.stream.params)
    slots = driver.slots
    place, one = ("exp_avg_sq", "weight"), np.eye(19, 27, 20, np.int8)
    driver.slots = lambda: slots() | {place: slots()[place] - one}
    with pytest.raises(Differs, match="exp_avg_sq"):
        check_close(driver, vector.rule, vector.stream)


class Paced(ex.Rule, name="tests.close.Paced"):
    lr: float = 0.1
    slots = {"m": ex.Slot(), "pace": ex.Slot(0.5, shared=True), "peak": ex.Slot(shared=True)}

    def update(self, p, g, s):
        s.m = 0.9 * s.m + g
        s.peak = ex.maximum(s.peak, ex.max(s.m, over="model"))
        s.pace = 0.8 * s.pace + abs(ex.sum(g * p, over="model")) / ex.norm(g * s.peak, over="model")
        return -self.lr * s.pace * s.m


def paced(params, grads, state, kept=0.8, over=np.concatenate, is_late=False):
    """In NumPy's own float32 sums. The other arguments make mistakes."""
    m, old, peak = state or (dict.fromkeys(params, 0), np.float32(0.5), np.float32(0))
    m = {name: 0.9 * m[name] + g for name, g in grads.items()}
    p, g, every = (over([x[name].ravel() for name in params]) for x in (params, grads, m))
    peak = max(peak, every.max())
    pace = kept * old + abs(np.sum(g * p)) / np.linalg.norm(g * peak)
    size = 0.1 * (old if is_late else pace)
    return {name: np.asarray(x - size * m[name]) for name, x in params.items()}, (m, pace, peak)


def test_other_sums_over_the_model_are_close():
    stream = streams.random("paced")
    assert 0 < check_close(Function(paced, stream.params), Paced(), stream).error < 1e-5


@pytest.mark.parametrize(
    "mistake",
    [{"kept": 0.801}, {"over": lambda tensors: max(tensors, key=len)}, {"is_late": True}],
    ids=["a shared slot's decay", "tensors left out", "the last step's value"],
)
def test_a_wrong_total_or_shared_slot_is_not_close(mistake):
    stream = streams.random("paced")
    with pytest.raises(Differs):
        check_close(Function(partial(paced, **mistake), stream.params), Paced(), stream)


def number(value, error=0.0):
    return Bounded(np.float32(value), error)


@pytest.mark.parametrize(
    ("op", "operands", "inherited"),
    [
        ("add", [number(3, 0.5), number(-1, 0.25)], 0.75),
        ("multiply", [number(3, 0.5), number(-2, 0.25)], 3.5 * 2.25 - 6),
        ("divide", [number(3, 0.5), number(2, 0.25)], 3.5 / 1.75 - 1.5),
        ("sqrt", [number(9, 5.0)], 1.0),
    ],
)
def test_an_operation_has_the_worst_case_of_its_operands_and_its_own_rounding(
    op, operands, inherited
):
    result = getattr(RoundingOps(flips=False), op)(*operands)
    own = ROUNDINGS * U * abs(float(result.value))
    assert result.error - own == pytest.approx(inherited, rel=1e-12)


@pytest.mark.parametrize(("op", "exact"), [("exp", np.exp), ("log", np.log), ("mean", np.mean)])
def test_a_function_covers_its_operands_error_and_little_more(op, exact):
    x = Bounded(np.float32([0.5, 3, 20]), np.array([0.25, 1e-3, 2]))
    result = getattr(RoundingOps(flips=False), f"{op}_of")(Bounded(exact(x.value)), x)
    worst = np.maximum(*(abs(exact(x.value + sign * x.error) - result.value) for sign in (-1, 1)))
    assert np.all((worst < result.error) & (result.error < 1.01 * worst))


def test_an_unbounded_error_outlasts_any_factor_but_zero():
    unbounded = Bounded(np.float32([1, 1]), np.array([np.inf, np.inf]))
    with np.errstate(invalid="ignore"):
        product = RoundingOps(flips=False).multiply(unbounded, Bounded(np.float32([2, 0])))
    assert product.error.tolist() == [np.inf, 0]


def test_a_sign_may_flip_only_within_its_arguments_error_of_zero():
    argument = Bounded(np.float32([0, 1e-9, 3e-9, 0]), np.array([2e-9, 2e-9, 2e-9, 0]))
    assert RoundingOps(flips=True).sign(argument, "float32").error.tolist() == [2, 2, 0, 0]
