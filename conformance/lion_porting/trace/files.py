"""The two kinds of file in a trace: writing them, and refusing one that contradicts itself."""

import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lion_core import Rule
from lion_core._files import container
from lion_core._files.container import checksum, header_field
from lion_core._frontend import check_shape, check_slot_shape
from lion_core._util.checks import whole_number
from lion_core._util.dtypes import check_gradient, check_parameter
from lion_core._util.lazy import Lazy, Stored
from lion_porting.snapshot.file import live_rule

from .sketches import SHAPE, Forward, Point

Arrays = Mapping[str, np.ndarray]
#: To be written: each may be read only then.
Held = Mapping[str, np.ndarray | Stored]

START = "start.safetensors"
_STEP = re.compile(r"step-([0-9]{9,})\.safetensors")
_NONE = type(None)
_MAX_SLOTS = 32
#: An array up to this size stays in memory: mapping it takes longer than any work on it.
_KEPT_BYTES = 2**12
_POINT = {"module": str, "role": str, "kind": str, "random": bool, "epsilon": float, "size": int}


class Entry(NamedTuple):
    """What a step did to one tensor.

    Attributes:
        rule: The tensor's own, with the outcome of `no_decay`. None if it is not known.
        lr: With any schedule applied. None if it is not known.
        updates: The tensor's earlier updates, for bias correction.
    """

    rule: Rule | None
    lr: float | None
    updates: int


def step_path(folder: Path, number: int) -> Path:
    return folder / f"step-{number:09}.safetensors"


def step_numbers(folder: Path) -> Iterator[int]:
    """In no order. Files with other names are no part of the trace."""
    found = (_STEP.fullmatch(path.name) for path in folder.iterdir())
    return (int(match[1]) for match in found if match)


def write(
    path: Path, fields: Mapping[str, Any], groups: Mapping[str, Held], mode: int | None = None
) -> dict[str, int]:
    """`groups` holds arrays by the prefix of their keys, and then by name. Returns checksums."""
    arrays = {f"{prefix}/{n}": x for prefix, group in groups.items() for n, x in group.items()}
    sums = {key: checksum(np.asarray(array)) for key, array in arrays.items()}
    container.write(path, "trace", {**fields, "crc32": sums}, arrays, mode)
    return sums


def forward_to_file(forward: Forward) -> tuple[dict[str, Any], Arrays]:
    """The header's field, and the group of that name."""
    points = [{name: getattr(point, name) for name in _POINT} for point in forward.points]
    is_wide = any(point.values.dtype == np.float64 for point in forward.points)
    values = np.array([x.values for x in forward.points], np.float64 if is_wide else np.float32)
    return {"points": points, "passes": forward.passes, "ranks": forward.ranks}, {"points": values}


def entries_to_fields(entries: Mapping[str, Entry]) -> dict[str, Any]:
    distinct = dict.fromkeys(entry.rule for entry in entries.values() if entry.rule)
    rules = {rule: at for at, rule in enumerate(distinct)}
    tensors = [
        {"name": name, "rule": rule and rules[rule], "lr": lr, "updates": updates}
        for name, (rule, lr, updates) in entries.items()
    ]
    return {"rules": [rule._to_dict() for rule in rules], "tensors": tensors}


class _File:
    """Arrays are mapped when they are asked for, and held to their checksums the first time."""

    def __init__(self, path: Path, part: str) -> None:
        self.path, self._file = path, container.File(path, "trace")
        self._header = self._file.header
        with self._checking():
            if (found := header_field(self._header, "part", str)) != part:
                raise ValueError(f"it holds a {found}, not a {part}")
            self.run: str = header_field(self._header, "run", str)
            self._sums = header_field(self._header, "crc32", dict)
            self._unchecked = dict(self._sums)
            if odd := sorted(self._sums.keys() ^ set(self._file)):
                raise ValueError(f"its header and its tensors disagree about {odd[0]!r}")

    def _checking(self) -> AbstractContextManager[None]:
        return container.refusing(self.path, "is not a sound trace file: ")

    def _group(self, prefix: str, names: list[str], complete: bool = False) -> Arrays:
        keys = {name: f"{prefix}/{name}" for name in names}
        if complete and (missing := [key for key in keys.values() if key not in self._file]):
            raise ValueError(f"the tensor {missing[0]!r} is missing")
        # A method here would make a cycle, and keep the file mapped until a full collection.
        read = partial(_checked_array, self._file, self._unchecked, {})
        return Lazy({name: partial(read, key) for name, key in keys.items() if key in self._file})


