"""`lion_jax.optax` beside optax: its names, signatures, values and state."""

import importlib
import inspect
import pickle
from functools import partial
from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np
import optax as stock
import orbax.checkpoint as ocp
import pytest

import lion_jax
from lion_core import SGD, Adam, AdamW, Clip, Lamb, Lion, NAdam, RMSprop, Schedule
from lion_core import extend as ex
from lion_jax import optax
from lion_jax._drop_in.factories import factories
from tests.support.rules import BUILT_IN

from .helpers import SHAPES, assert_same_tree, draw, problem, reference, step, train

# No test may pass because optax's own code has stepped in.
pytestmark = pytest.mark.filterwarnings("error:optax's own code")

ONE = {"kernel": (3, 5)}
PATHS = sorted(factories(BUILT_IN))
NAMES = [path.removeprefix("optax.") for path in PATHS if path.count(".") == 1]
DECAY = stock.linear_schedule(0.1, 0.01, 5)
MASK = {"bias": False, "kernel": True}


def calls(*found, slow=False):
    marks = [pytest.mark.slow] * slow
    return [pytest.param(*call, id="-".join([call[0], *call[1]]), marks=marks) for call in found]


CALLS = calls(
    # With b2 = 0.999, optax's float32 has only two digits of the first rectifier.
    *((name, {"b2": 0.9} if name == "radam" else {}) for name in NAMES),
    ("adadelta", {"learning_rate": None, "weight_decay": 0.1, "weight_decay_mask": MASK}),
    ("adamw", {"learning_rate": DECAY, "weight_decay": DECAY, "mask": MASK, "nesterov": True}),
    ("rmsprop", {"learning_rate": DECAY, "momentum": 0.5, "nesterov": True, "centered": True}),
    ("contrib.ademamix", {"b3": DECAY, "alpha": DECAY, "weight_decay": 0.1, "mask": MASK}),
    ("sgd", {"learning_rate": -0.1, "momentum": 0.0}),
) + calls(
    ("adagrad", {"initial_accumulator_value": 0.0, "eps": 0.1}),
    ("adam", {"b1": 0.5, "b2": 0.7, "eps": 0.1, "eps_root": 0.2}),
    ("adamaxw", {"weight_decay": -0.1, "mask": lambda _: MASK}),
    ("amsgrad", {"bias_correction_mu": False}),
    ("amsgrad", {"bias_correction_nu": False}),
    ("amsgrad", {"bias_correction_mu": False, "bias_correction_nu": False}),
    ("lamb", {"weight_decay": 0.1, "mask": MASK}),
    ("lion", {"b1": 0.5, "weight_decay": DECAY}),
    ("nadam", {"nesterov": False}),
    ("radam", {"b2": 0.9, "threshold": 4.2, "nesterov": True}),
    ("rmsprop", {"bias_correction": True, "eps_in_sqrt": False, "initial_scale": 0.5}),
    ("rmsprop", {"bias_correction": True, "centered": True, "eps": 0.1}),
    ("sgd", {"learning_rate": DECAY, "momentum": 0.9, "nesterov": True}),
    ("sgd", {"nesterov": True}),
    slow=True,
)


def both(name, **arguments):
    return [attrgetter(name)(x)(**{"learning_rate": 0.1, **arguments}) for x in (optax, stock)]


def types_of(tree):
    return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def assert_close(actual, expected):
    """optax's 1 - 0.999**t loses all but five digits in float32."""
    assert types_of(actual) == types_of(expected)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5), actual, expected)


def at_path(module, path):
    parent, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module + parent), name)


@pytest.mark.parametrize("path", PATHS)
def test_the_signature_is_optaxs_and_then_our_options_by_keyword(path):
    ours, theirs = at_path("lion_jax.", path), at_path("", path)
    own, expected = (list(inspect.signature(x).parameters.values()) for x in (ours, theirs))
    assert ours is not theirs
    assert own[: len(expected)] == expected
    assert {x.kind for x in own[len(expected) :]} <= {inspect.Parameter.KEYWORD_ONLY}
    assert pickle.loads(pickle.dumps(ours)) is ours


