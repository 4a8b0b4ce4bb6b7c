"""`record` in each framework: what it writes, and that the run stays as it was."""

import copy
import inspect
import pickle
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import tensorflow as tf
import torch
from flax import nnx

import lion_core
import lion_jax
import lion_tf
import lion_torch
from lion_porting.diff.replay import RunReplay
from lion_porting.trace import Trace

from . import ports
from .quick import quick_jit
from .test_stock import stock_optimizers

DATA = ports.batches(4)
GRADS = np.float32(np.random.default_rng(0).normal(size=(6, 5)))


def replayed(folder):
    """The steps of a trace, each of which its own rule must explain."""
    steps, replay = list(Trace(folder)), RunReplay()
    for loaded in steps:
        assert all(entry.rule for entry in loaded.step.entries.values())
        replay.load(loaded)
        replay.follow(loaded, loaded.step.entries)
    assert replay.miss is None
    return steps


def numbers(steps):
    return [loaded.step.number for loaded in steps]


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize(
    "make",
    [
        partial(
            lion_torch.Lamb, weight_decay=0.1, no_decay=lion_core.NoDecay(max_rank=1), fused=False
        ),
        partial(
            torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True
        ),  # Alters grads.
    ],
)
def test_torch_runs_as_before(tmp_path, make):
    plain, model = ports.torch_model(), ports.torch_model()
    optimizer = make(model.parameters())
    lion_torch.record(optimizer, tmp_path, model, start=3)
    expected = ports.train_torch(plain, make(plain.parameters()), DATA)
    assert_same(ports.train_torch(model, optimizer, DATA), expected)
    steps = replayed(tmp_path)
    assert numbers(steps) == [3, 4]
    assert list(steps[-1].after) == [name for name, _ in model.named_parameters()]
    assert_same(steps[-1].after.values(), expected)


@pytest.mark.parametrize("library", ["torch", "keras", "optax"])
def test_every_stock_optimizer_is_explained_by_its_rule(tmp_path, library):
    """From the second step on, so that the trace has to start with the slots."""
    for kind, stock in stock_optimizers(library).items():
        folder, start = tmp_path / kind._name, np.linspace(-1, 1, 5, dtype=np.float32)
        if library == "torch":
            w = torch.tensor(start, requires_grad=True)
            lion_torch.record(optimizer := stock([w], lr=0.1), folder, {"w": w}, start=2)
            for grad in GRADS[:3]:
                w.grad = torch.tensor(grad)
                optimizer.step()
        elif library == "keras":
            w = keras.Variable(start, name="w")
            lion_tf.record(optimizer := stock(0.1), folder, start=2)
            for grad in GRADS[:3]:
                optimizer.apply([tf.constant(grad)], [w])
        else:
            recorded = lion_jax.record(stock(0.1), folder, kind(0.1, like="optax"), start=2)
            take_steps(recorded, {"w": jnp.asarray(start)}, GRADS[:3])
        assert [type(loaded.step.entries["w"].rule) for loaded in replayed(folder)] == [kind] * 2


def test_torch_closures_schedulers_and_closing(tmp_path):
    w = torch.ones(5, requires_grad=True)
    optimizer = torch.optim.Adam([w], lr=0.5)
    halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def closure(grad):
        w.grad = torch.tensor(grad)
        return 7

    with lion_torch.record(optimizer, tmp_path):
        assert optimizer.step(partial(closure, GRADS[0])) == 7
        halving.step()
        optimizer.step(closure=partial(closure, GRADS[1]))
    optimizer.step()
    steps, name = replayed(tmp_path), "param_groups[0]['params'][0]"
    assert_same([loaded.grads[name] for loaded in steps], GRADS[:2])
    assert [loaded.step.entries[name].lr for loaded in steps] == [0.5, 0.25]


