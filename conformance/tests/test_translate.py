"""The code that `translate` writes is run, and held against the optimizer that it came from."""

import json
import sys
from functools import partial
from types import SimpleNamespace

import keras
import numpy as np
import optax
import pytest
import torch

import lion_tf
from conformance.tests import stock
from lion_conformance import translate
from lion_conformance._common.drivers import jax as jax_driver
from lion_conformance._common.drivers import keras as keras_driver
from lion_conformance._common.drivers import torch as torch_driver
from lion_conformance._common.drivers.reference import Reference
from lion_conformance._common.targets.target import Target
from lion_conformance._harness.vectors import streams
from lion_core import (
    SGD,
    Adadelta,
    Adam,
    AdamW,
    Clip,
    Lamb,
    Lion,
    NAdam,
    NoDecay,
    RMSprop,
    Schedule,
    Yogi,
)
from lion_porting.differences import differences
from lion_porting.libraries.keras.live.stock import rule_of
from lion_porting.libraries.torch.live.stock import rules_of
from tests.support import timm_optim
from tests.support.command import main
from tests.support.own_rules import Signum

FRAMEWORKS = ("torch", "keras", "jax")
#: Gradients from 1e-7 to 8: an eps shows in some, and a clip at 1 acts.
STREAM = streams.random("translate", steps=3, grad_exponents=(-24, 3))
TORCH_PARAMS = {name: torch.tensor(param) for name, param in STREAM.params.items()}
#: Of each element's travel. The same formula is within the first, and another beyond the second.
SAME, DIFFERENT = 2e-4, 2e-3


@pytest.fixture(autouse=True)
def importable_timm(monkeypatch):
    classes = {x.load().__name__: x.load() for x in stock.ALL if x.like == "timm"}
    monkeypatch.setitem(sys.modules, "timm.optim", SimpleNamespace(**classes))
    monkeypatch.setitem(sys.modules, "timm", SimpleNamespace(optim=sys.modules["timm.optim"]))


def execute(code, **names):
    exec(code, names)
    return names["optimizer"]


def start(code, framework):
    if framework == "torch":

        def build(named):
            return execute(code, model=torch.nn.ParameterDict(named))

        return torch_driver.Optimizer(build, STREAM.params)
    optimizer = execute(code)
    if framework == "keras":
        return keras_driver.Optimizer(optimizer, STREAM.params)
    return jax_driver.Transformation(lambda lr: optimizer, STREAM.params)


def path(driver):
    rows = [STREAM.params]
    for _, grads, _ in STREAM:
        driver.step(grads, None)
        rows.append(driver.params())
    return np.array([np.concatenate([row[name].ravel() for name in STREAM.params]) for row in rows])


def rule_built_by(code, framework):
    """The rule of the optimizer that our code builds. Stepping that itself would compile it."""
    optimizer = execute(code, model=torch.nn.ParameterDict(TORCH_PARAMS))
    if framework == "torch":
        return rules_of(optimizer)[0]
    return rule_of(optimizer) if framework == "keras" else optimizer.update.__self__.rule


def gap(expected, driver):
    travel = np.abs(np.diff(expected, axis=0)).sum(axis=0)
    rounding = 4 * len(expected) * np.spacing(np.abs(expected).max(axis=0))
    apart = np.abs(path(driver) - expected).max(axis=0)
    return np.max((apart - rounding) / (travel + rounding))


def check(found, expected, framework):
    """Ours is the same. The stock one is the same exactly if it is said to lack nothing."""
    assert gap(expected, Reference(rule_built_by(found.code, framework), STREAM.params)) < SAME
    if found.stock_code is not None:
        apart = gap(expected, start(found.stock_code, framework))
        # Under a constant lr, it makes no difference where the lr meets the momentum.
        assert apart > DIFFERENT if found.lacks.keys() - {"lr_in_buffer"} else apart < SAME


# Each with what the stock optimizers of torch, Keras and optax lack, or None if there is none.
STOCK = [
    (partial(torch.optim.AdamW, lr=0.03, weight_decay=0.1), "", "bias_correction", ""),
    (
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, nesterov=True),
        "",
        "decay lr_in_buffer",
        "",
    ),
    (partial(torch.optim.Adagrad, lr=0.1), "", "eps_in_root", "eps_in_root"),
    (
        partial(torch.optim.RMSprop, momentum=0.5, centered=True, maximize=True),
        "",
        "maximize eps_in_root lr_in_buffer",
        "lr_in_buffer",
    ),
    (
        partial(keras.optimizers.Adam, learning_rate=0.03, global_clipnorm=1.0),
        "clip bias_correction",
        "",
        "bias_correction",
    ),
    (
        partial(keras.optimizers.RMSprop, learning_rate=0.03, rho=0.8, momentum=0.5),
        "eps_in_root lr_in_buffer",
        "",
        "",
    ),
    (partial(optax.lion, learning_rate=0.03, b2=0.9, weight_decay=0.5), "", "", ""),
    (partial(optax.yogi, learning_rate=0.03), None, None, ""),
    (partial(timm_optim.load("lamb").Lamb, lr=0.1, weight_decay=0.3), "", "decay", ""),
]


