"""Between the state as a class of torch.optim keeps it, and as our engine does.

Mostly the two are one. But torch may have no "step", and its small slots have another shape than
ours, and their parameter's dtype. Those stay wide unless 16 bits are rounded as torch does.
"""

from collections.abc import Collection, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lion_core._backend import HALF, Dialect, Rule, name_of
from lion_engines.torch.counts import scalar_dtype
from lion_engines.torch.int8_slot import wrap
from lion_engines.torch.plan import State
from lion_engines.torch.sharding import full_tensor, placement
from lion_engines.torch.state import is_carry, loaded_slot, program_of
from lion_engines.torch.subclasses import check_dense
from lion_engines.torch.unsupported import Unsupported

from .._optim.checkpoints import without_absent
from .._optim.groups import Group

States = MutableMapping[Tensor, State]


class _Small(NamedTuple):
    """A slot that lacks axes. torch keeps it as a scalar, or else with a length of 1 in those."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stock_shape: tuple[int, ...]
    stock_dtype: torch.dtype


class Storage:
    """Lends an optimizer's state to the engine for a step, and takes it back.

    Args:
        departures: The settings of the formula that torch lacks. They may need a saved count.
    """

    def __init__(self, dialect: Dialect, departures: Collection[str]) -> None:
        self._names = dialect.slots
        self._counted = dialect.counts == "state" or bool(departures)
        self._counts: dict[Tensor, Any] = {}  # Those that torch has no place for.
        self._small: dict[Any, dict[str, _Small]] = {}  # By formula, dtype and shape.
        self._lent: dict[Tensor, dict[str, _Small]] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._last: tuple[Rule | None, bool] = None, False
        self._groups: tuple[list[Group], list[Rule]] = [], []

    def lend(self, states: States, groups: list[Group], rules: list[Rule]) -> States:
        self._lent, self._copies = {}, []
        self._groups = groups, rules
        for group, rule in zip(groups, rules, strict=True):
            if self._has_small_slots(rule):
                moving = (param for param in group["params"] if param.grad is not None)
                self._lent.update((param, self._small_slots(param, rule)) for param in moving)
        if self._counted and not (self._names or self._lent):
            return states
        moving = (p for group in groups for p in group["params"] if p.grad is not None)
        return {param: self._as_ours(param, states.get(param) or {}) for param in moving}

    def take_back(self, states: States, fresh: Mapping[Tensor, State]) -> None:
        for slot, copy in self._copies:
            slot.copy_(copy)
        if fresh and not self._counted and any(map(_rounds_by_count, *self._groups)):
            self._counted = True
            for param, count in self._counts.items():
                states.setdefault(param, {})["step"] = count
        for param, state in fresh.items():
            if not self._counted:
                self._counts[param] = state["step"]
            if theirs := self._as_theirs(param, state, states.get(param) or {}):
                states.setdefault(param, {}).update(theirs)
        self._lent, self._copies, self._groups = {}, [], ([], [])

    @torch.inference_mode(False)  # Later steps write to the state.
    @torch.no_grad()
    def divide(self, path: str, param: Tensor, rule: Rule, saved: State) -> tuple[State, State]:
        """What torch may load of a state, and the slots that it would cast to the wrong dtype."""
        theirs, ours = without_absent(saved), State()
        try:
            check_dense(path, param)
            program = program_of(path, param, rule)
        except Unsupported:
            return theirs, ours
        if not ("carry" in program.slots and is_carry(theirs.get("carry"))):
            theirs.pop("carry", None)
        for name, kind in program.slots.items():
            key, dtype = self._names.get(name, name), getattr(torch, kind)
            if not isinstance(slot := theirs.get(key), Tensor):
                continue
            if name in program.axes:
                small, slot = self._small_slots(param, rule)[name], full_tensor(slot)
                slot = slot.reshape(small.stock_shape) if slot.shape == small.shape else slot
                dtype = small.stock_dtype if small.stock_shape else slot.dtype
            ours[key] = loaded_slot(path, name, slot, dtype).to(param.device)
            if slot.ndim:  # torch's NAdam looks for its scalar.
                del theirs[key]
        wrap(ours, [key for key, slot in ours.items() if slot.dtype == torch.int8])
        return theirs, ours

    def widen(self, states: States, group: Group, rule: Rule) -> None:
        """Adagrad's first state is torch's, and may receive a distributed checkpoint as it is."""
        for param in group["params"] if rule.rounding == "stochastic" else ():
            if param.dtype == torch.float16 and param in states:
                states[param]["sum"] = states[param]["sum"].float()

    def keeps_count(self, group: Group, rule: Rule) -> bool:
        return self._counted or _rounds_by_count(group, rule)

    def _has_small_slots(self, rule: Rule) -> bool:
        if rule is not self._last[0]:
            self._last = rule, any(slot.axes is not None for slot in rule.slots.values())
        return self._last[1]

    def _small_slots(self, param: Tensor, rule: Rule) -> dict[str, _Small]:
        key = rule._structure, param.dtype, param.shape
        if (found := self._small.get(key)) is None:
            program = program_of("a parameter", param, rule)
            wide = getattr(torch, program.work) if rule.rounding == "stochastic" else param.dtype
            found = self._small[key] = {
                name: _Small(
                    getattr(torch, program.slots[name]),
                    rule._slot_shape(name, param.shape),
                    rule._slot_shape(name, param.shape, keepdims=True) if axes else (),
                    wide if axes else scalar_dtype(),
                )
                for name, axes in program.axes.items()
            }
        return found

    def _as_ours(self, param: Tensor, theirs: State) -> State:
        state = dict(theirs)
        for name, key in self._names.items():
            if key in theirs:
                state[name] = state.pop(key)
        if not self._counted:  # A buffer shows that the first step is over.
            state.setdefault("step", self._counts.get(param, int(bool(theirs))))
        elif theirs:
            state.setdefault("step", 1)
        for name, small in self._lent[param].items() if self._lent and param in self._lent else ():
            if isinstance(slot := state.get(name), Tensor) and slot.shape == small.stock_shape:
                if placement(slot):  # A wrapper has sharded it, and we need it whole.
                    slot = theirs[name] = full_tensor(slot)
                if slot.itemsize < small.stock_dtype.itemsize and small.stock_shape:
                    slot = theirs[name] = slot.to(small.stock_dtype)
                working = slot.to(param.device, small.dtype).contiguous()
                if working is not slot:
                    self._copies.append((slot, working))
                state[name] = working.view(small.shape) if small.stock_shape else working
        return state

    def _as_theirs(self, param: Tensor, state: State, old: State) -> State:
        """What the engine has added or replaced."""
        small, theirs = self._lent.get(param, {}), {}
        for name, value in state.items():
            key = self._names.get(name, name)
            if name in small and old.get(key) is None:
                theirs[key] = value.reshape(small[name].stock_shape).to(small[name].stock_dtype)
            elif name not in small and (self._counted or name != "step" or name in old):
                theirs[key] = value
        return theirs


def _rounds_by_count(group: Group, rule: Rule) -> bool:
    """The noise of stochastic rounding goes by the count, as does the dither of 8-bit codes."""
    is_narrow = rule.slot_dtype or any(name_of(x.dtype) in HALF for x in group["params"])
    return rule._has_int8 or bool(is_narrow and rule.rounding == "stochastic")
