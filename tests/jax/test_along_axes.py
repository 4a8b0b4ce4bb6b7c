"""Adafactor and Muon: as drop-ins, in snapshots of optax's state, and in `lion_jax.step`."""

from functools import partial
from operator import attrgetter

import jax
import jax.numpy as jnp
import optax as stock
import pytest

import lion_jax
from lion_core import Adafactor, Muon, NAdam, Part, Partition
from lion_jax import optax
from tests.support.command import main

from .helpers import assert_same_tree, draw, problem, step, train
from .test_drop_in import DECAY, assert_close, both, calls, types_of

pytestmark = pytest.mark.filterwarnings("error:optax's own code")

MODEL = {"bias": (5,), "kernel": (3, 5)}
ODD = {"one": (1,), "square": (4, 4), "stack": (4, 2, 3), "thin": (1, 6)}
NUMBERS = stock.contrib.MuonDimensionNumbers
BY_TENSOR = {"one": None, "square": None, "stack": NUMBERS(-1, 0), "thin": NUMBERS(1, 0)}
FACTORED = {"min_dim_size_to_factor": 3}
MUON = "contrib.muon"
ADAMW = NAdam(0.1, like="optax", decay="decoupled")
#: A factory, its arguments, and the same as a rule.
SAME = {
    "adafactor": (
        {**FACTORED, "momentum": 0.5},
        Adafactor(0.1, like="optax", momentum=0.5, **FACTORED),
    ),
    MUON: ({}, Partition([Part(Muon(0.1, like="optax"), min_rank=2), ADAMW])),
}


def swapped(name, arguments, shapes):
    """In float64, since Muon's iteration magnifies rounding."""
    ours, theirs = both(name, **arguments)
    params, stream = problem("float64", shapes)
    compiled = jax.jit(partial(step, theirs))
    with jax.enable_x64(True):
        run = train(theirs, params, stream[:1], lambda _: compiled)
        run = train(ours, run[0], stream[1:3], jax.jit, run[1])
        run = train(theirs, run[0], stream[3:], lambda _: compiled, run[1])
        assert_close(run, train(theirs, params, stream, lambda _: compiled))


@pytest.mark.parametrize(
    ("name", "arguments"),
    calls(
        ("adafactor", {**FACTORED, "learning_rate": DECAY, "weight_decay_rate": DECAY}),
        (MUON, {"learning_rate": DECAY, "ns_steps": 2, "adam_learning_rate": 0.01}),
    )
    + calls(
        ("adafactor", {"learning_rate": None, "clipping_threshold": None, "momentum": 0.0}),
        ("adafactor", {**FACTORED, "factored": False, "multiply_by_parameter_scale": False}),
        ("adafactor", {"decay_rate": 0.5, "eps": 0.1, "clipping_threshold": 0.5}),
        ("adafactor", {"weight_decay_rate": 0.1, "weight_decay_mask": {"bias": 0, "kernel": 1}}),
        (MUON, {"ns_coeffs": "dion", "consistent_rms": 0.3, "nesterov": False}),
        (MUON, {"ns_coeffs": [(3.0, -4.0, 1.5), (2.0, -1.5, 0.5)], "beta": 0.5, "eps": 0.1}),
        (MUON, {"adam_b1": 0.5, "adam_b2": 0.7, "adam_eps_root": 0.1, "adam_weight_decay": 0.1}),
        (MUON, {"weight_decay": 0.5, "weight_decay_mask": partial(jax.tree.map, lambda _: True)}),
        slow=True,
    ),
)
def test_a_run_goes_from_optax_to_us_and_back(name, arguments):
    swapped(name, arguments, MODEL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments", "shapes"),
    [
        ("adafactor", {"min_dim_size_to_factor": 1}, ODD),
        (MUON, {"muon_weight_dimension_numbers": BY_TENSOR}, ODD),
        (MUON, {"muon_weight_dimension_numbers": NUMBERS((0, 1), 2)}, {"stack": (4, 2, 3)}),
        (MUON, {}, {"bias": (5,), "stack": (4, 2, 3)}),
    ],
)
def test_other_shapes(name, arguments, shapes):
    swapped(name, arguments, shapes)


