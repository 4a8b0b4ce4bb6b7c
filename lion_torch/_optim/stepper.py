"""From the groups, as they are at this moment, to the work of one step."""

from collections.abc import Mapping, Sequence
from operator import attrgetter, is_
from types import NoneType
from typing import Any, Protocol

import torch
from torch import Tensor

from lion_core._backend import MAX_COUNT, Rule, whole_number
from lion_engines.torch import capture, modes, subclasses
from lion_engines.torch.checks import Entry, State
from lion_engines.torch.counts import (
    Counts,
    DeviceCounts,
    HostCounts,
    TracedCounts,
    UnkeptCounts,
    with_numbers,
)
from lion_engines.torch.int8_slot import wrap
from lion_engines.torch.plan import Batch, Planned, plan, replanned
from lion_engines.torch.rows import RowWork, steps_by_rows
from lion_engines.torch.runners.addresses import refuse_real
from lion_engines.torch.step import Work
from lion_engines.torch.unsupported import Unsupported

from . import groups as _groups
from . import pieces
from .groups import Group
from .layout import StateLayout
from .settings import Settings, checked, is_device_scalar

_GRAD = attrgetter("grad")


class Source(Protocol):
    """The optimizer, with its dialect and its state's layout."""

    @property
    def _layout(self) -> StateLayout: ...
    @property
    def state(self) -> Mapping[Tensor, State]: ...
    @property
    def _counts_updates(self) -> bool: ...
    def _kind_of(self, group: Mapping[str, Any]) -> type[Rule]: ...
    def _keys_of(self, group: Group) -> Sequence[str]: ...
    def _checked_group(self, group: Group) -> Group: ...
    def _check_pieces(self) -> None: ...


