"""The snapshot file: writing it, and refusing one that is damaged or contradicts itself."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lion_core import Rule, Schedule, ScheduleFreeAdamW
from lion_core._backend import BLOCK
from lion_core._files import container
from lion_core._files.container import StrPath, checksum, header_field
from lion_core._frontend import check_slot_shape, converted
from lion_core._schedule import to_dict
from lion_core._util.checks import (
    Overshot,
    Several,
    flag,
    live,
    non_negative,
    refuse_unknown,
    slot_dtypes,
    text,
    whole_number,
)
from lion_core._util.dtypes import COMPLEX, HALF, SUPPORTED, check_parameter, to_numpy
from lion_core._util.lazy import Stored
from lion_core._util.lists import listed, sharing
from lion_core._util.progress import progress

from ..mapping.known import LAYOUTS, Known
from .companions import Averages, LossScale
from .forecast import Forecast
from .precision import check_range

_MAX_FORECAST = 256

#: A base lr, and what multiplies it.
Scheduled = tuple[float, Schedule | None]


class Entry(NamedTuple):
    """One tensor's own rule (with the outcome of `no_decay`), its updates, and its slots' names."""

    rule: Rule
    step: int
    slots: tuple[str, ...]


class Header(NamedTuple):
    """All of a snapshot but its arrays.

    Attributes:
        count: None if the optimizer kept no count.
        scheduled: Whether a scheduler of the framework's own moves the live lr.
        scheduler: The counters of a torch scheduler.
        forecasts: By tensor, where the framework's scheduler will take its lr, if that is known.
        schedules: By tensor, the base lr and the schedule that equal that scheduler, if any do.
        untrained: The names of the tensors that have no state, such as batch-norm statistics.
        shapes: Those of the trained tensors. A file has them in its arrays alone.
        averaged: The names of the tensors that have an average.
        averages: What is known of those, without their arrays.
        transient: The untrained tensors that the model's own saved state leaves out.
        converted: Whether `convert` made it, and so may replace its file. It is not read back.
        other_state: The names of the arrays of optax's transformations that are no part of a rule.
        layouts: As in `Known`, and so is `in_turn`.
    """

    framework: str
    rule: Rule
    count: int | None  # type: ignore[assignment]  # It hides `tuple.count`.
    scheduled: bool
    scheduler: dict[str, Any] | None
    tensors: dict[str, Entry]
    forecasts: Mapping[str, Forecast] = {}
    schedules: Mapping[str, Scheduled] = {}
    untrained: tuple[str, ...] = ()
    shapes: Mapping[str, tuple[int, ...]] = {}
    loss_scale: LossScale | None = None
    averaged: tuple[str, ...] = ()
    averages: Averages = Averages({})
    transient: tuple[str, ...] = ()
    converted: bool = False
    other_state: tuple[str, ...] = ()
    layouts: Mapping[str, str] = {}
    in_turn: Mapping[str, bool] = {}

    @property
    def known(self) -> Known:
        return Known(self.framework, self.layouts, self.in_turn)


def weight_key(name: str) -> str:
    return f"weights/{name}"


def average_key(name: str) -> str:
    return f"averages/{name}"


def other_key(name: str) -> str:
    return f"other/{name}"


def slot_key(slot: str, name: str) -> str:
    return f"slots/{slot}/{name}"


def write(path: StrPath, header: Header, arrays: Mapping[str, np.ndarray], slot_dtype: Any) -> None:
    lower = _requested_dtypes(header, slot_dtype)
    dtypes: dict[str, str | None] = dict.fromkeys(map(weight_key, header.untrained))
    dtypes |= dict.fromkeys(map(average_key, header.averaged))
    dtypes |= dict.fromkeys(map(other_key, header.other_state))
    for name, entry in header.tensors.items():
        dtypes |= {weight_key(name): None} | {slot_key(s, name): lower.get(s) for s in entry.slots}
    stored, sums, zeroed = {}, {}, []
    for key, dtype in progress(dtypes.items(), "saving"):
        array = arrays[key]
        if dtype and _shrinks(array, dtype):
            if check_range(repr(key), array, dtype):
                zeroed.append(key)
            array = converted(array, dtype)
        # It is read once more for writing, so that one tensor at a time is in memory.
        stored[key] = Stored(
            array.shape, array.dtype, partial(_cast, arrays, key, array.dtype.name)
        )
        sums[key] = checksum(array)
        del array
    if zeroed:
        warnings.warn(
            f"slot_dtype rounds values in {listed(zeroed)} to 0, which can make the next steps "
            "far too large. bfloat16 has the range of float32.",
            stacklevel=3,
        )
    base = header.rule._to_dict()
    overrides = {r: _overrides(base, r) for r in {entry.rule for entry in header.tensors.values()}}
    tensors = [
        {"name": name, "step": entry.step, "slots": entry.slots, "overrides": overrides[entry.rule]}
        for name, entry in header.tensors.items()
    ]
    fields = {**header._asdict(), "rule": base, "tensors": tensors, "crc32": sums}
    for name in Header._fields[Header._fields.index("shapes") :]:
        del fields[name]
    hints: dict[str, Any] = {"layouts": dict(header.layouts), "in_turn": dict(header.in_turn)}
    hints["converted"] = header.converted
    fields |= {name: value for name, value in hints.items() if value}
    fields |= (newest := _fields_of_version_3(header))
    fields["forecasts"] = [{"tensors": names, "lrs": x} for x, names in sharing(header.forecasts)]
    fields["schedules"] = [
        {"tensors": names, "lr": lr, "schedule": schedule and to_dict(schedule)}
        for (lr, schedule), names in sharing(header.schedules)
    ]
    floats = all(stored[weight_key(name)].dtype.name in SUPPORTED for name in header.untrained)
    rules = (header.rule, *overrides)
    is_overshot = any(isinstance(x, Overshot) for rule in rules for x in vars(rule).values())
    version = 3 if newest or is_overshot or not floats else 2 if header.untrained else 1
    container.write(path, "snapshot", fields, stored, version=version)


def _fields_of_version_3(header: Header) -> dict[str, Any]:
    about = {name: x for name, x in header.averages._asdict().items() if name != "weights"}
    fields = {
        "loss_scale": header.loss_scale and header.loss_scale._asdict(),
        "averages": header.averaged and {"tensors": header.averaged, **about},
        "transient": header.transient,
        "other_state": header.other_state,
    }
    return {name: value for name, value in fields.items() if value}


def _cast(arrays: Mapping[str, np.ndarray], key: str, dtype: str) -> np.ndarray:
    return converted(arrays[key], dtype)


def _shrinks(array: np.ndarray, dtype: str) -> bool:
    fits = array.dtype.name not in COMPLEX and (dtype != "int8" or array.size >= BLOCK)
    return fits and to_numpy(dtype).itemsize < array.itemsize


def read(path: StrPath) -> tuple[Header, Mapping[str, np.ndarray]]:
    file = container.File(path, "snapshot")
    with container.refusing(path, "is not a sound snapshot: "):
        header = _header(file.header, len(file))
        shapes = _check_arrays(header, file, header_field(file.header, "crc32", dict))
        header = header._replace(shapes=shapes)
        if header.rule._parts and "reference_lr" not in file.header["rule"]:
            header = _with_real_lrs(header)
    return header, file


def _with_real_lrs(header: Header) -> Header:
    """For a Partition, 0.1.0 wrote a scheduler's lrs as factors on those of the parts."""
    own = {}
    for name in header.forecasts.keys() | header.schedules.keys():
        with suppress(ValueError):  # Its optimizer had other names. That counts as not known.
            (part,) = header.rule._for_tensor(name, len(header.shapes[name]))._parts.values()
            own[name] = part.lr
    forecasts, schedules = header.forecasts.items(), header.schedules.items()
    return header._replace(
        forecasts={k: tuple((n, lr * own[k]) for n, lr in x) for k, x in forecasts if k in own},
        schedules={k: (lr * own[k], x) for k, (lr, x) in schedules if k in own},
    )


