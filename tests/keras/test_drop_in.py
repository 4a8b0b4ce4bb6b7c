"""lion_tf.optimizers beside keras.optimizers: each name, argument and method, and the state."""

import copy
import inspect
import pickle
import warnings

import keras
import numpy as np
import pytest

import lion_core
import lion_tf
from lion_porting.trace.reading import Trace
from lion_tf import optimizers
from lion_tf._backends import BACKEND

from .runs import (
    assert_all_close,
    assert_all_identical,
    fitted,
    model_with,
    normal,
    state_of,
    stepped,
    values,
    variable,
)

pytestmark = pytest.mark.filterwarnings("error:Keras takes the steps", "error:Skipping")

NAMES = [name for name, x in vars(optimizers).items() if x is not vars(keras.optimizers).get(name)]
NAMES = [name for name in NAMES if name[0].isupper()]
BOTH = (optimizers, keras.optimizers)
#: For each of stock's arguments, a call in which it changes the result.
CHANGES = {
    "learning_rate": {"learning_rate": keras.optimizers.schedules.ExponentialDecay(0.3, 1, 0.5)},
    "beta_1": {"beta_1": 0.5},
    "beta_2": {"beta_2": 0.5},
    "rho": {"rho": 0.5},
    "epsilon": {"epsilon": 0.5},
    "amsgrad": {"amsgrad": True, "beta_2": 0.5},
    "centered": {"centered": True},
    "momentum": {"momentum": 0.5},
    "nesterov": {"nesterov": True, "momentum": 0.5},
    "initial_accumulator_value": {"initial_accumulator_value": 2.0},
    "weight_decay": {"weight_decay": 0.5},
    "clipnorm": {"clipnorm": 0.5},
    "clipvalue": {"clipvalue": 0.5},
    "global_clipnorm": {"global_clipnorm": 0.5},
    "use_ema": {"use_ema": True},
    "ema_momentum": {"use_ema": True, "ema_momentum": 0.5},
    "ema_overwrite_frequency": {"use_ema": True, "ema_overwrite_frequency": 2},
    "loss_scale_factor": {"loss_scale_factor": 4.0},
    "gradient_accumulation_steps": {"gradient_accumulation_steps": 3},
    "name": {"name": "mine"},
    "relative_step": {"relative_step": False, "learning_rate": 0.75},
    "beta_2_decay": {"beta_2_decay": -0.5},
    "clip_threshold": {"clip_threshold": 0.5},
    "epsilon_2": {"epsilon_2": 2.0},
    "exclude_layers": {"exclude_layers": ["kern", "absent"]},
    "exclude_embeddings": {"exclude_embeddings": False},
    "warmup_steps": {"warmup_steps": 3},
    "ns_steps": {"ns_steps": 2},
    "muon_a": {"muon_a": 3.0},
    "muon_b": {"muon_b": -4.875},
    "muon_c": {"muon_c": 1.75},
    "rms_rate": {"rms_rate": None},
    "adam_lr_ratio": {"adam_lr_ratio": 0.5, "adam_weight_decay": 0.5},
    **{x: {x: 0.5} for x in ("epsilon_1", "adam_beta_1", "adam_beta_2", "adam_weight_decay")},
}


def parameters(library, name):
    return list(inspect.signature(getattr(library, name).__init__).parameters.values())[1:]


ARGUMENTS = [(name, x.name) for name in NAMES for x in parameters(keras.optimizers, name)[:-1]]


def layout(optimizer):
    return [(v.name.rstrip("_0123456789"), v.dtype, tuple(v.shape)) for v in optimizer.variables]


def arguments_for(name, argument):
    """Stock rounds `beta_2` to float32 in only some of its uses, so it is one that needs none."""
    exact = {"beta_2": 0.9375} if (name, "beta_2") in ARGUMENTS else {}
    flipped = {"nesterov": False} if (name, argument) == ("Muon", "nesterov") else {}
    return {"learning_rate": 0.1} | exact | CHANGES[argument] | flipped


