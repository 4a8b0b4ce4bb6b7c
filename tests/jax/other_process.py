"""Checks that need a new process, which has four simulated devices. `test_processes` runs them."""

import json
import re
import sys
import traceback
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import lion_jax
from lion_core import SGD, Adafactor, Adagrad, Clip, Lamb, Lion, Muon, Partition, Schedule
from lion_jax import optax
from tests.support.over_model import PACED, PooledRows
from tests.support.own_rules import NovoGrad, RowsAndColumns

from .helpers import (
    assert_same_run,
    assert_same_tree,
    draw,
    problem,
    reference,
    step,
    train,
    uneven_run,
)

RESUMED = Lion(0.01, weight_decay=0.1, no_decay="bias", schedule=Schedule("cosine", 5))
SHARDED = Lamb(0.01, weight_decay=0.1, clip=Clip(global_norm=1.0))
MUON = Partition.muon(muon=Muon(0.01, ns_steps=2))
MODEL = {"bias": (6,), "kernel": (4, 6)}


def resumed_problem():
    return problem("bfloat16", {"bias": (4,), "kernel": (8, 3)})


def split(spec, shape=(2, 2), axis_type=AxisType.Auto):
    return NamedSharding(jax.make_mesh(shape, ("x", "y"), (axis_type,) * 2), PartitionSpec(*spec))


def imports_no_other_framework():
    assert not {"torch", "tensorflow", "keras", "llvmlite"} & sys.modules.keys()


def sharded_lamb(axis_type):
    params, stream = problem(shapes={"w": (16, 24)})
    sharding = split(("x", "y"), axis_type=axis_type)
    optimizer = lion_jax.from_rule(SHARDED)
    with jax.set_mesh(sharding.mesh):
        run, shards = jax.device_put((params, stream), sharding)
        run = (run, optimizer.init(run))
        compiled = jax.jit(partial(step, optimizer)).lower(*run, shards[0]).compile()
        for grads in shards:
            assert all(x.sharding == sharding for x in jax.tree.leaves((run[0], run[1].slots)))
            run = compiled(*run, grads)
    assert_same_run(run, reference(SHARDED, params, stream))

    exchanged = re.findall(r"= (.*) (?:all-\w+|all-to-all|collective-\w+)\(", compiled.as_text())
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(exchanged))
    assert shapes
    assert all(np.prod([int(n) for n in s.split(",") if n]) <= jax.device_count() for s in shapes)


def small_slots(rule, axis_type, specs):
    def assert_placed(state):
        for name, spec in specs.items():
            slot = state.slots[name]["w"]
            assert slot.sharding.is_equivalent_to(split(spec, axis_type=axis_type), slot.ndim)

    params, stream = problem(shapes={"w": (4, 6)}, steps=2)
    slots, expected = uneven_run(rule, params, stream)
    optimizer, sharding = lion_jax.from_rule(rule), split(("x", "y"), axis_type=axis_type)
    snap = lion_jax.snapshot(optimizer.init(params)._replace(slots=slots), params, rule)
    with jax.set_mesh(sharding.mesh):
        params, stream = jax.device_put((params, stream), sharding)
        assert_placed(blank := optimizer.init(params))
        assert_placed(state := lion_jax.restore(snap, blank, params, rule)[0])
        actual = train(optimizer, params, stream, jax.jit, state)
    assert_placed(actual[1])
    assert_same_run(actual, expected)


def int8_slots(axis_type):
    """No shard holds whole blocks, and the last block is a long one."""
    rule = Adagrad(0.1, initial_accumulator_value=0.1, slot_dtype="int8")
    params, stream = problem(shapes={"w": (18, 46)}, steps=3)
    optimizer, sharding = lion_jax.from_rule(rule), split(("x", "y"), axis_type=axis_type)
    with jax.set_mesh(sharding.mesh):
        shards = jax.device_put((params, stream), sharding)
        assert optimizer.init(shards[0]).slots["sum"]["w"].sharding == sharding
        actual = train(optimizer, *shards, jax.jit)
    assert actual[1].slots["sum"]["w"].sharding == sharding
    assert_same_run(actual, reference(rule, params, stream))


