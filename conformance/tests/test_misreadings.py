"""Each way to misread the spec's fine print fails the vector that is there for it."""

from functools import partial

import pytest

from conformance.tests import misread
from lion_conformance._harness import vectors
from lion_conformance._harness.check.judge import judge


def status(start, name, close=False):
    vector = vectors.load(name)
    return judge(partial(start, vector.rule), vector, close=close).status


@pytest.mark.parametrize("fault", ["never", "at tiny"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("operation", "name"),
    [
        ("load", "sgd-{}-flush-sums"),
        ("add", "sgd-{}-flush-sums"),
        ("multiply", "sgd-{}-flush-sums"),
        ("subtract", "adadelta-{}-flush-differences"),
        ("divide", "rmsprop-{}-flush-quotients"),
        ("setting", "sgd-{}-flush-settings"),
    ],
)
def test_a_wrong_flush(operation, name, dtype, fault):
    assert status(misread.flushing(operation, dtype, fault), name.format(dtype)) == "differs"
    assert status(misread.flushing("sqrt", dtype, fault), name.format(dtype)) == "identical"


@pytest.mark.parametrize(
    ("operation", "fault", "name"),
    [
        ("cast", "never", "sgd-flush-narrowed-slots"),
        ("cast", "at tiny", "sgd-flush-narrowed-slots"),
        ("cast", "never", "sgd-bfloat16-subnormals"),
        ("multiply", "raw", "lion-unflushed-carry"),
    ],
)
def test_a_wrong_flush_in_storage(operation, fault, name):
    assert status(misread.flushing(operation, "float32", fault), name) == "differs"


@pytest.mark.parametrize("template", ["^(?:{})", "(?:{})$", "^(?:{})$", "(?i){}"])
def test_patterns_in_another_dialect(template):
    assert status(misread.patterns("{}"), "lion-no-decay-patterns") == "identical"
    assert status(misread.patterns(template), "lion-no-decay-patterns") == "differs"


def test_pairs_counted_as_an_axis():
    assert status(misread.as_reals(rank=1), "lion-complex64-no-decay-by-rank") == "identical"
    assert status(misread.as_reals(rank=0), "lion-complex64-no-decay-by-rank") == "differs"


def test_a_slot_dtype_on_complex_tensors():
    assert status(misread.as_reals(rank=1), "adam-complex64") == "identical"
    assert status(misread.as_reals(rank=1), "adam-complex64-slot-dtype") == "differs"


def test_squared_decay_on_the_unscheduled_lr():
    name = "lion-squared-decay-with-schedule"
    assert status(misread.squared_decay(scheduled=True), name, close=True) in ("close", "identical")
    assert status(misread.squared_decay(scheduled=False), name, close=True) == "differs"
