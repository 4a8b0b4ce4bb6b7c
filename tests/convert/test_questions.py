"""What a torch checkpoint does not prove is asked for, and the answer gives the live run."""

import copy
import warnings
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn, optim
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.optim import lr_scheduler, swa_utils

import lion_torch
from lion_conformance import convert
from lion_core import Partition, Schedule
from tests.convert.support import assert_goes_on, assert_same_run, refusal
from tests.support import timm_optim

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests", "ignore:torch.distributed is")


def layers(*widths):
    torch.manual_seed(0)
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


def unlike():
    """No two of its tensors have one shape."""
    return layers(3, 4, 5)


def loss(model):
    return model(torch.eye(model[0].in_features)).square().sum()


def train(model, optimizer, scheduler=None, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model.state_dict()


def states(**parts):
    return {key: x.state_dict() if hasattr(x, "state_dict") else x for key, x in parts.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "last.pt"


@pytest.mark.parametrize("order", [[2, 3, 0, 1], [1, 0, 3, 2], [0, 1, 2, 3]])
def test_equal_shapes_leave_the_order_open(path, capsys, order):
    model = layers(8, 8, 8)
    names, params = zip(*([*model.named_parameters()][at] for at in order), strict=True)
    train(model, optimizer := optim.AdamW(params))
    torch.save(states(model=model, optimizer=optimizer), path)
    live, line = lion_torch.snapshot(optimizer, model), refusal(capsys, path)
    assert "--names" in line
    assert ("--order model" in line) == (params[0].ndim == 2)
    assert_same_run(convert(path, names=names, clip=None), live)
    if order == sorted(order):
        assert_same_run(convert(path, order="model", clip=None), live)
    with pytest.raises(ValueError, match="order must be"):
        convert(path, order="sorted")


def test_shapes_that_fit_one_way_need_no_order(path):
    model = unlike()
    train(model, optimizer := optim.AdamW([*model.parameters()][::-1]))
    torch.save(states(model=model, optimizer=optimizer), path)
    assert_same_run(convert(path, clip=None), lion_torch.snapshot(optimizer, model))


def test_names_that_are_not_the_models_are_no_proof(path, capsys):
    model = layers(8, 8, 8)
    train(model, optimizer := optim.AdamW([x for part in model for x in part.named_parameters()]))
    torch.save(states(model=model, optimizer=optimizer), path)
    assert "--order model" in refusal(capsys, path)
    assert_same_run(convert(path, order="model", clip=None), lion_torch.snapshot(optimizer, model))


def test_the_order_of_safetensors_is_not_the_models(path, capsys):
    model, file = layers(*[4] * 13), path.with_name("model.safetensors")
    train(model, optimizer := optim.AdamW(model.parameters()))
    torch.save(optimizer.state_dict(), path)
    save_file(model.state_dict(), file)
    snap = convert(path, weights=file, order="model", clip=None)
    assert_same_run(snap, lion_torch.snapshot(optimizer, model))
    save_file({f"layer{name}": x for name, x in model.state_dict().items()}, file)
    assert "Give --names" in refusal(capsys, path, "--weights", file, "--order", "model")


@pytest.mark.parametrize(
    ("module", "name"), [("nadamw", "NAdamW"), ("adopt", "Adopt"), ("adamw", "AdamWLegacy")]
)
def test_an_optimizer_that_resembles_a_stock_one_is_asked_for(path, capsys, module, name):
    model = unlike()
    train(model, optimizer := getattr(timm_optim.load(module), name)(model.parameters()))
    torch.save(states(model=model, optimizer=optimizer), path)
    assert "give --optimizer" in refusal(capsys, path)


@pytest.mark.parametrize(
    ("make", "lost"),
    [(optim.RAdam, "decoupled_weight_decay"), (partial(optim.SGD, weight_decay=0.1), "fused")],
)
def test_so_are_the_keys_that_older_classes_share(path, capsys, make, lost):
    model = unlike()
    train(model, optimizer := make(model.parameters()))
    saved = states(model=model, optimizer=optimizer)
    del saved["optimizer"]["param_groups"][0][lost]
    torch.save(saved, path)
    name = f"torch.optim.{type(optimizer).__name__}"
    assert name in refusal(capsys, path)
    assert (
        convert(path, optimizer=name, clip=None).rule == lion_torch.snapshot(optimizer, model).rule
    )


def test_a_setting_of_a_wrapper_is_asked_for_and_a_label_is_not(path, capsys):
    model = unlike()
    train(model, optimizer := optim.AdamW([{"params": model.parameters(), "name": "all"}]))
    torch.save(saved := states(model=model, optimizer=optimizer), path)
    assert_same_run(convert(path, clip=None), lion_torch.snapshot(optimizer, model))
    torch.save(saved | {"optimizer": saved["optimizer"] | {"slow_state": {}}}, path)
    assert "also saved 'slow_state'" in refusal(capsys, path)
    saved["optimizer"]["param_groups"][0]["rho"] = 0.05
    torch.save(saved, path)
    assert "give --optimizer" in refusal(capsys, path)
    with pytest.warns(UserWarning, match="has no 'rho'"):
        convert(path, optimizer="torch.optim.AdamW", clip=None)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: timm_optim.load("sgdw").SGDW(x, 0.01, 0.9, weight_decay=5.0, nesterov=True),
        lambda x: transformers.Adafactor(x, warmup_init=False, beta1=0.9, weight_decay=0.1),
        lambda x: transformers.Adafactor(x, 0.1, decay_rate=-0.5, relative_step=False),
    ],
)
def test_other_libraries_classes_go_on(path, make):
    model = unlike()
    train(model, optimizer := make(model.parameters()))
    torch.save(states(model=model, optimizer=optimizer), path)
    assert_goes_on(convert(path, clip=None), unlike(), loss, train(model, optimizer))


