"""`lion_jax.audit`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import lion_core
import lion_jax

from .audited import assert_faults, slow

ADAMW = lion_core.AdamW(0.01, weight_decay=0.1)
SCHEDULE = optax.warmup_cosine_decay_schedule(0.0, 0.01, 3, 20)
MUON = lion_core.Muon(0.02, weight_decay=0.0, like="optax")


def adamw(lr=0.01, weight_decay=0.1, **more):
    return optax.adamw(lr, weight_decay=weight_decay, **more)


def is_matrix(params):
    return jax.tree.map(lambda x: x.ndim == 2, params)


def tree(seed, dtype="float32", names=("w", "b")):
    random, shapes = np.random.default_rng(seed), {"w": (64, 48), "b": (48,)}
    return {name: jnp.asarray(random.normal(size=shapes[name]) / 8, dtype) for name in names}


def train(optimizer, steps=5, state=None, loop=lambda x: x, wrap=jax.jit, place=None, **how):
    @wrap
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return loop(optax.apply_updates(params, updates)), state

    params = (place or dict)(tree(0, **how))
    state = optimizer.init(params) if state is None else state
    for seed in range(steps):
        params, state = step(params, state, (place or dict)(tree(seed + 1, **how)))
    return params, state


def audited(optimizer, expect=None, **how):
    train(optimizer := lion_jax.audit(optimizer, expect), **how)
    return optimizer


@pytest.mark.parametrize(
    ("optimizer", "expect", "more"),
    [
        slow(
            optax.chain(optax.clip_by_global_norm(1.0), adamw(SCHEDULE, mask=is_matrix)),
            lion_core.AdamW(weight_decay=0.1, clip=lion_core.Clip(global_norm=1.0)),
            {"learning_rate": SCHEDULE, "mask": is_matrix},
        ),
        slow(lion_jax.lion(SCHEDULE, weight_decay=0.1, mask=is_matrix), None, {}),
        slow(lion_jax.from_rule(lion_core.Partition.muon(others=ADAMW)), None, {}),
        slow(lion_jax.from_rule(lion_core.AdamW(0.01, slot_dtype="int8")), None, {}),
        slow(optax.sgd(0.1), lion_core.SGD(0.1), {}),
        slow(optax.sgd(0.1, 0.9), lion_core.SGD(0.1, 0.9), {}),
        slow(optax.lamb(0.01), lion_core.Lamb(0.01, like="optax"), {}),
        slow(optax.inject_hyperparams(optax.adamw)(SCHEDULE, weight_decay=0.1), ADAMW, {}),
        slow(optax.apply_if_finite(adamw(), 3), ADAMW, {}),
        slow(
            optax.partition(
                {"a": adamw(), "frozen": optax.set_to_zero()}, {"w": "a", "b": "frozen"}
            ),
            {"a": ADAMW},
            {},
        ),
    ],
)
def test_a_resumed_healthy_run_passes_with_its_own_values(optimizer, expect, more):
    _, state = train(optimizer, 2)
    audit = lion_jax.audit(optimizer, expect, **more)
    found, expected = train(audit, 6, state), train(optimizer, 6, state)
    assert not audit.faults, str(audit)
    assert audit.passed or "Muon" in str(audit), str(audit)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-6), found, expected)
    assert "callback" not in str(jax.make_jaxpr(audit.update)(found[0], state, found[0]))


@pytest.mark.slow
def test_accumulation():
    audit = audited(optax.MultiSteps(adamw(), 2), ADAMW, steps=10)
    assert audit.passed, str(audit)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arrays(kind):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (kind,))
    with jax.set_mesh(mesh):
        sharding = NamedSharding(mesh, PartitionSpec("x"))
        audit = audited(adamw(), ADAMW, place=lambda x: jax.device_put(x, sharding))
    assert audit.passed, str(audit)


@pytest.mark.parametrize(
    ("optimizer", "how", "tensors", "words"),
    [
        (adamw(0.0105), {}, "wb", "lr is 1.05 times"),
        slow(adamw(), {"loop": lambda p: p | {"w": p["w"] * 0.999}}, "w", "and in the loop"),
        slow(optax.chain(adamw(), optax.add_decayed_weights(-1e-3)), {}, "wb", "applied twice"),
        slow(optax.sgd(0.01, 0.9), {"wrap": lambda f: f}, "wb", "they fit SGD"),
        slow(adamw(), {"loop": lambda p: p | {"w": p["w"].at[9, 7].set(jnp.nan)}}, "w", "finite"),
        slow(
            optax.partition({0: adamw(), 1: optax.set_to_zero()}, {"w": 0, "b": 1}),
            {},
            "b",
            "none of the optimizer's groups",
        ),
        slow(optax.masked(adamw(), is_matrix), {}, "b", "its gradient is added to it"),
    ],
)
def test_faults(optimizer, how, tensors, words):
    assert_faults(audited(optimizer, ADAMW, **how), tensors, words)


@pytest.mark.slow
def test_muon_and_16_bits():
    assert audited(optax.contrib.muon(0.02), MUON, names=["w"]).passed
    audit = audited(optax.sgd(0.02, 0.95), MUON, names=["w"])
    assert_faults(audit, "w", "not orthogonalised")
    expect = lion_core.Adam(1e-4)
    assert_faults(audited(optax.adam(1e-4), expect, dtype="bfloat16"), "wb", "lost to rounding")
    for kahan in (False, True):
        ours = lion_jax.from_rule(lion_core.Adam(1e-4, kahan=kahan))
        audit = audited(ours, dtype="bfloat16")
        assert not audit.faults, str(audit)


@pytest.mark.slow
def test_what_cannot_be_judged():
    inside = lion_jax.audit(adamw(), ADAMW)
    train(optax.MultiSteps(inside, 2), 10)
    for audit, words in [(audited(adamw()), "pass expect="), (inside, "outermost")]:
        assert not audit.faults
        assert {x.tensor for x in audit.unjudged if words in x.cause} == {"w", "b"}
    audit, params = lion_jax.audit(adamw(), ADAMW), jnp.ones((1, 3))
    with pytest.raises(ValueError, match="pmap"):
        jax.pmap(lambda p: audit.update(p, audit.init(p), p))(params)
    with pytest.raises(ValueError, match="needs the parameters"):
        lion_jax.audit(optax.sgd(0.1)).update(params, optax.sgd(0.1).init(params))