def _requested_dtypes(header: Header, slot_dtype: Any) -> dict[str, str]:
    """Small slots and first weights keep their precision, as they do in a rule."""
    rules = dict.fromkeys(entry.rule for entry in header.tensors.values())
    slots = (item for rule in rules for item in rule._all_slots.items())
    names = {name: None for name, slot in slots if slot.axes is None and not slot.first_weights}
    request = slot_dtypes("slot_dtype", slot_dtype)
    by_slot = dict.fromkeys(names, request) if isinstance(request, str) else dict(request or ())
    refuse_unknown("slot_dtype: this snapshot", by_slot, list(names))
    if by_slot.get("z") == "int8" and any(isinstance(x, ScheduleFreeAdamW) for x in rules):
        del by_slot["z"]  # It holds weights.
    return by_slot


def _overrides(base: dict[str, Any], rule: Rule) -> dict[str, Any]:
    """The settings that depart from the base, or all of them for another kind of rule."""
    own = rule._to_dict()
    if own["rule"] != base["rule"]:
        return own
    return {
        name: value for name, value in own.items() if value != base[name] and name != "no_decay"
    }


def _header(fields: dict[str, Any], held: int) -> Header:
    optional = ("forecasts", "schedules", "untrained", "transient", "other_state")
    fields = {name: [] for name in optional} | fields
    if any(len(header_field(fields, name, list)) > held for name in ("tensors", *optional)):
        raise ValueError("it lists more tensors or forecasts than it holds tensors")
    base = header_field(fields, "rule", dict)
    rule_of = live_rule if fields["version"] >= 3 else Rule._from_dict
    rule = rule_of(base)
    tensors, rules = {}, {}
    for item in header_field(fields, "tensors", list):
        name, overrides = header_field(item, "name", str), header_field(item, "overrides", dict)
        if name in tensors:
            raise ValueError(f"it lists {name!r} twice")
        if (key := repr(overrides)) not in rules:
            inherited = {} if "rule" in overrides else base
            rules[key] = rule_of({**inherited, **overrides, "no_decay": None})
        step = whole_number(f"the step of {name!r}", header_field(item, "step", int))
        tensors[name] = Entry(rules[key], step, tuple(header_field(item, "slots", list)))
    count = header_field(fields, "count", int, type(None))
    return Header(
        header_field(fields, "framework", str),
        rule,
        None if count is None else whole_number("count", count),
        flag("scheduled", header_field(fields, "scheduled", bool)),
        _scheduler(header_field(fields, "scheduler", dict, type(None))),
        tensors,
        _forecasts(fields["forecasts"]),
        _schedules(fields["schedules"]),
        Several(text)("untrained", fields["untrained"]),
        transient=Several(text)("transient", fields["transient"]),
        other_state=Several(text)("other_state", fields["other_state"]),
        layouts=_table(fields, "layouts", LAYOUTS),
        in_turn=_table(fields, "in_turn", (False, True)),
        **_companions(fields),
    )


