"""What the second release saved opens, and goes on to the values that it reached."""

import pickle
import tarfile

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import lion_jax
from lion_core import Rule
from tests.support.identical import assert_identical
from tests.support.second_release import AFTER, FOLDER, RUNS, flat, tensors, values

from .released import CALLS, HERE, go_on

pytestmark = pytest.mark.filterwarnings("error:optax's own code")


@pytest.fixture(scope="module")
def orbax(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    with tarfile.open(HERE / "orbax.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def loaded(name, loader, optimizer, orbax):
    params = jax.tree.map(jnp.asarray, tensors(-1, CALLS[name][1]))
    state = optimizer.init(params)
    if loader == "pickle":
        return pickle.loads((HERE / f"{name}.pkl").read_bytes())
    if loader == "flax":
        return serialization.from_bytes((params, state), (HERE / f"{name}.msgpack").read_bytes())
    state = state[:-1] if name == "optax-adamw-int8" else state  # The step in the changelog.
    return ocp.StandardCheckpointer().restore(orbax / name, (params, state))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", CALLS)
def test_a_run_goes_on_to_its_old_values(name, orbax):
    if name in RUNS:
        rule = Rule.from_json((FOLDER / "core" / f"{name}.json").read_text())
        optimizer = lion_jax.from_rule(rule)
    else:
        optimizer = CALLS[name][0](rounding="nearest")
    for loader in ("orbax", "flax", "pickle"):
        params, _ = go_on(optimizer, *loaded(name, loader, optimizer, orbax), AFTER)
        assert_identical(flat(params), values("jax")[name], loader)


@pytest.mark.parametrize("name", CALLS)
def test_the_unchanged_call_takes_the_state_and_makes_it_its_own(name, orbax):
    optimizer = CALLS[name][0]()
    update = jax.jit(optimizer.update)
    for loader in ("orbax", "flax", "pickle"):
        params, state = loaded(name, loader, optimizer, orbax)
        _, state = update.eval_shape(params, state, params)
        fresh = jax.eval_shape(optimizer.init, params)
        assert jax.tree.structure(state) == jax.tree.structure(fresh), loader
        assert [x.dtype for x in jax.tree.leaves(state)] == [
            x.dtype for x in jax.tree.leaves(fresh)
        ]