@pytest.mark.parametrize("fused", [False, True])
def test_torch_grad_scaler(tmp_path, fused):
    w = torch.ones(5, requires_grad=True)
    optimizer, scaler = torch.optim.Adam([w], fused=fused), torch.amp.GradScaler("cpu")
    lion_torch.record(optimizer, tmp_path, {"w": w})
    for grad in (GRADS[0], GRADS[1] * np.inf, GRADS[2]):
        optimizer.zero_grad()
        scaler.scale(w @ torch.tensor(grad)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same([loaded.grads["w"] for loaded in replayed(tmp_path)], GRADS[[0, 2]])


@pytest.mark.sampled
@pytest.mark.parametrize("make", [torch.optim.Adam, partial(lion_torch.Adam, fused=False)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_torch_dtypes_and_missing_gradients(tmp_path, make, dtype):
    named = {name: torch.linspace(-1, 1, 5).to(dtype).requires_grad_() for name in "ab"}
    optimizer = make(named.values(), lr=0.1)
    lion_torch.record(optimizer, tmp_path, named, start=2)
    for at, grad in enumerate(torch.tensor(GRADS).to(dtype)):
        named["a"].grad, named["b"].grad = grad, grad if at % 2 else None
        optimizer.step()
    assert [list(loaded.grads) for loaded in replayed(tmp_path)][:2] == [["a", "b"], ["a"]]


def test_torch_subclass_has_no_rule_and_one_step_a_call(tmp_path):
    class Doubled(torch.optim.SGD):
        def step(self):
            super().step()
            super().step()

    w = torch.zeros(5, requires_grad=True)
    optimizer, w.grad = Doubled([w], lr=0.5), torch.tensor(GRADS[0])
    lion_torch.record(optimizer, tmp_path, {"w": w})
    optimizer.step()
    (loaded,) = Trace(tmp_path)
    assert loaded.step.entries["w"] == (None, 0.5, 0)
    assert_same([loaded.after["w"]], [-GRADS[0]])


def test_torch_sketches_only_what_is_trained_on_and_leaves_nothing_behind(tmp_path):
    model, backward = ports.torch_model(), torch.autograd.backward
    optimizer, (x, y) = torch.optim.SGD(model.parameters()), DATA
    with lion_torch.record(optimizer, tmp_path, model):
        model(torch.tensor(x[1]))
        with torch.no_grad():
            model(torch.tensor(x[2]))
        (loss := ports.torch_loss(model, x[0], y[0])).backward()
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            ports.torch_loss(twin, x[3], y[3]).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    forward = Trace(tmp_path).step(1).forward()
    assert (forward.passes, forward.numbers("loss")) == (1, [loss.item()])
    assert forward.numbers("grad norm") == [pytest.approx(norm.item())]
    assert np.isin(forward.points[0].values, x[0]).all()
    assert not any(x._forward_hooks or x._forward_pre_hooks for x in model.modules())
    assert torch.autograd.backward in (backward, inspect.unwrap(backward))


@pytest.mark.slow
def test_torch_compiles_a_watched_model_whole(tmp_path):
    model = torch.compile(ports.torch_model(), backend="aot_eager", fullgraph=True)
    with lion_torch.record(optimizer := torch.optim.SGD(model.parameters()), tmp_path, model):
        ports.train_torch(model, optimizer, DATA)
    assert numbers(replayed(tmp_path)) == [1, 2, 3, 4]


def test_jax_observes_under_jit(tmp_path):
    params = {"w": jnp.ones(5)}
    with lion_jax.record(optax.sgd(0.1), tmp_path) as optimizer:

        @quick_jit
        def step(x):
            loss, grads = jax.value_and_grad(lambda params: params["w"] @ x)(params)
            optimizer.observe(x, loss=loss)
            return optimizer.update(grads, optimizer.init(params), params)

        step(jnp.arange(5.0))
        with pytest.raises(TypeError, match="the loss must be a tensor, got str"):
            optimizer.observe(loss="10")
    assert Trace(tmp_path).step(1).forward().numbers("loss") == [10]


def test_bad_arguments_leave_no_folder(tmp_path):
    folder, optimizer = tmp_path / "trace", torch.optim.SGD(ports.torch_model().parameters())
    with pytest.raises(ValueError, match="not a parameter of the model"):
        lion_torch.record(optimizer, folder, ports.torch_model())
    for adapter in (lion_torch, lion_tf, lion_jax):
        with pytest.raises(TypeError, match="optimizer must be"):
            adapter.record("adam", folder)
    with pytest.raises(ValueError, match="knows its rule"):
        lion_jax.record(lion_jax.lion(), folder, lion_core.Lion())
    assert not folder.exists()


@pytest.mark.parametrize("ours", [True, False])
def test_jax_runs_as_before(tmp_path, ours):
    schedule = optax.linear_schedule(0.1, 0, 10)
    if ours:
        optimizer, described = lion_jax.lion(schedule, b1=lambda count: 0.9 - count / 10), {}
    else:
        optimizer = optax.adam(schedule)
        described = {"rule": lion_core.Adam(like="optax"), "learning_rate": schedule}
    expected = ports.train_jax(optimizer, DATA)
    recorded = lion_jax.record(optimizer, tmp_path, **described, last=2)
    assert_same(ports.train_jax(recorded, DATA), expected)
    steps = replayed(tmp_path)
    assert numbers(steps) == [3, 4]
    assert_same(steps[-1].after.values(), expected)
    assert steps[-1].step.entries["mix/kernel"].lr == pytest.approx(0.07)


def take_steps(optimizer, params, grads):
    def step(carry, grad):
        updates, state = optimizer.update({"w": grad}, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), grads)
    jax.effects_barrier()
    return params


def test_jax_scan_and_accumulation(tmp_path):
    rule = lion_core.Adam(like="optax")
    optimizer = optax.MultiSteps(lion_jax.record(optax.adam(1e-3), tmp_path, rule), 2)
    params = take_steps(optimizer, {"w": jnp.ones(5)}, GRADS)
    steps = replayed(tmp_path)
    means = GRADS.reshape(3, 2, 5).mean(axis=1)
    np.testing.assert_allclose([loaded.grads["w"] for loaded in steps], means, atol=1e-6)
    np.testing.assert_allclose(steps[-1].after["w"], params["w"], rtol=2e-7)
    with pytest.raises(ValueError, match=r"MultiSteps\(record"):
        lion_jax.record(optax.MultiSteps(optax.sgd(1), 2), tmp_path / "outside").init(params)


def test_jax_injected_lr_and_a_second_run(tmp_path):
    injected = optax.inject_hyperparams(optax.sgd)(lambda count: 1 / (count + 1.0))
    optimizer = lion_jax.record(injected, tmp_path)
    take_steps(optimizer, {"w": jnp.ones(5)}, GRADS[:2])
    with pytest.warns(UserWarning, match="went from step 3 to step 1"):
        take_steps(optimizer, {"w": jnp.zeros(5)}, GRADS[:2])
    assert [loaded.step.entries["w"].lr for loaded in Trace(tmp_path)] == [1, 0.5]


def test_jax_shards(tmp_path):
    mesh = jax.sharding.Mesh(jax.devices(), ("x",))
    halves = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    params = {"w": jax.device_put(jnp.ones(4), halves)}
    params = take_steps(lion_jax.record(lion_jax.lion(), tmp_path), params, GRADS[:2, :4])
    assert_same([replayed(tmp_path)[-1].after["w"]], [params["w"]])


def test_flax_and_equinox_give_their_names(tmp_path):
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    recorded = lion_jax.record(lion_jax.sgd(), tmp_path / "nnx")
    optimizer = nnx.Optimizer(model, recorded, wrt=nnx.Param)
    optimizer.update(model, nnx.state(model, nnx.Param))
    mlp = eqx.nn.MLP(2, 2, 2, 0, key=jax.random.key(0))
    recorded, arrays = (
        lion_jax.record(lion_jax.sgd(), tmp_path / "eqx"),
        eqx.filter(mlp, eqx.is_array),
    )
    eqx.filter_jit(recorded.update)(arrays, recorded.init(arrays), arrays)
    jax.effects_barrier()
    assert list(replayed(tmp_path / "nnx")[0].after) == ["bias", "kernel"]
    assert set(replayed(tmp_path / "eqx")[0].after) == {"layers/0/weight", "layers/0/bias"}


@pytest.mark.parametrize("jit_compile", [False, True])
def test_keras_fit_runs_as_before(tmp_path, jit_compile):
    make = partial(keras.optimizers.SGD, 0.1, momentum=0.9)
    expected = ports.fit_keras(ports.keras_model(), make(), DATA, jit_compile=jit_compile)
    model, optimizer = ports.keras_model(), make()
    record = partial(lion_tf.record, optimizer, tmp_path / "trace", model, start=2, stop=4)
    assert_same(ports.fit_keras(model, optimizer, DATA, record, jit_compile=jit_compile), expected)
    steps = replayed(tmp_path / "trace")
    assert numbers(steps) == [2, 3, 4]
    assert_same([steps[-1].after[variable.path] for variable in model.weights], expected)
    model.save(tmp_path / "model.keras")
    assert_same(keras.saving.load_model(tmp_path / "model.keras").get_weights(), expected)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_keras_closing_during_fit_leaves_nothing_behind(tmp_path, jit_compile):
    model, optimizer = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1)]), lion_tf.SGD()
    model.compile(optimizer, "mse", jit_compile=jit_compile)
    recording = lion_tf.record(optimizer, tmp_path, model)
    close = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: recording.close())
    model.fit(GRADS, GRADS[:, 0], epochs=2, verbose=0, callbacks=[close])
    assert (numbers(replayed(tmp_path)), int(optimizer.iterations)) == ([1], 2)
    held = [*vars(model).values(), *vars(optimizer).values()]
    assert not [value for value in held if isinstance(value, partial)]


