"""States that come through a loader which casts or keeps only arrays, or through a script."""

import io
import pickle
from functools import cache, partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax as stock
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import lion_jax
from lion_core import NAdam
from lion_core._compile.codes import converted
from lion_jax import optax

from .helpers import assert_same_run, assert_same_tree, problem, reference, step, train

pytestmark = pytest.mark.filterwarnings("error:optax's own code")

PARAMS, STREAM = problem(shapes={"w": (20, 32)}, steps=3)
PARAMS = jax.tree.map(jnp.asarray, PARAMS)
OPTIMIZERS = {
    "own": lion_jax.adamw(0.1),
    "own int8": lion_jax.adamw(0.1, slot_dtype="int8"),
    "drop-in": optax.adamw(0.1),
    "drop-in int8": optax.adamw(0.1, slot_dtype="int8"),
    "stock": stock.adamw(0.1),
    "adam": lion_jax.adam(0.1),
    "yogi": lion_jax.yogi(0.1),
}
CODED = pytest.mark.parametrize("name", ["own int8", "drop-in int8"])
REFUSED = (TypeError, ValueError, RuntimeError)  # equinox raises the last.


@cache
def stepper(name):
    return jax.jit(partial(step, OPTIMIZERS[name]))


@cache
def stepped(name):
    return train(OPTIMIZERS[name], PARAMS, STREAM[:2], lambda _: stepper(name))[1]


def go_on(name, state):
    return stepper(name)(PARAMS, state, STREAM[2])


def by_orbax(state, like, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", like)


def by_equinox(state, like, folder):
    eqx.tree_serialise_leaves(file := io.BytesIO(), state)
    return eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), like)


def by_casting(state, like, folder):
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(like), strict=True)
    return jax.tree.structure(like).unflatten([x.astype(y.dtype) for x, y in pairs])


def by_flax(state, like, folder):
    return serialization.from_bytes(like, serialization.to_bytes(state))


LOADERS = pytest.mark.parametrize("load", [by_orbax, by_equinox, by_casting, by_flax])


@CODED
@LOADERS
def test_int8_slots_resume(name, load, tmp_path):
    state = load(stepped(name), OPTIMIZERS[name].init(PARAMS), tmp_path)
    assert_same_tree(go_on(name, pickle.loads(pickle.dumps(state))), go_on(name, stepped(name)))


@LOADERS
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("own int8", "own"),
        ("own", "own int8"),
        ("drop-in int8", "drop-in"),
        ("drop-in int8", "stock"),
        ("drop-in", "drop-in int8"),
        ("yogi", "own"),
    ],
)
def test_other_state_is_refused_by_the_loader_or_the_compiled_step(source, target, load, tmp_path):
    saved, like = stepped(source), stepped(target)
    with pytest.raises(REFUSED):
        go_on(target, load(saved, like, tmp_path))


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("own int8", "own", "holds int8 codes as floats"),
        ("own", "own int8", "cast to int8"),
        ("yogi", "own", "belongs to Yogi, not to AdamW"),
    ],
)
def test_the_refusal_names_the_cause(source, target, cause):
    state = by_casting(stepped(source), OPTIMIZERS[target].init(PARAMS), None)
    with pytest.raises(ValueError, match=cause):
        go_on(target, state)


@pytest.mark.parametrize("load", [by_equinox, lambda state, *_: state], ids=["arrays", "whole"])
def test_adamw_goes_on_from_adams_state(load):
    state = load(stepped("adam"), OPTIMIZERS["own"].init(PARAMS), None)
    assert_same_tree(go_on("own", state), go_on("own", stepped("own")))


def test_optax_refuses_int8_slots_and_a_drop_in_without_the_setting_follows_them():
    state = stepped("drop-in int8")
    with pytest.raises(ValueError, match="number of updates and states"):
        go_on("stock", state)
    assert_same_tree(go_on("drop-in", state), go_on("drop-in int8", state))


def edited(state, edit):
    return jax.tree.map(lambda x: edit(x) if x.shape == PARAMS["w"].shape else x, state)


@CODED
@pytest.mark.parametrize(
    "edit",
    [lambda x: x * 0.5, lambda x: x // 2, lambda x: x.astype("bfloat16"), lambda x: x[::-1]],
    ids=["halved", "floored", "cast", "reversed"],
)
def test_computing_with_codes_is_refused(name, edit):
    with pytest.raises((TypeError, ValueError), match="int8"):
        go_on(name, edited(stepped(name), edit))


@CODED
@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_a_mask_zeroes_what_it_would_in_float32(name, wrap):
    def values(state):
        return [converted(np.asarray(x), "float32") for x in jax.tree.leaves(state) if x.ndim]

    mask = np.asarray(STREAM[0]["w"] > 0)
    masked = wrap(partial(edited, edit=lambda x: x * mask))(stepped(name))
    assert_same_tree(values(masked), [x * mask for x in values(stepped(name))])
    assert np.isfinite(go_on(name, masked)[0]["w"]).all()


def test_a_drop_ins_codes_cannot_be_taken_out_and_put_back():
    moments, *rest = stepped("drop-in int8")
    moments = moments._replace(nu={"w": moments.nu["w"].at[:, 0].set(0)})
    with pytest.raises(ValueError, match="taken apart"):
        go_on("drop-in int8", (moments, *rest))


def test_zeroing_restarts_a_scalar_slot_at_its_own_start():
    optimizer, (params, stream) = lion_jax.from_rule(NAdam()), problem(shapes={"w": (3, 5)})
    zeroed = jax.tree.map(jnp.zeros_like, optimizer.init(params))
    actual = train(optimizer, params, stream, state=zeroed)
    assert_same_run(actual, reference(NAdam(), params, stream))