@pytest.mark.parametrize("name", SAME)
@pytest.mark.parametrize("grad_dtype", ["bfloat16", "float32"])
def test_16_bit_state_that_is_rounded_to_nearest_has_optaxs_dtypes(name, grad_dtype):
    def after_a_step(optimizer):
        return jax.eval_shape(lambda p, g: optimizer.update(g, optimizer.init(p), p), params, grads)

    params, grads = draw(0, "bfloat16", MODEL), draw(1, grad_dtype, MODEL)
    arguments = {"learning_rate": 0.1, **SAME[name][0]}
    ours = attrgetter(name)(optax)(**arguments, rounding="nearest")
    theirs = both(name, **arguments)[1]
    assert types_of(after_a_step(ours)[1]) == types_of(after_a_step(theirs)[1])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", SAME)
def test_step_has_the_rules_values_and_snapshots_pass_both_ways(name):
    (arguments, rule), (params, stream) = SAME[name], problem(shapes=MODEL, steps=2)
    drop_in, own = both(name, **arguments)[0], lion_jax.from_rule(rule)

    def by_step(tx):
        compiled = jax.jit(lambda p, s, g: lion_jax.step(tx, g, s, p))
        return train(tx, params, stream, lambda _: compiled)

    (new, state), (expected, own_state) = by_step(drop_in), by_step(own)
    assert_same_tree(new, expected)
    assert_same_tree((expected, own_state), train(own, params, stream, jax.jit))
    there, back = (lion_jax.snapshot(x, new, rule) for x in (state, own_state))
    assert_same_tree(lion_jax.restore(there, own.init(new), new, rule)[0], own_state)
    assert_same_tree(lion_jax.restore(back, drop_in.init(new), new, rule)[0], state)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAME)
def test_traces_of_optax_and_of_the_rule_agree(name, tmp_path):
    (arguments, rule), run = SAME[name], problem(shapes=MODEL, steps=2)
    with lion_jax.record(both(name, **arguments)[1], tmp_path / "optax", rule) as optimizer:
        train(optimizer, *run)
    with lion_jax.record(lion_jax.from_rule(rule), tmp_path / "ours") as optimizer:
        train(optimizer, *run)
    assert main(["diff", str(tmp_path / "optax"), str(tmp_path / "ours")]) == 0


def test_an_average_beside_adafactor_is_not_its_momentum():
    params, optimizer = draw(0, shapes=MODEL), stock.chain(stock.adafactor(0.1), stock.ema(0.5))
    snap = lion_jax.snapshot(optimizer.init(params), params, Adafactor(0.1, like="optax"))
    assert not snap._slot("exp_avg")
    assert "EmaState/count" in snap._other_state


def test_adafactor_takes_our_options():
    optimizer = optax.adafactor(0.1, kahan=True, slot_dtype="float32", **FACTORED)
    params = draw(0, "bfloat16", MODEL)
    _, (factored, *_, own) = jax.eval_shape(
        optimizer.update, params, optimizer.init(params), params
    )
    assert (factored.v["bias"].dtype, list(own.slots)) == (jnp.float32, ["carry"])


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("adafactor", {"decay_offset": -2}, "no rule has decay_offset=-2"),
        ("adafactor", {"decay_rate": jnp.float32(0.5)}, "decay_rate must be a Python number"),
        (MUON, {"adaptive": True}, "no rule has adaptive=True"),
        (MUON, {"preconditioning": "aol"}, "no rule has preconditioning='aol'"),
    ],
)
def test_what_no_rule_computes_is_left_to_optax(name, arguments, reason):
    with pytest.warns(UserWarning, match=f"optax's own code runs this .*{reason}"):
        ours, _ = both(name, **arguments)
    assert ours.update.__module__.startswith("optax.")
