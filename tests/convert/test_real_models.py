"""Hugging Face's models into fresh flax and Keras ones. The outputs show if the weights arrived."""

import json
import re
from functools import cache

import jax
import keras
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import lion_jax
import lion_tf
import lion_torch
from lion_core import Snapshot
from tests.convert import flax_models, hugging_face, keras_models
from tests.convert.support import decay_groups
from tests.porting.quick import quick_jit
from tests.support.command import main

pytestmark = pytest.mark.filterwarnings("error:the restored run")
slow = pytest.mark.slow


def inputs_of(name):
    own = hugging_face.IMAGES.permute(0, 2, 3, 1) if name == "resnet" else hugging_face.TOKENS
    return own.numpy()


def logits_of(model):
    return model.eval()(**hugging_face.batch(model)).logits.detach().numpy()


@cache
def source(name):
    """No two tensors are alike, and each first moment is twice its weight."""
    model = hugging_face.model(name)
    optimizer = torch.optim.AdamW(decay_groups(model))
    for x in (*model.parameters(), *model.buffers()) if name == "resnet" else model.parameters():
        if x.is_floating_point():
            x.data += 0.2 * torch.randn_like(x).clamp(-3, 3)
    for p in model.parameters():
        optimizer.state[p] = {"step": 3, "exp_avg": 2 * p.data, "exp_avg_sq": p.data**2}
    return lion_torch.snapshot(optimizer, model), logits_of(model)


def into_jax(snap, params, statistics, mapping):
    recipe, more = snap.recipe, {"batch_stats": statistics}
    state = quick_jit(lion_jax.from_rule(recipe).init)(params)
    state, params, statistics = lion_jax.restore(snap, state, params, recipe, mapping, True, **more)
    return params, statistics, lion_jax.snapshot(state, params, recipe, batch_stats=statistics)


def zeros(shapes):
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def into_linen(snap, model, inputs, mapping=None):
    """Each of these returns the outputs, and a snapshot of the restored run."""
    fresh = zeros(jax.eval_shape(model.init, jax.random.key(0), inputs))
    params, statistics, back = into_jax(
        snap, fresh["params"], fresh.get("batch_stats", {}), mapping
    )
    return quick_jit(model.apply)({"params": params, "batch_stats": statistics}, inputs), back


def into_nnx(snap, kind, inputs):
    model = kind(rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, lion_jax.from_rule(snap.recipe), wrt=nnx.Param)
    params, statistics = nnx.state(model, nnx.Param, nnx.BatchStat)
    run = optimizer.opt_state, params, snap.recipe
    state, params, statistics = lion_jax.restore(snap, *run, weights=True, batch_stats=statistics)
    nnx.update(model, params, statistics)
    optimizer.opt_state = state
    back = lion_jax.snapshot(optimizer.opt_state, params, snap.recipe, batch_stats=statistics)
    return nnx.jit(kind.__call__)(model, inputs), back


def into_keras(snap, make, inputs):
    model, optimizer = make(), lion_tf.from_rule(snap.recipe)
    lion_tf.restore(snap, optimizer, model, weights=True)
    outputs = keras.ops.convert_to_numpy(model(inputs))
    if outputs.shape[-1] == hugging_face.WIDTH:  # The head is tied.
        outputs = outputs @ snap.weights["transformer.wte.weight"].T
    return outputs, lion_tf.snapshot(optimizer, model)


@pytest.mark.parametrize(
    ("name", "into", "model"),
    [
        ("gpt2", into_linen, flax_models.GPT2()),
        pytest.param("gpt2", into_nnx, flax_models.NnxGPT2, marks=slow),
        pytest.param("gpt2", into_keras, keras_models.gpt2, marks=slow),
        pytest.param("llama", into_linen, flax_models.Llama(), marks=slow),
        pytest.param("llama", into_nnx, flax_models.NnxLlama, marks=slow),
        ("llama", into_keras, keras_models.llama),
        ("resnet", into_linen, flax_models.ResNet()),
        pytest.param("resnet", into_nnx, flax_models.NnxResNet, marks=slow),
        pytest.param("resnet", into_keras, keras_models.resnet, marks=slow),
    ],
)
def test_there_and_back_with_no_mapping(name, into, model):
    snap, expected = source(name)
    outputs, back = into(snap, model, inputs_of(name))
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=2e-5 * abs(expected).max())
    for own, weight in back.weights.items():
        np.testing.assert_array_equal(back._slot("exp_avg")[own], 2 * weight)

    fresh = hugging_face.model(name)
    optimizer = lion_torch.from_rule(back.recipe, fresh.named_parameters())
    lion_torch.restore(back, optimizer, fresh, weights=True)
    np.testing.assert_array_equal(logits_of(fresh), expected)