def _checked_array(
    file: container.File, unchecked: dict[str, Any], small: dict[str, np.ndarray], key: str
) -> np.ndarray:
    if key in small:
        return small[key]
    array = file.views[key]
    if key in unchecked:
        with container.refusing(file.path, "is damaged: "):
            if unchecked[key] != checksum(array):
                raise ValueError(f"the checksum of {key!r} is wrong")
        del unchecked[key]
    if array.nbytes <= _KEPT_BYTES:
        small[key] = array.copy()
    return array


class Start(_File):
    """Who recorded, and the weights when the recording began, whatever its window.

    Attributes:
        updates: The updates before those weights. None until the first step is taken.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "start")
        with self._checking():
            self.framework: str = header_field(self._header, "framework", str)
            self.optimizer: str = header_field(self._header, "optimizer", str)
            self.updates: int | None = header_field(self._header, "updates", int, _NONE)
            self.weights = self._group("weights", header_field(self._header, "tensors", list), True)


class Step(_File):
    """One update.

    Attributes:
        whole: Whether it has all of `before` and `slots`, and so needs no earlier step.
        before: The weights before the update, where they are not the previous step's `weights`.
        grads: A tensor without a gradient is left out.
        weights: After the update.
        slots: Before the update, by slot and then by tensor.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "step")
        with self._checking():
            self.number = whole_number("step", header_field(self._header, "step", int))
            self.whole: bool = header_field(self._header, "whole", bool)
            described, items, slots = (
                header_field(self._header, name, list) for name in ("rules", "tensors", "slots")
            )
            if max(len(described), len(items)) > len(self._file):
                raise ValueError("it lists more rules or tensors than it holds tensors")
            if len(slots) > _MAX_SLOTS:
                raise ValueError(f"it lists {len(slots)} slots; the limit is {_MAX_SLOTS}")
            rules = [live_rule(data) for data in described]
            self.entries = {header_field(item, "name", str): _entry(item, rules) for item in items}
            if not items or len(self.entries) != len(items):
                raise ValueError("it must list at least one tensor, and none twice")
            names = list(self.entries)
            self.before = self._group("before", names, self.whole)
            self.grads = self._group("grads", names)
            self.weights = self._group("weights", names, True)
            self.slots = {str(slot): self._group(f"slots/{slot}", names) for slot in slots}

    def forward(self) -> Forward:
        """Empty if the run kept no sketches."""
        if "forward" not in self._header:
            return Forward()
        with self._checking():
            about, group = self._header["forward"], self._group("forward", ["points"], True)
            items = header_field(about, "points", list)
            fields = [[header_field(item, *field) for field in _POINT.items()] for item in items]
            counts = header_field(about, "passes", int), header_field(about, "ranks", int)
        values = group["points"]
        with self._checking():
            if values.shape != (len(items), *SHAPE):
                raise ValueError(f"it lists {len(items)} sketches, but holds {values.shape}")
        rows = zip(fields, values.astype(np.float64), strict=True)
        return Forward([Point._make([*own, row]) for own, row in rows], *counts)

    def changed_since(self, last: "Step") -> list[str]:
        """The tensors that something other than the optimizer wrote to between the two."""
        kept = (name for name in self.before if name in last.weights)
        return [x for x in kept if self._sums[f"before/{x}"] != last._sums[f"weights/{x}"]]

    def check(self, before: Arrays, grads: Arrays, weights: Arrays) -> None:
        """Refuse arrays of this step that do not fit together."""
        with self._checking():
            for name, weight in weights.items():
                check_parameter(name, weight.dtype.name)
                if name not in before:
                    raise ValueError(f"{name!r} has no weights before the step")
                check_shape("the earlier weight", name, before[name].shape, weight.shape)
                if name in grads:
                    check_gradient(name, grads[name].dtype.name, weight.dtype.name)
                    check_shape("the gradient", name, grads[name].shape, weight.shape)
                for slot, arrays in self.slots.items():
                    if name in arrays and (rule := self.entries[name].rule):
                        check_slot_shape(rule, slot, name, arrays[name].shape, weight.shape)


def _entry(item: Any, rules: list[Rule]) -> Entry:
    at, lr = header_field(item, "rule", int, _NONE), header_field(item, "lr", float, int, _NONE)
    if at is not None and (not 0 <= at < len(rules) or lr is None or not np.isfinite(lr)):
        raise ValueError(f"{item['name']!r} has a rule that is not listed, or no lr for it")
    updates = whole_number("updates", header_field(item, "updates", int))
    return Entry(None if at is None else rules[at], lr, updates)
