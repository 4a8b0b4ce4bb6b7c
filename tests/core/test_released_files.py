"""What the second release saved opens, and goes on to the values that it reached."""

import pickle

import numpy as np
import pytest

from lion_conformance._harness import vectors
from lion_conformance._harness.vectors.making import record
from lion_core import Rule
from lion_core import extend as ex
from tests.support.identical import assert_identical
from tests.support.second_release import AFTER, FOLDER, RUNS, flat, values

from .released import go_on


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_from_its_pickle_and_from_its_rule_in_json(name):
    rule, params, state = pickle.loads((FOLDER / "core" / f"{name}.pkl").read_bytes())
    assert Rule.from_json((FOLDER / "core" / f"{name}.json").read_text()) == rule
    assert Rule.from_json(rule.to_json()) == rule
    assert_identical(flat(go_on(rule, params, state, AFTER)[1]), values("core")[name])


@pytest.mark.parametrize("name", ["partition", "int8", "adafactor", "own-rule", "carry"])
def test_a_saved_rule_is_the_one_that_its_call_makes(name):
    assert Rule.from_json((FOLDER / "core" / f"{name}.json").read_text()) == RUNS[name][0]


def test_the_live_lrs_of_a_partitions_vector_are_still_factors():
    saved = vectors.read(FOLDER / "core" / "partition-factor.safetensors")
    again = record(saved.rule, "factor", "", saved.stream)
    for key, array in saved.expected[4].items():
        assert_identical(again.expected[4][key], array)


def test_a_users_rule_orthogonalises_to_the_releases_values():
    class Orthogonal(ex.Rule, name="tests.Orthogonal"):
        lr: float = 1.0

        def update(self, p, g, s):
            return -self.lr * ex.orthogonalize(g)

    rule, g = Orthogonal(), np.float32([[1, 2, 3], [-4, 5, 0.5]])
    released = [-0.4531082212924957, -0.3434200882911682, -0.8181537389755249]
    assert rule.step(0 * g, g, rule.init(g))[0][0].tolist() == released
