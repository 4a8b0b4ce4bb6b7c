"""`convert` on orbax's checkpoints of optax states."""

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training import train_state

import lion_jax
from lion_conformance import convert
from lion_core import (
    SGD,
    Adafactor,
    Adam,
    AdamW,
    Clip,
    Lion,
    Muon,
    NAdam,
    NoDecay,
    Part,
    Partition,
    Prodigy,
    RMSprop,
    Schedule,
    ScheduleFreeAdamW,
)
from lion_jax import optax as drop_in
from tests.convert.support import assert_same_run, refusal

slow = pytest.mark.slow
ADAMW = AdamW(0.01, weight_decay=0.1, like="optax")
FACTORED = Adafactor(0.1, momentum=0.5, min_dim_size_to_factor=2, like="optax")
MUON = Partition([Part(Muon(0.1, like="optax"), min_rank=2), NAdam(0.1, like="optax")])
FREE = ScheduleFreeAdamW(0.1, warmup_steps=2, like="optax")
ADAPTING = Partition([Part(Prodigy(d_coef=2.0), "bias"), Prodigy()])
MIXED = Partition([Part(SGD(), "bias"), Part(SGD(momentum=0.5), "mu"), Lion()])


def trained(tx, dtype=jnp.float32, steps=2):
    """A VAE has a layer with the name of Adam's slot."""
    kernel = jnp.arange(1, 7, dtype=dtype).reshape(2, 3)
    params = {"mu": {"kernel": kernel, "bias": kernel[0]}, "out": {"kernel": -kernel.T}}
    state = train_state.TrainState.create(apply_fn=None, params=params, tx=tx)
    step = jax.jit(lambda x: x.apply_gradients(grads=x.params))
    for _ in range(steps):
        state = step(state)
    return state


def saved(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, tree)
    return folder


@pytest.mark.parametrize(
    ("name", "settings", "rule"),
    [
        ("sgd", {"momentum": 0.5}, SGD(0.1, 0.5, like="optax", kahan=False)),
        ("lion", {"kahan": True}, Lion(0.1, like="optax")),
        ("lion", {"slot_dtype": "int8"}, Lion(0.1, like="optax")),
    ],
    ids=["count", "carry", "int8"],
)
def test_what_a_drop_in_adds_to_optaxs_state(tmp_path, name, settings, rule):
    tx, params = getattr(drop_in, name)(0.1, **settings), {"w": jnp.ones((16, 16), "bfloat16")}
    run, step = (params, tx.init(params)), jax.jit(lambda p, s: lion_jax.step(tx, p, s, p))
    params, state = step(*step(*run))
    found = convert(saved(tmp_path / "run", {"params": params, "state": state}), rule=rule)
    assert found.count == 2
    assert_same_run(found, lion_jax.snapshot(state, params, rule))


def test_a_train_state_in_a_managers_folder(tmp_path, capsys):
    schedule = optax.cosine_decay_schedule(0.01, 10)
    decayed = {"mu": {"kernel": True, "bias": False}, "out": {"kernel": True}}
    adamw = optax.adamw(schedule, weight_decay=0.1, mask=decayed)
    state = trained(optax.chain(optax.clip_by_global_norm(1.0), adamw))
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(2, args=ocp.args.StandardSave(state))
    rule, step = ADAMW.replace(clip=Clip(global_norm=1.0)), tmp_path / "run" / "2"
    live = lion_jax.snapshot(
        state.opt_state, state.params, rule, learning_rate=schedule, mask=decayed
    )
    options = {"schedule": Schedule("cosine", 10), "no_decay": NoDecay(max_rank=1)}
    assert convert(step, rule=rule, **options).recipe == live.recipe == rule.replace(**options)
    whole = convert(step, rule=live.recipe)
    assert_same_run(whole, lion_jax.snapshot(state.opt_state, state.params, live.recipe))

    with pytest.warns(UserWarning, match="give --schedule"):
        convert(step, rule=rule)
    assert "Give --rule" in refusal(capsys, step)
    assert "no slot" in refusal(capsys, step, "--rule", "Lion(like='optax')")
    assert "this holds '2'" in refusal(capsys, step.parent)
    for file in step.rglob("d/*"):
        file.write_bytes(file.read_bytes()[:10])
    assert "cannot convert" in refusal(capsys, step, "--rule", repr(live.recipe))