def test_every_other_name_is_optaxs_own():
    from lion_jax.optax.schedules import cosine_decay_schedule

    public = [name for name in dir(stock) if not name.startswith("_")]
    replaced = {name for name in public if getattr(optax, name) is not getattr(stock, name)}
    wrappers = {"inject_hyperparams", "schedules"}
    assert replaced - wrappers == {path.split(".")[1] for path in PATHS} >= {"adamw", "nadamw"}
    assert cosine_decay_schedule is stock.cosine_decay_schedule
    assert (optax.__all__, optax.__version__) == (stock.__all__, stock.__version__)
    assert not hasattr(optax, "adamz")


@pytest.mark.sampled(5)
@pytest.mark.parametrize(("name", "arguments"), CALLS)
def test_a_run_goes_from_optax_to_us_and_back(name, arguments):
    ours, theirs = both(name, **arguments)
    masked = any("mask" in key for key in arguments)
    params, stream = problem(shapes=SHAPES if masked else ONE, steps=8)
    assert_same_tree(ours.init(params), theirs.init(params))
    run = params, None
    for optimizer, part in [(theirs, stream[:2]), (ours, stream[2:7]), (theirs, stream[7:])]:
        run = train(optimizer, run[0], part, jax.jit if optimizer is ours else partial, run[1])
    assert_close(run, train(theirs, params, stream))


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "grad_dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)]
)
def test_16_bit_state_and_updates_have_optaxs_dtypes(name, grad_dtype):
    def after_a_step(optimizer):
        return jax.eval_shape(lambda p, g: optimizer.update(g, optimizer.init(p), p), params, grads)

    params, grads = draw(0, "bfloat16", ONE), draw(1, grad_dtype, ONE)
    default, nearest = (getattr(optax, name)(0.1, **own) for own in ({}, {"rounding": "nearest"}))
    theirs = types_of(after_a_step(getattr(stock, name)(0.1)))
    assert types_of(after_a_step(nearest)) == theirs
    if name not in ("adadelta", "adafactor", "adagrad", "rmsprop", "sgd"):
        assert types_of(after_a_step(default)) == theirs


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ademamix_has_optaxs_dtypes_and_follows_its_second_count(dtype):
    ours, theirs = both("contrib.ademamix", alpha=DECAY, mu_dtype="bfloat16")
    params, stream = problem(dtype, ONE, steps=3)
    moments, *rest = theirs.init(params)
    state = moments._replace(count_m2=jnp.int32(3)), *rest
    new, expected = (train(x, params, stream, state=state) for x in (ours, theirs))
    assert types_of(new) == types_of(expected)
    assert (new[1][0].count, new[1][0].count_m2) == (3, 6)
    if dtype == "float32":
        assert_close(new, expected)


def test_a_wider_gradient_widens_the_slots_that_it_does_in_optax():
    _, (moments, _) = train(optax.adam(0.1), draw(0, "bfloat16", ONE), [draw(1, shapes=ONE)])
    assert (moments.mu["kernel"].dtype, moments.nu["kernel"].dtype) == ("float32", "bfloat16")


