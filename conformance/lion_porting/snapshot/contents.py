"""What a snapshot holds."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, Self

import numpy as np

from lion_core import Rule
from lion_core._files.container import File, StrPath
from lion_core._util.lazy import Lazy
from lion_core._util.lists import one_line

from . import file
from .file import Entry, Header, Scheduled, average_key, other_key, slot_key, weight_key
from .recipe import Shapes, recipe


class Snapshot:
    """A run between two steps, in no framework's terms: rule, counts, slots and model.

    It comes from an adapter's `snapshot` or from `Snapshot.load`; the constructor is private. Any
    adapter's `restore` takes it. It holds copies, so the run may go on.

    A restore checks everything before it writes anything. It compares settings tensor by tensor, so
    groups, masks and `no_decay` can stand in for one another.

    - Another kind of rule is a ValueError, though Adam and AdamW are one kind. So is another option
      of the formula, unless it is in `accept`. `accept=["lr_in_buffer"]` scales SGD's or RMSprop's
      momentum between torch's form and Keras's, which agree while the lr is constant.
    - A tensor that is missing or ambiguous, has other values, or was frozen there and is trained
      here, is a ValueError.
    - Another number, schedule, clip or decay mask gives a warning, and yours stays. So does state
      that goes nowhere, is rounded or loses its count. `warnings.filterwarnings("error", "the
      restored run")` makes these errors.

    Schedulers are compared by a forecast of the lr. It reaches 2 million steps for optax and Keras,
    and for torch's own classes 16,384 divided by the number of groups. For any other it covers the
    next step, and a warning says so.

    Slots are cast to the target's dtypes, and get their parameter's device and sharding. A carry
    moves only between weights of one dtype. A small slot is refused where its values would come to
    vary along another axis, unless it has a twin there.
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
    def recipe(self) -> Rule:
        """All that is needed to go on: each group's settings, the base lr, schedule and clipping.

        It is one rule, with `no_decay` if that says how the groups differ, and else a `Partition`.
        Any `from_rule` takes it, and finds the groups' tensors under its own model's names.

        If no `Schedule` equals the run's scheduler, the recipe has the last lr, and warns.
        `to_json` keeps only the old model's names.
        """
        return self._recipe(None)

    def recipe_with(self, mapping: Mapping[str, Any] | StrPath) -> Rule:
        """The recipe, for a model whose names and shapes do not show the groups. See `restore`."""
        return self._recipe(mapping)

    @property
    def count(self) -> int:
        """The updates so far, or 0 if the optimizer kept no count."""
        return self._header.count or 0

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        """The trained tensors, with the names and layouts of the framework that they came from."""
        return self._by_name(weight_key, self._tensors)

    @property
    def untrained(self) -> Mapping[str, np.ndarray]:
        """The rest of the model's state: frozen weights, batch-norm statistics, other buffers."""
        return self._by_name(weight_key, self._header.untrained)

    @property
    def averages(self) -> Mapping[str, np.ndarray]:
        """The averaged weights by the model's names, as the run kept them. Empty if it had none."""
        return self._by_name(average_key, self._header.averaged)

    @property
    def loss_scale(self) -> float | None:
        """The factor on the loss, if the run scaled it."""
        return None if self._header.loss_scale is None else self._header.loss_scale.scale

    def save(self, path: StrPath, *, slot_dtype: Any = None) -> None:
        """Write one file, whole or not at all.

        Args:
            path: By convention it ends in ".safetensors".
            slot_dtype: "int8", "bfloat16", "float16" or "float32", for all slots or by slot.
                Wider slots are rounded to it, so a restored run is no longer identical.
        """
        file.write(path, self._header, self._viewed()._arrays, slot_dtype)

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

    @property
    def _model_state(self) -> Mapping[str, np.ndarray]:
        return self._by_name(weight_key, (*self._tensors, *self._header.untrained))

    @property
    def _other_state(self) -> Mapping[str, np.ndarray]:
        return self._by_name(other_key, self._header.other_state)

    @property
    def _shapes(self) -> Shapes:
        weights = self.weights  # A pickle of version 0.1 has no shapes.
        return self._header.shapes or {name: weights[name].shape for name in weights}

    def _viewed(self) -> Self:
        """The same, for work that keeps none of its arrays."""
        arrays = self._arrays
        return type(self)(self._header, arrays.views) if isinstance(arrays, File) else self

    def _moved_to(self, path: StrPath) -> Self:
        self.save(path)
        return type(self)(self._header, File(path, "snapshot"))

    def _recipe(self, mapping: Any) -> Rule:
        @cache
        def whole(rule: Rule, scheduled: Scheduled | None) -> Rule:
            return rule.replace(lr=scheduled[0], schedule=scheduled[1]) if scheduled else rule

        schedules = self._header.schedules
        if self._header.scheduled and self._tensors.keys() - schedules.keys():
            warnings.warn(
                "the recipe lacks the schedule, since the snapshot has no equal of its scheduler. "
                "It has the last lr: give it an lr and a schedule with dataclasses.replace",
                stacklevel=3,
            )
        rules = {name: whole(x.rule, schedules.get(name)) for name, x in self._tensors.items()}
        return recipe(rules, self._shapes, mapping)

    def _slot(self, slot: str) -> Mapping[str, np.ndarray]:
        """One slot of each tensor that has it."""
        names = [name for name, entry in self._tensors.items() if slot in entry.slots]
        return self._by_name(partial(slot_key, slot), names)

    def _by_name(self, key: Callable[[str], str], names: Iterable[str]) -> Lazy:
        return Lazy({name: partial(self._arrays.__getitem__, key(name)) for name in names})


def check_snapshot(snap: Any) -> Snapshot:
    if not isinstance(snap, Snapshot):
        raise TypeError(
            f"snap must be a lion_core.Snapshot, from snapshot() or Snapshot.load(path), "
            f"got {type(snap).__name__}"
        )
    return snap
