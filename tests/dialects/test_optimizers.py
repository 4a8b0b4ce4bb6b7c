"""Every dialect follows its library, and the comparison would notice if it did not."""

import contextlib

import keras
import pytest

from lion_core._define.registry import BUILT_IN
from lion_core._util.checks import OneOf

from .cases import CASES
from .stream import gaps, reference

#: Each value of each switch, but for one that all of the rule's cases have already.
FLIPS = [
    (name, switch, value)
    for name, kind in BUILT_IN.items()
    for switch, about in kind._settings().items()
    # The carry exists only for 16-bit parameters, where no library is the standard.
    if switch != "kahan" and (isinstance(about.check, OneOf) or type(about.default) is bool)
    for value in getattr(about.check, "choices", (False, True))
    if any(type(case.rule) is kind and getattr(case.rule, switch) != value for case in CASES)
]
DEPARTURES = [
    (name, like, setting)
    for name, dialects in DIALECTS.items()
    for like, settings in dialects.items()
    for setting, value in settings.items()
    if value != getattr(BUILT_IN[name](), setting)
]


def caught(cases, **change):
    """Whether one of the cases fails, by a wide margin, after the change to our rule."""
    for case in cases:
        with contextlib.suppress(ValueError):  # Some switches exclude each other.
            changed = case.rule._with(**change)
            if max(gaps(case.stock, reference(changed)).values()) > 100 * case.tolerance:
                return True
    return False


@pytest.mark.parametrize("case", CASES, ids=lambda case: repr(case.rule))
def test_the_rule_follows_the_library(case):
    apart = gaps(case.stock, reference(case.rule))
    assert max(apart.values()) <= case.tolerance, apart


def test_every_dialect_is_compared_with_its_defaults():
    rules = {(case.rule, case.rule.like) for case in CASES}
    for name, dialects in DIALECTS.items():
        for like in dialects:
            assert (BUILT_IN[name](like=like), like) in rules


@pytest.mark.parametrize("name", [name for name in DIALECTS if "keras" in DIALECTS[name]])
def test_the_defaults_of_keras_as_numbers(name):
    ours, stock = (
        BUILT_IN[name](like="keras")._hypers,
        getattr(keras.optimizers, name)().get_config(),
    )
    assert stock.pop("learning_rate") == pytest.approx(ours["lr"], rel=2**-24)
    assert (stock.pop("weight_decay") or 0) == ours["weight_decay"]
    spellings = {"beta_1": "beta1", "beta_2": "beta2", "epsilon": "eps", "rho": "alpha"}
    del stock["ema_momentum"]
    numbers = {spellings.get(key, key): x for key, x in stock.items() if isinstance(x, float)}
    assert numbers
    assert {name: ours[name] for name in numbers} == numbers


@pytest.mark.parametrize(("name", "switch", "value"), FLIPS)
def test_flipping_a_switch_is_caught(name, switch, value):
    assert caught([case for case in CASES if case.rule._name == name], **{switch: value})


@pytest.mark.parametrize(("name", "like", "setting"), DEPARTURES)
def test_each_setting_of_a_dialect_is_needed(name, like, setting):
    cases = [case for case in CASES if (case.rule._name, case.rule.like) == (name, like)]
    assert caught(cases, **{setting: getattr(BUILT_IN[name](), setting)})
