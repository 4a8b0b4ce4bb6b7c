"""`init` and `step`: nests, missing gradients, exclusions from decay, and what they refuse."""

import dataclasses
import pickle
from collections import namedtuple

import numpy as np
import pytest
from ml_dtypes import bfloat16

from lion_core import SGD, Adam, Clip, Lamb, Lion, NoDecay, Yogi
from lion_core._util.nest import Trees
from tests.support.identical import assert_identical
from tests.support.rules import SHAPELESS

from .helpers import EVERY_RULE, train

Pair = namedtuple("Pair", ["kernel", "bias"])
every_rule = pytest.mark.parametrize("rule", EVERY_RULE, ids=repr)


def model(seed):
    rng = np.random.default_rng(seed)
    layer = Pair(rng.normal(size=(2, 3)).astype(np.float32), rng.normal(size=3).astype(bfloat16))
    return {"layers": [layer, ()], "scale": (np.array(rng.normal()), None)}


def flat(nest):
    leaves = Trees().leaves(nest)
    return {path: leaves[keys] for keys, path in Trees().paths(nest).items()}


@every_rule
def test_a_nest_keeps_its_structure_and_its_tensors_move_as_they_would_alone(rule):
    params, grads = model(0), [model(1), model(2)]
    new, state = train(rule, params, grads)
    assert (state.count, state.rule_id) == (2, rule._id)
    assert type(new["layers"][0]) is Pair
    assert (type(new["layers"]), new["layers"][1], new["scale"][1]) == (list, (), None)
    assert list(flat(new)) == ["layers/0/kernel", "layers/0/bias", "scale/0"]
    for path, start in () if rule._shared else flat(params).items():
        alone, _ = train(rule, start, [flat(grad)[path] for grad in grads])
        assert_identical(flat(new)[path], alone, path)


def test_gradients_are_matched_by_key_and_not_by_order():
    new, _ = train(SGD(1.0), {"a": 0.0, "b": 0.0}, [{"b": 2.0, "a": 1.0}])
    assert new == {"a": -1, "b": -2}


@every_rule
def test_a_step_changes_no_argument_and_shares_no_memory(rule):
    rule = rule.replace(weight_decay=0.1, clip=Clip(global_norm=0.1))
    params, state = train(rule, model(0), [model(1)])
    arguments = (params, model(2), state)
    before = pickle.dumps(arguments)
    new, new_state = rule.step(*arguments)
    assert pickle.dumps(arguments) == before
    old = flat([params, arguments[1], state.slots]).values()
    for path, result in flat([new, new_state.slots]).items():
        assert not any(np.shares_memory(result, array) for array in old), path


@every_rule
def test_a_missing_gradient_leaves_its_tensor_and_slots_alone(rule):
    rule = rule.replace(weight_decay=0.1)
    params, state = train(rule, model(0), [model(1)])
    new, new_state = rule.step(params, {**model(2), "layers": None}, state)
    assert new_state.count == 2
    assert new["scale"][0] != params["scale"][0]
    for path, old in flat({"p": params, **state.slots}).items():
        if "layers" in path:
            assert_identical(flat({"p": new, **new_state.slots})[path], old, path)


@pytest.mark.parametrize("rule", [x for x in EVERY_RULE if x._name in SHAPELESS], ids=repr)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_complex_tensor_is_its_pairs_of_reals(rule, dtype):
    p, *grads = np.random.default_rng(0).normal(size=(3, 6)).astype(dtype)
    pairs = np.result_type(dtype, 1j)
    new, state = train(rule, p.view(pairs), [g.view(pairs) for g in grads])
    real_new, real_state = train(rule, p, grads)
    assert_identical(new, real_new.view(pairs))
    for name, slot in real_state.slots.items():
        assert_identical(state.slots[name], slot.view(pairs) if slot.ndim else slot)


def test_a_gradient_is_brought_to_the_parameters_precision():
    p, g = np.float32([1, 2]), np.array([0.1, -1e-40])
    assert_identical(train(Adam(), p, [g])[0], train(Adam(), p, [np.float32([0.1, 0])])[0])


@every_rule
def test_an_lr_of_0_moves_nothing_and_no_parameters_are_fine(rule):
    new, _ = train(rule.replace(weight_decay=0.1), model(0), [model(1)], lrs=[0])
    for path, start in flat(model(0)).items():
        assert_identical(flat(new)[path], start)
    assert train(rule.replace(clip=Clip(global_norm=1)), {}, [{}])[0] == {}


