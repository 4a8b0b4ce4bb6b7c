"""However a script lays out its orbax checkpoint, `convert` is right, asks or refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.dynamic_scale import DynamicScale

import lion_jax
from lion_conformance import convert
from lion_core import SGD, Adam, Clip, Muon, NAdam, Part, Partition, Schedule
from tests.convert.support import assert_same_run
from tests.convert.test_orbax import ADAMW, saved, trained

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")
ADAM, MOMENTUM = Adam(0.1, like="optax"), SGD(0.1, 0.9, like="optax")
COSINE = optax.cosine_decay_schedule(0.1, 10)
W = jnp.arange(6.0).reshape(2, 3)


def stepped(tx, params, steps=3):
    state = tx.init(params)
    for _ in range(steps):
        updates, state = tx.update(params, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


@pytest.fixture
def converted(tmp_path):
    def run(tree, rule, **options):
        folder = saved(tmp_path / f"run-{len([*tmp_path.iterdir()])}", tree)
        return convert(folder, rule=rule, **options)

    return run


@pytest.mark.sampled(2)
@pytest.mark.parametrize("momentum", [0.9, None])
@pytest.mark.parametrize("form", [nnx.State, nnx.to_pure_dict])
def test_nnx_with_dropout_and_statistics(converted, momentum, form):
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)]
    model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.sgd(COSINE, momentum), wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(model, nnx.grad(lambda m: (m(W) * m(W)).sum())(model))
    rule = SGD(0.1, momentum or 0.0, schedule=Schedule("cosine", 10), like="optax")
    found = converted({"model": form(nnx.state(model)), "opt": form(nnx.state(optimizer))}, rule)
    params, statistics = nnx.state(model, nnx.Param, ...)
    assert (found.count, len(found.untrained), found.untrained["layers/2/rngs/count"]) == (3, 4, 6)
    assert_same_run(
        found, lion_jax.snapshot(optimizer.opt_state, params, rule, batch_stats=statistics)
    )


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "params",
    [
        {"attention": {"query": W, "value": -W}},
        {"head": {"value": W}, "body": {"kernel": -W}},
        {"value": W},
        {"critic": {"value": W}},
        {"value": {"value": W, "count": -W}, "step": W[0], "slots": {"mu": W}, "trace": W},
    ],
)
def test_a_parameter_keeps_its_name(converted, params):
    params, state = stepped(optax.adam(0.1), params)
    found = converted({"params": params, "state": state}, ADAM)
    assert_same_run(found, lion_jax.snapshot(state, params, ADAM))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("tx", "rule", "lead"),
    [
        (optax.adam(0.1), ADAM, (2,)),
        (optax.sgd(0.1, 0.9), MOMENTUM, (2,)),
        (optax.adam(0.1), ADAM, (1,)),
        (optax.sgd(0.1), SGD(0.1, like="optax"), (3,)),
        (lion_jax.from_rule(Adam()), Adam(), (2, 3)),
    ],
)
def test_replicas_count_once(converted, tx, rule, lead):
    state = trained(tx)
    live = lion_jax.snapshot(state.opt_state, state.params, rule)
    copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (*lead, *np.shape(x))), state)
    assert_same_run(converted(copies, rule), live, count=2)
    if lead != (1,):
        apart = jax.tree.map(lambda x: x.at[0].add(1), copies.params)
        with pytest.raises(ValueError, match="runs that differ"):
            converted(copies.replace(params=apart), rule)


@slow
def test_replicas_without_any_count(converted):
    params, state = stepped(optax.sgd(0.1, 0.9), {"w": W, "b": W[:, 0] + 1})
    tree, live = {"params": params, "state": state}, lion_jax.snapshot(state, params, MOMENTUM)
    copies = jax.tree.map(lambda x: jnp.stack([x, x]), tree)
    for each in (tree, copies, copies | {"step": 3}):
        np.testing.assert_array_equal(converted(each, MOMENTUM).weights["w"], live.weights["w"])
    with pytest.raises(ValueError, match="no count of updates"):
        converted(tree, MOMENTUM, schedule=Schedule("cosine", 10))


ADAM_TX = optax.adam(0.1)
MORE = {
    "trace": optax.chain(ADAM_TX, optax.trace(0.9)),
    "named/trace": optax.named_chain(("adam", ADAM_TX), ("named", optax.trace(0.9))),
    "ema": optax.chain(ADAM_TX, optax.ema(0.9)),
    "grad_acc": optax.chain(ADAM_TX, optax.apply_every(1)),
    "rng_key": optax.chain(optax.add_noise(0.1, 0.5, 0), ADAM_TX),
    "plateau_count": optax.chain(ADAM_TX, optax.contrib.reduce_on_plateau()),
    "weight_sum": optax.contrib.schedule_free(ADAM_TX, 0.1),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("field", MORE)
@pytest.mark.parametrize("key", ["opt_state", "state"])
def test_state_that_the_rule_lacks_is_refused(converted, field, key):
    with pytest.raises(ValueError, match=f"no slot, or no parameter, for .*{field}"):
        converted({"params": {"w": W}, key: MORE[field].init({"w": W})}, ADAM)


@slow
def test_plain_sgd_is_no_rule_for_a_state_with_slots(converted):
    for tx in (ADAM_TX, optax.sgd(0.1, 0.9)):
        with pytest.raises(ValueError, match="no slot"):
            converted({"params": {"w": W}, "s": tx.init({"w": W})}, SGD(like="optax"))


@slow
def test_wrappers_that_keep_nothing_needed(converted):
    tx = optax.apply_if_finite(optax.chain(optax.zero_nans(), ADAM_TX), 3)
    params, state = stepped(tx, {"w": W, "b": W[0]})
    found = converted((params, state, {"epoch": 7, "count": 99}), ADAM)
    assert_same_run(found, lion_jax.snapshot(state.inner_state[1], params, ADAM))


def test_the_rest_of_a_run_is_kept_or_named(converted):
    params, state = stepped(ADAM_TX, {"w": W})
    _, average = optax.ema(0.9).update(params, optax.ema(0.9).init(params))
    tree = {"params": params, "opt_state": state, "model_state": {"batch_stats": {"mean": W[0]}}}
    tree |= {"scaler": DynamicScale(fin_steps=5, scale=512.0), "average": average}
    found = converted(tree, ADAM)
    assert (found.loss_scale, found._header.loss_scale.finite_steps) == (512, 5)
    assert (found.count, found._header.averages[1:]) == (3, (1, None, True))
    np.testing.assert_array_equal(found.averages["w"], average.ema["w"])
    np.testing.assert_array_equal(found.untrained["mean"], W[0])
    with pytest.warns(UserWarning, match="leaves out 'constants/table', 'target_params/w'"):
        converted(tree | {"target_params": {"w": W}, "constants": {"table": W}}, ADAM)


@slow
def test_averaged_weights_are_not_taken_for_the_trained_ones(converted):
    params, state = stepped(ADAM_TX, {"w": W})
    tree = {"ema": {"params": {"w": W}}, "opt_state": state}
    found = converted(tree | {"online": params}, ADAM)
    assert_same_run(found, lion_jax.snapshot(state, params, ADAM))
    np.testing.assert_array_equal(found.averages["w"], W)
    for unclear in (tree, tree | {"a": params, "b": params}):
        with pytest.raises(ValueError, match="give --weights"):
            converted(unclear, ADAM)


@slow
@pytest.mark.parametrize("second", [{"w": -W}, {"v": W, "u": W}], ids=["alike", "unlike"])
def test_one_of_two_optimizers_is_asked_for(converted, second):
    (params, state), other = stepped(ADAM_TX, {"w": W}), stepped(ADAM_TX, second, 5)
    live = lion_jax.snapshot(state, params, ADAM)
    runs = {"actor": (params, state), "critic": other}
    nested = {name: {"params": p, "opt_state": s} for name, (p, s) in runs.items()}
    with pytest.raises(ValueError, match=r"give --weights .*'actor/params'"):
        converted(nested, ADAM)
    assert_same_run(converted(nested, ADAM, weights="actor/params"), live)
    flat = {f"{name}_{key}": x for name, run in nested.items() for key, x in run.items()}
    if "w" in second:
        with pytest.raises(ValueError, match=r"give --optimizer .*'actor_opt_state'"):
            converted(flat, ADAM, weights="actor_params")
    found = converted(flat, ADAM, weights="actor_params", optimizer="actor_opt_state")
    assert_same_run(found, live)


@slow
def test_a_partition_needs_a_rule_that_divides_alike(converted):
    parts = {"fast": ADAM_TX, "slow": optax.adam(0.001), "frozen": optax.set_to_zero()}
    labels = {"a": "fast", "b": "slow", "c": "slow", "d": "frozen"}
    params, state = stepped(optax.partition(parts, labels), dict.fromkeys(labels, W))
    tree, rest = {"params": params, "opt_state": state}, ADAM.replace(lr=0.001)
    for rule in (ADAM, Partition([Part(ADAM, "a|b"), rest])):
        with pytest.raises(ValueError, match=r"'fast', 'slow'.*give --rule"):
            converted(tree, rule)
    found = converted(tree, Partition([Part(ADAM, "a"), rest]))
    assert {name: x.rule.lr for name, x in found._tensors.items()} == {
        "a": 0.1,
        "b": 1e-3,
        "c": 1e-3,
    }
    assert [*found.untrained] == ["d"]


@slow
@pytest.mark.parametrize("first", [ADAM_TX, optax.set_to_zero()], ids=["adam", "frozen"])
def test_a_part_without_slots_is_not_taken_to_be_frozen(converted, first):
    tx = optax.partition({"a": first, "b": optax.sgd(0.1)}, {"a": "a", "b": "b"})
    params, state = stepped(tx, {"a": W, "b": W})
    sgd, tree = SGD(0.1, like="optax"), {"params": params, "opt_state": state}
    with pytest.raises(ValueError, match="give --rule"):
        converted(tree, ADAM if first is ADAM_TX else sgd)
    rule = Partition([Part(ADAM if first is ADAM_TX else sgd.replace(lr=0.0), "a"), sgd])
    assert converted(tree, rule)._tensors["b"].rule.lr == 0.1


@slow
def test_plain_sgd_has_the_count_of_its_nnx_optimizer(converted):
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    optimizer.update(model, nnx.state(model))
    tree = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
    assert converted(tree, SGD(0.1, like="optax")).count == 1


@slow
def test_settings_in_the_state_are_checked(converted):
    state = trained(optax.inject_hyperparams(optax.adam)(COSINE), steps=5)
    assert converted(state, ADAM, schedule=Schedule("cosine", 10)).count == 5
    with pytest.raises(ValueError, match=r"learning_rate=0\.0654"):
        converted(state, ADAM, schedule=Schedule("cosine", 20))
    with pytest.warns(UserWarning, match="optax schedules b1"):
        converted(trained(optax.inject_hyperparams(optax.adam)(0.1, COSINE)), ADAM)
    muon = Partition([Part(Muon(0.1, like="optax"), min_rank=2), NAdam(0.1, like="optax")])
    with pytest.raises(ValueError, match=r"ns_coeffs=2, -1\.5, 0\.5"):
        converted(trained(optax.contrib.muon(0.1, (2.0, -1.5, 0.5))), muon)


@slow
def test_a_clip_or_mask_that_the_state_shows_is_asked_for(converted):
    adamw = optax.adamw(0.01, weight_decay=0.1, mask={"w": True, "b": False})
    params, state = stepped(optax.chain(optax.clip_by_global_norm(1), adamw), {"w": W, "b": W[0]})
    tree = {"params": params, "opt_state": state}
    with pytest.warns(UserWarning, match="give --no-decay"):
        converted(tree, ADAMW, clip=Clip(global_norm=1.0))
    with pytest.warns(UserWarning, match="give --clip"):
        converted(tree, ADAMW, no_decay=["b"])
    assert converted(tree, ADAMW, no_decay=["b"], clip=None).count == 3
