"""Each part of a recipe is translated or named. None is dropped in silence."""

import json
from functools import partial

import jax
import keras
import numpy as np
import optax
import pytest
import torch
import transformers

import lion_core
import lion_jax
import lion_tf
import lion_torch
from conformance.tests import homemade
from lion_conformance import identify, translate
from lion_conformance._common.targets.text import optimizer_from
from lion_core import SGD, Adafactor, AdamW, Clip, NoDecay, Partition, Schedule
from tests.support.command import main

SLOW = Schedule("cosine", 100_000)
LATE_DROP = "optax.piecewise_constant_schedule(0.1, {50000: 0.1})"


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("optax.adamw(optax.exponential_decay(3e-4, 100000, 2))", "schedule"),
        ("keras.optimizers.SGD(keras.optimizers.schedules.InverseTimeDecay(1, 2, 3))", "Inverse"),
        (f"optax.chain(optax.add_decayed_weights({LATE_DROP}), optax.sgd(0.1))", "schedule"),
        ("optax.chain(optax.zero_nans(), optax.sgd(0.1))", "zero_nans"),
        ("optax.chain(optax.adam(1e-3), optax.clip_by_global_norm(1.0))", "clip"),
        ("optax.sgd(0.1, 0.9, accumulator_dtype='bfloat16')", "accumulator_dtype"),
        ("torch.optim.SGD([dict(params=a), dict(params=b, lr=0.1)])", "parameter groups"),
    ],
)
def test_the_command_names_the_part_and_fails(capsys, text, part):
    assert main(["translate", text, "--to", "torch"]) != 0
    out, error = capsys.readouterr()
    assert (out, part in error) == ("", True)


def by_path(choose):
    return lambda params: jax.tree_util.tree_map_with_path(choose, params)


def decayed(mask):
    return optax.chain(optax.add_decayed_weights(0.5, mask), optax.sgd(0.1))


NO_NORMS = by_path(lambda path, p: "norm" not in jax.tree_util.keystr(path))
LABELS = by_path(lambda path, p: "frozen" if path[-1].key == "embedding" else "trained")


@pytest.mark.parametrize(
    ("source", "part"),
    [
        (decayed(NO_NORMS), "by name"),
        (lion_jax.sgd(0.1, weight_decay=0.5, mask=NO_NORMS), "by name"),
        (decayed(by_path(lambda path, p: p.ndim != 4)), "mask that leaves out none"),
        (
            optax.multi_transform({"trained": optax.sgd(0.1), "frozen": optax.scale(0.0)}, LABELS),
            "by name",
        ),
    ],
    ids=["mask", "our mask", "rank", "partition"],
)
def test_a_mask_that_the_probes_miss_is_refused(source, part):
    with pytest.raises(ValueError, match=part):
        translate(source, "torch")


@pytest.mark.parametrize(
    ("source", "rule"),
    [
        (lion_jax.adamw(schedule=SLOW), AdamW(schedule=SLOW)),
        (lambda params: lion_torch.AdamW(params, schedule=SLOW), AdamW(schedule=SLOW)),
        (optax.sgd(optax.constant_schedule(0.1)), SGD(0.1)),
        (optax.inject_hyperparams(optax.sgd)(0.1), SGD(0.1)),
        (optax.chain(lion_jax.sgd(0.1)), SGD(0.1)),
        (
            decayed(by_path(lambda path, p: p.ndim > 1)),
            SGD(0.1, weight_decay=0.5, no_decay=NoDecay(max_rank=1)),
        ),
    ],
    ids=["jax", "torch", "constant", "injected", "chained", "rank"],
)
def test_what_a_rule_can_hold_is_translated(source, rule):
    assert translate(source, "keras").rule == rule


def torch_sgd():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)


def as_the_trainer():
    layer = torch.nn.Linear(2, 2)
    groups = [{"params": [layer.weight]}, {"params": [layer.bias], "weight_decay": 0.0}]
    return transformers.get_scheduler("cosine", torch.optim.AdamW(groups, 3e-4), 100, 9000)


WARM = Schedule("cosine", 9000, warmup_steps=100)


def in_the_drop_ins_chain():
    from lion_jax.optax import chain

    schedule = optax.warmup_cosine_decay_schedule(0, 3e-4, 100, 9000)
    return chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))