@pytest.mark.parametrize(
    ("tx", "rule", "dtype"),
    [
        pytest.param(optax.sgd(0.1), SGD(0.1, like="optax"), "float32", marks=slow),
        pytest.param(
            optax.rmsprop(0.1, momentum=0.5),
            RMSprop(0.1, momentum=0.5, like="optax"),
            "float32",
            marks=slow,
        ),
        pytest.param(
            optax.MultiSteps(optax.adam(0.1), 2), Adam(0.1, like="optax"), "float32", marks=slow
        ),
        pytest.param(
            optax.inject_hyperparams(optax.adam)(0.1),
            Adam(0.1, like="optax"),
            "float32",
            marks=slow,
        ),
        pytest.param(lion_jax.from_rule(Lion()), Lion(), "bfloat16", marks=slow),
        pytest.param(optax.adafactor(0.1, 2, momentum=0.5), FACTORED, "float32", marks=slow),
        pytest.param(optax.contrib.muon(0.1), MUON, "float32", marks=slow),
        (lion_jax.from_rule(MIXED), MIXED, "float32"),
        pytest.param(optax.contrib.prodigy(), Prodigy(like="optax"), "float32", marks=slow),
        pytest.param(
            drop_in.contrib.prodigy(kahan=True), Prodigy(like="optax"), "bfloat16", marks=slow
        ),
        *(
            pytest.param(tx, FREE, dtype, marks=slow, id=f"ScheduleFree-{dtype}")
            for tx, dtype in [
                (optax.contrib.schedule_free_adamw(0.1, 2), "float32"),
                (drop_in.contrib.schedule_free_adamw(0.1, 2, kahan=True), "bfloat16"),
                (lion_jax.from_rule(FREE), "float32"),
            ]
        ),
        pytest.param(lion_jax.from_rule(ADAPTING), ADAPTING, "float32", marks=slow),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning:tests")
def test_other_states(tmp_path, tx, rule, dtype):
    state = trained(tx, dtype)
    folder = saved(tmp_path / "step", state)
    snap, live = convert(folder, rule=rule), lion_jax.snapshot(state.opt_state, state.params, rule)
    assert_same_run(snap, live, count=None if live.count else 2)


@slow
def test_what_contradicts_the_state_is_refused(tmp_path, capsys):
    pending = saved(tmp_path / "a", trained(optax.MultiSteps(optax.adam(0.1), 3)))
    assert "accumulated 2" in refusal(capsys, pending, "--rule", "Adam(like='optax')")
    injected = saved(tmp_path / "b", trained(optax.inject_hyperparams(optax.adam)(0.1)))
    assert "learning_rate=0.1" in refusal(capsys, injected, "--rule", "Adam(like='optax')")
    unfinished = injected.rename(tmp_path / "b.orbax-checkpoint-tmp")
    assert "did not finish" in refusal(capsys, unfinished)


@slow
@pytest.mark.parametrize("ocdbt", [True, False])
def test_a_lost_chunk_is_not_read_as_zeros(tmp_path, capsys, ocdbt):
    params, folder = {"w": jax.random.normal(jax.random.key(0), (64, 64))}, tmp_path / "step"
    tree = {"params": params, "state": optax.adam(0.1).init(params)}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt)).save(folder, tree)
    assert (convert(folder, rule=ADAMW).weights["w"] == params["w"]).all()
    max(folder.rglob("*"), key=lambda x: x.is_file() and x.stat().st_size).unlink()
    assert "cannot convert" in refusal(capsys, folder, "--rule", repr(ADAMW))


@slow
def test_nnx_as_two_items_with_statistics(tmp_path):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adamw(0.01, weight_decay=0.1), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda m: (m(jnp.eye(3)) ** 3).sum())(model))
    items = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
    with ocp.CheckpointManager(tmp_path) as manager:
        args = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
        manager.save(1, args=ocp.args.Composite(**args))
    params, statistics = nnx.state(model, nnx.Param, nnx.BatchStat)
    live = lion_jax.snapshot(optimizer.opt_state, params, ADAMW, batch_stats=statistics)
    assert len(live.untrained) == 2
    assert_same_run(convert(tmp_path / "1", rule=ADAMW), live)


@pytest.mark.parametrize("momentum", [None, 0.9])
def test_a_count_in_the_model_is_not_the_optimizers(tmp_path, momentum):
    rule = SGD(0.1, momentum or 0.0, schedule=Schedule("cosine", 10), like="optax")
    state = trained(optax.sgd(optax.cosine_decay_schedule(0.1, 10), momentum), steps=3)
    model = {**state.params, "dropout": {"rngs": {"count": jnp.uint32(6)}}}
    found = convert(saved(tmp_path / "run", {"model": model, "state": state.opt_state}), rule=rule)
    assert found.count == 3
    assert_same_run(found, lion_jax.snapshot(state.opt_state, state.params, rule))


@slow
@pytest.mark.parametrize("zarr3", [False, True])
def test_an_array_in_several_chunks(tmp_path, zarr3):
    params = {"w": jax.random.normal(jax.random.key(0), (30, 50))}
    tree = {"params": params, "state": optax.adam(0.1).init(params)}
    small = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=1000), tree)
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_zarr3=zarr3))
    checkpointer.save(tmp_path / "step", args=ocp.args.PyTreeSave(tree, small))
    assert (convert(tmp_path / "step", rule=ADAMW).weights["w"] == params["w"]).all()
