"""From a parameter group, as it is at this moment, to the work of one step."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import is_
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from lion_core._backend import Rule, whole_number
from lion_engines.torch import capture, modes, subclasses
from lion_engines.torch import state as _state
from lion_engines.torch.counts import (
    Counts,
    DeviceCounts,
    HostCounts,
    KeptCounts,
    TracedCounts,
    with_numbers,
)
from lion_engines.torch.int8_slot import wrap
from lion_engines.torch.modes import Choice
from lion_engines.torch.plan import Batch, Entry, State, plan, replanned
from lion_engines.torch.runners.addresses import Operands, refuse_real
from lion_engines.torch.step import Work
from lion_engines.torch.unsupported import Unsupported, unsupported

from . import groups, pieces
from .groups import Group


class Stepper:
    """Remembers a group's checked rule and batches, for as long as they hold."""

    def __init__(self, kind: type[Rule], traced: bool) -> None:
        self._kind, self._traced = kind, traced
        self._names = [name for name in kind._settings() if name != "lr"] + ["rule_id"]
        self._names += vars(Choice())
        self._settings: list[Any] | None = None
        self._rule, self._choice = kind(), Choice()
        self._hypers: dict[str, float] = {}
        self._key: Any = None
        self._batches: list[Batch] = []
        self._counts: Counts = HostCounts()
        self._on_device = False

    def prepare(
        self, group: Group, number: int, state: Mapping[Tensor, State], check: Callable[[], None]
    ) -> tuple[list[Work], Counts, dict[Tensor, State]]:
        """The work, the counts that it advances, and the states that are new.

        `check` is called before the group is planned anew.
        """
        rule, choice, hypers = self.read_settings(group)
        params = list(group["params"])
        grads = [param.grad for param in params]
        moving: Sequence[int] = range(len(params))
        if NoneType in map(type, grads):
            moving = [at for at, grad in enumerate(grads) if grad is not None]
            params, grads = [params[at] for at in moving], [grads[at] for at in moving]
        if self._traced:
            refuse_real(params)
        states = _states_of(params, state)

        names = rule._selectors and (rule._selectors, list(groups.names_of(group)))
        key = (rule._structure, names, choice, moving)
        planned = self._reuse(params, grads, states) if key == self._key else None
        fresh = {}
        if planned is None:
            self._key = None  # Until the batches and counts fit each other again.
            capture.refuse_capture("after an ordinary step with the same tensors")
            check()
            with torch.inference_mode(False), torch.no_grad():  # Later steps write to the state.
                entries = self._entries(group, number, moving, with_numbers(states))
            fresh = {entry.param: entry.state for entry in entries}
            planned = plan(entries, choice.mode, self._batches)
            self._batches = [batch for batch, _ in planned]
            self._adopt_counts(group, choice, fresh, states)
            for batch in self._batches:
                for at in batch.places if batch.kind.program.coded else ():
                    wrap(entries[at].state, batch.kind.program.coded, states[at])
            self._key = key

        lr, index = self._lr_and_index(group, choice)
        hypers = {**hypers, "lr": lr}
        works = [
            Work(batch, operands, hypers, self._counts.value(batch.places[0]), index)
            for batch, operands in planned
        ]
        return works, self._counts, fresh

    def _entries(
        self, group: Group, number: int, moving: Sequence[int], states: list[Any]
    ) -> list[Entry]:
        paths, rules = groups.paths_of(group, number), groups.tensor_rules(self._rule, group)
        entries: dict[Tensor, Entry] = {}
        for at, old in zip(moving, states, strict=True):
            path, rule, param = paths[at], rules[at], group["params"][at]
            if param in entries:
                raise Unsupported(f"parameter {path!r} appears twice in its group")
            subclasses.check_dense(path, param)
            pieces.check_marks(path, param, rule)
            if not self._traced:
                subclasses.check_wrapper(path, rule, param, param.grad)
            state = _state.completed(path, param, rule, old or {})
            entries[param] = Entry(path, rule, param, param.grad, state)
        return list(entries.values())

    def _adopt_counts(
        self, group: Group, choice: Choice, fresh: dict[Tensor, State], old: list[Any]
    ) -> None:
        kinds = [batch.kind for batch in self._batches]
        self._on_device = all(
            kind.device.type != "cpu" or kind.device.type in modes.TRITON_DEVICES for kind in kinds
        )
        if choice.capturable is None and self._on_device:
            reads = any(kind.program.reads(name) for kind in kinds for name in ("count", "index"))
            choice = replace(choice, capturable=reads)
        kind = TracedCounts if self._traced else counts_for(group, choice)
        if not isinstance(self._counts, kind):
            self._counts = kind()
        devices = [param.device for param in fresh]
        self._counts.adopt(list(fresh.values()), old, devices)
        if kind is DeviceCounts and devices:
            group["updates"] = capture.on_device(group["updates"], devices[-1])

    def _lr_and_index(self, group: Group, choice: Choice) -> tuple[Any, Any]:
        """Checked, unless they are read on a device: a check would have to wait for it."""
        on_device = self._on_device
        if not on_device or choice.capturable is False:
            capture.refuse_capture("with capturable=True, and no parameter on the CPU")
        lr, index = group["lr"], group["updates"]
        lr = lr.reshape(()) if on_device and _is_device_scalar(lr) else groups.checked_lr(lr)
        if not (on_device and isinstance(index, Tensor)):
            index = whole_number("updates", index)
        return lr, index

    def _reuse(
        self, params: list[Tensor], grads: list[Tensor], states: list[Any]
    ) -> list[tuple[Batch, Operands]] | None:
        if not self._counts.are_in(states):
            return None
        return replanned(self._batches, params, grads, states)

    def read_settings(self, group: Group) -> tuple[Rule, Choice, dict[str, float]]:
        """Schedulers and users may rewrite any setting between steps."""
        settings = list(map(group.get, self._names))
        if settings != self._settings:
            if self._settings is not None and _is_device_scalar(group["lr"]):
                group = {**group, "lr": self._rule.lr}  # To read it again would wait.
            self._settings = None
            with unsupported():
                self._rule, self._choice = groups.rule_of(self._kind, group), Choice.of(group)
            signed = {name: float(group[name]) for name in groups.below_zero(self._kind, group)}
            self._hypers = self._rule._hypers | signed
            self._settings = copy.deepcopy(settings)
        return self._rule, self._choice, self._hypers


def counts_for(group: Group, choice: Choice) -> type[Counts]:
    on_host = KeptCounts if groups.STOCK_STORAGE in group else HostCounts
    return DeviceCounts if choice.capturable else on_host


def _states_of(params: list[Tensor], state: Mapping[Tensor, State]) -> list[Any]:
    if len(params) == len(state) and all(map(is_, params, state)):
        return list(state.values())  # A tensor's hash is a slow call into Python.
    return list(map(state.get, params))


def _is_device_scalar(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.is_cpu and x.numel() == 1 and x.is_floating_point()