@pytest.mark.parametrize("arguments", [{}, {"mu_dtype": jnp.bfloat16}])
def test_it_does_so_without_the_parameters_too(arguments):
    def after_a_step(optimizer):
        start = optimizer.init(draw(0, "bfloat16", ONE))
        return types_of(jax.eval_shape(optimizer.update, draw(1, shapes=ONE), start))

    ours = optax.adam(0.1, rounding="nearest", **arguments)
    assert after_a_step(ours) == after_a_step(stock.adam(0.1, **arguments))


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("optimizer", "rule", "dtype"),
    [
        (optax.lamb(0.1, weight_decay=0.1), Lamb(0.1, weight_decay=0.1, like="optax"), "float32"),
        (optax.adam(0.1, nesterov=True), NAdam(0.1, like="optax"), "float32"),
        (optax.rmsprop(0.1, momentum=0.5), RMSprop(0.1, momentum=0.5, like="optax"), "float32"),
        (optax.sgd(0.1, 0.5), SGD(0.1, 0.5), "complex64"),
        (
            optax.lion(0.1, mu_dtype=jnp.bfloat16),
            Lion(0.1, like="optax", slot_dtype="bfloat16"),
            "float32",
        ),
        (
            optax.adamw(0.1, mu_dtype=jnp.float32),
            AdamW(0.1, like="optax", slot_dtype={"exp_avg_sq": "bfloat16"}, kahan=False),
            "bfloat16",
        ),
        (optax.adam(0.1, kahan=True, slot_dtype="float32"), Adam(0.1), "bfloat16"),
        (
            optax.sgd(0.1, schedule=Schedule(warmup_steps=3), clip=Clip(global_norm=1.0)),
            SGD(0.1, schedule=Schedule(warmup_steps=3), clip=Clip(global_norm=1.0)),
            "float32",
        ),
    ],
)
def test_values_are_those_of_the_rule_with_the_same_storage(optimizer, rule, dtype):
    params, stream = problem(dtype, ONE)
    actual, state = train(optimizer, params, stream, jax.jit)
    expected, expected_state = reference(rule, params, stream)
    assert_same_tree(actual, expected)
    if dtype != "complex64":
        snap = lion_jax.snapshot(state, actual, rule)
        slots = {name: dict(snap._slot(name)) for name in expected_state.slots}
        assert_same_tree(slots, expected_state.slots)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_fused_step_gives_the_same_values_and_state(dtype):
    optimizer, (params, stream) = optax.rmsprop(DECAY, momentum=0.5), problem(dtype, ONE)
    fused = jax.jit(lambda p, s, g: lion_jax.step(optimizer, g, s, p))
    assert "lion_suite" in str(fused.trace(params, optimizer.init(params), params).jaxpr)
    assert_same_tree(*(train(optimizer, params, stream, x) for x in (lambda _: fused, jax.jit)))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("order", [1, -1], ids=["to optax", "from optax"])
def test_an_orbax_checkpoint_passes_between_the_two(order, tmp_path):
    first, second = both("adamw", learning_rate=DECAY, mask=MASK)[::order]
    params, stream = problem()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", train(first, params, stream[:2]))
        checkpointer.wait_until_finished()
        halfway, state = checkpointer.restore(tmp_path / "run", (params, second.init(params)))
    assert_close(train(second, halfway, stream[2:], state=state), train(first, params, stream))


def test_a_schedule_keeps_its_own_count():
    ours, theirs = both("adam", learning_rate=DECAY)
    params, stream = problem(shapes=ONE)
    moments, schedule = theirs.init(params)
    state = moments, schedule._replace(count=jnp.int32(3))
    assert_close(*(train(x, params, stream, state=state) for x in (ours, theirs)))


def test_a_count_stops_where_optaxs_does():
    ours, last = optax.lion(0.1), np.iinfo(np.int32).max
    state = stock.tree.set(ours.init(1.0), count=jnp.int32(last - 1))
    params, state = train(ours, 1.0, [1.0] * 2, state=state)
    assert (state[0].count, params) == (last, pytest.approx(0.8, abs=1e-3))


@pytest.mark.parametrize(
    ("name", "arguments", "dtype", "reason"),
    [
        ("adam", {}, "complex64", "'kernel' is complex"),
        ("sgd", {"momentum": 1.5}, "float32", "momentum must"),
        ("sgd", {"learning_rate": jnp.arange(5.0)}, "float32", "must be a scalar"),
        ("sgd", {"learning_rate": lambda _: jnp.arange(5.0)}, "float32", "must be a scalar"),
        ("lion", {"mu_dtype": jnp.int32}, "float32", "has dtype int32"),
        ("adagrad", {"eps": 0, "initial_accumulator_value": 0}, "float32", "another formula"),
    ],
)
def test_what_no_rule_computes_is_left_to_optax_with_one_warning(name, arguments, dtype, reason):
    params, stream = problem(dtype, ONE)
    with pytest.warns(UserWarning, match=f"optax's own code runs this {name}.*{reason}") as caught:
        actual, expected = (train(x, params, stream) for x in both(name, **arguments))
    assert len(caught) == 1
    assert_same_tree(actual, expected)