@slow
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_keras_hubs_own_classes(name):
    """It is no test dependency: it pins TensorFlow, and lags behind Keras."""
    models = pytest.importorskip("keras_hub", exc_type=ImportError).models
    sizes = [getattr(hugging_face, x) for x in ("VOCABULARY", "LAYERS", "HEADS", "WIDTH")]
    if name == "gpt2":
        model = models.GPT2Backbone(*sizes, 4 * hugging_face.WIDTH, 0.0, hugging_face.LENGTH)
    else:
        model = models.LlamaBackbone(*sizes, hugging_face.HIDDEN, 2)
    (snap, expected), tokens = source(name), inputs_of(name)
    lion_tf.restore(snap, lion_tf.from_rule(snap.recipe), model, weights=True)
    hidden = model({"token_ids": tokens, "padding_mask": np.ones_like(tokens)})
    outputs = keras.ops.convert_to_numpy(model.token_embedding(hidden, reverse=True))
    np.testing.assert_allclose(outputs, expected, atol=1e-4)


def test_what_is_ambiguous_is_printed_as_a_mapping_to_edit(tmp_path):
    (snap, expected), inputs = source("llama"), inputs_of("llama")
    model, file = flax_models.Llama(("left", "right", "last")), tmp_path / "mapping.json"
    with pytest.raises(ValueError, match="cannot tell where 4 of") as error:
        into_linen(snap, model, inputs)
    draft = str(error.value)[str(error.value).rindex("\n{") :]
    assert [*json.loads(draft)] == ["LlamaBlock_*/left/kernel", "LlamaBlock_*/right/kernel"]
    file.write_text(draft)
    with pytest.raises(ValueError, match=r'still has a "\?"'):
        into_linen(snap, model, inputs, file)
    for choice in ("gate_proj", "up_proj"):
        draft = re.sub(rf'"\?[^"]* (\S*{choice}\S*) [^"]*"', r'"\1"', draft, count=1)
    file.write_text(draft.replace("\n", "\r\n"), encoding="utf-8-sig")
    np.testing.assert_allclose(into_linen(snap, model, inputs, file)[0], expected, atol=1e-4)


def distance(a, b):
    gaps = jax.tree.leaves(jax.tree.map(np.subtract, a, b))
    return np.sqrt(sum(np.square(gap).sum() for gap in gaps))


@pytest.mark.parametrize(
    ("name", "model"),
    [("gpt2", flax_models.GPT2()), pytest.param("llama", flax_models.Llama(), marks=slow)],
)
def test_a_trainers_run_goes_on_in_jax_with_nothing_retyped(tmp_path, name, model):
    options = {"lr_scheduler_type": "cosine", "warmup_steps": 12, "max_grad_norm": 0.5}
    hugging_face.trained(hugging_face.model(name), tmp_path, 20, save_steps=10, **options)
    for step in (10, 20):
        assert main(["convert", f"{tmp_path}/checkpoint-{step}", f"{tmp_path}/{step}"]) == 0
    snap, tokens = Snapshot.load(tmp_path / "10"), inputs_of(name)
    tx = lion_jax.from_rule(snap.recipe)
    fresh = zeros(jax.eval_shape(model.init, jax.random.key(0), tokens))
    start = tx.init(fresh), fresh, snap.recipe
    state, params = lion_jax.restore(snap, *start, weights=True)
    _, goal = lion_jax.restore(Snapshot.load(tmp_path / "20"), *start, weights=True)

    def loss(params):
        logits = model.apply(params, tokens)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @quick_jit
    def step(params, state):
        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    travel = distance(params, goal)
    for _ in range(10):
        params, state = step(params, state)
    assert distance(params, goal) < 1e-3 * travel