class Stepper:
    """Remembers the checked settings and batches of all groups, for as long as they hold.

    A tensor's place is its number among those that have a gradient. None of them is held.
    """

    def __init__(self, traced: bool) -> None:
        self._traced = traced
        self.settings: list[Settings] = []
        self.batches: list[Batch] = []
        self._moving: Sequence[int] | None = None  # None while there is no plan.
        self._owners: list[int] = []  # By place, the number of its group.
        self._counts: list[tuple[Counts, list[int] | None]] = []  # With its places, unless all.
        self._count_of: list[tuple[Counts, int]] = []
        self._device_counts = DeviceCounts()
        self._reads_state = self._is_capturable = False

    def prepare(
        self, source: Source, groups: Sequence[Group]
    ) -> tuple[list[Work], dict[Tensor, State]]:
        """The work, and the states that are new. It is all checked, and has changed nothing yet."""
        if len(groups) != len(self.settings) or not all(
            map(Settings.follow, self.settings, groups)
        ):
            self.read(source, groups)
        params = [param for group in groups for param in group["params"]]
        grads = list(map(_GRAD, params))
        moving: Sequence[int] = range(len(params))
        if NoneType in map(type, grads):
            moving = [at for at, grad in enumerate(grads) if grad is not None]
            params, grads = [params[at] for at in moving], [grads[at] for at in moving]
        planned = self._reuse(params, grads, source.state) if moving == self._moving else None
        fresh: dict[Tensor, State] = {}
        if planned is None:
            planned, fresh = self._plan(source, groups, params)
            self._moving = moving
        if not self._is_capturable:
            capture.refuse_capture("with capturable=True, and no parameter on the CPU")
        works, is_counted = [], source._counts_updates
        for batch, selected in planned:
            inputs = []
            for at in batch.leaders:
                number, (counts, place) = self._owners[at], self._count_of[at]
                lr, index = groups[number]["lr"], groups[number]["updates"] if is_counted else 0
                if not (type(lr) is float and 0 < lr < 1):  # The checks take a while.
                    lr = _checked_lr(lr, batch)
                if not (type(index) is int and 0 <= index <= MAX_COUNT):
                    index = _checked_index(index, batch)
                hypers, count = self.settings[number].hypers, counts.value(place)
                inputs.append({**hypers, "lr": lr, "count": count, "index": index})
            works.append((RowWork if batch.kind.by_rows else Work)(batch, selected, inputs))
        return works, fresh

    def advance(self) -> None:
        for counts, _ in self._counts:
            counts.advance()

    def read(self, source: Source, groups: Sequence[Group]) -> list[Group]:
        """Check the settings, and return the groups in our own spelling."""
        ours, new = list(map(source._checked_group, groups)), list[Settings]()
        for at, (group, own) in enumerate(zip(groups, ours, strict=True)):
            known = [x.checked for x in (*self.settings[at : at + 1], *new[-4:])]
            found = checked(source._kind_of(group), own, known)
            new.append(Settings(group, source._keys_of(group), found))
        is_alike = [x.form for x in new] == [x.form for x in self.settings]
        if not is_alike or any(
            batch.kind.by_rows for batch in self.batches
        ):  # Numbers decide that.
            self._moving = None
        self.settings = new
        return ours

    def _reuse(
        self, params: list[Tensor], grads: list[Tensor], state: Mapping[Tensor, State]
    ) -> Planned | None:
        states = _states_of(params, state) if self._reads_state else []
        for counts, places in self._counts if states else ():
            if not counts.are_in(states if places is None else [states[at] for at in places]):
                return None
        return replanned(self.batches, params, grads, states)

    def _plan(
        self, source: Source, groups: Sequence[Group], params: list[Tensor]
    ) -> tuple[Planned, dict[Tensor, State]]:
        self._moving = None  # Until the batches and counts fit each other again.
        if self._traced:
            refuse_real(params)
        if params:
            capture.refuse_capture("after an ordinary step with the same tensors")
        source._check_pieces()
        ours, old = self.read(source, groups), _states_of(params, source.state)
        with torch.inference_mode(False), torch.no_grad():  # Later steps write to the state.
            entries = self._entries(source._layout, ours, with_numbers(old))
        choices = [x.checked.choice for x in self.settings]
        planned = plan(entries, lambda x, program: choices[x.group].mode(x, program), self.batches)
        self.batches, self._owners = [x for x, _ in planned], [x.group for x in entries]
        self._adopt_counts(source, groups, ours, entries, old)
        for batch in self.batches:
            for at in batch.places if batch.kind.program.coded else ():
                wrap(entries[at].state, batch.kind.program.coded, old[at])
        self._reads_state = any(entry.state for entry in entries)
        self._is_capturable = all(map(_is_on_device, self.batches)) and not any(
            choice.capturable is False for choice in choices
        )
        return planned, {entry.param: entry.state for entry in entries if entry.state}

    def _entries(self, layout: StateLayout, groups: list[Group], states: list[Any]) -> list[Entry]:
        entries: dict[int, Entry] = {}
        for number, (group, settings) in enumerate(zip(groups, self.settings, strict=True)):
            _, rule, choice, _ = settings.checked
            hypers = settings.hypers | {"lr": group["lr"]}
            paths, rules = _groups.paths_of(group, number), _groups.tensor_rules(rule, group)
            for path, own, param in zip(paths, rules, group["params"], strict=True):
                if (grad := param.grad) is None:
                    continue
                if id(param) in entries:
                    raise Unsupported(f"parameter {path!r} appears twice in the groups")
                subclasses.check_dense(path, param)
                pieces.check_marks(path, param, own)
                if not self._traced:
                    subclasses.check_wrapper(path, own, param, grad)
                state = layout.completed(path, param, own, states[len(entries)] or {}, hypers)
                by_rows = not choice.capturable and steps_by_rows(own, param, grad)
                entries[id(param)] = Entry(
                    path, own, param, grad, state, 0, number, by_rows, layout.is_stock
                )
        return list(entries.values())

    def _adopt_counts(
        self,
        source: Source,
        groups: Sequence[Group],
        ours: list[Group],
        entries: list[Entry],
        old: list[Any],
    ) -> None:
        """Those of a group whose steps may be captured go to its device."""
        batches: dict[int, set[Batch]] = {}
        for batch in self.batches:
            for at in batch.leaders:
                batches.setdefault(self._owners[at], set()).add(batch)
        counted = {
            x.group for x, state in zip(entries, old, strict=True) if "step" in (state or ())
        }
        devices = {entry.group: entry.param.device for entry in entries}
        host, unkept, traced, homes = HostCounts(), UnkeptCounts(), TracedCounts(), {}
        for number, own in batches.items():
            _, rule, choice, _ = self.settings[number].checked
            on_device = choice.capturable
            if on_device is None and all(map(_is_on_device, own)):
                on_device = any(x.kind.program.reads(n) for x in own for n in ("count", "index"))
            if on_device and source._counts_updates and not self._traced:
                group = groups[number]
                group["updates"] = capture.on_device(group["updates"], devices[number])
            home: Counts = traced if self._traced else self._device_counts if on_device else host
            is_kept = number in counted or source._layout.keeps_count(ours[number], rule)
            homes[number] = home if is_kept else unkept

        places: dict[Counts, list[int]] = {}
        self._count_of = []
        for at, entry in enumerate(entries):
            sharing = places.setdefault(homes[entry.group], [])
            self._count_of.append((homes[entry.group], len(sharing)))
            sharing.append(at)
        for counts, ats in places.items():
            states, where = (
                [entries[at].state for at in ats],
                [entries[at].param.device for at in ats],
            )
            counts.adopt(states, [old[at] for at in ats], where)
        self._counts = [(x, ats if len(places) > 1 else None) for x, ats in places.items()]


def _is_on_device(batch: Batch) -> bool:
    return batch.kind.device.type != "cpu" or batch.kind.device.type in modes.TRITON_DEVICES


def _checked_lr(lr: Any, batch: Batch) -> Any:
    """Unless it is read on a device: a check would have to wait for it."""
    stays = is_device_scalar(lr) and _is_on_device(batch)
    return lr.detach().reshape(()) if stays else _groups.checked_lr(lr)


def _checked_index(index: Any, batch: Batch) -> Any:
    stays = isinstance(index, Tensor) and _is_on_device(batch)
    return index if stays else whole_number("updates", index)


def _states_of(params: list[Tensor], state: Mapping[Tensor, State]) -> list[Any]:
    if len(params) == len(state) and all(map(is_, params, state)):
        return list(state.values())  # A tensor's hash is a slow call into Python.
    return list(map(state.get, params))
