"""`eval` and `train`, by hand and under transformers' Trainer."""

import copy
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file

import lion_torch
from lion_core import SGD, Part, Partition
from tests.support.identical import assert_identical
from tests.support.own_rules import Averaged

from .support import Twin, through_a_file, to_numpy

SHAPES = {"weight": (20, 15), "bias": (7,), "empty": (0, 3)}
MIXED = Partition([Part(Averaged(), "weight"), SGD()])


def assert_has(params, expected):
    for name, param in params.items():
        assert_identical(to_numpy(param), expected[name], name)


@pytest.mark.parametrize(
    ("rule", "dtype", "mode"),
    [
        (Averaged(), "bfloat16", {}),
        pytest.param(
            Averaged(rescale=True, slot_dtype="int8"), "float32", {}, marks=pytest.mark.slow
        ),
        (MIXED, "float32", {"foreach": False}),
        pytest.param(Averaged(kahan=False), "float16", {"foreach": True}, marks=pytest.mark.slow),
        pytest.param(Averaged(rescale=True), "complex64", {}, marks=pytest.mark.slow),
    ],
)
def test_a_run_goes_on_exactly_from_either_mode(rule, dtype, mode):
    twin = Twin(rule, dtype, SHAPES, **mode)
    for switch in ("train", "eval", "eval"):
        twin.run(2)
        getattr(twin.optimizer, switch)()
        saved = through_a_file(twin.optimizer.state_dict())
        twin.optimizer = lion_torch.from_rule(rule, twin.params.items(), **mode)
        twin.optimizer.load_state_dict(saved)
        for _ in range(2):
            twin.optimizer.eval()
            assert_has(twin.params, rule.eval_params(twin.state, twin.expected))
        for _ in range(2):
            twin.optimizer.train()
            twin.check()
        assert not any("train_weights" in x for x in twin.optimizer.state.values())


def test_a_step_in_eval_mode_is_refused():
    twin = Twin(MIXED, shapes=SHAPES, foreach=False)
    twin.run(2)
    twin.optimizer.eval()
    twin.feed()
    with pytest.raises(RuntimeError, match=r"eval mode.*call optimizer\.train\(\)"):
        twin.optimizer.step()
    copied = pickle.loads(pickle.dumps(twin.optimizer))
    for optimizer in (copied, twin.optimizer):
        optimizer.train()
        assert optimizer.param_groups[0]["train_mode"]
    twin.optimizer.step()
    twin.check()


def test_train_undoes_no_edit_whatever_the_settings_have_become():
    twin = Twin(Averaged(), shapes=SHAPES, foreach=False)
    twin.run(2)
    twin.optimizer.eval()
    twin.optimizer.param_groups[0]["beta"] = 0.5
    twin.params["bias"].data[:3] = twin.expected["bias"][:3] = 0
    twin.optimizer.train()
    assert_has(twin.params, twin.expected)


@pytest.mark.parametrize("rule", [SGD(), Partition([SGD()])])
def test_other_rules_have_no_modes(rule):
    optimizer = lion_torch.from_rule(rule, [torch.ones(1)])
    assert not {"eval", "train"} & {*dir(optimizer)}
    assert "train_mode" not in optimizer.param_groups[0]


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(3, 1)

    def forward(self, x, labels):
        return {"loss": (self.layer(x) - labels).square().mean()}


def trainer_for(folder, by_class, **options):
    model, rule = Regression(), Averaged()
    data = [{"x": x, "labels": x[:1]} for x in torch.randn(16, 3)]
    optimizer = lion_torch.from_rule(rule, model.parameters(), foreach=False)
    how = {"optimizers": (optimizer, None)}
    if by_class:
        how = {"optimizer_cls_and_kwargs": (type(optimizer), {"foreach": False})}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    options = {"max_steps": 7, "save_steps": 3, "per_device_train_batch_size": 4} | options
    arguments = transformers.TrainingArguments(folder, **quiet, **options)
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, **how)


def assert_equal(a, b):
    assert a.keys() == b.keys()
    assert all(torch.equal(a[name], b[name]) for name in a)


@pytest.mark.parametrize("by_class", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_trainer_saves_the_weights_to_evaluate_and_resumes(tmp_path, by_class):
    trainer, seen = trainer_for(tmp_path, by_class), {}

    class Watch(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, optimizer, **_):
            twin, own = copy.deepcopy((model, optimizer.optimizer))
            own.eval()
            seen[state.global_step + 1] = twin.state_dict()
            assert not torch.equal(twin.layer.weight, model.layer.weight) or not state.global_step
            trainer.save_model(tmp_path / "early")

    trainer.add_callback(Watch())
    trainer.train()
    trainer.save_model(tmp_path / "last")
    assert_equal(trainer.model.state_dict(), seen[7])
    for name, step in {"checkpoint-3": 3, "checkpoint-6": 6, "early": 7, "last": 7}.items():
        assert_equal(load_file(tmp_path / name / "model.safetensors"), seen[step])
    resumed = trainer_for(tmp_path / "again", by_class, save_strategy="no")
    resumed.train(str(tmp_path / "checkpoint-3"))
    assert_equal(resumed.model.state_dict(), seen[7])


@pytest.mark.parametrize("how", ["asked for in on_log", "on a signal"])
def test_a_checkpoint_that_the_trainer_did_not_plan_resumes(tmp_path, how):
    trainer = trainer_for(tmp_path, False, save_strategy="no", logging_steps=1)

    class Save(transformers.TrainerCallback):
        def on_log(self, args, state, control, **_):
            control.should_save = how != "on a signal" and state.global_step == 3

        def on_step_begin(self, args, state, control, model, **_):
            if how == "on a signal" and state.global_step == 3:  # As enable_jit_checkpoint does.
                trainer._save_checkpoint(model, trial=None)

    trainer.add_callback(Save())
    trainer.train()
    resumed = trainer_for(tmp_path / "again", False, save_strategy="no")
    resumed.train(str(tmp_path / "checkpoint-3"))
    assert_equal(resumed.model.state_dict(), trainer.model.state_dict())


def test_trainer_keeps_the_best_model_as_it_was_evaluated(tmp_path):
    best = {"load_best_model_at_end": True, "greater_is_better": True}
    trainer = trainer_for(tmp_path, False, eval_strategy="steps", eval_steps=3, **best)
    trainer.train()
    assert trainer.state.best_global_step == 3
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
    trainer.save_model(tmp_path / "best")
    assert_equal(*(load_file(tmp_path / x / "model.safetensors") for x in ("best", "checkpoint-3")))
