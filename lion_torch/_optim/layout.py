"""How a parameter's state lies in `optimizer.state`: in our way, or as torch.optim keeps it.

torch may have no "step", and its small slots have another shape than ours, and their parameter's
dtype. Those stay wide unless 16 bits are rounded as torch does.
"""

from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from lion_core import Rule
from lion_core._backend import Program
from lion_core._frontend import Dialect, slot_shape
from lion_core._util.dtypes import HALF, name_of
from lion_engines.torch.checks import State, stock_shape
from lion_engines.torch.counts import scalar_dtype
from lion_engines.torch.int8_slot import wrap
from lion_engines.torch.sharding import full_tensor
from lion_engines.torch.state import completed, is_carry, loaded_slot, program_of
from lion_engines.torch.subclasses import check_dense
from lion_engines.torch.unsupported import Unsupported

from .checkpoints import without_absent
from .groups import Group


class StateLayout:
    """That of our own classes, which is the engine's."""

    is_stock = False

    def keeps_count(self, group: Group, rule: Rule) -> bool:
        return True

    def completed(
        self, path: str, param: Tensor, rule: Rule, old: State, hypers: Mapping[str, Any]
    ) -> State:
        """A copy of the state with all that a step needs, and with an int for its "step"."""
        return completed(path, param, rule, old, hypers)


class StockLayout(StateLayout):
    """That of a class of torch.optim.

    Args:
        departures: The settings of the formula that torch lacks. They may need a saved count.
    """

    is_stock = True

    def __init__(self, dialect: Dialect, departures: Collection[str]) -> None:
        self._is_counted = dialect.counts == "state" or bool(departures)

    def keeps_count(self, group: Group, rule: Rule) -> bool:
        """The noise of stochastic rounding goes by the count, as does the dither of 8-bit codes."""
        if self._is_counted or rule._has_int8:
            return True
        is_narrow = rule.slot_dtype or any(name_of(x.dtype) in HALF for x in group["params"])
        return bool(is_narrow) and rule.rounding == "stochastic"

    def completed(
        self, path: str, param: Tensor, rule: Rule, old: State, hypers: Mapping[str, Any]
    ) -> State:
        state = completed(path, param, rule, {"step": int(bool(old)), **old}, hypers)
        program = program_of(path, param, rule)
        for name, axes in program.axes.items():
            shape, dtype = stock_shape(axes, param), _small_dtype(name, param, rule, program)
            if (slot := old.get(name)) is None:
                state[name] = state[name].reshape(shape).to(dtype)
            elif isinstance(slot, Tensor) and slot.shape == shape:
                slot = full_tensor(slot)  # A wrapper may have sharded it.
                state[name] = slot.to(dtype) if axes and slot.itemsize < dtype.itemsize else slot
        return state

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
            if not isinstance(slot := theirs.get(name), Tensor):
                continue
            dtype = getattr(torch, kind)
            if (axes := program.axes.get(name)) is not None:
                slot = full_tensor(slot)
                if slot.shape == slot_shape(axes, param.shape):
                    slot = slot.reshape(stock_shape(axes, param))
                dtype = _small_dtype(name, param, rule, program) if axes else slot.dtype
            ours[name] = loaded_slot(path, name, slot, dtype).to(param.device)
            if slot.ndim:  # torch's NAdam looks for its scalar.
                del theirs[name]
        wrap(ours, [name for name, slot in ours.items() if slot.dtype == torch.int8])
        return theirs, ours

    def widen(self, states: MutableMapping[Tensor, State], group: Group, rule: Rule) -> None:
        """Adagrad's first state is torch's, and may receive a distributed checkpoint as it is."""
        for param in group["params"] if states and rule.rounding == "stochastic" else ():
            if param.dtype == torch.float16 and param in states:
                states[param]["sum"] = states[param]["sum"].float()


def _small_dtype(name: str, param: Tensor, rule: Rule, program: Program) -> torch.dtype:
    if not program.axes[name]:
        return scalar_dtype()
    return getattr(torch, program.work) if rule.rounding == "stochastic" else param.dtype