def of_each_kind():
    bias = keras.Variable(normal(2, shape=(7,)), name="bias")
    return [variable(0), variable(1, name="Embeddings"), bias]


def two_matrices():
    return [variable(0), variable(1, name="bias")]


def assert_as_stock(build, variables_for=two_matrices):
    """Weights and state after six steps, and once `fit` would have ended."""
    runs = []
    for library in BOTH:
        variables = variables_for()
        optimizer = build(library, variables)
        weights = stepped(optimizer, variables, range(6))
        optimizer.finalize_variable_values(variables)
        runs.append((layout(optimizer), weights + values(variables) + state_of(optimizer)))
    assert runs[0][0] == runs[1][0]
    assert_all_close(runs[0][1], runs[1][1], optimizer)


def test_every_other_name_is_stocks_own():
    public = [name for name in dir(keras.optimizers) if not name.startswith("_")]
    ours = {x for x in public if getattr(optimizers, x) is not getattr(keras.optimizers, x)}
    rules = {name.lower() for name in lion_core.__all__}
    assert ours == {name for name in public if name.lower() in rules} >= {"SGD", "Nadam", "Lion"}
    assert issubclass(optimizers.AdamW, optimizers.Adam)


@pytest.mark.parametrize("name", NAMES)
def test_the_signature_is_stocks_and_then_our_keywords(name):
    ours, stock = (parameters(library, name) for library in BOTH)
    assert [x for x in ours if x.kind is not x.KEYWORD_ONLY] == stock
    assert {"schedule", "kahan", "slot_dtype"} <= {x.name for x in ours}
    configs = [getattr(library, name)(name="it").get_config() for library in BOTH]
    assert configs[0] == configs[1]
    assert isinstance(getattr(optimizers, name)(), getattr(keras.optimizers, name))


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("name", "argument"), ARGUMENTS)
def test_each_argument(name, argument):
    arguments = arguments_for(name, argument)
    variables = of_each_kind if name in ("Muon", "Adafactor") else two_matrices
    assert_as_stock(lambda library, _: getattr(library, name)(**arguments), variables)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", NAMES)
def test_the_values_are_those_of_the_rule_with_stocks_storage(name, dtype):
    stock, w = getattr(keras.optimizers, name), variable(dtype=dtype)
    storage = {} if dtype == "float32" else {"slot_dtype": dtype, "kahan": False}
    rule = getattr(optimizers, name)._kind(0.125, like="keras", **storage)
    if name == "ScheduleFreeAdamW":  # Stock's formula depends on the backend.
        rule = rule.replace(interpolate=keras.backend.backend() == "jax")
    twin = variable(dtype=dtype)
    ours, theirs = getattr(optimizers, name)(0.125), stock()
    expected = stepped(lion_tf.from_rule(rule), [twin], range(3))
    assert_all_identical(stepped(ours, [w], range(3)), expected)
    nearest = getattr(optimizers, name)(rounding="nearest")
    for optimizer in (theirs, nearest):
        optimizer.build([w])
    assert layout(nearest) == layout(theirs)
    is_wider = dtype == "float16" or (dtype == "bfloat16" and name in ("Nadam", "Adafactor"))
    for (_, own, shape), (_, stocks, same) in zip(layout(ours), layout(theirs), strict=True):
        assert (own, shape) in {(stocks, same), ("float32" if is_wider else stocks, same)}


@pytest.mark.parametrize(
    "arguments",
    [{"learning_rate": 1}, {"momentum": 2.0}, {"clipnorm": 1, "clipvalue": 1}, {"slope": 1}],
)
def test_what_stock_refuses_is_refused_in_its_words(arguments):
    with pytest.raises(ValueError) as stock:  # noqa: PT011
        keras.optimizers.SGD(**arguments)
    with pytest.raises(ValueError) as ours:  # noqa: PT011
        optimizers.SGD(**arguments)
    assert str(ours.value) == str(stock.value)