def test_the_fused_step_leaves_to_optax_what_update_does():
    (ours, theirs), (params, [grads]) = both("adam"), problem("complex64", ONE, steps=1)
    with pytest.warns(UserWarning, match="is complex"):
        actual = lion_jax.step(ours, grads, ours.init(params), params)
    assert_same_tree(actual, step(theirs, params, theirs.init(params), grads))


def test_our_options_are_never_dropped_to_let_optax_run():
    with pytest.raises(ValueError, match="momentum must"):
        optax.sgd(0.1, momentum=1.5, maximize=True)
    with pytest.raises(TypeError, match="'kernel' is complex"):
        train(optax.adam(0.1, maximize=True), *problem("complex64", ONE))


def test_mistakes_are_errors():
    params = draw(0)
    with pytest.raises(TypeError, match=r"adam\(\): .*'beta1'"):
        optax.adam(0.1, beta1=0.5)
    with pytest.raises(TypeError, match=r"adam\(\): .*'learning_rate'"):
        optax.adam()
    with pytest.raises(ValueError, match="params"):
        optax.adamw(0.1).update(params, optax.adamw(0.1).init(params))
    with pytest.raises(TypeError, match="state must come from the init or update of this adam"):
        optax.adam(0.1).update(params, stock.sgd(0.1, 0.9).init(params))


@pytest.mark.parametrize("error", [TypeError, ValueError])
@pytest.mark.parametrize("where", ["_engine.transformation.in_place.run", "_drop_in.calls.resolve"])
def test_a_fault_in_the_engine_is_not_left_to_optax(monkeypatch, where, error):
    def broken(*args):
        raise error("a fault")

    monkeypatch.setattr(f"lion_jax.{where}", broken)
    params = draw(0)
    with pytest.raises(error, match="a fault"):
        train(optax.adam(0.1), params, [params])
    with pytest.raises(error, match="a fault"):
        lion_jax.step(optax.adam(0.1), params, stock.adam(0.1).init(params), params)


@pytest.mark.parametrize(
    ("grads", "reason"),
    [(jnp.ones(5), "has the shape"), (jnp.ones((3, 5), int), "has dtype int32")],
)
def test_gradients_that_only_optax_takes_are_left_to_it(grads, reason):
    with pytest.warns(UserWarning, match=f"optax's own code runs this sgd.*{reason}"):
        actual, expected = (train(x, jnp.ones((3, 5)), [grads]) for x in both("sgd", momentum=0.5))
    assert_same_tree(actual, expected)


def test_a_centered_variance_is_never_below_zero():
    optimizer = optax.rmsprop(1e-2, centered=True, momentum=0.9, bias_correction=True)
    grads = np.geomspace(1e-6, 1, 4241, dtype="float32")
    assert np.isfinite(train(optimizer, np.ones_like(grads), [grads] * 3, jax.jit)[0]).all()


def test_a_rule_with_a_dialect_needs_no_more_code():
    class SignSGD(ex.Rule, name="tests.SignSGD"):
        lr: float = 0.1
        dialects = {"optax": ex.Dialect({}, "optax.sign_sgd", "lr")}

        def update(self, p, g, s):
            return -self.lr * ex.sign(g)

    ours, run = factories({"SignSGD": SignSGD})["optax.sign_sgd"], problem(shapes=ONE)
    assert_close(train(ours(DECAY), *run), train(stock.sign_sgd(DECAY), *run))


@pytest.mark.parametrize("optimizer", [optax.lion(DECAY), optax.adamw(0.1), optax.sgd(0.1, 0.5)])
def test_a_donated_step_needs_no_memory_of_its_own(optimizer):
    params = jax.ShapeDtypeStruct((512, 512), "float32")
    donating = jax.jit(partial(step, optimizer), donate_argnums=(0, 1))
    compiled = donating.lower(params, jax.eval_shape(optimizer.init, params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.01 * 4 * params.size