def test_a_partition_under_a_scheduler_keeps_its_own_lrs(path):
    model = unlike()
    optimizer = lion_torch.from_rule(Partition.muon(), model.named_parameters(), fused=False)
    train(model, optimizer, scheduler := lr_scheduler.CosineAnnealingLR(optimizer, 10))
    torch.save(states(model=model, optimizer=optimizer, scheduler=scheduler), path)
    snap = convert(path, clip=None)
    assert [x.rule.lr for x in snap.recipe.parts] == [x.rule.lr for x in Partition.muon().parts]
    assert_goes_on(snap, unlike(), loss, train(model, optimizer, scheduler))


@pytest.mark.parametrize(("steps", "skipped"), [(50, (0, 1, 30)), (6, (0, 1, 2, 3))])
@pytest.mark.parametrize("is_code", [False, True])
def test_a_schedule_goes_on_through_skipped_updates(path, steps, skipped, is_code):
    model, scaler = unlike(), torch.amp.GradScaler("cpu")
    optimizer = optim.AdamW(model.parameters(), 0.01)
    scheduler = lr_scheduler.LinearLR(optimizer, 1, 0, 60)
    if is_code:
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 60)
    for step in range(steps):
        optimizer.zero_grad()
        scaler.scale(loss(model) * (torch.inf if step in skipped else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        with warnings.catch_warnings(action="ignore"):
            scheduler.step()
    torch.save(states(model=model, optimizer=optimizer, scheduler=scheduler, amp=scaler), path)
    snap = convert(path, schedule=Schedule("linear", 60) if is_code else None, clip=None)
    assert (snap.recipe.lr, snap.recipe.schedule) == (0.01, Schedule("linear", 60))
    assert snap._header.loss_scale[:2] == (scaler.get_scale(), steps - 1 - skipped[-1])
    assert_goes_on(snap, unlike(), loss, train(model, optimizer, scheduler), scaler=scaler)


def test_a_scheduler_that_steps_with_each_batch_has_skipped_nothing(path):
    model = unlike()
    scheduler = lr_scheduler.StepLR(optimizer := optim.AdamW(model.parameters()), 2)
    for _ in range(2):
        train(model, optimizer, scheduler, steps=2)
        scheduler.step()
    torch.save(states(model=model, optimizer=optimizer, scheduler=scheduler), path)
    with pytest.warns(UserWarning, match="took 6 steps in 4 updates"):
        assert convert(path, clip=None).count == 4


def test_without_a_count_a_schedulers_steps_may_be_epochs(path):
    model = unlike()
    scheduler = lr_scheduler.StepLR(optimizer := optim.SGD(model.parameters(), 0.01, 0.9), 2, 0.5)
    for _ in range(3):
        train(model, optimizer, steps=4)
        scheduler.step()
    saved = states(model=model, optimizer=optimizer, scheduler=scheduler)
    torch.save(saved, path)
    with pytest.warns(UserWarning, match="may be epochs: give --updates"):
        convert(path, clip=None)
    torch.save(saved | {"step": 3}, path)
    assert convert(path, clip=None).recipe.schedule.timescale == 2
    for counts in ({"epoch": 2}, {"global_step": 12}):
        torch.save(saved | counts, path)
        with pytest.warns(UserWarning, match="are not updates.*give --updates"):
            assert not convert(path, clip=None)._header.schedules
    schedule = Schedule("staircase", rate=0.5, timescale=8)
    snap = convert(path, updates=12, schedule=schedule, clip=None)
    assert (snap.count, snap.recipe.schedule) == (12, schedule)


def test_a_subclass_of_a_scheduler_is_not_taken_for_its_base(path):
    class Floored(lr_scheduler.ExponentialLR):
        def get_lr(self):
            self.floor = 5e-4
            return [max(lr, self.floor) for lr in super().get_lr()]

    model = unlike()
    train(model, optimizer := optim.AdamW(model.parameters()), scheduler := Floored(optimizer, 0.9))
    torch.save(states(model=model, optimizer=optimizer, scheduler=scheduler), path)
    with pytest.warns(UserWarning, match="'floor', unlike torch's own.*give --schedule"):
        convert(path, clip=None)
    with pytest.raises(ValueError, match="its optimizer has counted 3"):
        convert(path, updates=4)


def test_an_average_is_kept_beside_the_weights_and_never_in_their_place(path, capsys):
    model = unlike()
    average, optimizer = swa_utils.AveragedModel(model), optim.AdamW(model.parameters())
    for _ in range(2):
        train(model, optimizer)
        average.update_parameters(model)
    torch.save(states(model=model, swa_model=average, optimizer=optimizer), path)
    assert_same_run(snap := convert(path, clip=None), lion_torch.snapshot(optimizer, model))
    assert snap._header.averages.count == 2
    found = {name: torch.tensor(x) for name, x in snap.averages.items()}
    torch.testing.assert_close(found, dict(average.module.state_dict()), rtol=0, atol=0)
    torch.save(states(ema=copy.deepcopy(average.module), optimizer=optimizer), path)
    assert "only averaged weights" in refusal(capsys, path)
    assert not convert(path, weights="ema", clip=None).averages


@pytest.mark.parametrize("form", SerializationFormat)
def test_a_distributed_checkpoint_in_each_format_with_milestones(tmp_path, form):
    model = unlike()
    model.register_buffer("mask", torch.tensor([True, False]))
    optimizer = optim.AdamW(model.parameters())
    train(model, optimizer, scheduler := lr_scheduler.MultiStepLR(optimizer, [2, 10, 10]))
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=form)
    dcp.save(states(model=model, optim=optimizer, scheduler=scheduler), storage_writer=writer)
    assert_same_run(
        snap := convert(tmp_path, clip=None), lion_torch.snapshot(optimizer, model, scheduler)
    )
    assert snap.recipe.schedule.boundaries == (2, 10)
    assert snap.untrained["mask"].tolist() == [True, False]
