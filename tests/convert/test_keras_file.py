"""`convert` on `.keras` files."""

import keras
import numpy as np
import pytest
from keras import layers, optimizers

import lion_tf
from lion_conformance import convert
from lion_conformance._cli.rule_text import parse_rule
from lion_core import SGD, AdamW, Lion, Part, Partition, Schedule
from tests.convert.support import assert_same_run, refusal
from tests.support.second_release import FOLDER

slow = pytest.mark.slow
COSINE = optimizers.schedules.CosineDecay(0.01, 10)


def functional():
    """It has a frozen layer, statistics, a shared layer, and layers of one shape."""
    tokens = keras.Input((3,), dtype="int32")
    x = layers.Embedding(5, 4, name="embed")(tokens)
    x = layers.Dense(4, trainable=False, name="frozen")(x)
    x = layers.MultiHeadAttention(2, 2, name="attention")(x, x)
    shared = layers.Dense(4, name="shared")
    x = layers.BatchNormalization(name="bn")(shared(shared(x)))
    return keras.Model(
        tokens, layers.Dense(4, name="head")(layers.LayerNormalization(name="ln")(x))
    )


def recurrent():
    inner = keras.Sequential([layers.Dense(4) for _ in range(11)], name="inner")
    both = layers.Bidirectional(layers.LSTM(2, return_sequences=True))
    parts = [layers.Embedding(5, 4), both, layers.Conv1D(4, 2), inner]
    return keras.Sequential([keras.Input((3,), dtype="int32"), *parts], name="outer")