@pytest.mark.parametrize("by", ["var_list", "var_names"])
def test_exclude_from_weight_decay(by):
    def build(library, variables):
        optimizer = library.SGD(0.1, weight_decay=0.5)
        optimizer.exclude_from_weight_decay(**{by: variables[1:] if by == "var_list" else ["bias"]})
        return optimizer

    assert_as_stock(build)


def test_constraints_and_variables_that_take_their_gradient():
    def variables():
        kept, scale = variable(0), variable(1, name="scale")
        kept.constraint, scale.overwrite_with_gradient = keras.constraints.NonNeg(), True
        return [kept, scale]

    assert_as_stock(lambda library, _: library.SGD(0.1, 0.5), variables)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("library", [optimizers, lion_tf])
def test_inside_a_loss_scale_optimizer(library):
    scaled = optimizers.LossScaleOptimizer(library.SGD(0.1, 0.5), 4.0)
    expected = stepped(library.SGD(0.1, 0.5), [variable()], range(3))
    assert_all_identical(fitted(model_with(scaled), range(3)), expected)


def test_inside_a_multi_optimizer():
    def several(library, _):
        chosen = library.OptimizerMap(library.SGD(0.1), {"bias": library.SGD(0.1, 0.5)})
        return library.MultiOptimizer(chosen)

    assert_as_stock(several)


def test_the_methods_of_a_custom_loop():
    found = []
    for library in BOTH:
        optimizer, (a, b) = library.SGD(0.1, 0.5, loss_scale_factor=2.0), (variable(), variable(1))
        g = keras.ops.convert_to_tensor(normal(2))
        assert float(optimizer.scale_loss(3.0)) == 6
        optimizer.apply([], [])
        assert int(optimizer.apply_gradients([(g, a), (g, b)]).numpy()) == 1
        optimizer.learning_rate, optimizer.momentum = 0.25, 0.75
        optimizer.apply([g, g])
        with pytest.warns(UserWarning, match="Gradients do not exist"):
            optimizer.apply([None, g], [a, b])
        with pytest.raises(ValueError, match="Unknown variable"):
            optimizer.apply([g], [variable()])
        with pytest.raises(ValueError, match="No gradients provided"):
            optimizer.apply([None], [a])
        optimizer.update_step(g, a, 0.5)
        optimizer.set_weights([2 * x for x in values(optimizer.variables)])
        found.append(stepped(optimizer, [a, b], [0]) + values(optimizer.variables))
    assert_all_close(*found)


@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="Keras refuses it there")
def test_stateless_apply():
    found = []
    for library in BOTH:
        optimizer, w = library.SGD(0.1, 0.5), variable()
        optimizer.build([w])
        before = values([w, *optimizer.variables])
        weights, state = [w.value], [v.value for v in optimizer.variables]
        for seed in (1, 2):
            grads = [keras.ops.convert_to_tensor(normal(seed))]
            weights, state = optimizer.stateless_apply(state, grads, weights)
        if library is optimizers:  # On torch, stock's changes its arguments.
            assert_all_identical(values([w, *optimizer.variables]), before)
        found.append([np.array(keras.ops.convert_to_numpy(x)) for x in weights + state])
    assert_all_close(*found)


@pytest.mark.parametrize("options", [{}, {"schedule": lion_core.Schedule("linear", 9)}])
@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: optimizers.get(optimizers.serialize(x)),
    ],
    ids=["deepcopy", "pickle", "serialize"],
)
def test_copies(clone, options):
    optimizer = optimizers.Adam(0.25, 0.5, **options)
    twin = clone(optimizer)
    assert (type(twin), twin.get_config()) == (optimizers.Adam, optimizer.get_config())


