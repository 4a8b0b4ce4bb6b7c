"""`assert_conforms` on NumPy functions: its report, known failures, and bad input."""

from functools import partial

import numpy as np
import pytest

from conformance.tests import wrong
from lion_conformance import assert_conforms
from lion_conformance._common.targets.target import Target
from lion_conformance._harness.vectors.streams import random
from lion_core import SGD, Clip, Lion, NAdam
from tests.support.own_rules import OWN_RULES, Everything, NovoGrad

pytestmark = pytest.mark.usefixtures("small_large_tensor")


def sgd(params, grads, state, lr=0.5):
    return {name: p - np.float32(lr) * grads[name] for name, p in params.items()}, state


def refuses_empty_tensors(params, grads, state, lr):
    if not all(p.size for p in params.values()):
        raise RuntimeError("nothing to update")
    return sgd(params, grads, state, lr)


def test_a_close_optimizer_gets_a_report_with_its_flips():
    report = assert_conforms(partial(wrong.lion, fault="fused multiply-add"), Lion())
    assert not report.identical
    assert report.flips > 0
    assert "near-ties: close, within 0.0e+00 of the distance travelled, with" in str(report)


def in_float64(rule):
    """Another implementation of the rule, which rounds nothing as the reference does."""

    def step(params, grads, state, lr):
        params, grads = ({n: np.array(x, float) for n, x in xs.items()} for xs in (params, grads))
        params, state = rule.step(params, grads, state or rule.init(params), lr)
        return {name: np.array(x, np.float32) for name, x in params.items()}, state

    return step


@pytest.mark.sampled(2)
@pytest.mark.parametrize("rule", OWN_RULES, ids=repr)
def test_a_users_rule_is_close_in_another_precision(rule):
    assert "not run" not in str(assert_conforms(in_float64(rule), rule))


@pytest.mark.parametrize(
    "mistaken",
    [NovoGrad(betas=(0.9, 0.251)), Everything(out=0.601), NAdam(momentum_decay=0.1)],
    ids=repr,
)
def test_a_small_mistake_fails_beside_a_norm_a_mean_or_an_exp(mistaken):
    with pytest.raises(AssertionError, match="does not conform"):
        assert_conforms(in_float64(mistaken), type(mistaken)())


def test_a_users_options_are_passed_by_name():
    def step(params, grads, state, lr, out, warmup, centered, decay=0.5): ...

    expected = {"lr": 0.01, "out": 0.6, "warmup": 3, "centered": True}
    assert Target(step, Everything(warmup=3)).arguments == expected


def test_identical_also_asks_for_the_flush_of_subnormals():
    assert assert_conforms(sgd, SGD()).identical
    with pytest.raises(AssertionError, match="subnormals: step 1"):
        assert_conforms(sgd, SGD(), identical=True)


def test_a_failure_says_how_the_target_was_built_and_what_it_was_not_told():
    with pytest.raises(AssertionError) as raised:
        assert_conforms(sgd, SGD(lr=0.25, clip=Clip(value=1)))
    assert "It was built as sgd(lr=0.25)" in str(raised.value)
    assert "no argument for clip=Clip(value=1.0)" in str(raised.value)


def test_a_target_with_a_fixed_lr_is_not_run_on_a_changing_one():
    report = assert_conforms(partial(sgd, lr=0.25), SGD(lr=0.25))
    assert "changing-lr: not run" in str(report)
    with pytest.raises(AssertionError, match="sign-changes"):
        assert_conforms(partial(sgd, lr=0.25), SGD(lr=0.5))


def test_an_exception_is_a_failure_that_can_be_known(tmp_path):
    with pytest.raises(AssertionError, match="empty-tensor: RuntimeError: nothing to update"):
        assert_conforms(refuses_empty_tensors, SGD())
    listed = tmp_path / "known.txt"
    listed.write_text("# Ours\n\nempty-tensor  # We never have any.\n")
    for known in (listed, ["empty-tensor"]):
        report = assert_conforms(refuses_empty_tensors, SGD(), known_failures=known)
        assert "(known) empty-tensor" in str(report)


def test_a_known_failure_that_passes_must_be_removed():
    with pytest.raises(AssertionError, match="zeros is listed as a known failure, but it passes"):
        assert_conforms(sgd, SGD(), known_failures=["zeros"])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": 3}, TypeError, "got a int instance"),
        ({"target": lambda a, b: None}, TypeError, "needs a, b"),
        ({"target": lambda: "text"}, TypeError, "it gave a str"),
        ({"target": lambda: 1 / 0}, TypeError, "cannot build .*ZeroDivisionError"),
        ({"rule": SGD}, TypeError, "rule must be a rule"),
        ({"rule": SGD(no_decay=["norm"])}, ValueError, "matches none of 'weight', 'bias'"),
        ({"known_failures": ["zeroes"]}, ValueError, "'zeroes' is not the name of a vector"),
        ({"known_failures": "zeros"}, TypeError, "not a str"),
    ],
)
def test_bad_input_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        assert_conforms(**{"target": sgd, "rule": SGD(), **arguments})


def test_without_a_rule_a_target_keeps_its_own_defaults():
    stream = random("defaults")
    _, grads, _ = next(iter(stream))
    for function, lr in [(sgd, 0.5), (refuses_empty_tensors, 1e-3)]:
        driver = Target(function).start(stream.params)
        driver.step(grads, None)
        expected = stream.params["bias"] - np.float32(lr) * grads["bias"]
        np.testing.assert_array_equal(driver.params()["bias"], expected)