def along_axes(rule, axis_type, shapes):
    params, stream = problem(shapes=shapes, steps=2)
    optimizer, expected = lion_jax.from_rule(rule), train(lion_jax.from_rule(rule), params, stream)

    def sharded(x):
        return jax.device_put(x, split(("x", "y")[: x.ndim], axis_type=axis_type))

    with jax.set_mesh(split((), axis_type=axis_type).mesh):
        params, stream = jax.tree.map(sharded, (params, stream))
        actual = train(optimizer, params, stream, jax.jit)
    assert actual[0]["kernel"].sharding.is_equivalent_to(params["kernel"].sharding, 2)
    assert_same_run(jax.device_get(actual), jax.device_get(expected))


def each_matrix_has_one_owner(axis_type, spec):
    """Each of four devices multiplies a quarter of the matrices, after the same collectives."""
    optimizer, found = lion_jax.from_rule(Muon(0.01, ns_steps=1)), []
    sharding = split(spec, axis_type=axis_type)
    for count in (4, 12):
        params, (grads,) = problem(shapes={f"w{at}": (8, 20) for at in range(count)}, steps=1)
        expected = reference(Muon(0.01, ns_steps=1, out_axes=1), params, [grads])[0]
        with jax.set_mesh(sharding.mesh):
            params, grads = jax.device_put((params, grads), sharding)
            arguments = params, optimizer.init(params), grads
            compiled = jax.jit(partial(step, optimizer)).lower(*arguments).compile()
            actual = compiled(*arguments)[0]
        assert_same_tree(jax.device_get(actual), expected)
        assert all(x.sharding.is_equivalent_to(sharding, 2) for x in actual.values())
        text = compiled.as_text()
        products = re.findall(r"= f32\[([\d,]+)\]\S* dot\(", text)
        sizes = sorted(np.prod(list(map(int, x.split(",")))) for x in products)
        assert sizes == [count // 4 * n for n in (64, 64, 160)], products
        found.append(re.findall(r" (all-[a-z-]+|collective-permute)\(", text))
    assert found[0] == found[1], found
    assert None in spec or "all-gather" not in found[0], found


def norm_over_two_shards():
    params, grads = jax.device_put((np.float32([3, 4]), np.float32([1, -1])), split("x"))
    actual, state = train(lion_jax.lamb(0.1), params, [grads])
    np.testing.assert_allclose(actual, [2.646447, 4.353553], rtol=1e-6)
    assert actual.sharding == state.slots["exp_avg"].sharding == params.sharding


def uneven_and_empty_shards():
    rule = Lion(0.1, caution=True, clip=Clip(norm=0.5))
    params, stream = problem(shapes={"w": (5,)})  # Shards of 2, 2, 1 and 0.
    optimizer = lion_jax.from_rule(rule)

    def unevenly(function):
        constrain = partial(jax.lax.with_sharding_constraint, shardings=split("x", (4, 1)))
        return jax.jit(lambda p, state, grads: function(constrain(p), state, constrain(grads)))

    assert_same_run(train(optimizer, params, stream, unevenly), reference(rule, params, stream))


def clipping_after_the_all_reduce():
    batch = jax.device_put(np.float32([3, -2]), split("x"))
    optimizer = lion_jax.sgd(1.0, clip=Clip(value=1.0))

    @jax.jit
    def moved(param, batch):
        return train(optimizer, param, [jax.grad(lambda p: (p * batch).sum())(param)])[0]

    assert moved(0.0, batch) == -1


def stochastic_rounding(axis_type):
    rule = SGD(0.01, 0.5, kahan=False, slot_dtype="bfloat16")
    params, stream = problem("bfloat16", {"w": (4, 6)}, steps=2)
    sharding, ours = split(("x", "y"), axis_type=axis_type), optax.sgd(0.01, 0.5)
    fused = jax.jit(lambda p, state, grads: lion_jax.step(ours, grads, state, p))
    with jax.set_mesh(sharding.mesh):
        shards = jax.device_put((params, stream), sharding)
        runs = [
            train(ours, *shards, lambda _: fused),
            train(optax.chain(ours, optax.identity()), *shards, jax.jit),
        ]
    for actual, _ in runs:
        assert_same_tree(actual, reference(rule, params, stream)[0])


def inside_shard_map():
    params, stream = problem(shapes={"w": (4, 6)}, steps=1)
    mesh, shards = split(()).mesh, PartitionSpec("x")

    def first_step(rule):
        def run(params, stream):
            return train(lion_jax.from_rule(rule), params, stream)[0]

        return jax.jit(jax.shard_map(run, mesh=mesh, in_specs=shards, out_specs=shards))

    assert_same_tree(first_step(Lion())(params, stream), reference(Lion(), params, stream)[0])
    clipped, coded = Lion(clip=Clip(global_norm=1.0)), Lion(slot_dtype="int8")
    for rule in (Lamb(), clipped, Adafactor(), coded, PACED):
        with pytest.raises(ValueError, match="only a shard of 'w'"):
            first_step(rule)(params, stream)


def resume_onto_shards(folder):
    import orbax.checkpoint as ocp

    params, stream = resumed_problem()
    optimizer = lion_jax.from_rule(RESUMED)
    blank = jax.device_put(draw(9, "bfloat16", jax.tree.map(np.shape, params)), split("x"))
    state = optimizer.init(blank)
    state = state._replace(
        **jax.device_put({"count": state.count, "rule_id": state.rule_id}, split(()))
    )
    loaded, state = ocp.StandardCheckpointer().restore(folder, (blank, state))
    assert state.slots["carry"]["kernel"].sharding == split("x")
    actual = train(optimizer, loaded, stream[2:], jax.jit, state)
    assert_same_run(actual, reference(RESUMED, params, stream))


def checks(folder):
    return {
        "imports": imports_no_other_framework,
        "automatic sharding": partial(sharded_lamb, AxisType.Auto),
        "explicit sharding": partial(sharded_lamb, AxisType.Explicit),
        "scalar slots": partial(small_slots, NovoGrad(), AxisType.Auto, {"v": ()}),
        "slots with some axes": partial(
            small_slots, RowsAndColumns(), AxisType.Explicit, {"rows": "x", "columns": "y"}
        ),
        "int8 slots, automatic": partial(int8_slots, AxisType.Auto),
        "int8 slots, explicit": partial(int8_slots, AxisType.Explicit),
        "Muon beside AdamW": partial(along_axes, MUON, AxisType.Explicit, MODEL),
        "one owner, automatic": partial(each_matrix_has_one_owner, AxisType.Auto, ("x", "y")),
        "one owner, explicit": partial(each_matrix_has_one_owner, AxisType.Explicit, [("x", "y")]),
        "one owner, half replicated": partial(
            each_matrix_has_one_owner, AxisType.Auto, (None, "x")
        ),
        "Adafactor": partial(along_axes, Adafactor(), AxisType.Auto, MODEL),
        "shared slots, automatic": partial(along_axes, PooledRows(), AxisType.Auto, MODEL),
        "shared slots, explicit": partial(along_axes, PACED, AxisType.Explicit, MODEL),
        "eager shards": norm_over_two_shards,
        "uneven shards": uneven_and_empty_shards,
        "data parallel": clipping_after_the_all_reduce,
        "stochastic rounding": partial(stochastic_rounding, AxisType.Explicit),
        "shard_map": inside_shard_map,
        "resume": partial(resume_onto_shards, folder),
    }


if __name__ == "__main__":
    outcomes = {}
    for name in sys.argv[2:]:
        try:
            checks(Path(sys.argv[1]))[name]()
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
    print(json.dumps(outcomes))