@pytest.mark.sampled(2)
@pytest.mark.parametrize("file", ["run.keras", "run.weights.h5"])
@pytest.mark.parametrize("name", NAMES)
def test_a_run_goes_from_stock_to_ours_and_back(name, file, tmp_path):
    extra = {"SGD": {"momentum": 0.5}, "RMSprop": {"momentum": 0.5, "centered": True}}.get(name, {})
    path, whole = tmp_path / file, model_with(getattr(keras.optimizers, name)(0.1, **extra))
    stepped(whole.optimizer, whole.trainable_variables, range(6))
    for at, library in enumerate([keras.optimizers, optimizers, keras.optimizers]):
        model = model_with(getattr(library, name)(0.1, **extra))
        model.optimizer.build(model.trainable_variables)
        if at:
            model.load_weights(path)
        stepped(model.optimizer, model.trainable_variables, [2 * at, 2 * at + 1])
        (model.save if file == "run.keras" else model.save_weights)(path)
    found = (values(x.weights) + state_of(x.optimizer) for x in (model, whole))
    assert_all_close(*found, model.optimizer)


def test_load_model_gives_our_class_and_can_give_stocks_without_lion_tf(tmp_path, monkeypatch):
    path, model = tmp_path / "run.keras", model_with(optimizers.SGD(0.1, 0.5))
    stepped(model.optimizer, model.trainable_variables, range(2))
    model.save(path)
    ours = keras.saving.load_model(path).optimizer
    monkeypatch.delitem(keras.saving.get_custom_objects(), "lion_tf.optimizers>SGD")
    stock = keras.saving.load_model(
        path, {"lion_tf.optimizers>SGD": keras.optimizers.SGD}
    ).optimizer
    assert (type(ours), type(stock)) == (optimizers.SGD, type(keras.optimizers.SGD()))
    for loaded in (ours, stock):
        assert_all_identical(values(loaded.variables), values(model.optimizer.variables))


def test_our_options_are_those_of_the_rule_and_are_saved():
    options = {"kahan": True, "slot_dtype": "float32", "schedule": lion_core.Schedule("linear", 9)}
    released = lion_tf.SGD(0.125, 0.5, like="keras", **options)
    optimizer, w = optimizers.SGD(0.125, 0.5, **options), variable(dtype="bfloat16")
    stepped(optimizer, [w], range(2))
    assert [v.dtype for v in optimizer.variables[2:]] == ["float32", "int16"]
    resumed = optimizers.SGD.from_config(optimizer.get_config())
    resumed.build([w])
    resumed.set_weights(values(optimizer.variables))
    expected = stepped(released, [variable(dtype="bfloat16")], range(4))
    assert_all_identical(stepped(resumed, [w], range(2, 4)), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "argument"), [("Muon", "exclude_layers"), ("Adafactor", "name")])
@pytest.mark.parametrize("options", [{"kahan": True}, {"slot_dtype": "float32"}], ids=str)
def test_our_options_for_the_rules_of_matrices(name, argument, options):
    def start():
        bias = keras.Variable(normal(2, shape=(7,)), dtype="bfloat16", name="bias")
        return [variable(0, "bfloat16", "matrix"), bias]

    optimizer = getattr(optimizers, name)(**arguments_for(name, argument), **options)
    optimizer, variables = type(optimizer).from_config(optimizer.get_config()), start()
    found = stepped(optimizer, variables, [0])
    twin = lion_tf.from_rule(lion_tf.snapshot(optimizer, variables).rule)
    assert_all_identical(found, stepped(twin, start(), [0]))
    wanted = "int16" if "kahan" in options else "float32"
    assert wanted in {v.dtype for v in optimizer._slots_of(variables[1]).values()}