class Subclass(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.second, self.first = layers.Dense(3, name="z"), layers.Dense(3, name="a")
        self.built or self(np.ones((1, 3)))

    def call(self, x):
        return self.first(self.second(x))


def saved(path, model, optimizer, **options):
    """Returns the live snapshot."""
    model.compile(optimizer, "mse")
    random = np.random.default_rng(0)
    for _ in range(2):
        grads = [random.normal(size=v.shape).astype("float32") for v in model.trainable_variables]
        model.optimizer.apply(list(map(keras.ops.array, grads)), model.trainable_variables)
    model.save(path, **options)
    return lion_tf.snapshot(model.optimizer, model)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.keras"


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.AdamW(COSINE, weight_decay=0.1, global_clipnorm=1.0),
        lambda: optimizers.SGD(momentum=0.9),
        pytest.param(lambda: optimizers.SGD(), marks=slow),
        pytest.param(lambda: optimizers.Adam(amsgrad=True, use_ema=True), marks=slow),
        pytest.param(lambda: optimizers.RMSprop(momentum=0.5, centered=True), marks=slow),
        pytest.param(lambda: optimizers.Nadam(), marks=slow),
        pytest.param(lambda: optimizers.Adafactor(), marks=slow),
        pytest.param(lambda: optimizers.Lamb(gradient_accumulation_steps=2), marks=slow),
        pytest.param(lambda: optimizers.LossScaleOptimizer(optimizers.Lion()), marks=slow),
        pytest.param(lambda: lion_tf.optimizers.Adam(), marks=slow),
        pytest.param(lambda: lion_tf.Prodigy(d_coef=1e3), marks=slow, id="Prodigy"),
        pytest.param(lambda: lion_tf.ScheduleFreeAdamW(0.1), marks=slow, id="ScheduleFree"),
        pytest.param(
            lambda: lion_tf.from_rule(AdamW(no_decay=["bias"], schedule=Schedule("cosine", 9))),
            marks=slow,
        ),
        pytest.param(
            lambda: lion_tf.from_rule(Partition([Part(SGD(), "embed"), Lion()])), marks=slow
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:the moving average")
def test_each_optimizer(path, make):
    live = saved(path, functional(), make())
    assert_same_run(snap := convert(path, path.with_name("out"), no_decay=None), live)
    assert snap.recipe == live.recipe
    assert {"frozen/kernel", "bn/moving_mean"} < snap.untrained.keys()


@slow
def test_nested_and_recurrent_layers_in_a_folder(tmp_path):
    live = saved(tmp_path / "model", recurrent(), optimizers.Adam(), zipped=False)
    assert_same_run(convert(tmp_path / "model"), live, lambda name: name.removeprefix("outer/"))


def test_what_keras_does_not_save_is_asked_for(path, capsys):
    model, optimizer = Subclass(), optimizers.AdamW(COSINE)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    live = saved(path, model, optimizer)
    assert "Give --names" in refusal(capsys, path)
    names = [variable.path for variable in model.trainable_variables]
    with pytest.warns(UserWarning, match="exclude_from_weight_decay: give --no-decay"):
        convert(path, names=names)
    assert_same_run(snap := convert(path, names=names, no_decay=["bias"]), live)
    assert (snap.recipe.lr, snap.recipe.schedule) == (0.01, Schedule("cosine", 10))

    whole = path.read_bytes()
    path.write_bytes(whole[:-200])
    assert "truncated" in refusal(capsys, path)
    bias = model.first.kernel.numpy().tobytes()
    path.write_bytes(whole.replace(bias, bytes(len(bias))))
    assert "fails its checksum" in refusal(capsys, path)
    Subclass().save(path)
    assert "not compiled" in refusal(capsys, path)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("again", [False, True], ids=["as released", "saved again"])
@pytest.mark.parametrize("name", ["partition-set", "muon", "bfloat16", "drop-in-int8"])
def test_a_released_file_gives_the_run_that_keras_loads(name, again, path):
    file = FOLDER / "keras" / f"{name}.keras"
    model = keras.saving.load_model(file)
    if again:
        model.save(file := path)
    live = lion_tf.snapshot(model.optimizer, model)
    assert_same_run(convert(file), live, lambda x: x.removeprefix("model/"))


def test_an_lr_far_below_zero_is_kept(path):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    saved(path, model, optimizers.SGD())
    model.optimizer.learning_rate = -0.5
    model.save(path)
    assert convert(path).rule.lr == -0.5


def sequential(*parts):
    return keras.Sequential([keras.Input((3,)), *parts], name="net")


def bare(name):
    return name.removeprefix("net/")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("wrapped", [True, False], ids=["by the user", "by compile"])
def test_the_loss_scale_and_the_averages_are_kept(path, wrapped):
    model, inner = sequential(layers.Dense(2, name="head")), optimizers.Adam(use_ema=True)
    model.dtype_policy = "float32" if wrapped else "mixed_float16"
    model.compile(optimizers.LossScaleOptimizer(inner, 64.0, 3) if wrapped else inner, "mse")
    for _ in range(4):
        model.optimizer.apply([1.0 * x for x in model.weights], model.weights)
    model.save(path)
    snap = convert(path)
    assert snap._header.loss_scale[:3] == ((128, 1, 3) if wrapped else (2**15, 4, 2000))
    assert snap._header.averages[1:] == (4, 0.99, False)
    for own, average in zip(model.weights, inner._model_variables_moving_average, strict=True):
        np.testing.assert_array_equal(snap.averages[bare(own.path)], average.numpy())


class Parametric(layers.Layer):
    """With a counter and a constant, which the config does not show to be untrained."""

    def build(self, shape):
        self.calls = self.add_weight((), "zeros", "int32", trainable=False, name="variable_1")
        self.table = self.add_weight((7,), "ones", trainable=False, name="variable_2")
        self.kernel = self.add_weight((3, 3), name="variable_0")

    def call(self, x):
        return x @ self.kernel


class LossHead(layers.Dense):
    pass


def test_a_layer_may_have_any_name(path):
    model = sequential(Parametric(name="metrics"), LossHead(2, name="optimizer"))
    live = saved(path, model, optimizers.Adam())
    assert_same_run(found := convert(path), live, bare)
    assert found.untrained["metrics/variable_2"].shape == (7,)


@slow
def test_merged_lora_factors_are_named_as_the_cause(path, capsys):
    for model in (sequential(layers.Dense(3)), Subclass()):
        model.layers[0].enable_lora(2)
        saved(path, model, optimizers.Adam())
        assert "lion_tf.snapshot of the live run" in refusal(capsys, path)


@slow
@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_an_optimizer_without_its_config_is_asked_for(tmp_path, capsys, name):
    model, path = sequential(layers.Dense(2), layers.Dense(2)), tmp_path / name
    model.optimizer = optimizers.Adam(0.5, beta_2=0.9)
    model.optimizer.learning_rate = 0.25
    model.optimizer.apply([1.0 * x for x in model.weights], model.weights)
    (model.save if name.endswith("keras") else model.save_weights)(path)
    assert "without its config" in refusal(capsys, path)
    found = convert(path, optimizer="keras.optimizers.Adam(0.5, beta_2=0.9)")
    assert_same_run(found, lion_tf.snapshot(model.optimizer, model), bare)
    for wrong in ("keras.optimizers.Lion()", "keras.optimizers.Adam(amsgrad=True)"):
        assert "stored by position" in refusal(capsys, path, "--optimizer", wrong)
    assert "a call such as" in refusal(capsys, path, "--optimizer", "optax.adam(0.1)")


@slow
def test_one_of_a_gans_optimizers_is_asked_for(path, capsys):
    model = Subclass()
    model.compile()
    model.save(path)
    assert "never built" in refusal(capsys, path)
    model.g_opt, model.critic = optimizers.Adam(), optimizers.SGD(momentum=0.5)
    for optimizer, layer in ((model.g_opt, model.first), (model.critic, model.second)):
        optimizer.apply([1.0 + x for x in layer.weights], layer.weights)
    model.save(path)
    assert "optimizers 'critic', 'g_opt'" in refusal(capsys, path)
    choice = "critic=keras.optimizers.SGD(momentum=0.5)"
    assert "Give --names" in refusal(capsys, path, "--optimizer", choice)
    found = convert(path, optimizer=choice, names=[x.path for x in model.second.weights])
    assert_same_run(found, lion_tf.snapshot(model.critic, model.second))


@slow
def test_an_optimizer_in_another_order_than_the_model_is_asked_about(path, capsys):
    model = sequential(layers.Dense(3), layers.Dense(3))
    model.compile(optimizers.Adam(), "mse")
    backwards = model.weights[::-1]
    model.optimizer.apply([1.0 + x for x in backwards], backwards)
    model.save(path)
    assert "unlike the model" in refusal(capsys, path)
    found = convert(path, names=[x.path for x in backwards])
    assert_same_run(found, lion_tf.snapshot(model.optimizer, model))


@slow
@pytest.mark.parametrize("kind", [lion_tf.Lion, lion_tf.optimizers.Adam])
def test_our_optimizers_save_what_shows_their_order(path, capsys, kind):
    live = saved(path, model := Subclass(name="net"), kind())
    names = [variable.path for variable in model.trainable_variables]
    found = convert(path)
    assert_same_run(found, live, lambda name: "/".join(name.split("/")[-2:]))
    with pytest.raises(ValueError, match="was saved for"):
        convert(path, names=names[2:] + names[:2])


@slow
def test_the_config_shows_layouts_and_what_runs_in_turn(path):
    up = [layers.Conv1DTranspose(3, 2, name=f"up{at}") for at in (2, 1)]
    head = keras.Sequential([layers.Dense(3, name=f"fc{at}") for at in (1, 2)], name="head")
    live = saved(path, sequential(layers.Reshape((1, 3)), *up, head), optimizers.Adam())._header
    found = convert(path)._header
    assert found.layouts == {bare(name): x for name, x in live.layouts.items()}
    assert found.in_turn == {bare(name): x for name, x in live.in_turn.items()}
    assert (found.layouts["up1/kernel"], found.in_turn["up1"]) == ("adjoint", False)


@slow
def test_a_pretrained_inner_models_optimizer_is_passed_over(path):
    inner = keras.Sequential([keras.Input((3,)), layers.Dense(3, name="base")], name="inner")
    saved(path, inner, optimizers.Lion())
    inner.trainable = False
    live = saved(path, sequential(inner, layers.Dense(3)), optimizers.Muon())
    found = convert(path, no_decay=None)
    assert (len(found.weights), len(found.untrained), found.recipe) == (2, 2, live.recipe)
    assert parse_rule(repr(found.rule)) == found.rule


@slow
def test_a_vocabulary_that_is_left_out_is_named(path):
    (words := layers.TextVectorization(output_sequence_length=2)).adapt(["a b"])
    model = keras.Sequential([keras.Input((1,), dtype="string"), words, layers.Embedding(5, 3)])
    model.compile(optimizers.Adam())
    model.optimizer.build(model.trainable_variables)
    model.save(path)
    with pytest.warns(UserWarning, match="vocabularies"):
        convert(path)
