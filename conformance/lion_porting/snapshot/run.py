"""What a library's codec makes of its state, and the snapshot of that."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lion_core import Rule
from lion_core._files.container import StrPath
from lion_core._files.streaming import DTYPES
from lion_core._frontend import check_slot_shape
from lion_core._util.checks import whole_number
from lion_core._util.dtypes import COMPLEX, check_parameter
from lion_core._util.lazy import Lazy, Stored
from lion_core._util.progress import progress

from ..mapping import Known
from .companions import Averages, LossScale
from .contents import Snapshot
from .file import (
    Entry,
    Header,
    Scheduled,
    average_key,
    check_average,
    other_key,
    slot_key,
    weight_key,
)
from .forecast import Forecast


class Reading(NamedTuple):
    """One tensor. Slots have our signs."""

    rule: Rule
    step: int
    weight: np.ndarray | Stored
    slots: Mapping[str, np.ndarray | Stored]


class Run(NamedTuple):
    """A run between two steps. Each tensor's rule has the live lr.

    Attributes:
        untrained: All else in the model's state, of any dtype: frozen weights and buffers.
        base_lrs: By tensor, the lr that the framework's scheduler started from, if one moves it.
        schedules: By tensor, our equal of that scheduler.
        scheduler: The counters of a torch scheduler.
        lacks: By the argument of `convert` that can supply it, what the state does not say.
        transient: Those of `untrained` that the model's own saved state leaves out.
        other_state: The arrays of optax's transformations that are no part of a rule, each under
            its state's name and a "/".
        known: What the model's classes and code show.
    """

    framework: str
    count: int | None  # type: ignore[assignment]  # It hides `tuple.count`.
    readings: dict[str, Reading]
    untrained: Mapping[str, np.ndarray | Stored] = {}
    base_lrs: Mapping[str, float | None] = {}
    schedules: Mapping[str, Scheduled] = {}
    scheduler: dict[str, Any] | None = None
    lacks: Mapping[str, str] = {}
    loss_scale: LossScale | None = None
    averages: Averages | None = None
    transient: Collection[str] = ()
    other_state: Mapping[str, np.ndarray | Stored] = {}
    known: Known = Known()

    def taken(self, rule: Rule, forecasts: Mapping[str, Forecast], out: StrPath | None) -> Snapshot:
        """The snapshot of a run that goes on: a copy in memory, or else the file `out`."""
        snap = self.snapshot(rule, forecasts, copy=out is None)
        return snap if out is None else snap._moved_to(out)

    def snapshot(
        self, rule: Rule, forecasts: Mapping[str, Forecast] = {}, *, copy: bool = False
    ) -> Snapshot:
        """Slots that do not exist yet get their starting values. A live run needs a `copy`."""

        def kept(array: np.ndarray | Stored) -> np.ndarray | Stored:
            if not copy:
                return array
            values = np.asarray(array)
            # No step writes to an array of JAX's. Even donation spares one that NumPy sees.
            return values if self.framework == "jax" and _is_borrowed(values) else values.copy()

        if not self.readings:
            raise ValueError(
                "there is nothing to take a snapshot of: the optimizer trains no tensor"
            )
        untrained = {name: kept(_storable(name, x)) for name, x in self.untrained.items()}
        tensors, arrays = {}, {weight_key(name): array for name, array in untrained.items()}
        for name in progress(self.readings, "taking a snapshot"):
            own, step, weight, found = self.readings[name]
            check_parameter(name, weight.dtype.name)
            weight, found = kept(weight), {slot: kept(x) for slot, x in found.items()}
            own = own._alone().replace(no_decay=None)
            needed = own._slots_of(weight.shape)
            slots = {s: found[s] if s in found else _initial(own, s, weight) for s in needed}
            if "carry" in found:
                slots["carry"] = found["carry"]
            for slot, array in slots.items():
                check_slot_shape(own, slot, name, array.shape, weight.shape)
                arrays[slot_key(slot, name)] = array
            arrays[weight_key(name)] = weight
            step = whole_number(f"the step of {name!r}", step)
            tensors[name] = Entry(own, step, tuple(slots))
        count = None if self.count is None else whole_number("the count of updates", self.count)
        scheduled = bool(self.base_lrs or self.schedules)
        about = dict(forecasts), dict(self.schedules), tuple(untrained)
        shapes = {name: tuple(arrays[weight_key(name)].shape) for name in tensors}
        averages = (self.averages or Averages({})).checked()
        every = shapes | {name: tuple(x.shape) for name, x in untrained.items()}
        for name, array in averages.weights.items():
            check_average(name, tuple(array.shape), every)
            arrays[average_key(name)] = kept(_storable(name, array))
        arrays |= {other_key(n): kept(_storable(n, x)) for n, x in self.other_state.items()}
        header = Header(
            self.framework, rule, count, scheduled, self.scheduler, tensors, *about, shapes
        )._replace(
            loss_scale=self.loss_scale and self.loss_scale.checked(),
            averaged=tuple(averages.weights),
            averages=averages._replace(weights={}),
            transient=tuple(self.transient),
            other_state=tuple(self.other_state),
            layouts=self.known.layouts,
            in_turn=self.known.in_turn,
        )
        for array in arrays.values():
            if not isinstance(array, Stored):
                array.flags.writeable = False
        return Snapshot(header, Lazy({key: partial(np.asarray, x) for key, x in arrays.items()}))


def _is_borrowed(array: np.ndarray) -> bool:
    return not array.flags.writeable and not isinstance(array.base, np.ndarray)


def _storable(name: str, array: np.ndarray | Stored) -> np.ndarray | Stored:
    """A dtype that the file lacks, such as float8 or int4, is widened to one with its values."""
    if array.dtype.name in (*DTYPES, *COMPLEX):
        return array
    for wider in map(np.dtype, ("int8", "float32")):
        if np.can_cast(array.dtype, wider):
            return Stored(array.shape, wider, partial(np.asarray, array, wider))
    raise TypeError(f"the model's {name!r} has dtype {array.dtype}, which a snapshot cannot hold")


def _initial(rule: Rule, slot: str, weight: np.ndarray | Stored) -> np.ndarray | Stored:
    def made() -> np.ndarray:
        return rule.init(np.asarray(weight)).slots[slot]

    array = made()
    return Stored(array.shape, array.dtype, made) if isinstance(weight, Stored) else array