OPTAX_WARM = "optax.warmup_cosine_decay_schedule(0, 3e-4, 100, 9000)"
KERAS_WARM = "tf.optimizers.schedules.CosineDecay(0.0, 8900, warmup_target=3e-4, warmup_steps=100)"


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        (lambda: f"optax.adamw({OPTAX_WARM})", {"like": "optax"}),
        (
            lambda: f"optax.chain(optax.clip_by_global_norm(1.0), optax.adamw({OPTAX_WARM}))",
            {"like": "optax", "clip": Clip(global_norm=1.0)},
        ),
        (in_the_drop_ins_chain, {"like": "optax", "clip": Clip(global_norm=1.0)}),
        (lambda: f"keras.optimizers.AdamW({KERAS_WARM})", {"like": "keras"}),
        (as_the_trainer, {"like": "torch", "no_decay": NoDecay(max_rank=1)}),
    ],
    ids=["optax", "chain", "our chain", "keras", "transformers"],
)
def test_each_librarys_schedule_is_translated(source, settings):
    found, built = translate(source(), "jax"), {}
    assert found.rule == AdamW(3e-4, schedule=WARM, **settings)
    assert "schedule" in found.lacks
    exec(found.code, built)
    assert translate(built["optimizer"], "torch").rule == found.rule


JOINED = Schedule("joined", parts=(WARM, SLOW), boundaries=(9000,))


@pytest.mark.parametrize(
    "source", [AdamW(schedule=JOINED), Partition.muon(["embed"], schedule=JOINED)]
)
def test_the_code_of_nested_settings_runs(source):
    built = {}
    exec(translate(source, "jax").code, built)
    assert translate(built["optimizer"], "torch").rule == source


def test_keras_is_given_no_none_where_it_needs_a_number():
    found = translate(Adafactor(d=None), "keras")
    assert "None" not in found.stock_code
    assert {"eps1", "d"} <= found.lacks.keys()


def test_a_scheduler_that_has_no_equal_is_refused():
    with pytest.raises(ValueError, match="follows a metric"):
        translate(torch.optim.lr_scheduler.ReduceLROnPlateau(torch_sgd()), "jax")


class KerasSubclass(keras.optimizers.SGD):
    pass


def late_drop():
    return keras.optimizers.schedules.PiecewiseConstantDecay([1000], [0.1, 0.01])


def excluding():
    optimizer = keras.optimizers.SGD(weight_decay=0.1)
    optimizer.exclude_from_weight_decay(var_names=["norm"])
    return optimizer


def with_a_group_for_kernels(params):
    kernels, rest = ([p for p in params if (p.ndim == 4) == x] for x in (True, False))
    return torch.optim.SGD([{"params": rest}, {"params": kernels, "lr": 0.5}])


@pytest.mark.parametrize(
    ("factory", "part"),
    [
        (lambda: keras.optimizers.SGD(lambda: 0.1), "is a schedule"),
        (lambda: lion_tf.SGD(late_drop(), schedule=SLOW), "the rule has another"),
        (partial(KerasSubclass, use_ema=True), "use_ema"),
        (excluding, "exclude_from_weight_decay"),
        (with_a_group_for_kernels, "groups 0 and 1 differ"),
    ],
)
def test_a_factory_is_refused_as_its_optimizer_is(factory, part):
    with pytest.raises(ValueError, match=part):
        translate(factory, "jax")


def scheduled(params):
    return torch.optim.lr_scheduler.StepLR(torch.optim.SGD(params, 0.1), 1000).optimizer


def hooked():
    optimizer = torch_sgd()
    optimizer.register_step_pre_hook(lambda *_: None)
    return optimizer


class TorchSubclass(lion_torch.SGD):
    def step(self):
        super().step()
        super().step()


