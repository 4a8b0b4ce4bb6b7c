"""Telling a checkpoint's format, and completing what it holds with what the user says."""

import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

from lion_core import Clip, NoDecay, Rule, Schedule
from lion_core._compile.schedule import factor_at
from lion_core._files.container import StrPath, own_header
from lion_core._files.replacing import check_output
from lion_core._frontend import check_rule
from lion_core._no_decay import check_no_decay, exclusions
from lion_core._util.checks import DEFAULT, OneOf, Optional, non_negative, record, whole_number
from lion_core._util.lists import listed, one_line

from ..snapshot import (
    Run,
    Scheduled,
    Snapshot,
    checked_schedule,
    forecast,
    with_torch_clip,
)
from . import deepspeed, distributed, keras_file, orbax, torch_file, torch_run, trainer
from .files import Span, damage_in
from .given import Given


def convert(
    checkpoint: StrPath,
    out: StrPath | None = None,
    *,
    names: Sequence[str] | Sequence[Sequence[str]] | None = None,
    order: Literal["model"] | None = None,
    weights: StrPath | None = None,
    optimizer: str | None = None,
    rule: Rule | None = None,
    updates: int | None = None,
    lr: float | None = None,
    schedule: Schedule | None = None,
    clip: Clip | None = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    force: bool = False,
) -> Snapshot:
    """The snapshot of a trainer's checkpoint. Its tensors stay there until they are needed.

    The keywords supply what a checkpoint does not hold. If one is needed, a ValueError or a
    warning names it.

    Args:
        checkpoint: The folder of a Hugging Face Trainer, of DeepSpeed, of torch's distributed
            checkpoints or of orbax; a Lightning `.ckpt`; a `torch.save` of model and optimizer; or
            a `.keras` file.
        out: Save the snapshot here too.
        names: The trained parameters' names in the model's order, or a list for each group.
        order: "model" says that each group of a torch optimizer keeps the model's order.
        weights: The weights' key in the checkpoint, or for torch the file that has them.
        optimizer: A torch optimizer's class, such as "torch.optim.AdamW". For orbax, the key of
            its state. For Keras, its call, where the file lacks its config.
        rule: For orbax, what the transformation computes.
        updates: The updates so far, for a torch optimizer that does not count them.
        lr: The base lr of `schedule`.
        schedule: What moves the lr, by updates.
        clip: The clipping that the training loop does, or None if it does none.
        no_decay: The tensors that are excluded from weight decay, or None if there are none.
        force: `out` may replace a file that `convert` did not write, unless it is an input.
    """
    path = Path(checkpoint)
    if out is not None:
        check_output(Path(out), [path, weights], is_converted, force)
    lr = Optional(non_negative)("lr", lr)
    schedule = record(Schedule, 'Schedule("cosine", 1000)')("schedule", schedule)
    if lr is not None and schedule is None:
        raise ValueError("lr is the base of a schedule: give that too")
    order = Optional(OneOf(("model",)))("order", order)
    updates = Optional(whole_number)("updates", updates)
    said = {"schedule"} if schedule else set()
    if clip is not DEFAULT:
        clip, said = record(Clip, "Clip(global_norm=1.0)")("clip", clip), said | {"clip"}
    if no_decay is not DEFAULT:
        no_decay, said = check_no_decay("no_decay", no_decay), said | {"no_decay"}
    if rule is not None:  # It has the base lr, and takes the other settings as its own.
        settings = {"lr": lr, "schedule": schedule, "clip": clip, "no_decay": no_decay}
        rule = check_rule(rule).replace(
            **{k: x for k, x in settings.items() if x not in (DEFAULT, None)}
        )
        schedule, clip, no_decay = None, None, None
    given = Given(names, None if weights is None else str(weights), optimizer, rule, order, updates)

    with damage_in(path):
        run = _read(path, given)
        if schedule or None in run.base_lrs.values():
            run = _with_schedule(run, lr, schedule)
        snap = _snapshot(_with_settings(run, clip, no_decay))
    for argument, what in run.lacks.items():
        if argument not in said:
            flag = argument.replace("_", "-")
            warnings.warn(f"{one_line(what)}: give --{flag} ({argument}=)", stacklevel=2)
    if out is not None:
        snap.save(out)
    return snap


