"""What version 0.1 pickled opens, and goes on to the values that it reached. Never rewrite one."""

from dataclasses import replace
from pathlib import Path

import pytest

from . import pickles

FOLDER = Path(__file__).parents[1] / "fixtures" / "pickles-v1"
_ROWS = [line.split() for line in (FOLDER / "values.txt").read_text().splitlines()]
VALUES = {name: [float(value) for value in values] for name, *values in _ROWS}


def test_every_pickle_has_its_values():
    assert {path.name for path in FOLDER.iterdir()} == {*VALUES, "values.txt"}


@pytest.mark.parametrize("name", VALUES)
def test_a_pickled_run_goes_on_as_it_did(name):
    kind, _ = pickles.RUNS[name]
    assert pickles.go_on(kind, pickles.load(FOLDER / name))[1] == VALUES[name]


@pytest.mark.parametrize("name", [name for name in VALUES if name.startswith("core-")])
def test_a_pickled_rule_is_the_rule_that_its_call_makes(name):
    rule, state, _ = pickles.load(FOLDER / name)
    made = pickles.RULES[pickles.RUNS[name][1]]
    if made.slot_dtype or not made.kahan:  # It goes on rounding as it did.
        made = replace(made, rounding="nearest")
    assert (rule, hash(rule), rule.to_json()) == (made, hash(made), made.to_json())
    assert state.count == 2
