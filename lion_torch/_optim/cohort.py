"""The plan for parameters that have their gradients in the same steps. Mostly that is all."""

from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lion_core import Rule
from lion_core._util.checks import MAX_COUNT, whole_number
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
from lion_engines.torch.step import Work

from . import groups as _groups
from . import pieces
from .groups import Group
from .layout import StateLayout
from .settings import Settings, is_device_scalar


class About(NamedTuple):
    """What its group says of a parameter.

    Attributes:
        keeps_count: Whether the layout has a "step" for it.
    """

    path: str
    rule: Rule
    group: int
    keeps_count: bool


class Model(NamedTuple):
    """An optimizer at the moment of a plan. `params` and `about` span all groups."""

    groups: Sequence[Group]
    settings: Sequence[Settings]
    params: list[Tensor]
    about: list[About]
    state: Mapping[Tensor, State]
    layout: StateLayout
    indexed: bool
    traced: bool

    def entry(self, about: About, param: Tensor, old: State | None) -> Entry:
        (path, rule, number, _), grad, settings = about, param.grad, self.settings[about.group]
        subclasses.check_dense(path, param)
        grad = param.detach() if grad is None else grad  # A stand-in, for checks made ahead.
        pieces.check_marks(path, param, rule)
        if not self.traced:
            subclasses.check_wrapper(path, rule, param, grad)
        hypers = settings.hypers | {"lr": self.groups[number]["lr"]}
        state = self.layout.completed(path, param, rule, old or {}, hypers)
        by_rows = not settings.checked.choice.capturable and steps_by_rows(rule, param, grad)
        return Entry(path, rule, param, grad, state, 0, number, by_rows, self.layout.is_stock)


class Cohort:
    """Remembers checked batches and counts for as long as they hold, but none of the tensors.

    Attributes:
        members: Their numbers among the parameters of all groups.
        holds: False until it has a plan, and once that is known to be out of date.
    """

    def __init__(self, members: Sequence[int]) -> None:
        self.members, self.holds = members, False
        self.batches: list[Batch] = []
        self._counts: list[tuple[Counts, list[int] | None]] = []  # With its places, unless all.
        self._places: list[
            tuple[int, Counts, int]
        ] = []  # A member's group, counts and place there.
        self._device_counts = DeviceCounts()
        self._reads_state = self._is_capturable = False

    def reuse(
        self, params: list[Tensor], grads: list[Tensor], state: Mapping[Tensor, State]
    ) -> Planned | None:
        """The plan, if all is as it was checked."""
        if not self.holds:
            return None
        if len(self.members) < len(params):
            params, grads = [params[at] for at in self.members], [grads[at] for at in self.members]
        states = _states_of(params, state) if self._reads_state else []
        for counts, places in self._counts if states else ():
            if not counts.are_in(states if places is None else [states[at] for at in places]):
                return None
        return replanned(self.batches, params, grads, states)

    def works(
        self, planned: Planned, groups: Sequence[Group], settings: Sequence[Settings], indexed: bool
    ) -> list[Work]:
        """With today's numbers. If `indexed`, the groups have "updates"."""
        if not self._is_capturable:
            capture.refuse_capture("with capturable=True, and no parameter on the CPU")
        works = []
        for batch, selected in planned:
            inputs = []
            for at in batch.leaders:
                number, counts, place = self._places[at]
                lr, index = groups[number]["lr"], groups[number]["updates"] if indexed else 0
                if not (type(lr) is float and 0 < lr <= 1):  # The checks take a while.
                    lr = _checked_lr(lr, batch)
                if not (type(index) is int and 0 <= index <= MAX_COUNT):
                    index = _checked_index(index, batch)
                hypers, count = settings[number].hypers, counts.value(place)
                inputs.append({**hypers, "lr": lr, "count": count, "index": index})
                if slots := settings[number].shared:
                    inputs[-1] |= {name: groups[number][name] for name in slots.names}
            works.append((RowWork if batch.kind.by_rows else Work)(batch, selected, inputs))
        return works

    def advance(self) -> None:
        for counts, _ in self._counts:
            counts.advance()

    def plan(self, model: Model) -> tuple[Planned, dict[Tensor, State]]:
        """Check every member. Also returns their complete states, which are copies."""
        self.holds = False  # Until the batches and counts fit each other again.
        params = [model.params[at] for at in self.members]
        about, old = [model.about[at] for at in self.members], _states_of(params, model.state)
        with torch.inference_mode(False), torch.no_grad():  # Later steps write to the state.
            entries = list(map(model.entry, about, params, with_numbers(old)))
        choices = [x.checked.choice for x in model.settings]
        planned = plan(entries, lambda x, program: choices[x.group].mode(x, program), self.batches)
        self.batches = [batch for batch, _ in planned]
        counted = {
            x.group
            for x, state in zip(about, old, strict=True)
            if x.keeps_count or "step" in (state or ())
        }
        self._adopt_counts(self._homes(model, entries, counted), entries, old)
        for batch in self.batches:
            for at in batch.places if batch.kind.program.coded else ():
                wrap(entries[at].state, batch.kind.program.coded, old[at])
        self._reads_state = any(entry.state for entry in entries)
        is_asked = all(choice.capturable is not False for choice in choices)
        self._is_capturable, self.holds = is_asked and all(map(_is_on_device, self.batches)), True
        return planned, {entry.param: entry.state for entry in entries if entry.state}

    def _homes(self, model: Model, entries: list[Entry], counted: set[int]) -> dict[int, Counts]:
        """Where each group's counts are. If its steps may be captured, they go to its device."""
        batches: dict[int, list[Batch]] = {}
        for batch in self.batches:
            for at in batch.leaders:
                batches.setdefault(entries[at].group, []).append(batch)
        host: Counts = TracedCounts() if model.traced else HostCounts()
        homes, unkept = {}, UnkeptCounts()
        for number, own in batches.items():
            on_device = not model.traced and model.settings[number].checked.choice.capturable
            if on_device is None and all(map(_is_on_device, own)):
                on_device = any(x.kind.program.reads(n) for x in own for n in ("count", "index"))
            if on_device and model.indexed:
                group = model.groups[number]
                group["updates"] = capture.on_device(group["updates"], own[-1].kind.device)
            home = self._device_counts if on_device else host
            homes[number] = home if number in counted else unkept
        return homes

    def _adopt_counts(self, homes: dict[int, Counts], entries: list[Entry], old: list[Any]) -> None:
        places: dict[Counts, list[int]] = {}
        self._places = []
        for at, entry in enumerate(entries):
            sharing = places.setdefault(homes[entry.group], [])
            self._places.append((entry.group, homes[entry.group], len(sharing)))
            sharing.append(at)
        for counts, ats in places.items():
            devices = [entries[at].param.device for at in ats]
            counts.adopt([entries[at].state for at in ats], [old[at] for at in ats], devices)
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
