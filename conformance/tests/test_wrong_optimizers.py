"""The harness can fail: it catches optimizers that are wrong on purpose, and no right ones."""

from functools import partial

import numpy as np
import pytest

from conformance.tests import wrong
from lion_conformance import assert_conforms
from lion_conformance._common.drivers.reference import Function, Reference
from lion_conformance._common.targets.target import Target
from lion_conformance._harness import vectors
from lion_conformance._harness.check.judge import judge
from lion_core import SGD, Lamb, Lion, Rule
from tests.support.rules import BUILT_IN

pytestmark = pytest.mark.usefixtures("small_large_tensor")
LION = Lion(lr=0.01, weight_decay=0.1)


def on_vector(function, fault, name, close):
    vector = vectors.load(name)
    return judge(Target(partial(function, fault=fault), vector.rule).start, vector, close=close)


@pytest.mark.parametrize("close", [False, True], ids=["identical", "close"])
@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ("ignores b1", "lion-sign-changes"),
        ("swapped betas", "lion-sign-changes"),
        ("decay inside the sign", "lion-sign-changes"),
        ("decay inside the sign", "lion-case-decay-in-sign"),
        ("sign of zero", "lion-zeros"),
        ("hides NaN", "lion-non-finite"),
        ("dead zone", "lion-tiny-gradients"),
        ("skips its tail", "lion-odd-shapes"),
    ],
)
def test_a_wrong_lion_fails_the_vector_that_is_meant_for_it(fault, name, close):
    assert on_vector(wrong.lion, None, name, close).status == "identical"
    assert on_vector(wrong.lion, fault, name, close).status == "differs"


def test_one_fused_multiply_add_is_not_identical_but_close_with_counted_flips():
    assert on_vector(wrong.lion, None, "lion-near-ties", close=False).status == "identical"
    fused = partial(on_vector, wrong.lion, "fused multiply-add", "lion-near-ties")
    assert fused(close=False).status == "differs"
    assert fused(close=True).status == "close"
    assert fused(close=True).flips > 0


def test_unflushed_subnormals_are_not_identical():
    assert on_vector(wrong.lion, None, "lion-subnormals", close=False).status == "differs"


def test_a_ratio_that_is_1_only_if_both_norms_are_0_is_caught():
    assert on_vector(wrong.lamb, None, "lamb-zeros", close=True).status == "close"
    found = on_vector(wrong.lamb, "both norms", "lamb-zeros", close=True).difference
    assert (found.tensor, found.actual) == ("bias", 0)

    vector = vectors.load("lamb-zeros")
    only_fault = partial(Reference, vector.rule.replace(ratio_guard="both"))
    assert judge(only_fault, vector, close=False).difference.tensor == "bias"


def test_a_failure_names_the_step_tensor_element_and_both_values():
    outcome = on_vector(wrong.lion, "skips its tail", "lion-odd-shapes", close=False)
    vector = vectors.load("lion-odd-shapes")
    expected = float(vector.expected[1]["param", "bias"][1024])
    actual = float(vector.stream.params["bias"][1024])
    assert str(outcome).startswith(
        "lion-odd-shapes: step 1, parameter 'bias', element [1024]: "
        f"expected {expected!r}, got {actual!r} (7 of 1031 elements are wrong)"
    )


@pytest.mark.parametrize(
    "fault", ["ignores b1", "swapped betas", "decay inside the sign", "skips its tail"]
)
def test_assert_conforms_catches_a_wrong_lion(fault):
    with pytest.raises(AssertionError, match=r"does not conform(.|\n)*rounding explains"):
        assert_conforms(partial(wrong.lion, fault=fault), LION)


def test_assert_conforms_catches_the_wrong_lamb():
    with pytest.raises(
        AssertionError, match=r"(?s)zeros: .* got nan .*digits: .*'bias'.* got 0.0,"
    ):
        assert_conforms(partial(wrong.lamb, fault="both norms"), Lamb())


@pytest.mark.parametrize("close", [False, True], ids=["identical", "close"])
def test_a_wrong_slot_is_caught_before_it_reaches_the_parameters(close):
    vector = vectors.load("lion-sign-changes")
    start = partial(Reference, vector.rule.replace(betas=(0.9, 0.991)))
    found = judge(start, vector, close=close).difference
    assert (found.step, found.part) == (1, "exp_avg")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda params: {k: x.astype(np.float64) for k, x in params.items()}, "got float64"),
        (
            lambda params: {k: x.reshape(-1) for k, x in params.items()},
            "got float32 of shape (35,)",
        ),
        (lambda params: {"weight": params["weight"]}, "got nothing"),
    ],
)
def test_a_wrong_dtype_shape_or_structure_is_caught(change, message):
    start = partial(Function, lambda params, grads, state: (change(params), state))
    outcome = judge(start, vectors.load("sgd-defaults"), close=True)
    assert outcome.status == "differs"
    assert message in outcome.detail


def hidden_slots(rule: Rule):
    """The reference as a black box, so that only its parameters can give it away."""

    def step(params, grads, state, lr=None):
        return rule.step(params, grads, state or rule.init(params), lr)

    return partial(Function, step)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", BUILT_IN)
def test_close_catches_steps_that_are_a_thousandth_too_long(name):
    vector = vectors.load(f"{name.lower()}-sign-changes")
    factor = 1.05 if name == "Muon" else 1.001  # Others iterate in bfloat16.
    start = hidden_slots(vector.rule.replace(lr=vector.rule.lr * factor))
    assert judge(start, vector, close=True).status == "differs"


@pytest.mark.parametrize(("factor", "status"), [(1, "close"), (0.95, "differs"), (1.05, "differs")])
def test_close_tells_torchs_muon_from_one_whose_lr_is_a_twentieth_off(factor, status):
    torch, vector = pytest.importorskip("torch"), vectors.load("muon-defaults")
    start = Target(partial(torch.optim.Muon, lr=vector.rule.lr * factor)).start
    assert judge(start, vector, close=True).status == status


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_close_catches_16_bit_steps_that_are_lost(rounding):
    vector = vectors.load("lion-case-lost-steps")
    uncarried = vector.rule.replace(kahan=False, rounding=rounding)
    assert judge(hidden_slots(uncarried), vector, close=True).status == "differs"


def test_close_catches_a_nan_where_there_should_be_none():
    def step(params, grads, state, lr):
        return {
            name: p - np.float32(lr) * grads[name] ** 2 / grads[name] for name, p in params.items()
        }, None

    with pytest.raises(AssertionError, match=r"zeros: step 1.* got nan"):
        assert_conforms(step, SGD())