@pytest.mark.sampled(1)
@pytest.mark.filterwarnings("error:.*differ")
@pytest.mark.parametrize("name", ["Muon", "Adafactor"])
def test_a_snapshot_takes_stocks_run_on_matrices_to_a_rule_and_back(name, tmp_path):
    stock, variables = getattr(keras.optimizers, name), of_each_kind()
    expected = stepped(stock(0.125), of_each_kind(), range(6))
    optimizer = stock(0.125)
    with lion_tf.record(optimizer, tmp_path, variables):
        stepped(optimizer, variables, range(2))
    snap = lion_tf.snapshot(optimizer, variables)
    assert all(entry.rule for entry in Trace(tmp_path).step(1).entries.values())
    for steps, later in (([2, 3], lion_tf.from_rule(snap.rule)), ([4, 5], stock(0.125))):
        lion_tf.restore(snap, later, variables)
        found = stepped(later, variables, steps)
        snap = lion_tf.snapshot(later, variables)
    assert_all_close(found, expected, optimizer)


def doubled(base, method):
    def update_step(self, gradient, variable, learning_rate):
        base.update_step(self, 2 * gradient, variable, learning_rate)

    def assign_sub(self, variable, value):
        base.assign_sub(self, variable, 2 * value)

    return type("Doubled", (base,), {method: locals()[method]})


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda library: doubled(library.SGD, "update_step")(0.1), "its own update_step"),
        (lambda library: doubled(library.SGD, "assign_sub")(0.1), "its own assign_sub"),
        (lambda library: library.SGD(0.1, weight_decay=-0.5), "weight_decay"),
    ],
)
def test_what_no_rule_computes_is_served_by_stock_with_one_warning(build, reason):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_as_stock(lambda library, _: build(library))
    (said,) = [str(x.message) for x in caught if "Keras takes" in str(x.message)]
    assert reason in said


@pytest.mark.parametrize("error", [TypeError, ValueError])
@pytest.mark.parametrize("inside", ["check_variables", "stepper"])
def test_any_other_error_is_not_swallowed(inside, error, monkeypatch):
    def fail(*args):
        raise error("a fault of ours")

    monkeypatch.setattr(BACKEND, inside, fail)
    with pytest.raises(error, match="a fault of ours"):
        stepped(optimizers.SGD(), [variable()], [0])


def test_an_option_or_a_step_that_would_be_ignored_is_refused():
    with pytest.raises(TypeError, match="own update_step"):
        doubled(optimizers.SGD, "update_step")(maximize=True)
    with pytest.raises(TypeError, match=r"Subclass one of lion_tf\.optimizers"):
        doubled(lion_tf.SGD, "update_step")()


@pytest.mark.sampled(4)
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("dtype", ["int8", "uint8", "float8_e4m3fn"])
@pytest.mark.parametrize("options", [{}, {"use_ema": True}, {"gradient_accumulation_steps": 2}])
@pytest.mark.parametrize("library", [optimizers, lion_tf])
def test_a_frozen_quantised_variable_may_be_in_the_list(library, options, dtype):
    makes_state = options or library is optimizers
    if makes_state and "float8" in dtype and keras.backend.backend() == "tensorflow":
        pytest.skip("Keras cannot make its own state for float8 on TensorFlow")
    ones = keras.ops.cast(keras.ops.ones(3), dtype)
    w, base = variable(), keras.Variable(ones, dtype=dtype, trainable=False, name="base")
    optimizer, grad = library.SGD(0.1, 0.5, **options), keras.ops.convert_to_tensor(normal([0, 0]))
    for _ in range(2):
        optimizer.apply([grad, None], [w, base])
    expected = stepped(library.SGD(0.1, 0.5, **options), [variable()], [0, 0])
    with pytest.raises(TypeError, match="base"):
        optimizer.apply([grad, keras.ops.ones(3)], [w, base])
    assert_all_identical(values([w]), expected)
    optimizer.finalize_variable_values([w, base])
    assert keras.ops.convert_to_numpy(keras.ops.cast(base, "float32")).tolist() == [1, 1, 1]
