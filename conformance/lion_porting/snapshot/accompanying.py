"""Planning the restore of what accompanies the slots: the loss scale, averages, other state."""

from collections.abc import Iterator, Mapping

import numpy as np

from lion_core._util.dtypes import SUPPORTED, to_numpy, working
from lion_core._util.lazy import Stored
from lion_core._util.lists import listed

from ..mapping import Link
from .companions import Averages, LossScale
from .comparing import both
from .contents import Snapshot
from .precision import check_values

#: By framework, what takes a loss scale and what takes averages.
_REMEDIES = {
    "torch": ("pass scaler=", "pass averaged="),
    "jax": ("pass loss_scale=", "pass averages="),
    "keras": ("use a LossScaleOptimizer", "set use_ema=True"),
}


class Companions:
    """Making one changes nothing. The arguments are the target's own, where it has any.

    Attributes:
        loss_scale: The target's, with the snapshot's scale and count.
        count: How many sets of weights the restored averages stand for.
    """

    def __init__(
        self,
        snap: Snapshot,
        framework: str,
        links: Mapping[str, Link],
        loss_scale: LossScale | None,
        averages: Averages | None,
        other_state: Mapping[str, Stored],
    ) -> None:
        self._snap, self._links, self._averages = snap, links, averages
        self._averaged, self._framework = set(snap.averages), framework
        self.notes: list[str] = []
        for_scale, for_averages = _REMEDIES[framework]
        self.loss_scale = self._loss_scale(loss_scale, for_scale)
        self.count, self._factor = 0, 1.0
        if averages is not None:
            self._plan_averages(averages)
        elif snap.averages:
            self.notes.append(f"the snapshot's averaged weights go nowhere: {for_averages}")
        self._other_state = self._fitting(other_state)

    def averages(self, present: Mapping[str, Stored]) -> Iterator[tuple[str, np.ndarray]]:
        """The target's. A tensor that has none in the snapshot starts from its `present` value."""
        own, saved = self._averages or Averages({}), self._snap.averages
        for name, held in own.weights.items():
            if self._has_average(name):
                array, factor = self._links[name].apply(saved), self._factor
            else:
                array, factor = np.asarray(present[name]), self._share(own, self.count)
            if factor != 1 and array.dtype.name in SUPPORTED:
                array = array * to_numpy(working(held.dtype.name)).type(factor)
            yield name, array

    def other_state(self) -> dict[str, np.ndarray]:
        saved = self._snap._other_state
        return {name: saved[name] for name in self._other_state}

    def _loss_scale(self, new: LossScale | None, remedy: str) -> LossScale | None:
        old = self._snap._header.loss_scale
        if old is None or new is None:
            if old:
                self.notes.append(
                    f"the snapshot's loss scale of {old.scale:g} goes nowhere: {remedy}"
                )
            elif new and self._snap.count and self._framework != "keras":  # It wraps unasked.
                self.notes.append(f"the snapshot has no loss scale, so it stays at {new.scale:g}")
            return new
        steps = old.finite_steps
        for name in LossScale._fields[2:]:
            before, after = getattr(old, name), getattr(new, name)
            if None not in (before, after) and before != after:
                self.notes.append(both(f"the loss scale's {name}", before, after))
        if (
            new.growth_interval
        ):  # A scaler grows when its count meets the interval, and never after.
            is_late = self._framework == "jax" and old.growth_interval == new.growth_interval
            steps = min(steps, new.growth_interval - 1 + is_late)  # flax's meets it a step later.
        return new._replace(scale=old.scale, finite_steps=steps)

    def _plan_averages(self, new: Averages) -> None:
        old, count = self._snap._header.averages, self._snap.count
        if not self._snap.averages:
            if count:
                self.notes.append(
                    "the snapshot has no averaged weights, so the average starts anew"
                )
            return
        self.count = max(count, 1) if old.count is None else old.count
        if old.count is None and new.count is not None and (new.decay is None or new.from_zero):
            self.notes.append(f"the snapshot's averages have no count, so it becomes {self.count}")
        if old.decay is not None and new.decay is not None and abs(old.decay - new.decay) > 1e-7:
            self.notes.append(both("the average's decay", old.decay, new.decay))
        elif old.decay is None and new.decay is not None:
            self.notes.append(f"the snapshot's averages have no decay: here it is {new.decay}")
        if old.from_zero and old.decay is None:
            old = old._replace(decay=new.decay)
        if self.count and (old.from_zero, old.decay) != (new.from_zero, new.decay):
            self._factor = self._share(new, self.count) / self._share(old, self.count)
        if not self.count and old.from_zero != new.from_zero:  # Its zeros stand for nothing yet.
            self._links = {}
            return

        moved = [name for name in new.weights if self._has_average(name)]
        for name in moved:
            array, dtype = self._links[name].apply(self._snap.averages), new.weights[name].dtype
            check_values(f"the average of {name!r}", array, dtype.name)
        read = {source for name in moved for source in self._links[name].sources}
        if lost := [n for n in self._snap.averages if n not in read and n in self._snap.weights]:
            self.notes.append(f"the snapshot's averages of {listed(lost)} go nowhere")
        links = ((name, self._links.get(name)) for name in new.weights.keys() - moved)
        if fresh := sorted(n for n, x in links if x and x.sources[0] in self._snap.weights):
            self.notes.append(f"the snapshot has no averages for {listed(fresh)}, which start anew")

    def _has_average(self, name: str) -> bool:
        return name in self._links and self._averaged.issuperset(self._links[name].sources)

    @staticmethod
    def _share(averages: Averages, count: int) -> float:
        """How much of the average proper its arrays hold."""
        if not averages.from_zero:
            return 1.0
        if averages.decay is None or averages.decay == 1:
            raise ValueError(
                "the snapshot's averages began at 0, and cannot be corrected for that without a "
                "decay below 1: restore them into an exponential average"
            )
        return 1 - averages.decay**count

    def _fitting(self, own: Mapping[str, Stored]) -> dict[str, Stored]:
        """Only the same transformation, over the same tensors, can take over its state."""
        saved = self._snap._other_state

        def of(owner: str, arrays: Mapping[str, np.ndarray | Stored]) -> dict[str, tuple[int, ...]]:
            return {n: arrays[n].shape for n in arrays if n.split("/")[0] == owner}

        found: dict[str, Stored] = {}
        for owner in dict.fromkeys(name.split("/")[0] for name in (*saved, *own)):
            if (shapes := of(owner, saved)) == of(owner, own):
                found |= {name: own[name] for name in shapes}
            elif shapes:
                self.notes.append(f"the snapshot's state of optax's {owner} goes nowhere")
            else:
                self.notes.append(f"the snapshot has no state for {owner}, which stays as it is")
        return found
