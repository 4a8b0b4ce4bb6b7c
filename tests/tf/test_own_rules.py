"""A user's rule has all that ours have. test_identical.py holds it to the reference."""

import json
import pickle
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

import lion_tf
from lion_core import Clip, NAdam, NoDecay, Schedule
from lion_core import extend as ex
from lion_porting.diff.replay import RunReplay
from lion_porting.libraries.keras.live.stock import rule_of
from lion_porting.trace import Trace
from tests.support.own_rules import NovoGrad, RowsAndColumns, Signum

from .runs import (
    assert_follows,
    assert_same,
    drive,
    held,
    normal,
    reference,
    stream,
    variables_for,
)
from .test_saving import MOVES, built, state_of
from .test_training import PARAMS, fit


class Awkward(ex.Rule, name="tests.tf.Awkward"):
    """Names that Keras has a use for, a slot that starts at the lr, and one that decay adds."""

    lr: float = 0.5
    learning_rate: float = 0.25
    iterations: int = 2
    name: str = "twice"
    built: bool = True
    variables: tuple[float, float] = (1.0, 2.0)
    use_ema: bool = True

    @property
    def slots(self):
        return {"average": ex.Slot(self.lr)} | ({"old": ex.Slot()} if self.weight_decay else {})

    def update(self, p, g, s):
        for _ in range(self.iterations * (self.name == "twice")):
            s.average = self.learning_rate * s.average + self.variables[self.built] * g
        if self.weight_decay:
            s.old = p
        return -self.lr * s.average


class Descent(ex.Rule, name="tests.tf.Descent"):
    """No slot, and no scalar of the step."""

    def update(self, p, g, s):
        return -g


@pytest.mark.parametrize(
    "rule",
    [Awkward(0.125, 0.75, 3, weight_decay=0.5, no_decay=NoDecay(["b"])), Descent()],
    ids=lambda rule: rule._name,
)
def test_unusual_rules(rule):
    params = {"w": normal(0), "b": normal(1)}
    assert_follows(rule, params, stream(params, 2), "graph")


def test_a_setting_with_a_name_of_keras_ends_in_an_underscore():
    optimizer = lion_tf.from_rule(Awkward(), name="mine")
    assert (optimizer.name, int(optimizer.iterations), optimizer.use_ema) == ("mine", 0, False)
    assert (optimizer.name_, optimizer.iterations_, optimizer.built_) == ("twice", 2, True)
    optimizer.learning_rate, optimizer.learning_rate_ = 2.0, 3.0
    assert rule_of(optimizer) == Awkward(2.0, 3.0)


@pytest.mark.parametrize(
    "rule",
    [Awkward(0.125, name="once"), NovoGrad(clip=Clip(norm=1), schedule=Schedule("linear", 9))],
)
def test_config_and_pickle(rule):
    optimizer = lion_tf.from_rule(rule, gradient_accumulation_steps=2)
    saved = json.loads(json.dumps(keras.optimizers.serialize(optimizer)))
    for loaded in (keras.optimizers.deserialize(saved), pickle.loads(pickle.dumps(optimizer))):
        assert rule_of(loaded) == rule
        assert loaded.get_config() == optimizer.get_config()


def test_released_pickles_find_from_rule():
    assert pickle.loads(b"clion_tf._classes\nfrom_rule\n.") is lion_tf.from_rule


def test_a_rule_that_is_defined_again_has_its_new_formula():
    def step(sign):
        class Cell(ex.Rule, name="tests.tf.Cell"):
            def update(self, p, g, s):
                return sign * self.lr * g

        w = tf.Variable(0.0)
        lion_tf.from_rule(Cell(1.0)).apply([tf.constant(1.0)], [w])
        return float(w)

    assert [step(1), step(-1)] == [1, -1]


def test_fit_under_xla_is_exact_and_recorded(tmp_path):
    rule, gradients = NovoGrad(), stream(PARAMS, 3)
    optimizer = lion_tf.from_rule(rule)
    record = partial(lion_tf.record, optimizer, tmp_path, start=2)
    actual = fit(optimizer, gradients, prepare=record, jit_compile=True)
    assert_same(actual, reference(rule, PARAMS, gradients))
    replay = RunReplay()
    for loaded in Trace(tmp_path):
        assert [entry.rule for entry in loaded.step.entries.values()] == [rule]
        replay.load(loaded)
        replay.follow(loaded, loaded.step.entries)
    assert (loaded.step.number, replay.miss) == (3, None)


def with_uneven_slots(rule, params):
    """An optimizer, its variables, and the reference's state with the same seeded slots."""
    optimizer, variables, state = lion_tf.from_rule(rule), variables_for(params), rule.init(params)
    optimizer.build(variables.values())
    for seed, (key, variable) in enumerate(variables.items()):
        for name in rule.slots:
            start = state.slots[name][key]
            state.slots[name][key] = np.asarray(
                abs(normal(seed, start.dtype.name, start.shape)) / 4
            )
            optimizer._slots_of(variable)[name].assign(state.slots[name][key])
    return optimizer, variables, state


UNEVEN = {
    "matrix": normal(0),
    "kernel": normal(1, "float32", (2, 3, 2)),
    "vector": normal(2, "bfloat16", (3,)),
    "scalar": normal(3, shape=()),
    "empty": normal(4, shape=(0, 3)),
}


@pytest.mark.parametrize(
    ("rule", "params", "mode"),
    [
        (RowsAndColumns(), UNEVEN, "eager"),
        (RowsAndColumns(), UNEVEN, "xla"),
        (NAdam(), {"a": normal(0), "b": normal(1)}, "graph"),
    ],
    ids=["axes eager", "axes xla", "scalar graph"],
)
def test_small_slots_that_were_set_from_outside(rule, params, mode):
    optimizer, variables, state = with_uneven_slots(rule, params)
    actual = drive(optimizer, variables, gradients := stream(params, 2), mode)
    for grads in gradients:
        params, state = rule.step(params, grads, state)
    assert_same(actual, (params, state.slots))


def test_a_snapshot_moves_small_slots(tmp_path):
    rule = RowsAndColumns()
    source, variables, _ = with_uneven_slots(rule, UNEVEN)
    drive(source, variables, stream(UNEVEN, 1))
    snap = lion_tf.snapshot(source, variables)
    snap.save(tmp_path / "snap")
    target, fresh = lion_tf.from_rule(rule), variables_for(UNEVEN)
    lion_tf.restore(snap.load(tmp_path / "snap"), target, fresh, weights=True)
    assert_same(held(target, fresh), held(source, variables))


@pytest.mark.parametrize("move", MOVES)
def test_saved_small_slots_load_into_their_own_rule_only(move, tmp_path):
    source, target = (built(lion_tf.from_rule(RowsAndColumns()), seed) for seed in (1, 2))
    move(source, target, tmp_path)
    assert [x.shape for x in target.optimizer.variables[3:]] == [(5,), (7,), (7,), (7,)]
    assert state_of(target.optimizer) == state_of(source.optimizer)
    with pytest.raises(ValueError, match=r"belongs to tests.RowsAndColumns, not to tests\.Signum"):
        move(source, built(lion_tf.from_rule(Signum()), 3), tmp_path)
