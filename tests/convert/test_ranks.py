"""Checkpoints that two ranks wrote go on in one process, as their own runs did.

The runs are also kept in `ranks-v1.tar.xz`, so that the readers are tested without ranks.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lion_conformance import convert
from lion_core import Clip, Schedule
from lion_core._compile.schedule import factor_at
from lion_porting.schedules import from_deepspeed
from tests.convert import hugging_face, ranks
from tests.convert.support import assert_goes_on, loss_of, refusal

pytestmark = pytest.mark.filterwarnings("error:.*give --")

ROOT = Path(__file__).parents[2]
JOBS = {
    "checkpoints": ranks.DISTRIBUTED,
    "zero": [*ranks.ZERO],
    "trainers_under_fsdp": [*ranks.FSDP],
    "trainers_under_deepspeed": [*ranks.TRAINERS_ZERO],
}
RUNS = {name: job for job, names in JOBS.items() for name in names}


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    with tarfile.open(ROOT / "tests" / "fixtures" / "ranks-v1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "HF_HUB_OFFLINE": "1"}

    @cache
    def folder_of(job):
        folder = tmp_path_factory.mktemp(job)
        command = [sys.executable, "-m", ranks.__name__, folder]
        both = [subprocess.Popen([*command, x, job], cwd=ROOT, env=environment) for x in "01"]
        try:
            for process in both:
                assert process.wait(900) == 0
        finally:
            for process in both:
                process.kill()
        return folder

    return folder_of


def check(run):
    name, job = run.name, RUNS[run.name]
    goal, options = load_file(run / "goal.safetensors"), {}
    if job.startswith("trainers"):
        model, loss = ranks.llama(name), hugging_face.loss
    else:
        model, loss = ranks.plain(name), loss_of
    if job == "checkpoints":
        options = {"clip": None, "order": "model" if name.startswith("replicas") else None}
    if name.startswith("fsdp-sharded"):
        with pytest.warns(UserWarning, match="give --clip"):
            convert(run / "checkpoint-3")
        options = {"clip": Clip(global_norm=1.0)}
    snap = convert(run / "checkpoint-3", **options)
    assert snap.weights.keys() == {n for n, p in model.named_parameters() if p.requires_grad}
    # One process goes on in float32, and 16-bit ranks had rounded weights and gradients.
    assert_goes_on(snap, model, loss, goal, 0.05 if "16" in name else 1e-3, scaler=scaler_for(snap))
    return snap


def scaler_for(snap):
    own = snap._header.loss_scale
    return own and torch.amp.GradScaler("cpu", growth_interval=own.growth_interval)


@pytest.mark.parametrize("name", RUNS)
def test_a_kept_run(kept, name):
    check(kept / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_new_run(made, name):
    check(run := made(RUNS[name]) / name)
    if RUNS[name].endswith(("zero", "deepspeed")):
        last = convert(run / "checkpoint-6")
        for own, weight in load_file(run / "goal.safetensors").items():
            assert (last.weights[own] == weight.numpy()).all()


def test_what_deepspeed_says_of_its_loop(kept):
    for name in ("zero-2", "zero-3"):
        snap = convert(kept / name / "checkpoint-3" / "global_step3")
        assert (snap.recipe.clip, snap.recipe.schedule) == (
            Clip(global_norm=0.5),
            Schedule("cosine", 9),
        )
        assert {"frozen.weight", "bn.running_mean"} <= snap.untrained.keys()
    assert convert(kept / "zero-2-float16" / "checkpoint-3").loss_scale == 2**8


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("zero-2", "*/zero_pp_rank_1_*", "files of 1 ranks"),
        ("zero-2", "*/zero_pp_rank_0_*", "of rank 0"),
        ("zero-3", "*/zero_pp_rank_1_*_model_states.pt", "model files of 1 ranks"),
        ("sharded-apart", "__1.metadata", "__1.metadata is missing"),
        ("sharded-apart", "__1*", "do not cover"),
    ],
)
def test_a_missing_rank_is_refused(kept, tmp_path, capsys, name, file, message):
    folder = shutil.copytree(kept / name / "checkpoint-3", tmp_path / "run")
    for path in folder.glob(file):
        path.unlink()
    assert message in refusal(capsys, folder)


def test_tensor_parallelism_is_refused(kept, tmp_path, capsys):
    folder = shutil.copytree(kept / "zero-1" / "checkpoint-3" / "global_step3", tmp_path / "run")
    shutil.copy(folder / "mp_rank_00_model_states.pt", folder / "mp_rank_01_model_states.pt")
    assert "parallelism are not read" in refusal(capsys, folder)


def test_replicas_state_by_position_is_asked_for(kept, capsys):
    assert "--order model" in refusal(capsys, kept / "replicas" / "checkpoint-3")


@pytest.mark.slow
@pytest.mark.parametrize("warmup_type", ["log", "linear"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("WarmupLR", {"warmup_min_lr": 0.001, "warmup_max_lr": 0.02}),
        ("WarmupDecayLR", {"total_num_steps": 12, "warmup_min_lr": 0.001, "warmup_max_lr": 0.02}),
        ("WarmupCosineLR", {"total_num_steps": 12, "warmup_min_ratio": 0.1}),
    ],
)
def test_deepspeeds_schedules_give_every_later_lr(kind, options, warmup_type):
    from deepspeed.runtime import lr_schedules

    options = options | {"warmup_num_steps": 4, "warmup_type": warmup_type}
    config = {"scheduler": {"type": kind, "params": options}, "optimizer": {"params": {"lr": 0.01}}}
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.01)
    scheduler, lrs = getattr(lr_schedules, kind)(optimizer, **options), []
    for _ in range(15):
        lrs.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    for steps in range(1, 15):
        if (kind, warmup_type) == ("WarmupCosineLR", "linear") and steps <= 4:
            with pytest.raises(ValueError, match="overlaps its cosine"):
                from_deepspeed(config, steps, {})
            continue
        lr, schedule = from_deepspeed(config, steps, {})
        assert [lr * factor_at(schedule, at) for at in range(steps, 15)] == pytest.approx(
            lrs[steps:]
        )
