"""Several rules over one model."""

import pickle

import numpy as np
import pytest

from lion_core import (
    SGD,
    Adagrad,
    AdamW,
    Clip,
    Lamb,
    Lion,
    NoDecay,
    Part,
    Partition,
    Rule,
    Schedule,
)
from tests.support.identical import assert_identical

SHAPES = {"embed": (6, 4), "hidden": (4, 3), "bias": (3,)}
RULES = {
    "embed": Adagrad(0.1, initial_accumulator_value=0.3),
    "hidden": Lamb(0.02, weight_decay=0.1),
    "bias": SGD(0.3, momentum=0.5),
}
PARTS = [Part(RULES["embed"], "emb"), Part(RULES["hidden"], min_rank=2), RULES["bias"]]


def draw(seed):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype("f") for name, shape in SHAPES.items()}


def train(rule, lr=None):
    params = draw(0)
    state = rule.init(params)
    for seed in (1, 2, 3):
        params, state = rule.step(params, draw(seed), state, lr)
    return params, state


@pytest.mark.parametrize(
    "shared",
    [
        {},
        {"clip": Clip(global_norm=0.5), "schedule": Schedule("cosine", 5, warmup_steps=1)},
        {"no_decay": ["hidden"], "maximize": True, "slot_dtype": "bfloat16"},
    ],
)
def test_each_tensor_gets_the_values_of_its_rule_over_the_whole_model(shared):
    params, state = train(Partition(PARTS, **shared))
    for name, rule in RULES.items():
        expected, its = train(rule.replace(**shared))
        assert_identical(params[name], expected[name], name)
        own = {slot: nest[name] for slot, nest in state.slots.items() if nest[name] is not None}
        assert own.keys() == its.slots.keys()
        for slot, array in own.items():
            assert_identical(array, its.slots[slot][name], slot)


def test_its_lr_is_the_first_parts_and_the_others_keep_their_ratio():
    assert Partition(PARTS).lr == 0.1
    assert Partition([Part(SGD(0.0), "embed"), AdamW(0.25)]).lr == 0.25
    for params, _ in (train(Partition(PARTS, lr=0.05)), train(Partition(PARTS), lr=0.05)):
        for name, rule in RULES.items():
            assert_identical(params[name], train(rule, lr=rule.lr / 2)[0][name], name)


def test_two_parts_of_one_kind_keep_their_own_numbers():
    first, second = Lion(0.1, betas=(0.1, 0.2)), Lion(0.3, no_decay=["embed"], weight_decay=0.5)
    params, state = train(Partition([Part(first, max_rank=1), second]))
    assert list(state.slots) == ["exp_avg"]
    for name, rule in {"bias": first, "embed": second, "hidden": second}.items():
        assert_identical(params[name], train(rule)[0][name], name)


def test_a_slot_dtype_by_slot_reaches_the_parts_that_have_the_slot():
    slots = train(Partition(PARTS, slot_dtype={"exp_avg": "bfloat16"}))[1].slots
    assert (slots["exp_avg"]["hidden"].dtype.name, slots["sum"]["embed"].dtype) == ("bfloat16", "f")


def test_json_pickle_and_repr_keep_it():
    rule = Partition(PARTS, lr=0.5, clip=Clip(global_norm=1.0), no_decay=NoDecay(max_rank=1))
    train(rule)
    for twin in (Rule.from_json(rule.to_json()), pickle.loads(pickle.dumps(rule))):
        assert (twin, hash(twin)) == (rule, hash(rule))
    assert eval(repr(rule)) == rule


@pytest.mark.parametrize(
    ("parts", "settings", "message"),
    [
        (PARTS[:2], {}, "no part of the Partition claims 'bias', of rank 1"),
        ([], {}, "no part of the Partition claims 'embed'"),
        ([Part(SGD(), ["emb", "head"]), SGD()], {}, "pattern 'head' matches none of 'embed'"),
        ([Part(SGD(), max_rank=1), Part(SGD(), "bias"), SGD()], {}, r"parts\[1\] gets no tensor"),
        ([SGD(), Part(SGD(), "bias")], {}, r"parts\[0\] claims every tensor"),
        (PARTS, {"no_decay": ["norm"]}, "no_decay pattern 'norm' matches none"),
        (PARTS, {"weight_decay": 0.1}, "give it to the parts"),
        ([AdamW(clip=Clip(value=1))], {"clip": Clip(norm=1)}, r"and parts\[0\] both set clip"),
        ([Partition(PARTS)], {}, "a part needs a rule"),
        ([{"rule": {"rule": "SGD"}, "name": "a"}], {}, r"parts\[0\] has no 'name'"),
    ],
)
def test_what_is_refused(parts, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(Partition(parts, **settings))
