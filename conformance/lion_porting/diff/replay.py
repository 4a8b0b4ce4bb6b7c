"""A trace's steps through the reference, up to the first that its rules do not explain."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from lion_conformance._common.arrays import wide
from lion_conformance._common.rounding import Bounded, spacing
from lion_core._frontend import Form, as_reals

from ..replay import ELEMENTS, Prediction, Replay
from ..trace import Entry, Loaded
from .whole_model import WholeModel

#: Of the tensors that are replayed whole. Every value in a formula is an array of their size, with
#: another for its error.
_WHOLE_ELEMENTS = 2**21


class Miss(NamedTuple):
    """A step that the rule does not explain, at the element that is furthest out.

    Attributes:
        factor: If every tensor's update is one multiple of the rule's, that multiple.
    """

    step: int
    tensor: str
    element: tuple[int, ...]
    expected: float
    actual: float
    factor: float | None


class RunReplay:
    """The reference's slots along one run.

    Attributes:
        miss: The first step that went wrong, after which it follows no more.
        left_out: The tensors that would have to be replayed whole, and find no room.
    """

    def __init__(self, start: "RunReplay | None" = None) -> None:
        """It may go on from where another is."""
        tensors: dict[str, Replay] = start.tensors if start else {}
        self.tensors: dict[str, Replay] = {name: x.fork() for name, x in tensors.items()}
        self.model: WholeModel = WholeModel(start.model if start else None)
        self.miss: Miss | None = None
        self.left_out: set[str] = set()

    def load(self, loaded: Loaded) -> None:
        """Take over the run's own slots, if this step has them."""
        self.model.load(loaded)
        for name, replay in self._replays(loaded, loaded.step.entries) if loaded.step.whole else ():
            groups = loaded.step.slots.items()
            replay.load(
                {slot: replay.pick(own[name]).copy() for slot, own in groups if name in own}
            )

    def follow(self, loaded: Loaded, entries: Mapping[str, Entry]) -> None:
        """Take one step with these rules, for the tensors that have one."""
        if self.miss:
            return
        found, numbers = {}, self.model.step(loaded, entries)
        for name, replay in self._replays(loaded, entries):
            (rule, lr, updates), before = entries[name], replay.pick(loaded.before[name])
            assert rule is not None
            if name in loaded.grads:
                grad, own = replay.pick(loaded.grads[name]), numbers[name]
                moved = replay.step(rule, before, grad, lr=lr or 0, updates=updates, numbers=own)
            else:  # It must stay where it is.
                moved = Prediction(wide(before), Bounded(as_reals(before)), 0 * wide(before))
            found[name] = moved, wide(replay.pick(loaded.after[name]))
        with np.errstate(all="ignore"):
            self.miss = self._first_miss(loaded, found)

    def _replays(
        self, loaded: Loaded, entries: Mapping[str, Entry]
    ) -> Iterator[tuple[str, Replay]]:
        """The first tensor of each shape and rule gets room before any second one does."""
        wanted, kinds, turns = {}, dict[object, int](), {}
        for name, (rule, _, _) in entries.items():
            if rule:
                weight = loaded.after[name]
                form = Form(weight.shape, loaded.output_axis)
                wanted[name] = Replay.of(form, weight.dtype.name, [rule])
                kinds[form, rule] = kinds.get((form, rule), 0) + 1
                turns[name] = kinds[form, rule], weight.size
        room = _WHOLE_ELEMENTS
        for name in sorted(wanted, key=turns.__getitem__):
            size = turns[name][1]
            if wanted[name].places is None and size > ELEMENTS:
                if size > room:
                    self.left_out.add(name)
                room -= size * (size <= room)
        for name, replay in wanted.items():
            held = self.tensors.get(name)
            if name not in self.left_out:
                if held is None or (replay.places is None and held.places is not None):
                    self.tensors[name] = replay
                yield name, self.tensors[name]

    def _first_miss(
        self, loaded: Loaded, found: Mapping[str, tuple[Prediction, np.ndarray]]
    ) -> Miss | None:
        for name, (moved, actual) in found.items():
            if (wrong := moved.misses(actual)).any():
                expected, replay = wide(moved.after.value), self.tensors[name]
                apart = np.nan_to_num(np.abs(actual - expected), nan=np.inf)
                at = int(np.argmax(np.where(wrong, apart, -1)))
                place = at // 2 if loaded.after[name].dtype.kind == "c" else at
                place = place if replay.places is None else replay.places[place]
                element = tuple(map(int, np.unravel_index(place, replay.form.shape)))
                ours, theirs = (float(x[at] - moved.before[at]) for x in (expected, actual))
                return Miss(loaded.step.number, name, element, ours, theirs, _common_factor(found))
        return None


def _common_factor(found: Mapping[str, tuple[Prediction, np.ndarray]]) -> float | None:
    """The lr scales every update, and little else does."""
    moves = [
        (wide(value) - before, actual - before, error + spacing(actual, value.dtype.name))
        for (before, (value, error), _), actual in found.values()
    ]
    ours, theirs, error = map(np.concatenate, zip(*moves, strict=True))
    sure = error < np.abs(ours)
    if not 0 <= (factor := float(ours[sure] @ theirs[sure] / (ours[sure] @ ours[sure]))) < np.inf:
        return None
    apart = np.abs(theirs - factor * ours) > (1 + factor) * error + 1e-3 * np.abs(theirs)
    return None if apart.any() else factor
