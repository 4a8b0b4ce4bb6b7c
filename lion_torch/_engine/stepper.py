"""From a parameter group, as it is at this moment, to the work of one step."""

import copy
from collections.abc import Mapping, Sequence
from operator import is_
from types import NoneType
from typing import Any

from torch import Tensor

from lion_core._backend import Rule, whole_number

from .._optim import groups
from .._optim.groups import Group
from .._runners.addresses import Operands, overlap_turns, refuse_real
from .._unsupported import Unsupported, unsupported
from . import capture
from . import state as _state
from .counts import Counts, DeviceCounts, HostCounts, KeptCounts, TracedCounts
from .modes import Choice
from .plan import Batch, Entry, State, plan
from .step import Work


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

    def prepare(
        self, group: Group, number: int, state: Mapping[Tensor, State]
    ) -> tuple[list[Work], Counts, dict[Tensor, State]]:
        """The work, the counts that it advances, and the states that are new."""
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
            paths, rules = groups.paths_of(group, number), groups.tensor_rules(rule, group)
            entries = []
            for at, param, grad, old in zip(moving, params, grads, states, strict=True):
                if param in fresh:
                    raise Unsupported(f"parameter {paths[at]!r} appears twice in its group")
                fresh[param] = _state.completed(paths[at], param, rules[at], old or {})
                entries.append(Entry(paths[at], rules[at], param, grad, fresh[param]))
            planned = plan(entries, choice.mode, self._batches)
            self._batches = [batch for batch, _ in planned]
            self._adopt_counts(group, choice, fresh, states)
            self._key = key

        lr, index = self._lr_and_index(group, choice)
        hypers = {**hypers, "lr": lr}
        works = [
            Work(batch, operands, hypers, self._counts.value(batch.places[0]), index)
            for batch, operands in planned
        ]
        return works, self._counts, fresh

    def _adopt_counts(
        self, group: Group, choice: Choice, fresh: dict[Tensor, State], old: list[Any]
    ) -> None:
        kind = TracedCounts if self._traced else counts_for(group, choice)
        if not isinstance(self._counts, kind):
            self._counts = kind()
        devices = [param.device for param in fresh]
        self._counts.adopt(list(fresh.values()), old, devices)
        if kind is DeviceCounts and devices:
            group["updates"] = capture.on_device(group["updates"], devices[-1])

    def _lr_and_index(self, group: Group, choice: Choice) -> tuple[Any, Any]:
        """Checked, unless they are read on a device: a check would have to wait for it."""
        kinds = [batch.kind for batch in self._batches]
        on_device = all(kind.mode == "triton" or kind.device.type != "cpu" for kind in kinds)
        if not (on_device and choice.capturable):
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
        planned = []
        for batch in self._batches:
            operands = batch.select(params, grads, states)
            if operands is None:
                return None
            planned.append((batch, operands))
        if any(batch.watches["param"].has_moved for batch in self._batches):
            turns = overlap_turns(params)
            if any(turns[at] != batch.kind.turn for batch in self._batches for at in batch.places):
                return None
        return planned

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