@pytest.mark.parametrize(
    ("source", "part"),
    [
        (lambda: scheduled, "scheduler"),
        (lambda: scheduled([torch.zeros(1, requires_grad=True)]), "scheduler"),
        (lambda: torch.optim.lr_scheduler.OneCycleLR(torch_sgd(), 0.1, 100), "momentum"),
        (hooked, "hooks"),
        (lambda: TorchSubclass([torch.zeros(1, requires_grad=True)], 0.1), "subclass"),
        (lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)), "LossScale"),
    ],
)
def test_a_translation_that_leaves_a_part_out_exits_with_1(capsys, monkeypatch, source, part):
    monkeypatch.setattr(homemade, "mine", source(), raising=False)
    assert main(["translate", "conformance.tests.homemade:mine", "--to", "jax", "--json"]) == 1
    out, error = capsys.readouterr()
    report = json.loads(out)
    assert (report["exit_code"], report["rule"]["lr"]) == (1, 0.1)
    assert part in report["notes"][0]
    assert part in error


def test_identify_sees_a_late_schedule_of_keras():
    found = identify(lambda: keras.optimizers.SGD(late_drop()))
    assert (found.rule, found.nearest.lr) == (None, 0.1)
    assert "at step 1,025: it follows a schedule" in found.notes[0]


def built(code):
    exec(code, namespace := {})
    return namespace["optimizer"]


@pytest.mark.parametrize(
    "call",
    [
        "optax.adafactor(0.01, 2, decay_rate=0.5, weight_decay_rate=0.01, momentum=0.5)",
        "optax.contrib.muon(0.01, consistent_rms=0.3, adam_weight_decay=0.1)",
    ],
)
def test_optaxs_rules_along_axes_are_read(call):
    params = {"w": np.float32([[1, 2, -4], [3, -1, 2]]), "b": np.float32([1, 2])}
    theirs, ours = eval(call), built(translate(call, "jax").code)
    steps = [tx.update(params, tx.init(params), params)[0] for tx in (theirs, ours)]
    for name in params:
        np.testing.assert_allclose(steps[1][name], steps[0][name], 5e-3)


@pytest.mark.parametrize(
    ("rule", "written"),
    [
        (lion_core.Adafactor(like="optax", beta2_decay=-0.5, weight_decay=0.1), "decay_rate=0.5"),
        (lion_core.Muon(like="optax", adjust_lr_fn="match_rms_adamw"), "consistent_rms=0.2"),
    ],
    ids=repr,
)
def test_optaxs_rules_along_axes_are_written(rule, written):
    found = translate(rule, "jax")
    assert (found.lacks, written in found.stock_code) == ({}, True)
    assert isinstance(built(found.stock_code), optax.GradientTransformation)
    assert "eps_in_max" in translate(rule.replace(eps_in_max=True), "jax").lacks


def test_an_argument_of_optaxs_adafactor_that_no_rule_has_is_named():
    with pytest.raises(ValueError, match="no rule has decay_offset=3"):
        translate("optax.adafactor(0.01, decay_offset=3)", "torch")


@pytest.mark.parametrize("to", ["torch", "jax", "keras"])
@pytest.mark.parametrize(
    "rule",
    [
        lion_core.Adafactor(like="optax", d=None),
        lion_core.Adafactor(),
        lion_core.Muon(like="timm", adjust_lr_fn="none"),
    ],
    ids=repr,
)
def test_the_nearest_stock_muon_or_adafactor_can_be_built(rule, to):
    found, namespace = translate(rule, to), {"model": torch.nn.Linear(2, 2, bias=False)}
    exec(found.stock_code, namespace)
    assert bool(found.lacks) == ((rule.like, to) not in [(None, "torch"), ("optax", "jax")])


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "warmup_init=True, weight_decay=0.1",
        "lr=0.01, relative_step=False, scale_parameter=False, beta1=0.9, eps=(1e-8, 0.01)",
    ],
)
def test_the_adafactor_of_transformers_is_read(arguments):
    text = f"transformers.Adafactor(model.parameters(), {arguments})"
    found = translate(text, "jax")
    theirs, start = optimizer_from(text), np.random.default_rng(0).normal(size=(3, 4))
    param = torch.tensor(start, requires_grad=True)
    optimizer, weights, state = theirs([param]), start, found.rule.init(start)
    for grad in np.random.default_rng(1).normal(size=(3, 3, 4)):
        param.grad = torch.tensor(grad)
        optimizer.step()
        weights, state = found.rule.step(weights, grad, state)
    np.testing.assert_allclose(weights - start, param.detach().numpy() - start, 1e-6)
    assert translate(optimizer, "keras").rule == found.rule
