"""Every dialect follows its library, and the comparison would notice if it did not."""

import contextlib
from pkgutil import resolve_name

import pytest

from lion_core._define import spelling
from lion_core._util.checks import OneOf
from tests.support.rules import SHAPELESS

from .cases import CASES
from .stream import gaps, reference

#: Each value of each option, but for one that all of the rule's cases have already.
FLIPS = [
    (name, option, value)
    for name, kind in SHAPELESS.items()
    for option, about in kind._settings().items()
    # These two act only on 16-bit parameters, where no library is the standard.
    if option not in ("kahan", "rounding")
    if isinstance(about.check, OneOf) or type(about.default) is bool
    for value in getattr(about.check, "choices", (False, True))
    if any(type(case.rule) is kind and getattr(case.rule, option) != value for case in CASES)
]
DEPARTURES = [
    (name, like, setting)
    for name, kind in SHAPELESS.items()
    for like in kind.dialects
    for setting, value in kind._preset(like).items()
    if value != getattr(SHAPELESS[name](), setting)
]


def caught(cases, **change):
    """Whether one of the cases fails, by a wide margin, after the change to our rule."""
    for case in cases:
        with contextlib.suppress(ValueError):  # Some options exclude each other.
            changed = case.rule.replace(**change)
            if max(gaps(case.stock, reference(changed)).values()) > 100 * case.tolerance:
                return True
    return False


@pytest.mark.parametrize("case", CASES, ids=lambda case: repr(case.rule))
def test_the_rule_follows_the_library(case):
    apart = gaps(case.stock, reference(case.rule))
    assert max(apart.values()) <= case.tolerance, apart


def test_cautious_decay_is_lion_pytorchs_wherever_the_step_is_not_0():
    (case,) = (x for x in CASES if getattr(x.rule, "cautious_decay", 0) and not x.rule.caution)
    apart = gaps(case.stock, reference(case.rule.replace(cautious_decay=False, decay="cautious")))
    assert {name for name, gap in apart.items() if gap > case.tolerance} == {"still"}


def test_every_dialect_is_compared_with_its_defaults():
    rules = {(case.rule, case.rule.like) for case in CASES}
    for name, kind in SHAPELESS.items():
        for like in kind.dialects:
            assert (SHAPELESS[name](like=like), like) in rules


@pytest.mark.parametrize(
    "name", [name for name in SHAPELESS if "keras" in SHAPELESS[name].dialects]
)
def test_the_defaults_of_keras_as_numbers(name):
    rule = SHAPELESS[name](like="keras")
    stock = resolve_name(rule.dialects["keras"].optimizer)().get_config()
    stock["weight_decay"] = stock["weight_decay"] or 0
    settings = {key: getattr(rule, key) for key in spelling.stock_settings(type(rule), "keras")}
    ours = spelling.to_arguments(type(rule), "keras", settings)
    assert stock["learning_rate"] == pytest.approx(ours.pop("learning_rate"), rel=2**-24)
    assert ours == {key: stock[key] for key in ours}


@pytest.mark.parametrize(("name", "option", "value"), FLIPS)
def test_flipping_an_option_is_caught(name, option, value):
    assert caught([case for case in CASES if case.rule._name == name], **{option: value})


@pytest.mark.parametrize(("name", "like", "setting"), DEPARTURES)
def test_each_setting_of_a_dialect_is_needed(name, like, setting):
    cases = [case for case in CASES if (case.rule._name, case.rule.like) == (name, like)]
    assert caught(cases, **{setting: getattr(SHAPELESS[name](), setting)})
