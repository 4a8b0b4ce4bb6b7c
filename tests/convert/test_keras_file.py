"""`convert` on `.keras` files."""

import keras
import numpy as np
import pytest
from keras import layers, optimizers

import lion_tf
from lion_conformance import convert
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


def test_an_lr_far_below_zero_is_refused(path, capsys):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    saved(path, model, optimizers.SGD())
    model.optimizer.learning_rate = -0.5
    model.save(path)
    assert "the learning rate is -0.5" in refusal(capsys, path)