def _table(fields: dict[str, Any], name: str, values: tuple[Any, ...]) -> dict[str, Any]:
    """Of hints, so one that a later version brings is passed over."""
    table = header_field(fields, name, dict) if name in fields else {}
    return {key: value for key, value in table.items() if value in values}


def _companions(fields: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if "loss_scale" in fields:
        held = header_field(fields, "loss_scale", dict)
        found["loss_scale"] = LossScale._make(map(held.get, LossScale._fields)).checked()
    if "averages" in fields:
        held = header_field(fields, "averages", dict)
        found["averaged"] = Several(text)("averages.tensors", header_field(held, "tensors", list))
        about: Any = map(held.get, Averages._fields[1:])
        found["averages"] = Averages({}, *about).checked()
    return found


def live_rule(data: Any) -> Rule:
    """From JSON that was written of a running optimizer."""
    return Rule._from_dict(
        {k: live(x) for k, x in data.items()} if isinstance(data, dict) else data
    )


def _schedules(items: list[Any]) -> dict[str, Scheduled]:
    found: dict[str, Scheduled] = {}
    for item in items:
        lr = non_negative("a schedule's lr", header_field(item, "lr", float, int))
        schedule = header_field(item, "schedule", dict, type(None))
        scheduled = lr, None if schedule is None else Schedule(**schedule)
        found |= dict.fromkeys(header_field(item, "tensors", list), scheduled)
    return found


def _forecasts(items: list[Any]) -> dict[str, Forecast]:
    found: dict[str, Forecast] = {}
    for item in items:
        if len(pairs := header_field(item, "lrs", list)) > _MAX_FORECAST:
            raise ValueError(f"a forecast has {len(pairs)} lrs; the limit is {_MAX_FORECAST}")
        lrs = tuple(
            (whole_number("a forecast's step", steps), non_negative("a forecast's lr", lr))
            for steps, lr in pairs
        )
        found |= dict.fromkeys(header_field(item, "tensors", list), lrs)
    return found


def _scheduler(counters: dict[str, Any] | None) -> dict[str, Any] | None:
    if counters is not None:
        whole_number("scheduler.steps", header_field(counters, "steps", int))
        if "plateau" in counters:
            header_field(counters["plateau"], "best", float, int, type(None))
            for name in ("num_bad_epochs", "cooldown_counter"):
                whole_number(
                    f"scheduler.plateau.{name}", header_field(counters["plateau"], name, int)
                )
    return counters


def _check_arrays(header: Header, file: container.File, sums: dict[str, Any]) -> dict[str, Any]:
    """Returns the trained tensors' shapes."""

    def checked(key: str) -> np.ndarray:
        if key not in unlisted:
            raise ValueError(f"the tensor {key!r} is missing")
        array = file.views[key]
        if sums.get(key) != checksum(array):
            raise ValueError(f"the tensor {key!r} is damaged: its checksum is wrong")
        unlisted.remove(key)
        return array

    if not header.tensors:
        raise ValueError("it lists no tensor")
    unlisted, shapes = set(file), {}
    for name, entry in progress(header.tensors.items(), "checking the file"):
        weight = checked(weight_key(name))
        check_parameter(name, weight.dtype.name)
        shapes[name] = weight.shape
        needed = tuple(entry.rule._slots_of(weight.shape))
        allowed = (needed, (*needed, "carry")) if weight.dtype.name in HALF else (needed,)
        if entry.slots not in allowed:
            raise ValueError(
                f"{name!r} has the slots {list(entry.slots)}, "
                f"but its {entry.rule._name} needs {list(needed)}"
            )
        for slot in entry.slots:
            array = checked(slot_key(slot, name))
            check_slot_shape(entry.rule, slot, name, array.shape, weight.shape)
            if array.dtype.name not in _possible_dtypes(entry.rule, slot, weight):
                raise TypeError(f"slot {slot!r} of {name!r} has dtype {array.dtype.name}")
    every = shapes | {name: checked(weight_key(name)).shape for name in header.untrained}
    for name in header.averaged:
        check_average(name, checked(average_key(name)).shape, every)
    for name in header.other_state:
        checked(other_key(name))
    if unlisted:
        raise ValueError(f"its header does not list {listed(sorted(unlisted))}")
    return shapes


def check_average(name: str, shape: tuple[int, ...], shapes: Mapping[str, Any]) -> None:
    if name not in shapes:
        raise ValueError(f"there is an average of {name!r}, but the model has no such tensor")
    if shape != shapes[name]:
        raise ValueError(f"the average of {name!r} has shape {shape}, but it has {shapes[name]}")


def _possible_dtypes(rule: Rule, slot: str, weight: np.ndarray) -> list[str]:
    if slot == "carry":
        return ["int16"]
    is_full = rule._slots_of(weight.shape)[slot].axes is None
    is_complex = weight.dtype.name in COMPLEX and is_full
    coded = ["int8"] if is_full and not is_complex and weight.size >= BLOCK else []
    return [dtype for dtype in SUPPORTED if (dtype in COMPLEX) == is_complex] + coded
