"""`lion_jax.step`: the reference's values, in place, and only in what was given up."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lion_jax
from lion_core import SGD, Adafactor, AdamW, Clip, Lamb, Lion, Muon, NAdam
from tests.support.rules import BUILT_IN, SHAPELESS

from . import helpers
from .helpers import assert_same_run, assert_same_tree, draw, problem, reference
from .test_identical import RECIPES, wide_problem

CLIPPED = Lamb(0.01, weight_decay=0.1, clip=Clip(global_norm=1.0))
#: Enough for several chunks and threads.
LARGE = {"a": (3, 100_003), "b": (70_001,), "empty": (0, 3), "scalar": ()}


def in_place(tx, params, state, grads):
    return lion_jax.step(tx, grads, state, params)


def donating(tx):
    return jax.jit(partial(in_place, tx), donate_argnums=(0, 1))


def uses_kernel(lowered):
    return "custom_call @lion_suite_" in lowered.as_text()


def train(tx, params, stream, step=None):
    params = jax.tree.map(jnp.array, params)
    state = tx.init(params)
    if step is None:
        lowered = donating(tx).lower(params, state, stream[0])
        assert uses_kernel(lowered)
        step = lowered.compile()
    for grads in stream:
        params, state = step(params, state, grads)
    return params, state


def check(rule, params, stream):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = train(lion_jax.from_rule(rule), params, stream)
    assert_same_run(actual, reference(rule, params, stream))


def sampled(names, *quick):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in names]


@pytest.mark.parametrize("name", sampled(SHAPELESS, "AdamW"))
def test_each_rule(name):
    check(BUILT_IN[name](0.01, weight_decay=0.1), *wide_problem("float32", name != "Lamb"))


@pytest.mark.parametrize("name", sampled(RECIPES, "lamb"))
def test_whole_recipes(name):
    check(RECIPES[name], *problem())


@pytest.mark.parametrize(
    "dtype", sampled(["bfloat16", "float16", "float64", "complex64", "complex128"], "bfloat16")
)
def test_every_dtype(dtype):
    with jax.enable_x64(dtype in ("float64", "complex128")):
        check(Lion(0.01, weight_decay=0.1), *wide_problem(dtype))


def test_norms_over_several_threads():
    check(CLIPPED, *problem(shapes=LARGE, steps=2))


@pytest.mark.parametrize(
    ("rule", "shapes"),
    [
        (Adafactor(), {"tall": (9001, 40), "wide": (3, 100_003), "row": (1, 5), "scalar": ()}),
        (Muon(ns_steps=1, out_axes=0), {"a": (3, 5), "b": (4, 2), "c": (3, 5)}),
    ],
    ids=["Adafactor", "Muon"],
)
def test_sums_along_axes_and_products(rule, shapes):
    check(rule, *problem(shapes=shapes, steps=2))


def test_slots_that_are_scalars():
    check(NAdam(0.01), *problem())


def test_mixed_precisions_share_one_global_norm():
    dtypes = ["bfloat16", "float32", "float64"]
    params = {dtype: draw(0, dtype)["bias"] for dtype in dtypes}
    stream = [{dtype: draw(seed, dtype)["bias"] for dtype in dtypes} for seed in (1, 2)]
    with jax.enable_x64(True):
        check(SGD(0.1, clip=Clip(global_norm=1.0)), params, stream)


def test_donated_arrays_may_come_in_another_order_than_the_results():
    tx, (params, (grads, *_)) = lion_jax.from_rule(CLIPPED), problem()
    step = jax.jit(partial(lion_jax.step, tx), donate_argnums=(1, 2))
    actual = step(grads, tx.init(params), jax.tree.map(jnp.array, params))
    assert_same_run(actual, reference(CLIPPED, params, [grads]))


def test_eagerly_and_without_jit():
    rule, (params, stream) = Lion(0.01, weight_decay=0.1), problem()
    stream[1]["bias"], stream[2] = None, None
    tx, expected = lion_jax.from_rule(rule), reference(rule, params, stream)
    assert_same_run(train(tx, params, stream, partial(in_place, tx)), expected)
    with jax.disable_jit():
        assert_same_run(train(tx, params, stream, partial(in_place, tx)), expected)


def test_what_is_not_trained_is_returned_as_it_is():
    tx, arrays = lion_jax.lion(0.25), {"w": jnp.ones(2), "ids": jnp.arange(2)}
    state = tx.init(arrays)
    params, _ = lion_jax.step(tx, {"w": jnp.ones(2), "ids": None}, state, arrays)
    assert params["w"].tolist() == [0.75, 0.75]
    assert params["ids"] is arrays["ids"]


@pytest.mark.parametrize(
    ("rule", "dtype"), [(CLIPPED, "float32"), (Lion(0.01, weight_decay=0.1), "bfloat16")]
)
def test_a_donated_step_is_in_place_and_needs_no_memory_of_its_own(rule, dtype):
    tx, params, grads = lion_jax.from_rule(rule), *(jnp.full((512, 512), x, dtype) for x in (1, 2))
    state, address = tx.init(params), params.unsafe_buffer_pointer()
    compiled = donating(tx).lower(params, state, grads).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.01 * params.nbytes
    assert compiled(params, state, grads)[0].unsafe_buffer_pointer() == address


def test_adafactor_keeps_nothing_of_a_matrixs_size():
    tx, matrix = lion_jax.from_rule(Adafactor()), jax.ShapeDtypeStruct((4096, 4096), "float32")
    compiled = donating(tx).lower(matrix, jax.eval_shape(tx.init, matrix), matrix).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * 4 * matrix.size


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_arrays_that_are_not_donated_never_change(wrap):
    rule, (params, (grads, *_)) = Lion(0.01, weight_decay=0.1), problem()
    tx = lion_jax.from_rule(rule)
    given = jax.tree.map(jnp.asarray, (grads, tx.init(params), params))
    before = jax.tree.map(np.array, given)
    assert_same_run(wrap(partial(lion_jax.step, tx))(*given), reference(rule, params, [grads]))
    assert_same_tree(given, before)


def test_old_values_that_are_read_afterwards_and_constants_stay_as_they_were():
    rule, (params, (grads, *_)) = Lion(0.01, weight_decay=0.1), problem()
    tx, expected = lion_jax.from_rule(rule), reference(rule, params, [grads])
    constant = tx.init(params)

    @partial(jax.jit, donate_argnums=0)
    def moved(old):
        new, _ = lion_jax.step(tx, grads, constant, old)
        return jax.tree.map(jnp.subtract, new, old)

    for _ in range(2):
        found = moved(jax.tree.map(jnp.array, params))
        assert_same_tree(found, jax.tree.map(np.subtract, expected[0], params))


@pytest.mark.parametrize("rule", [Lion(0.01, weight_decay=0.1), CLIPPED], ids=["lion", "lamb"])
def test_one_array_in_several_roles(rule):
    """The gradient of a product is its other factor, and XLA passes that very buffer."""
    tx, params = lion_jax.from_rule(rule), draw(0, shapes={"a": (40,), "b": (40,)})

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state):
        grads = jax.grad(lambda x: jnp.sum(x["a"] * x["b"]))(params)
        return lion_jax.step(tx, grads, state, params)

    expected = reference(rule, params, [{"a": params["b"], "b": params["a"]}])
    assert_same_run(step(jax.tree.map(jnp.array, params), tx.init(params)), expected)

    @partial(jax.jit, donate_argnums=0)
    def tied(x):  # The slots are one array of zeros, too.
        both = {"a": x, "b": x}
        return lion_jax.step(tx, {"a": params["b"], "b": -x}, tx.init(both), both)

    x = params["a"]
    expected = reference(rule, {"a": x, "b": x}, [{"a": params["b"], "b": -x}])
    assert_same_run(tied(jnp.array(x)), expected)


def scanned(step, tx, params, stream):
    stacked = jax.tree.map(lambda *steps: jnp.stack(steps), *stream)
    start = params, tx.init(params)
    return jax.lax.scan(lambda run, grads: (step(tx, *run, grads), None), start, stacked)[0]


def test_scan_keeps_the_kernel_and_vmap_does_without():
    params, stream = problem("bfloat16", {"w": (3, 5)})
    rule, lrs = Lion(weight_decay=0.1), np.float32([0.01, 0.1])

    def run(lr):
        return scanned(in_place, lion_jax.from_rule(rule, learning_rate=lr), params, stream)

    one, both = jax.jit(run).lower(lrs[1]), jax.jit(jax.vmap(run)).lower(lrs)
    assert uses_kernel(one)
    assert not uses_kernel(both)
    expected = reference(rule.replace(lr=lrs[1]), params, stream)
    assert_same_run(one.compile()(lrs[1]), expected)
    assert_same_run(jax.tree.map(lambda x: np.asarray(x)[1], both.compile()(lrs)), expected)


@pytest.mark.parametrize("dtype", sampled(["float32", "bfloat16"], "bfloat16"))
def test_derivatives_are_those_of_update(dtype):
    params, stream = problem(dtype, {"w": (3,)}, steps=2)

    def derivatives(step):
        def outcome(lr, stream):
            tx = lion_jax.sgd(lr, momentum=0.5, clip=CLIPPED.clip)
            return jnp.sum(scanned(step, tx, params, stream)[0]["w"] * np.float32([1, 2, 3]))

        return jax.jit(jax.value_and_grad(outcome, (0, 1)))(0.1, stream)

    found = derivatives(in_place)
    assert all(np.all(np.asarray(x) != 0) for x in jax.tree.leaves(found))
    assert_same_tree(found, derivatives(helpers.step))


def test_an_exported_step_needs_nothing_of_ours():
    rule, (params, (grads, *_)) = Lion(0.01), problem()
    tx = lion_jax.from_rule(rule)
    first = jax.jit(lambda grads, params: lion_jax.step(tx, grads, tx.init(params), params)[0])
    exported = jax.export.export(first)(grads, params)
    assert "custom_call" not in exported.mlir_module()
    assert_same_tree(exported.call(grads, params), reference(rule, params, [grads])[0])


def test_other_transformations_get_update_and_their_extra_arguments():
    params, (grads, *_) = problem()
    tx = optax.chain(lion_jax.sgd(0.1), optax.contrib.reduce_on_plateau())
    updates, state = tx.update(grads, tx.init(params), params, value=2.0)
    found = lion_jax.step(tx, grads, tx.init(params), params, value=2.0)
    assert_same_tree(found, (optax.apply_updates(params, updates), state))


def test_without_the_kernel_it_warns_and_has_the_same_values(monkeypatch):
    monkeypatch.setattr("lion_core._backends.cpu.compiler.obstacle", lambda passes: "a reason")
    rule, (params, stream) = Lion(0.01, weight_decay=0.1), problem(shapes={"w": (7,)})
    tx = lion_jax.from_rule(rule)
    with pytest.warns(RuntimeWarning, match="without its kernel: a reason"):
        actual = train(tx, params, stream, donating(tx))
    assert_same_run(actual, reference(rule, params, stream))


def test_mistakes_are_refused_before_anything_is_given_up():
    tx, params = lion_jax.from_rule(AdamW()), {"w": jnp.ones(2)}
    state = tx.init(params)
    with pytest.raises(ValueError, match=r"gradient.*'w'.*shape"):
        donating(tx)(params, state, {"w": jnp.ones(3)})
    with pytest.raises(ValueError, match="Lion"):
        donating(tx)(params, lion_jax.lion().init(params), params)
    with pytest.raises(ValueError, match="step needs the parameters"):
        lion_jax.step(tx, params, state, None)
    with pytest.raises(TypeError, match=r"an optax transformation, got AdamW.*from_rule"):
        lion_jax.step(AdamW(), params, state, params)
    assert params["w"].tolist() == [1, 1]
