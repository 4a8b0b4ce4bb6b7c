"""A restored model gives the outputs of the saved one: with its buffers and its frozen weights."""

from collections import OrderedDict

import equinox as eqx
import flax.linen as fl
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from keras import layers
from torch import nn
from torch.nn.utils import parametrizations, prune

import lion_jax
import lion_tf
import lion_torch
from lion_core import Snapshot

from .models import RULE, Keras, Torch, assert_same_outputs, equinox, linen, nnx_state, noise

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SHAPE = (3, 4)


class Centred(nn.Module):
    def __init__(self, name="mean", persistent=True):
        super().__init__()
        self.register_buffer(name, torch.randn(4), persistent)
        self.register_buffer("order", torch.randperm(4), persistent)

    def forward(self, x):
        return (x - next(self.buffers()))[:, self.order]


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keep", torch.rand(4) < 0.5)
        self.register_buffer("codes", torch.randint(-128, 127, (4,), dtype=torch.int8))
        self.register_buffer("narrow", torch.randn(4).to(torch.float8_e4m3fn))
        self.register_buffer("spread", torch.randn(1).expand(4))

    def forward(self, x):
        return x * self.keep + self.codes + self.narrow.float() + self.spread


TORCH = {
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "older spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "pruned": lambda: prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5),
    "frozen": lambda: nn.Linear(4, 4).requires_grad_(False),
    "registered mean": Centred,
    "not persistent": lambda: Centred(persistent=False),
    "other dtypes": Odd,
    "cumulative batch norm": lambda: nn.BatchNorm1d(4, momentum=None, affine=False),
}


@pytest.mark.parametrize("wrapped", [False, True], ids=["same names", "other names"])
@pytest.mark.parametrize("name", TORCH)
def test_torch_to_torch(name, wrapped, tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 4), TORCH[name](), TORCH[name](), nn.Linear(4, 2))

    home, fresh = make(0), make(1)
    home(torch.randn(SHAPE))
    Torch(home).snapshot().save(tmp_path / "run")
    run = Torch(nn.Sequential(OrderedDict(module=fresh)) if wrapped else fresh)
    run.restore(Snapshot.load(tmp_path / "run"))
    for key, value in home.state_dict().items():
        assert torch.equal(fresh.state_dict()[key].float(), value.float()), key
    if not (wrapped and name == "not persistent"):  # Those go by their very names.
        assert_same_outputs(Torch(home), run, SHAPE)


def keras_model():
    first = [layers.Normalization(), layers.Dense(4, trainable=False), layers.Normalization()]
    return Keras(
        SHAPE, *first, layers.BatchNormalization(center=False, scale=False), layers.Dense(4)
    )


class Linen(fl.Module):
    @fl.compact
    def __call__(self, x):
        shift = self.variable("constants", "shift", jnp.zeros, 4).value
        order = self.variable("constants", "order", jnp.arange, 4).value
        x = fl.SpectralNorm(fl.Dense(4))(x - shift + order, update_stats=False)
        return fl.Dense(4)(fl.BatchNorm(True)(x))