def is_converted(path: Path) -> bool:
    """A snapshot that a training run saved may be that run's only checkpoint."""
    return own_header(path).get("converted") is True


def _read(path: Path, given: Given) -> Run:
    if not path.exists():
        raise ValueError("there is no such file or folder")
    if orbax.items_in(path):
        _refuse_unused(given, "an orbax checkpoint", "names", "order", "updates")
        return orbax.read(path, given)
    if keras_file.is_keras(path):
        _refuse_unused(given, "a Keras model", "weights", "rule", "order", "updates")
        return keras_file.read(path, given)
    _refuse_unused(given, "a torch checkpoint", "rule")
    if not path.is_dir():
        return torch_run.read(torch_file.load(path), given)
    if distributed.metadata_in(path):
        return torch_run.read(distributed.load(path), given)
    if any((path / name).exists() for name in trainer.FILES):
        return trainer.read(path, given)
    if deepspeed.step_in(path):
        return deepspeed.read(path, given)
    if any(path.glob("*.distcp")):
        raise ValueError("it has no .metadata, so this distributed checkpoint was not finished")
    held = listed(sorted(each.name for each in path.iterdir())) or "nothing"
    for file in filter(Path.is_file, path.iterdir()):
        Span.of(file)  # It refuses a pointer.
    if (path / "config.json").exists() or (path / "adapter_config.json").exists():
        raise ValueError(f"it is a saved model without its optimizer's state: it holds {held}")
    raise ValueError(f"it is no checkpoint's folder. Name one checkpoint; this holds {held}")


def _refuse_unused(given: Given, kind: str, *arguments: str) -> None:
    for name in arguments:
        if getattr(given, name) is not None:
            raise ValueError(f"--{name} has no meaning for {kind}")


def _with_schedule(run: Run, lr: float | None, schedule: Schedule | None) -> Run:
    """The user's schedule must lead to the lr that the checkpoint has, if it has one."""
    if schedule is None or (lr is None and None in run.base_lrs.values()):
        raise ValueError(f"{run.lacks['schedule']}, so the lr is unknown: give --lr and --schedule")
    if run.count is None:
        raise ValueError("it has no count of updates, which a schedule needs: give --updates")
    readings, schedules = {}, {}
    for name, reading in run.readings.items():
        known = run.base_lrs.get(name, reading.rule.lr)
        schedules[name] = (known or 0.0) if lr is None else lr, schedule
        live = schedules[name][0] * factor_at(schedule, run.count)
        readings[name] = reading._replace(rule=reading.rule.replace(lr=live))
        try:
            checked_schedule(
                schedules[name], (readings[name] if known is None else reading).rule, run.count
            )
        except ValueError as error:
            raise ValueError(f"--lr and --schedule do not fit {name!r}: {error}") from None
    return run._replace(readings=readings, schedules=schedules)


def _with_settings(run: Run, clip: Any, no_decay: Any) -> Run:
    @cache
    def changed(rule: Rule, excluded: bool) -> Rule:
        if clip not in (DEFAULT, None):
            rule = (
                with_torch_clip(rule, clip) if run.framework == "torch" else rule.replace(clip=clip)
            )
        return rule.excluded_from_decay() if excluded else rule

    ranks = [len(reading.weight.shape) for reading in run.readings.values()]
    out = exclusions(None if no_decay is DEFAULT else no_decay, list(run.readings), ranks)
    pairs = zip(run.readings.items(), out, strict=True)
    return run._replace(readings={n: x._replace(rule=changed(x.rule, y)) for (n, x), y in pairs})


def _snapshot(run: Run) -> Snapshot:
    @cache
    def ahead(scheduled: Scheduled) -> Any:
        lr, schedule = scheduled
        count = run.count or 0
        return forecast(lambda steps: lr * (factor_at(schedule, count + steps) if schedule else 1))

    if not run.readings:
        raise ValueError("its optimizer trains no tensor")
    forecasts = {name: ahead(scheduled) for name, scheduled in run.schedules.items()}
    snap = run.snapshot(next(iter(run.readings.values())).rule._alone(), forecasts)
    return Snapshot(snap._header._replace(converted=True), snap._arrays)
