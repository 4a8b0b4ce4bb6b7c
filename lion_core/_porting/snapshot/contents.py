"""What a snapshot holds."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from ..._define.mismatch import check_slot_shape
from ..._ir.dtypes import check_parameter
from ..._rule import Rule
from ..._util.checks import whole_number
from ..._util.lazy import Lazy
from ..._util.lists import one_line
from ..._util.progress import progress
from ..codec import StrPath
from . import file
from .file import Entry, Header, slot_key, weight_key
from .forecast import Forecast


class Snapshot:
    """A run between two steps, in no framework's terms: rule, counts, slots and weights.

    It comes from an adapter's `snapshot` or from `Snapshot.load`; the constructor is private. Any
    adapter's `restore` takes it. It holds copies, so the run may go on.
    """

    def __init__(self, header: Header, arrays: Mapping[str, np.ndarray]) -> None:
        self._header, self._arrays = header, arrays

    @property
    def rule(self) -> Rule:
        """The rule, with the live lr. In torch it is the first group's.

        The snapshot also knows what each tensor overrides, and `restore` compares that.
        """
        return self._header.rule

    @property
    def count(self) -> int:
        """The updates so far, or 0 if the optimizer kept no count."""
        return self._header.count or 0

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        """The trained tensors, with the names and layouts of the framework that they came from."""
        return Lazy({n: partial(self._arrays.__getitem__, weight_key(n)) for n in self._tensors})

    def save(self, path: StrPath, *, slot_dtype: Any = None) -> None:
        """Write one file, whole or not at all.

        Args:
            path: By convention it ends in ".safetensors".
            slot_dtype: "bfloat16", "float16" or "float32", for all slots or in a dict by slot.
                Wider slots are rounded to it, so a restored run is no longer identical.
        """
        file.write(path, self._header, self._arrays, slot_dtype)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Open a file and check all of it. Tensors stay on disk until they are needed."""
        return cls(*file.read(path))

    def __repr__(self) -> str:
        return (
            f"<Snapshot of {len(self._tensors)} tensors from {one_line(self._header.framework)}, "
            f"after {self.count} updates of {self.rule}>"
        )

    @property
    def _tensors(self) -> Mapping[str, Entry]:
        return self._header.tensors

    def _slot(self, slot: str) -> Mapping[str, np.ndarray]:
        """One slot of each tensor that has it."""
        names = [name for name, entry in self._tensors.items() if slot in entry.slots]
        return Lazy(
            {name: partial(self._arrays.__getitem__, slot_key(slot, name)) for name in names}
        )


class Reading(NamedTuple):
    """One tensor as an adapter found it. The arrays are copies, and slots have our signs."""

    rule: Rule
    step: int
    weight: np.ndarray
    slots: dict[str, np.ndarray]


def build_snapshot(
    framework: str,
    rule: Rule,
    count: int | None,
    readers: Mapping[str, Callable[[], Reading]],
    *,
    scheduled: bool,
    scheduler: dict[str, Any] | None = None,
    forecasts: Mapping[str, Forecast] | None = None,
) -> Snapshot:
    """The snapshot of these tensors. Slots that do not exist yet get their starting values."""
    if not readers:
        raise ValueError("there is nothing to take a snapshot of: the optimizer trains no tensor")
    tensors, arrays = {}, {}
    for name in progress(readers, "taking a snapshot"):
        own, step, weight, found = readers[name]()
        check_parameter(name, weight.dtype.name)
        own = own._alone()._with(no_decay=None)
        needed = own._slots_of(weight.shape)
        known = found if found.keys() >= needed.keys() else own.init(weight).slots | found
        slots = {slot: known[slot] for slot in needed}
        if "carry" in found:
            slots["carry"] = found["carry"]
        for slot, array in slots.items():
            check_slot_shape(own, slot, name, array.shape, weight.shape)
            arrays[slot_key(slot, name)] = array
        arrays[weight_key(name)] = weight
        step = whole_number(f"the step of {name!r}", step)
        tensors[name] = Entry(own, step, tuple(slots))
    for array in arrays.values():
        array.flags.writeable = False
    count = None if count is None else whole_number("the count of updates", count)
    header = Header(framework, rule, count, scheduled, scheduler, tensors, dict(forecasts or {}))
    return Snapshot(header, arrays)


def check_snapshot(snap: Any) -> Snapshot:
    if not isinstance(snap, Snapshot):
        raise TypeError(
            f"snap must be a lion_core.Snapshot, from snapshot() or Snapshot.load(path), "
            f"got {type(snap).__name__}"
        )
    return snap