@every_rule
@pytest.mark.parametrize(
    ("no_decay", "excluded"),
    [
        (["bias$"], {"layers/0/bias"}),
        (NoDecay(max_rank=0), {"scale/0"}),
        (NoDecay("0/k", max_rank=0), {"layers/0/kernel", "scale/0"}),
        (NoDecay(max_rank=1), {"layers/0/bias", "scale/0"}),
    ],
)
def test_no_decay(rule, no_decay, excluded):
    decayed, plain = rule.replace(lr=0.1, weight_decay=0.5), rule.replace(lr=0.1, weight_decay=0)
    if isinstance(rule, Lamb):
        plain = plain.replace(trust_ratio="never")
    new, _ = train(decayed.replace(no_decay=no_decay), model(0), [model(1)])
    for path, result in flat(new).items():
        expected, _ = train(plain if path in excluded else decayed, model(0), [model(1)])
        assert_identical(result, flat(expected)[path], path)


@pytest.mark.parametrize(
    ("trust_ratio", "moves"),
    [
        ("always", [2, 2, 2]),
        ("unless_no_decay", [2, 0.5, 2]),
        ("if_decayed", [2, 0.5, 0.5]),
        ("never", [2.5, 0.5, 0.5]),
    ],
)
def test_which_tensors_get_lambs_ratio(trust_ratio, moves):
    """With decay, excluded from it, and without any. With the ratio, 4 moves by half of itself."""
    rule = Lamb(0.5, (0, 0), eps=0, weight_decay=1, trust_ratio=trust_ratio, no_decay="b")
    first, _ = train(rule, {"a": 4.0, "b": 4.0}, [{"a": 1.0, "b": 1.0}])
    second, _ = train(rule.replace(weight_decay=0, no_decay=None), 4.0, [1.0])
    assert [4 - first["a"], 4 - first["b"], 4 - second] == moves


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Lion(no_decay=["bias", "norm"]).init(model(0)), ValueError, "'norm' matches none"),
        (lambda: Lion(no_decay="bias").init(np.ones(2)), ValueError, "parameters have none"),
        (lambda: Lion(no_decay="("), ValueError, r"names\[0\] must be a regular expression"),
        (lambda: Lion(no_decay=[1]), TypeError, r"names\[0\] must be a string"),
        (lambda: NoDecay(max_rank=-1), ValueError, "max_rank must be a whole number"),
        (NoDecay, ValueError, "needs names or max_rank"),
    ],
)
def test_a_bad_exclusion_is_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("leaf", [np.ones(2, np.int32), np.ones(2, bool), "text", 1])
def test_a_parameter_that_is_no_float_is_refused_by_path(leaf):
    with pytest.raises(TypeError, match="parameter 'a/0' has dtype"):
        Lion().init({"a": [leaf]})


W = np.ones(2, np.float32)
PARAMS = {"a": [W]}
STATE = Adam().init(PARAMS)


def with_slot(slot):
    return dataclasses.replace(STATE, slots={**STATE.slots, "exp_avg": slot})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"grads": {"b": [W]}}, ValueError, "gradients .* 'a/0' is missing, 'b/0' is extra"),
        ({"grads": {"a": [W, W]}}, ValueError, "'a/1' is extra"),
        ({"grads": {"a": W}}, ValueError, "'a/0' is missing, 'a' is extra"),
        ({"grads": {"a": [W[:1]]}}, ValueError, r"gradient of 'a/0' has shape \(1,\), but"),
        ({"grads": {"a": [W.astype(int)]}}, TypeError, "gradient of 'a/0' has dtype int64"),
        ({"grads": {"a": [W * 1j]}}, TypeError, "gradient of 'a/0' has dtype complex64"),
        ({"state": {}}, TypeError, "state must come from"),
        ({"state": Yogi().init(PARAMS)}, ValueError, "belongs to Yogi, not to Adam"),
        ({"state": dataclasses.replace(STATE, rule_id=99)}, ValueError, "unknown rule"),
        ({"state": dataclasses.replace(STATE, count=-1)}, ValueError, "state.count must"),
        ({"state": Adam(amsgrad=True).init(PARAMS)}, ValueError, "has the slots .*max_exp_avg_sq"),
        ({"state": with_slot({"a": [W[:1]]})}, ValueError, "slot 'exp_avg' of 'a/0' has shape"),
        ({"state": with_slot({"a": [np.ones(2)]})}, TypeError, "float64, but must have float32"),
        ({"state": with_slot({"a": [None]})}, ValueError, "no slot 'exp_avg' for 'a/0'"),
        ({"state": with_slot({"b": [W]})}, ValueError, "structure of slot 'exp_avg'"),
        ({"lr": np.nan}, ValueError, "lr must be finite"),
    ],
)
def test_a_step_names_what_does_not_fit(change, error, message):
    with pytest.raises(error, match=message):
        Adam().step(**{"params": PARAMS, "grads": PARAMS, "state": STATE, **change})