@pytest.mark.sampled(6)
@pytest.mark.parametrize("row", STOCK, ids=lambda row: row[0].func.__name__)
def test_the_code_follows_the_stock_optimizer(row):
    source, *lacks = row
    expected = path(Target(source).start(STREAM.params))
    for framework, missing in zip(FRAMEWORKS, lacks, strict=True):
        found = translate(source, framework)
        assert (found.stock_code is None) == (missing is None)
        assert set(found.lacks) == set((missing or "").split()), framework
        if not source.func.__module__.startswith(framework):  # Compiling is what takes the time.
            check(found, expected, framework)


BY_RANK = NoDecay(max_rank=1)


@pytest.mark.parametrize(
    ("rule", "framework", "lacks"),
    [
        (AdamW(0.03, weight_decay=0.5, no_decay=BY_RANK), "torch", ""),
        (AdamW(0.03, weight_decay=0.5, no_decay=BY_RANK), "jax", ""),
        (AdamW(0.03, weight_decay=0.5, no_decay=["bias"]), "torch", "no_decay"),
        (Adam(0.03, eps=1e-5, eps_in_root=True, weight_decay=0.1, clip=Clip(value=1)), "jax", ""),
        (SGD(0.1, weight_decay=0.5, maximize=True, no_decay=BY_RANK), "jax", ""),
        (SGD(0.1, schedule=Schedule("cosine", 5), clip=Clip(norm=1)), "keras", "schedule"),
        (RMSprop(weight_decay=0.5, decay="decoupled"), "jax", "weight_decay"),
        (Lion(0.03, weight_decay=0.01, decay_scale="relative"), "torch", ""),
        (Lion(0.03, weight_decay=0.5, decay_scale="squared", caution=True), "torch", ""),
        (Lamb(0.1, bias_correction="none", trust_clip=True, like="optax"), "torch", ""),
        (Adadelta(weight_decay=0.5, decay="decoupled", no_decay=BY_RANK), "jax", "decay"),
        (NAdam(0.03, weight_decay=0.5, like="keras"), "torch", ""),
        (Yogi(0.1, slot_dtype={"exp_avg": "bfloat16"}, like="optax"), "jax", "slot_dtype"),
    ],
    ids=str,
)
def test_the_code_follows_a_rule(rule, framework, lacks):
    found = translate(rule, framework)
    assert found.stock_code is not None
    assert set(found.lacks) == set(lacks.split())
    check(found, path(Reference(rule, STREAM.params)), framework)


@pytest.mark.sampled(10)
@pytest.mark.parametrize("each", stock.ALL, ids=str)
def test_each_stock_optimizer_is_read_and_written(each):
    rule = each.kind(like=each.like)
    found = translate(f"{each}()" if each.like == "optax" else each.load(), each.framework)
    assert (found.rule, found.rule.like, found.lacks) == (rule, each.like, {})
    assert not any("probing" in note for note in found.notes)
    start(found.stock_code, each.framework)
    for framework in FRAMEWORKS:
        ours = rule_built_by(translate(rule.replace(like=None), framework).code, framework)
        assert not differences(ours, rule)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_users_rule_is_written_with_from_rule(framework):
    rule = Signum(lr=0.25, beta=0.5, clip=Clip(norm=1))
    found = translate(rule, framework)
    assert "from_rule(" in found.code
    assert (rule_built_by(found.code, framework), found.stock_code) == (rule, None)


ADAMW = AdamW(3e-4, weight_decay=0.1, like="torch")


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("torch.optim.AdamW(lr=3e-4, weight_decay=0.1)", ADAMW),
        ("opt = optim.AdamW(model.parameters(), 3e-4, weight_decay=0.1)", ADAMW),
        ("torch.optim.AdamW(params=ps, lr=3e-4,\n weight_decay=0.1, fused=True)", ADAMW),
        ("torch.optim:SGD", SGD(like="torch")),
        ("tf.keras.optimizers.SGD(0.1, 0.9)", SGD(0.1, 0.9, like="keras")),
        ("optax.rmsprop(0.1, 0.8, momentum=None)", RMSprop(0.1, 0.8, like="optax")),
        ("optax.adam(0.1, nesterov=True)", NAdam(0.1, like="optax")),
        ("optax:adamw", AdamW(like="optax")),
        ("lion_torch.Lion(clip=lion_core.Clip(norm=2))", Lion(clip=Clip(norm=2))),
        ("lion_core.Yogi(0.5)", Yogi(0.5)),
    ],
)
def test_text_is_read(text, rule):
    assert translate(text, "jax").rule == rule


