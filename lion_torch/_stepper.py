"""From a parameter group, as it is at this moment, to the work of one step."""

import copy
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any

from torch import Tensor

from lion_core import Rule
from lion_core._settings import non_negative, whole_number

from . import _capture, _groups, _state
from ._groups import Group
from ._plan import Batch, Entry, State, plan
from ._runner import Operands
from ._step import Work
from ._ways import Choice


class Stepper:
    """Remembers a group's checked rule and batches, for as long as they hold."""

    def __init__(self, kind: type[Rule]) -> None:
        self._kind = kind
        self._names = [name for name in kind._settings() if name != "lr"] + ["rule_id"]
        self._settings: list[Any] | None = None
        self._rule = kind()
        self._key: Any = None
        self._batches: list[Batch] = []

    def prepare(
        self, group: Group, number: int, state: Mapping[Tensor, State]
    ) -> tuple[list[Work], list[State], dict[Tensor, State]]:
        """The work, the states that it advances, and those of them that are new."""
        rule, choice = self._current_rule(group), Choice.of(group)
        params = group["params"]
        grads = [param.grad for param in params]
        moving: Sequence[int] = range(len(params))
        if NoneType in map(type, grads):
            moving = [at for at, grad in enumerate(grads) if grad is not None]
            params, grads = [params[at] for at in moving], [grads[at] for at in moving]
        states: list[Any] = list(map(state.get, params))

        names = rule.no_decay and (rule.no_decay, list(_groups.names_of(group)))
        key = (rule._structure, names, choice, moving)
        planned = self._reuse(params, grads, states) if key == self._key else None
        fresh = {}
        if planned is None:
            _capture.refuse_capture("after an ordinary step with the same tensors")
            paths, rules = _groups.paths_of(group, number), _groups.tensor_rules(rule, group)
            entries = []
            for at, param, grad, old in zip(moving, params, grads, states, strict=True):
                fresh[param] = _state.completed(paths[at], param, rules[at], old or {})
                entries.append(Entry(paths[at], rules[at], param, grad, fresh[param]))
            planned = plan(entries, choice.way, self._batches)
            self._key, self._batches = key, [batch for batch, _ in planned]
            if choice.capturable:
                _keep_counts_on_device(group, fresh, state)
            states = list(fresh.values())

        lr, index = self._lr_and_index(group, choice)
        hypers = {**rule._hypers, "lr": lr}
        works = [
            Work(batch, operands, hypers, states[batch.places[0]]["step"], index)
            for batch, operands in planned
        ]
        return works, states, fresh

    def _lr_and_index(self, group: Group, choice: Choice) -> tuple[Any, Any]:
        """Checked, unless Triton reads them on the device: a check would have to wait for it."""
        triton = all(batch.kind.way == "triton" for batch in self._batches)
        if not (triton and choice.capturable):
            _capture.refuse_capture("with fused=True and capturable=True, on the Triton kernel")
        lr, index = group["lr"], group["updates"]
        if not (triton and isinstance(lr, Tensor) and not lr.is_cpu):
            lr = non_negative("lr", lr)
        if not (triton and isinstance(index, Tensor)):
            index = whole_number("updates", index)
        return lr, index

    def _reuse(
        self, params: list[Tensor], grads: list[Tensor], states: list[Any]
    ) -> list[tuple[Batch, Operands]] | None:
        planned = []
        for batch in self._batches:
            operands = batch.select(params, grads, states)
            if operands is None:
                return None
            planned.append((batch, operands))
        return planned

    def _current_rule(self, group: Group) -> Rule:
        """Schedulers and users may rewrite any setting between steps."""
        settings = [group.get(name) for name in self._names]
        if settings != self._settings:
            self._rule = _groups.rule_of(self._kind, group)
            self._settings = copy.deepcopy(settings)
        return self._rule


def _keep_counts_on_device(
    group: Group, fresh: dict[Tensor, State], old: Mapping[Tensor, State]
) -> None:
    for param, state in fresh.items():
        state["step"] = _capture.on_device(old.get(param, {}).get("step", 0), param.device)
        group["updates"] = _capture.on_device(group["updates"], param.device)