def test_keras_closing_one_recording_leaves_a_later_one(tmp_path):
    w, optimizer = tf.Variable(tf.ones(5), name="w"), keras.optimizers.SGD()
    first = lion_tf.record(optimizer, tmp_path / "first")
    lion_tf.record(optimizer, tmp_path / "second")
    optimizer.apply([w * 1], [w])
    first.close()
    optimizer.apply([w * 1], [w])
    assert [numbers(replayed(tmp_path / name)) for name in ("first", "second")] == [[1], [1, 2]]


def test_keras_s_nadam_in_16_bits_has_a_scalar_slot_in_32(tmp_path):
    w, optimizer = keras.Variable(np.ones(5), dtype="bfloat16", name="w"), keras.optimizers.Nadam()
    lion_tf.record(optimizer, tmp_path, start=2)
    for grad in GRADS[:2]:
        optimizer.apply([tf.cast(grad, w.dtype)], [w])
    assert numbers(replayed(tmp_path)) == [2]
    snap = lion_tf.snapshot(optimizer, [w])
    assert snap._slot("mu_product")["w"].dtype == np.float32
    lion_tf.restore(snap, again := keras.optimizers.Nadam(), [w])
    assert again._u_product.numpy() == optimizer._u_product.numpy() != 1


@pytest.mark.parametrize("compiled", [lambda f: f, tf.function])
def test_keras_raw_loop_with_loss_scale_and_accumulation(tmp_path, compiled):
    w = tf.Variable(tf.ones(5), name="w")
    inner = lion_tf.SGD(momentum=0.9, gradient_accumulation_steps=2)
    optimizer = keras.optimizers.LossScaleOptimizer(inner, initial_scale=8.0)
    optimizer.build([w])
    lion_tf.record(optimizer, tmp_path)
    step = compiled(lambda grad: optimizer.apply([8 * grad], [w]))
    for grad in GRADS[:4]:
        step(tf.constant(grad))
    steps = replayed(tmp_path)
    assert_same([loaded.grads["w"] for loaded in steps], (GRADS[:4:2] + GRADS[1:4:2]) / 2)
    assert_same([steps[-1].after["w"]], [w.numpy()])


def test_keras_sparse_gradients_are_recorded_dense(tmp_path):
    w, optimizer = tf.Variable(tf.ones((3, 1)), name="w"), keras.optimizers.SGD()
    lion_tf.record(optimizer, tmp_path)
    optimizer.apply([tf.IndexedSlices(tf.ones((2, 1)), tf.constant([1, 1]), tf.shape(w))], [w])
    assert replayed(tmp_path)[0].grads["w"].tolist() == [[0], [2], [0]]


def test_keras_says_what_it_cannot_follow(tmp_path):
    w, optimizer = tf.Variable(tf.ones(5)), keras.optimizers.SGD()
    optimizer.build([w])
    lion_tf.record(optimizer, tmp_path / "xla")
    with pytest.raises(ValueError, match="XLA cannot call Python"):
        tf.function(lambda: optimizer.apply([w * 1], [w]), jit_compile=True)()
    with tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU")).scope():
        optimizer = keras.optimizers.SGD()
    with pytest.raises(ValueError, match="several replicas"):
        lion_tf.record(optimizer, tmp_path / "mirrored")