class Nnx(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.linear, self.norm = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.drop, self.shift = nnx.Dropout(0.5, rngs=rngs), nnx.Variable(jnp.arange(4) * seed)

    def __call__(self, x):
        return self.drop(self.norm(self.linear(x + self.shift[...]), use_running_average=True))


class Eqx(eqx.Module):
    mlp: eqx.nn.MLP
    order: jax.Array

    def __init__(self, seed):
        self.mlp = eqx.nn.MLP(4, 4, 4, 2, key=jax.random.key(seed))
        self.order = jnp.roll(jnp.arange(4), seed)

    def __call__(self, x):
        return self.mlp(x[self.order])


OTHERS = {
    "keras": lambda seed: keras_model(),
    "linen": lambda seed: linen(SHAPE, Linen()),
    "nnx": lambda seed: nnx_state(Nnx(seed)),
    "equinox": lambda seed: equinox(Eqx(seed)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_within_the_other_libraries(name, tmp_path):
    home = OTHERS[name](1).shaken()
    home.snapshot().save(tmp_path / "run")
    assert_same_outputs(home, OTHERS[name](2).restore(Snapshot.load(tmp_path / "run")), SHAPE)


def test_equinoxs_state():
    def make(seed):
        parts = [
            eqx.nn.Linear(4, 4, key=jax.random.key(seed)),
            eqx.nn.BatchNorm(4, "b", mode="ema"),
        ]
        return eqx.nn.make_with_state(eqx.nn.Sequential)(parts)

    def run(model, state):
        return jax.vmap(model, (0, None), (0, None), axis_name="b")(noise(SHAPE), state)

    def init(model):
        return lion_jax.from_rule(RULE).init(eqx.filter(model, eqx.is_array))

    (home, state), (fresh, blank) = make(0), make(1)
    _, state = run(home, state)
    snap = lion_jax.snapshot(init(home), home, RULE, batch_stats=state)
    start = init(fresh), fresh, RULE
    _, fresh, blank = lion_jax.restore(snap, *start, weights=True, batch_stats=blank)
    outputs = [run(eqx.nn.inference_mode(a), b)[0] for a, b in ((home, state), (fresh, blank))]
    np.testing.assert_array_equal(*outputs)


def torch_form():
    frozen = nn.Linear(4, 4).requires_grad_(False)
    return Torch(nn.Sequential(nn.Linear(4, 4), frozen, nn.BatchNorm1d(4), nn.Linear(4, 4)))


def keras_form():
    first, frozen = layers.Dense(4), layers.Dense(4, trainable=False)
    return Keras(SHAPE, first, frozen, layers.BatchNormalization(epsilon=1e-5), layers.Dense(4))


class LinenForm(fl.Module):
    @fl.compact
    def __call__(self, x):
        for _ in range(2):
            x = fl.Dense(4)(x)
        return fl.Dense(4)(fl.BatchNorm(True)(x))


def frozen_in(run, layer):
    labels = {name: "frozen" if name == layer else "trained" for name in run.params}
    parts = {"frozen": optax.set_to_zero(), "trained": lion_jax.from_rule(RULE)}
    run.state = optax.partition(parts, labels).init(run.params)
    return run


FORMS = {
    "torch": torch_form,
    "keras": keras_form,
    "linen": lambda: frozen_in(linen(SHAPE, LinenForm()), "Dense_1"),
}


@pytest.mark.parametrize(("a", "b"), [(a, b) for a in FORMS for b in FORMS if a != b])
def test_a_frozen_layer_and_statistics_across_frameworks(a, b):
    home = FORMS[a]().shaken()
    assert_same_outputs(home, FORMS[b]().restore(home.snapshot()), SHAPE)


def test_weights_go_by_their_place_even_where_another_layer_is_frozen():
    home, run = torch_form().shaken(), frozen_in(linen(SHAPE, LinenForm()), "Dense_0")
    with pytest.raises(ValueError, match=r"is '1.weight', which the snapshot's run did not train"):
        run.restore(home.snapshot())
    with pytest.warns(UserWarning, match=r"state for '0.weight', '0.bias' goes nowhere"):
        run.restore(home.snapshot(), {"Dense_1/*": "1.*"})
    assert_same_outputs(home, run, SHAPE)


def test_a_buffer_under_another_name_is_asked_for_and_one_without_a_place_is_reported():
    home = Torch(nn.Sequential(Centred("mean"), nn.Linear(4, 2)))
    run = Torch(nn.Sequential(Centred("centre"), nn.Linear(4, 2)))
    with pytest.raises(ValueError, match=r'"0.centre": "\? 0.mean or null"'):
        run.restore(home.snapshot())
    assert_same_outputs(home, run.restore(home.snapshot(), {"0.centre": "0.mean"}), SHAPE)
    bare = Torch(nn.Sequential(nn.Identity(), nn.Linear(4, 2)))
    with pytest.warns(UserWarning, match=r"untrained '0.mean', '0.order' go nowhere"):
        bare.restore(home.snapshot())
    with pytest.warns(UserWarning, match=r"has none for them: '0.mean', '0.order'"):
        home.restore(bare.snapshot())


def test_a_causal_mask_needs_no_place():
    model = nn.Sequential(nn.Identity(), nn.Linear(4, 2))
    model[0].register_buffer("bias", torch.ones(1, 1, 4, 4).tril())
    home = Torch(model)
    run = Keras(SHAPE, layers.Dense(2)).restore(home.snapshot())
    assert_same_outputs(home.restore(run.snapshot()), run, SHAPE)


def test_whole_numbers_that_the_target_cannot_hold_are_refused():
    home, run = (Torch(nn.Sequential(Centred(), nn.Linear(4, 2))) for _ in range(2))
    home.model[0].order += 300
    run.model[0].order = run.model[0].order.byte()
    with pytest.raises(ValueError, match=r"'0.order' has values of int64 that uint8 cannot hold"):
        run.restore(home.snapshot())


def test_what_is_no_plain_tensor_is_named():
    class Extra(nn.Linear):
        def get_extra_state(self):
            return {"temperature": 2}

    model = Extra(4, 2)
    model.register_buffer("graph", torch.eye(3).to_sparse())
    with pytest.warns(UserWarning, match="not the model's '_extra_state', 'graph'"):
        lion_torch.snapshot(torch.optim.SGD(model.parameters()), model)
    run = Keras(SHAPE, layers.IntegerLookup(vocabulary=[5, 6], name="ids"), layers.Dense(2))
    with pytest.warns(UserWarning, match="vocabulary of 'ids' is not part"):
        lion_tf.snapshot(run.optimizer, run.model)
    run = linen(SHAPE, LinenForm())
    with pytest.warns(UserWarning, match="statistics are missing: pass batch_stats="):
        lion_jax.snapshot(run.state, run.params, RULE)