def test_what_has_no_reader_is_probed():
    text = "optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9))"
    found = translate(text, "keras")
    assert found.rule == SGD(0.1, 0.9, clip=Clip(global_norm=1.0))
    assert "found by probing" in found.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("AdamW(lr=0.1)", "full name"),
        ("torch.optim.AdamW(lr=args.lr)", "must be literals, got args.lr"),
        ("torch.optim.AdamW(**options)", r"no \* or \*\*"),
        ("torch.optim.AdamW([{'params': a, 'lr': 0.1}])", "parameter groups"),
        ("torch.optim.AdamW(0.1)", "stands for the parameters"),
        ("torch.optim.AdamW(lr=-1)", "Invalid learning rate"),
        ("torch.optim.AdamW(rate=1)", "rate"),
        ("torch.optim.Adamw()", "has no"),
        ("optax.adam(0.1, learning_rate=0.1)", "twice"),
        ("optax.adam(0.1, b1=2)", "betas"),
        ("optax.adam(", "paste its call"),
        ("keras.optimizers.Adam(use_ema=True)", "use_ema"),
    ],
)
def test_bad_text_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        translate(text, "torch")


def test_text_calls_nothing_but_optimizers(tmp_path):
    folder = str(tmp_path / "made")
    for text in (f"os.mkdir({folder!r})", f"optax.sgd(os.mkdir({folder!r}))"):
        with pytest.raises(ValueError, match=r"not an optimizer|must be literals"):
            translate(text, "torch")
    assert not list(tmp_path.iterdir())


def test_torch_groups():
    layer = torch.nn.Linear(2, 2)

    def groups(**second):
        return torch.optim.AdamW([{"params": [layer.weight]}, {"params": [layer.bias], **second}])

    assert translate(groups(), "jax").rule == AdamW(like="torch")
    assert translate(groups(weight_decay=0), "jax").rule == AdamW(like="torch", no_decay=BY_RANK)
    with pytest.raises(ValueError, match=r"groups 0 and 1 differ \(lr"):
        translate(groups(lr=0.5), "jax")
    scheduler = torch.optim.lr_scheduler.StepLR(groups(), 10)
    assert "scheduler" in translate(scheduler.optimizer, "jax").notes[0]


@pytest.mark.parametrize("kind", [keras.optimizers.AdamW, lion_tf.AdamW])
def test_nothing_of_a_keras_optimizer_is_dropped_silently(kind):
    optimizer = kind(3e-4)
    assert translate(optimizer, "torch").rule.lr == 3e-4
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    with pytest.raises(ValueError, match="exclude_from_weight_decay"):
        translate(optimizer, "torch")
    rule = translate(kind(keras.optimizers.schedules.CosineDecay(0.1, 10)), "torch").rule
    assert (rule.lr, rule.schedule) == (0.1, Schedule("cosine", 10))


def test_bad_arguments():
    with pytest.raises(ValueError, match="to must be one of"):
        translate(Lion(), "mxnet")
    with pytest.raises(TypeError, match="formula is known"):
        translate(torch.optim.Rprop([torch.zeros(1, requires_grad=True)]), "jax")
    with pytest.raises(TypeError, match="got a int"):
        translate(3, "jax")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_command_prints_a_script_that_trains(capsys, framework):
    expected = path(Target(partial(torch.optim.AdamW, lr=0.03)).start(STREAM.params))
    assert main(["translate", "torch.optim.AdamW(lr=0.03)", "--to", framework]) == 0
    script = capsys.readouterr().out
    assert ("it lacks bias_correction='moments', and has 'lr'" in script) == (framework == "keras")
    assert gap(expected, start(script, framework)) < SAME


def test_the_command_as_json(capsys):
    assert main(["translate", "keras.optimizers.SGD(clipnorm=2)", "--to", "jax", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["version"], report["exit_code"], report["rule"]["rule"]) == (1, 0, "SGD")
    assert report["lacks"]["clip"]["source"]["norm"] == 2
    assert isinstance(execute(report["stock_code"]), optax.GradientTransformation)


def test_the_command_fails_in_one_message(capsys):
    assert main(["translate", "torch.optim.Rprop()", "--to", "jax"]) == 1
    assert "none of our rules" in capsys.readouterr().err
    assert main(["translate", "nowhere:Adam", "--to", "jax"]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
