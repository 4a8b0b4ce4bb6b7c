"""Planning a restore: every check comes first, and then the values to write."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lion_core import Rule, ScheduleFreeAdamW
from lion_core._define.slot import Slot, with_weights
from lion_core._frontend import RULES, Form, converted, output_axis_of, program_for, reads_shapes
from lion_core._util.checks import flag, refuse_unknown
from lion_core._util.dtypes import check_parameter, to_numpy, working
from lion_core._util.lazy import Stored
from lion_core._util.lists import listed
from lion_core._util.progress import progress

from ..differences import differences
from ..mapping import Link
from . import comparing, small_slots
from .accompanying import Companions
from .companions import Averages, LossScale
from .contents import Snapshot
from .file import Entry
from .forecast import Forecast
from .placing import Model, place
from .precision import check_range, check_values, loses_precision, own_copy


class Target(NamedTuple):
    """A tensor that is to receive state.

    Attributes:
        rule: Its own rule, with the lr that it will have once the counts are restored.
        slots: The dtype in which the optimizer keeps each slot that is not shared.
        forecast: Where the framework's scheduler will take its lr, if that is known.
    """

    rule: Rule
    dtype: str
    slots: dict[str, str]
    forecast: Forecast | None


class Plan:
    """A restore that has passed every check. Making one changes nothing.

    Attributes:
        notes: What the user must be told, each with the tensors that it concerns.
        companions: The loss scale, the averages and optax's other state.
    """

    def __init__(
        self,
        snap: Snapshot,
        model: Model,
        targets: Mapping[str, Target],
        *,
        mapping: Any,
        weights: bool,
        accept: Collection[str],
        scheduled: bool,
        scheduler: dict[str, Any] | None = None,
        loss_scale: LossScale | None = None,
        averages: Averages | None = None,
        other_state: Mapping[str, Stored] = {},
    ) -> None:
        """Raises ValueError or TypeError if the restore cannot be done.

        Args:
            scheduled: Whether a scheduler of the framework's own moves the target's lr.
            scheduler: The counters of the target's torch scheduler.
            loss_scale: The target's own, and so are `averages` and `other_state`.
        """
        snap, framework = snap._viewed(), model.known.framework
        targets = {name: x._replace(rule=x.rule._alone()) for name, x in targets.items()}
        self._snap, self._targets, self._model = snap, targets, model
        self._old_weights, self._output_axis = snap.weights, output_axis_of(framework)
        self._old_slots = {s: snap._slot(s) for s in _slot_names(snap)}
        self.notes: dict[str, list[str]] = {}
        accept = _checked_accept(accept)
        for name, target in targets.items():
            check_parameter(name, target.dtype)
        self._check_kind()
        self._sets_weights = flag("weights", weights)
        whole = weights or (
            averages is not None and not snap.averages.keys() <= snap._tensors.keys()
        )
        self._links, self._every_link, notes, self.assumed = place(
            snap, model, targets, mapping, weights, whole
        )
        self.companions = Companions(
            snap, framework, self._every_link, loss_scale, averages, other_state
        )
        self.notes |= {note: [] for note in (*notes, *self.companions.notes)}
        state = snap._model_state
        for name, link in self._every_link.items() if weights else ():
            dtype = model.tensors[name].dtype.name
            if any(state[source].dtype.name != dtype for source in link.sources):
                check_values(f"the snapshot's weight for {name!r}", link.apply(state), dtype)
        self._check_formulas(accept)
        theirs = snap._header.scheduler
        for note in comparing.other_plateau(theirs, scheduler):
            self._note(note)
        # A torch scheduler forecasts by its own steps, which may be epochs.
        comparable = not theirs or scheduler is not None or theirs["steps"] == snap.count
        forecasts = snap._header.forecasts if comparable else {}
        for name, link in progress(self._links.items(), "checking the state"):
            self._compare(name, link, scheduled, forecasts)
            self._check_storage(name)
        has_state = any(entry.step for entry in snap._tensors.values())
        has_schedule = scheduled or any(target.rule._has_schedule for target in targets.values())
        if snap._header.count is None and has_state and has_schedule:
            self._note("the snapshot's optimizer kept no count, so the schedule starts again")

    def names(self) -> Iterator[str]:
        """The targets to write. Those that the mapping skips are not among them."""
        return progress(self._links, "restoring")

    def step(self, name: str) -> int:
        """The updates that a tensor has had, for bias correction."""
        return self._entries(name)[0].step

    def shared_step(self, also_indexes: bool) -> int:
        """The count for an optimizer that has one for all tensors, and maybe for its schedule."""
        steps = {name: self.step(name) for name in self._links if self._reads_count(name)}
        step = max(steps.values(), default=self._snap.count)
        for name in (name for name, own in steps.items() if own != step):
            self._note(
                f"bias correction will count {step} updates, but some tensors had fewer", name
            )
        if also_indexes and self._snap._header.count not in (None, step):
            self._note(f"the count becomes {step}, but the snapshot's is {self._snap.count}")
        return step

    def shared(self, names: Iterable[str], holder: str) -> dict[str, float]:
        """The shared slots of targets that one group or part holds. Empty if all are skipped."""
        linked = [name for name in names if name in self._links]
        sources = [source for name in linked for source in self._links[name].sources]
        found = {}
        for slot in self._targets[linked[0]].rule._shared if linked else ():
            copies = {source: self._old_slots[slot][source] for source in sources}
            widest = max(copies, key=lambda source: copies[source].itemsize)
            for source, x in copies.items():
                if not np.array_equal(x, copies[widest].astype(x.dtype), equal_nan=True):
                    raise ValueError(
                        f"{holder} keeps one {slot!r} for all its tensors, but the snapshot has "
                        f"{float(copies[widest]):.9g} for {widest!r} and {float(x):.9g} for "
                        f"{source!r}: keep those apart, as in the snapshot's groups or parts"
                    )
            found[slot] = float(copies[widest])
        return found

    def shared_by_key(self, keys: Mapping[str, Mapping[str, str]]) -> dict[str, float]:
        """The same for a functional state, from each target's `Rule._shared_keys`."""
        parts: dict[tuple[tuple[str, str], ...], list[str]] = {}
        for name, own in keys.items():
            parts.setdefault(tuple(own.items()), []).append(name)
        holder = "a part" if len(parts) > 1 else "the optimizer"
        found = ((dict(own), self.shared(names, holder)) for own, names in parts.items())
        return {own[slot]: x for own, values in found for slot, x in values.items()}

    def slots(self, name: str) -> Iterator[tuple[str, np.ndarray]]:
        return ((slot, self.slot(name, slot)) for slot in self._targets[name].slots)

    def slot(self, name: str, slot: str) -> np.ndarray:
        """A new array in the target's layout and dtype, with our sign."""
        dtype = self._targets[name].slots[slot]
        return own_copy(converted(self._moved(name, slot), dtype), dtype)

    def weights(self) -> Iterator[tuple[str, np.ndarray]]:
        """For the model's tensors, if weights are restored. A framework needs its `own_copy`."""
        state = self._snap._model_state
        for name in progress(self._every_link if self._sets_weights else {}, "setting weights"):
            yield name, self._every_link[name].apply(state)

    def _check_kind(self) -> None:
        """Matching takes a while, and its errors would distract from this one."""
        old = {entry.rule._name: entry.rule for entry in self._snap._tensors.values()}
        new = {target.rule._name: target.rule for target in self._targets.values()}
        found = [differences(a, b) for a in old.values() for b in new.values()]
        if found and all(each and each[0].setting == "rule" for each in found):
            raise ValueError(f"the {comparing.described(found[0][0])}: their state is not alike")

    def _check_formulas(self, accept: Collection[str]) -> None:
        refused: dict[str, list[str]] = {}
        acceptable = {}
        for name in self._links:
            new = self._targets[name]
            for old in self._entries(name):
                for option in comparing.refused_options(old.rule, new.rule, new.dtype, accept):
                    refused.setdefault(comparing.described(option), []).append(name)
                    acceptable[option.setting] = comparing.can_accept(old.rule, option)
        if refused:
            advice = "To keep the formula, build the optimizer with from_rule and snap.recipe."
            if all(acceptable.values()):
                advice += f" To change it on purpose, pass accept={list(acceptable)}."
            lines = "\n  ".join(self._lines(refused))
            raise ValueError(f"restoring would change the formula:\n  {lines}\n{advice}")

    def _compare(
        self, name: str, link: Link, scheduled: bool, forecasts: Mapping[str, Forecast]
    ) -> None:
        new, entries = self._targets[name], self._entries(name)
        rules = [new.rule, *(entry.rule for entry in entries)]
        if not link.whole and not all(program_for(r, new.dtype).is_elementwise for r in rules):
            raise ValueError(
                f"mapping[{name!r}] splits or joins tensors, but this {new.rule._name} takes a "
                "norm or a mean over each tensor, which that would change"
            )
        if len({entry.step for entry in entries}) > 1 and self._reads_count(name):
            raise ValueError(f"mapping[{name!r}] joins tensors that have had different step counts")
        here = comparing.Side(new.rule, scheduled, new.forecast)
        for source, old in zip(link.sources, entries, strict=True):
            comparing.buffer_scale(old.rule, new.rule, self._snap.count)
            if reads_shapes(new.rule):
                before = Form(
                    self._old_weights[source].shape, output_axis_of(self._snap._header.framework)
                )
                after = Form(self._shape(name), self._output_axis)
                for note in comparing.other_matrix(old.rule, before, new.rule, after):
                    self._note(note, name)
            there = comparing.Side(old.rule, self._snap._header.scheduled, forecasts.get(source))
            for note in comparing.other_hyperparameters(there, here, new.dtype, self._snap.count):
                self._note(note, name)

    def _check_storage(self, name: str) -> None:
        target = self._targets[name]
        if any("carry" in entry.slots for entry in self._entries(name)) and not self._carries(name):
            self._note("the rounding error carried for 16-bit weights is dropped", name)
        for slot, dtype in target.slots.items():
            if slot != "carry":
                array = self._moved(name, slot)
                if loses_precision(array.dtype.name, dtype):
                    zeroed = check_range(f"slot {slot!r} of {name!r}", array, dtype)
                    self._note(
                        f"slot {slot!r} is rounded to {dtype}{', in part to 0' * zeroed}", name
                    )

    def _moved(self, name: str, slot: str) -> np.ndarray:
        link, new = self._links[name], self._targets[name]
        if slot == "carry" and not self._carries(name):
            return np.zeros(self._shape(name), np.int16)
        about = self._declared(name).get(slot, Slot())
        if lacking := [x for x in link.sources if slot not in self._snap._tensors[x].slots]:
            raise ValueError(
                f"{name!r} needs the slot {slot!r}, which {lacking[0]!r} lacks in its own shape"
            )
        if about.axes is not None:
            return self._moved_small(name, slot, about)
        stored = [self._old_slots[slot][source] for source in link.sources]
        values = [converted(x, "float32") if x.dtype == np.int8 else x for x in stored]
        arrays = list(values)
        if about.first_weights:  # Other libraries have no mark for a tensor that is yet to move.
            pairs = zip(values, link.sources, strict=True)
            arrays = [with_weights(x, self._old_weights[source]) for x, source in pairs]
        if slot == "z" and isinstance(new.rule._alone(), ScheduleFreeAdamW):  # Nor have they here.
            for at, source in enumerate(link.sources):
                squares = self._old_slots["exp_avg_sq"][source]
                squares = converted(squares, "float32") if squares.dtype == np.int8 else squares
                weights = self._old_weights[source].astype(values[at].dtype)
                arrays[at] = np.where((values[at] == 0) & (squares == 0), weights, values[at])
        if slot == "momentum_buffer":
            for at, old in enumerate(self._entries(name)):
                scale = comparing.buffer_scale(old.rule, new.rule, self._snap.count)
                if scale != 1:
                    arrays[at] = arrays[at] * to_numpy(working(new.dtype)).type(scale)
        moved = np.asarray(link.arrange(*arrays))
        are_codes = stored[0].dtype.name == new.slots[slot] == "int8"
        if are_codes and np.array_equal(moved.ravel(), values[0].ravel(), equal_nan=True):
            return stored[0].reshape(moved.shape)  # Its blocks are still the same.
        return moved

    def _moved_small(self, name: str, slot: str, about: Slot) -> np.ndarray:
        link = self._links[name]

        def source(old: str, own: str) -> small_slots.Source:
            shape = self._old_weights[old].shape
            axes = self._snap._tensors[old].rule._slots_of(shape)[own].axes
            return small_slots.Source(self._old_slots[own][old], axes, shape)

        choices = [slot, about.twin] if about.twin else [slot]
        for own in choices:
            sources = [source(old, own) for old in link.sources]
            if about.twin and not small_slots.lands_on(about.axes, link.arrange, sources[0]):
                continue
            if (moved := small_slots.arranged(about.axes, link.arrange, sources)) is not None:
                return moved
        raise ValueError(
            f"slot {slot!r} of {name!r} has axes={about.axes}, but its values from "
            f"{listed(list(link.sources))} would vary along other axes in this layout"
        )

    def _declared(self, name: str) -> Mapping[str, Slot]:
        rule = self._targets[name].rule
        return rule._slots_of(self._shape(name)) if reads_shapes(rule) else rule.slots

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._model.tensors[name].shape

    def _carries(self, name: str) -> bool:
        """The carry's unit depends on the weight's dtype, so it moves only between equal ones."""
        target = self._targets[name]
        return "carry" in target.slots and all(
            "carry" in self._snap._tensors[source].slots
            and self._old_weights[source].dtype.name == target.dtype
            for source in self._links[name].sources
        )

    def _reads_count(self, name: str) -> bool:
        target = self._targets[name]
        return program_for(target.rule, target.dtype).reads("count")

    def _entries(self, name: str) -> list[Entry]:
        return [self._snap._tensors[source] for source in self._links[name].sources]

    def _note(self, note: str, *names: str) -> None:
        self.notes.setdefault(note, []).extend(names)

    def _lines(self, concerned: Mapping[str, list[str]]) -> list[str]:
        """Each text, with the tensors that it is about unless that is all of them."""
        lines = []
        for text, names in concerned.items():
            some = list(dict.fromkeys(names))
            lines.append(
                f"{text}, for {listed(some)}" if 0 < len(some) < len(self._links) else text
            )
        return lines


def warn(plan: Plan, more: Collection[str] = ()) -> None:
    """Report what differs. Call it before writing: a filter may turn the warning into an error."""
    if lines := [*plan._lines(plan.notes), *more]:
        text = "\n  ".join(["the restored run will differ from the snapshot's:", *lines])
        warnings.warn(text, stacklevel=3)
    if plan.assumed:
        warnings.warn(
            "flax's ConvTranspose is taken to have its default, transpose_kernel=False, which "
            f"equal widths cannot show. Otherwise pass mapping={{{', '.join(plan.assumed)}}}",
            stacklevel=3,
        )


def _checked_accept(accept: Any) -> list[str]:
    names = [accept] if isinstance(accept, str) else accept
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"accept must be a list of options' names, got {accept!r}")
    settings = [item for kind in RULES.values() for item in kind._settings().items()]
    options = {name for name, about in settings if isinstance(about.default, int | str)}
    refuse_unknown("accept: a rule", names, sorted(options))
    return list(names)


def _slot_names(snap: Snapshot) -> set[str]:
    return {slot for entry in snap._tensors.values() for slot in entry.slots}
