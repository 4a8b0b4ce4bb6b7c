"""Totals over the model and shared slots, in every way that JAX and optax run a step."""

import pickle
from functools import partial

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import lion_jax
from lion_core import Part, Partition
from lion_core import extend as ex
from lion_core._backends import cpu
from lion_engines import kernels
from tests.support.over_model import CASES, CLIP, PACED, PARTS, Paced, problem

from .helpers import assert_same_run, assert_same_tree, in_own_jit, reference, step, train
from .test_transforms import scanned

TX = lion_jax.from_rule(PACED)
PARAMS, STREAM = problem(steps=4)


def by_step(tx, params, stream):
    state, step = tx.init(params), jax.jit(partial(lion_jax.step, tx), donate_argnums=(1, 2))
    params = jax.tree.map(jnp.array, params)
    for grads in stream:
        params, state = step(grads, state, params)
    return params, state


MODES = {
    "eager": train,
    "jit": partial(train, wrap=jax.jit),
    "updates": lambda tx, *rest: train(in_own_jit(tx), *rest),
    "step": by_step,
    "scan": scanned,
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_values(case, mode):
    rule, (params, stream) = case[0], problem(*case[1:])
    with jax.enable_x64(any(x.dtype == np.float64 for x in params.values())):
        actual = mode(lion_jax.from_rule(rule), params, stream)
        assert_same_run(actual, reference(rule, params, stream))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_one_total(mode):
    assert_same_run(mode(TX, PARAMS, STREAM), reference(PACED, PARAMS, STREAM))


@pytest.mark.parametrize(
    "rule", [PACED, pytest.param(PARTS, marks=pytest.mark.slow)], ids=["one call", "several"]
)
def test_a_guess_of_the_scale_changes_no_value(rule, monkeypatch):
    """The same run twice, so that the second begins with a guess from another step."""
    monkeypatch.setattr(kernels, "_LEAST_TO_SPECULATE", 0)
    params, stream = problem(shapes={"weight": (3, 11), "bias": (2,)}, steps=5)
    stream[3] = jax.tree.map(lambda x: x * 2**20, stream[3])
    run = jax.jit(partial(scanned, lion_jax.from_rule(rule)))
    for _ in range(2):
        assert_same_run(run(params, stream), reference(rule, params, stream))
    assert cpu.swap_handler("int32").name in run.lower(params, stream).as_text()


class Clock(ex.Rule, name="tests.jax.Clock"):
    slots = {"elapsed": ex.Slot(shared=True)}

    def update(self, p, g, s):
        s.elapsed = s.elapsed + self.lr
        return -s.elapsed * g


@pytest.mark.sampled(1)
@pytest.mark.parametrize("resting", [["weight"], ["bias"], list(PARAMS)], ids=str)
def test_a_part_without_gradients_advances_unless_it_needs_a_total(resting):
    rule = Partition([Part(PACED, "weight"), Clock(0.5)])
    stream = [STREAM[0] | dict.fromkeys(resting)]
    actual = train(lion_jax.from_rule(rule), PARAMS, stream, jax.jit)
    assert_same_run(actual, reference(rule, PARAMS, stream))
    assert (actual[1].slots["part0_elapsed"] == 0) == ("weight" in resting)
    assert actual[1].slots["part1_elapsed"] == 0.5


@pytest.mark.slow
def test_xlas_own_loops_need_no_memory_for_prodigy():
    """An exported step has no kernel, like one on a GPU."""
    params, tx = jax.ShapeDtypeStruct((512, 512), "float32"), lion_jax.prodigy(clip=CLIP)
    arguments = params, jax.eval_shape(tx.init, params), params
    exported = jax.export.export(jax.jit(partial(step, tx)))(*arguments)
    compiled = jax.jit(exported.call, donate_argnums=(0, 1)).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.01 * 4 * params.size


@pytest.mark.slow
def test_a_step_of_which_only_a_shared_slot_is_used():
    path = jax.jit(lambda *all: step(TX, *all)[1].slots["path"])(PARAMS, TX.init(PARAMS), STREAM[0])
    assert path == reference(PACED, PARAMS, STREAM[:1])[1].slots["path"]


def test_a_zeroed_state_starts_anew_and_a_loaded_one_goes_on():
    params, state = train(TX, PARAMS, STREAM[:2])
    zeroed = jax.tree.map(jnp.zeros_like, state)
    assert_same_run(train(TX, PARAMS, STREAM, state=zeroed), reference(PACED, PARAMS, STREAM))
    by_flax = serialization.from_bytes(TX.init(PARAMS), serialization.to_bytes(state))
    for loaded in (by_flax, pickle.loads(pickle.dumps(state))):
        actual = train(TX, params, STREAM[2:], state=loaded)
        assert_same_run(actual, reference(PACED, PARAMS, STREAM))


@pytest.mark.parametrize("wrong", [None, jnp.ones(2), [1.0], PARAMS], ids=type)
def test_a_shared_slot_must_be_one_scalar(wrong):
    state = TX.init(PARAMS)
    with pytest.raises(ValueError, match="'path' is shared, and must be one scalar"):
        TX.update(STREAM[0], state._replace(slots=state.slots | {"path": wrong}), PARAMS)


def test_what_shards_a_state_like_its_parameters_leaves_shared_slots_out():
    layout = optax.tree_map_params(
        TX, lambda _, x: x, TX.init(PARAMS), PARAMS, transform_non_params=lambda _: "whole"
    )
    assert layout.slots.pop("m").keys() == PARAMS.keys()
    assert layout.slots == {"path": "whole", "elapsed": "whole"}


@pytest.mark.slow
def test_injected_hyperparameters():
    factory = optax.inject_hyperparams(lambda lr: lion_jax.from_rule(PACED, learning_rate=lr))
    params, state = train(factory(lambda count: 0.5 + count), PARAMS, STREAM, jax.jit)
    expected = reference(PACED, PARAMS, STREAM, [0.5, 1.5, 2.5, 3.5])
    assert_same_run((params, state.inner_state), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_after_the_clip_of_optax_and_before_another_member(dtype):
    """The gradient's norm is 8, however it is summed."""
    params, (grads,) = problem((dtype,), {"weight": (8, 7), "bias": (8,)}, steps=1)
    chain = optax.chain(optax.clip_by_global_norm(2.0), TX, optax.identity())
    actual, state = train(chain, params, [jax.tree.map(np.sign, grads)], jax.jit)
    clipped = jax.tree.map(lambda x: (np.sign(x) / 4).astype(dtype), grads)
    expected, wanted = reference(PACED, params, [clipped])
    assert_same_tree((actual, state[1].slots["path"]), (expected, wanted.slots["path"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        partial(optax.MultiSteps, every_k_schedule=2),
        partial(optax.apply_if_finite, max_consecutive_errors=9),
    ],
)
def test_steps_that_a_wrapper_skips_leave_the_shared_slots_alone(wrap):
    is_accumulated = wrap.func is optax.MultiSteps
    skipped = STREAM if is_accumulated else [jax.tree.map(lambda x: x * np.nan, STREAM[0])] * 4
    stream = [grads for pair in zip(skipped, STREAM, strict=True) for grads in pair]
    params, state = train(wrap(TX), PARAMS, stream, jax.jit)
    inner = state.inner_opt_state if is_accumulated else state.inner_state
    assert_same_run((params, inner), reference(PACED, PARAMS, STREAM))


@pytest.mark.slow
def test_each_transformation_of_a_partition_sums_over_its_own_tensors():
    labels = {"weight": "first", "bias": "second", "scale": "second"}
    actual, _ = train(optax.partition({"first": TX, "second": TX}, labels), PARAMS, STREAM, jax.jit)
    for names in (["weight"], ["bias", "scale"]):
        params, *stream = ({name: x[name] for name in names} for x in (PARAMS, *STREAM))
        assert_same_tree({x: actual[x] for x in names}, reference(PACED, params, stream)[0])


@pytest.mark.slow
def test_a_mask_of_the_decay_does_not_split_a_total():
    rule, mask = Paced(0.25, weight_decay=0.1), {name: name != "bias" for name in PARAMS}
    actual = train(lion_jax.from_rule(rule, mask=mask), PARAMS, STREAM, jax.jit)
    assert_same_run(actual, reference(rule.replace(no_decay="bias"), PARAMS, STREAM))


@pytest.mark.slow
def test_vmap_gives_each_model_its_own_totals():
    def run(lr):
        return scanned(lion_jax.from_rule(PACED, learning_rate=lr), PARAMS, STREAM)

    both = jax.jit(jax.vmap(run))(lrs := np.float32([0.25, 2]))
    for at, lr in enumerate(lrs):
        actual = jax.tree.map(lambda x, at=at: np.asarray(x)[at], both)
        assert_same_run(actual, reference(PACED.replace(lr=lr), PARAMS, STREAM))


@pytest.mark.slow
def test_a_second_derivative_and_one_beside_integer_slots():
    def plain(g):
        return -0.25 * g / (0.5 + 0.25 * jnp.abs(g).sum())

    def ours(g, dtype="float32", **options):
        params, tx = jnp.ones(g.shape, dtype), lion_jax.from_rule(PACED.replace(**options))
        return tx.update(g, tx.init(params), params)[0]

    g = jnp.linspace(-1, 2, 300)
    found, wanted = (jax.jit(jax.hessian(lambda g, f=f: f(g)[0]))(g[::99]) for f in (ours, plain))
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-8)
    coded = partial(ours, dtype="bfloat16", slot_dtype="int8")
    found, wanted = (jax.grad(lambda g, f=f: f(g).sum())(g) for f in (coded, plain))
    np.testing.assert_allclose(found, wanted, rtol=1e-4)


class Reducing(ex.Rule, name="tests.jax.Reducing"):
    """Each reduction of a tensor, along an axis and over the model."""

    slots = {"past": ex.Slot(0.5, shared=True)}

    def update(self, p, g, s):
        top = ex.max(g * p, over="model")
        s.past = s.past * self.lr + ex.sum(g * p, over="model") / ex.norm(g - top, over="model")
        own = ex.sum(g * p) + ex.max(-g * g) + ex.sum(g * g, 0) + ex.max(g, -1)
        return self.lr * g * (s.past + own / 8 + top)


@pytest.mark.slow
def test_derivatives_are_the_finite_differences_of_the_reference():
    params, stream = problem(("float64",), {"weight": (2, 3), "bias": (3,)}, steps=2)

    def outcome(run):
        return run[0]["weight"].sum() + run[0]["bias"][0] + run[1].slots["past"]

    def ours(lr, params, stream):
        return outcome(scanned(lion_jax.from_rule(Reducing(), learning_rate=lr), params, stream))

    with jax.enable_x64(True):
        point, unflatten = jax.flatten_util.ravel_pytree((0.125, params, stream))
        found = np.asarray(jax.jit(jax.grad(lambda x: ours(*unflatten(x))))(point))

        def at(x):
            lr, *rest = jax.device_get(unflatten(x))
            return outcome(reference(Reducing(float(lr)), *rest))

        wanted = [(at(point + h) - at(point - h)) / 2e-6 for h in 1e-6 * np.eye(point.size)]
    np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-7)
