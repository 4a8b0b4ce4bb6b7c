"""The totals and shared slots along a trace, which no sample shows."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from lion_core import Rule
from lion_core._backend import Program
from lion_core._frontend import Form, program_for
from lion_core._util.dtypes import HALF

from ..replay import Replay, unscheduled
from ..totals import (
    Numbers,
    Terms,
    advanced,
    for_terms,
    measured,
    needs_model,
    shared_in,
    with_norm,
)
from ..trace import Entry, Loaded


class WholeModel:
    """Follows each tensor's shared slots, and whole, those of its slots that a total reads."""

    def __init__(self, start: "WholeModel | None" = None) -> None:
        self._slots: dict[str, Replay] = {}
        self._shared: dict[str, Numbers] = {}
        if start:
            self._slots = {name: x.fork() for name, x in start._slots.items()}
            self._shared = dict(start._shared)

    def load(self, loaded: Loaded) -> None:
        """Take over the run's own, if this step has them."""
        step = loaded.step
        for name, (rule, program) in _programs(loaded, step.entries).items() if step.whole else ():
            wanted = (*program.shared, *program.slots)
            held = {x: step.slots[x][name] for x in wanted if name in step.slots.get(x, ())}
            self._shared[name], self._slots[name] = shared_in(held, rule), _whole(loaded, name)
            self._slots[name].load({x: held[x].copy() for x in program.slots if x in held})

    def restart(self, name: str) -> None:
        """For another rule, at a tensor's first step."""
        self._slots.pop(name, None)
        self._shared.pop(name, None)

    def step(self, loaded: Loaded, entries: Mapping[str, Entry]) -> dict[str, Numbers]:
        """Advance by one step, and give each tensor's `numbers` for it."""
        programs, moving = _programs(loaded, entries), {}
        for name, (rule, program) in programs.items():
            replay = self._slots.setdefault(name, _whole(loaded, name))
            if name in loaded.grads and needs_model(program):
                _, lr, updates = entries[name]
                operands = partial(_operands, replay, program, rule, loaded, name)
                in_half = loaded.after[name].dtype.name in HALF
                shared = self._shared.get(name, {})
                moving[name] = Terms(rule, program, lr or 0, updates, shared, operands, in_half)
        totals = measured(list(moving.values()), _norm(loaded, entries))
        numbers: dict[str, Numbers] = {x: {**totals, **self._shared.get(x, {})} for x in entries}
        for name, (rule, program) in programs.items():
            _, lr, updates = entries[name]
            if name in moving and program.slots:
                arrays = loaded.before[name], loaded.grads[name]
                self._slots[name].run(program, rule, *arrays, lr or 0, updates, numbers[name])
            if program.can_advance(totals):
                count = loaded.step.number - 1
                self._shared[name] = advanced(program, rule, lr or 0, count, numbers[name])
        return numbers


def _programs(loaded: Loaded, entries: Mapping[str, Entry]) -> dict[str, tuple[Rule, Program]]:
    """Of the tensors that have shared slots, or a total beside the clip's."""
    found = {}
    for name, (rule, _, _) in entries.items():
        if rule and (rule._shared or needs_model(program_for(unscheduled(rule), "float32"))):
            rule, dtype = unscheduled(rule), loaded.after[name].dtype.name
            grad_dtype = loaded.grads[name].dtype.name if name in loaded.grads else dtype
            program = program_for(rule, dtype, grad_dtype, _whole(loaded, name).form)
            found[name] = rule, for_terms(program)
    return found


def _whole(loaded: Loaded, name: str) -> Replay:
    return Replay(Form(loaded.after[name].shape, loaded.output_axis), None)


def _operands(
    replay: Replay, program: Program, rule: Rule, loaded: Loaded, name: str, _: Sequence[str]
) -> dict[str, np.ndarray]:
    return replay.operands(program, rule, loaded.before[name], loaded.grads[name])


def _norm(loaded: Loaded, entries: Mapping[str, Entry]) -> Numbers:
    """In a run without a rule, a tensor that has no partner counts towards the norm as well."""
    clips = {name: x.rule.clip and x.rule.clip.global_norm for name, x in entries.items() if x.rule}
    if not any(clips.values()):
        return {}
    return with_norm(math.hypot(*(x for name, x in loaded.norms.items() if clips.get(name, True))))
