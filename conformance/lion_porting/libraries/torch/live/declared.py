"""What any torch optimizer says that it computes, and its state, as far as an audit can read them.

`stock` knows only exact classes. Here a subclass declares its parent's formula, and so do the
optimizers that keep that formula's state in their own way.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lion_core import Adam, AdamW, Lion, Rule
from lion_core._frontend import foreign
from lion_engines.torch.arrays import copy_of
from lion_engines.torch.int8_slot import Int8Slot
from lion_engines.torch.sharding import awaited, local
from lion_porting.audit import Source

from .. import third_party
from ..rules import stock_rule
from .stock import as_run_on, groups_of, stock_class, tensor_rules_of

#: bitsandbytes' names for the slots.
_NUMBERED = {"exp_avg": "1", "exp_avg_sq": "2"}
_BITSANDBYTES_BLOCK = 256


class Place(NamedTuple):
    """Where an optimizer keeps a tensor: all of `holder`, or under ZeRO a stretch of it."""

    holder: Tensor
    stretch: slice | None = None

    def source(self, tensor: Tensor) -> Source:
        """Of the holder, or of a tensor like it. A small slot is always read whole."""
        return partial(self._read, tensor)

    def _read(self, tensor: Any, places: np.ndarray | None) -> np.ndarray:
        """Of torchao's 8-bit slots, only the sample is decoded."""
        is_small = tensor.shape != self.holder.shape
        shard: Any = local(tensor)
        if places is not None and hasattr(shard, "qmap") and shard.codes.numel() == shard.numel():
            return self._decoded(shard.codes, shard.qmap, shard.scale, shard.block_size, places)
        if isinstance(tensor, Int8Slot):
            tensor = tensor.numbers()
        elif type(shard).__module__.startswith("torchao"):
            tensor = shard.dequantize()
        if places is None or is_small:
            return copy_of(tensor).reshape(-1)
        taken = self._taken(awaited(tensor.detach()), places)
        return copy_of(taken) if taken.dtype == torch.bfloat16 else taken.numpy(force=True)

    def _taken(self, tensor: Tensor, places: np.ndarray) -> Tensor:
        index = torch.from_numpy(places + (self.stretch.start if self.stretch else 0))
        return tensor.take(index.to(tensor.device))

    def _decoded(
        self, codes: Tensor, levels: Tensor, scales: Tensor, block: int, places: np.ndarray | None
    ) -> np.ndarray:
        places = np.arange(codes.numel()) if places is None else places
        blocks = (places + (self.stretch.start if self.stretch else 0)) // block
        found = levels[self._taken(codes, places).long()]
        return copy_of(found * scales[torch.from_numpy(blocks).to(scales.device)])


def rules_of(optimizer: Any) -> dict[Tensor, Rule]:
    """Each parameter's rule. Raises TypeError or ValueError, with the reason."""
    try:
        return tensor_rules_of(optimizer)
    except TypeError:
        pairs = zip(optimizer.param_groups, groups_of(optimizer), strict=True)
        rules = [(group, as_run_on(_rule(optimizer, plain), group)) for group, plain in pairs]
        return {param: rule for group, rule in rules for param in group["params"]}


def _rule(optimizer: Any, group: Mapping[str, Any]) -> Rule:
    packages = {kind.__module__.split(".")[0] for kind in type(optimizer).__mro__}
    for kind in type(optimizer).__mro__:
        if stock := stock_class(kind):
            return stock_rule((stock.kind, stock.like), group)
    if name := third_party.recognised(optimizer.defaults):
        return third_party.rule_of(name, group)

    shared = {key: group.get(key) for key in ("lr", "betas", "weight_decay")}
    formula = getattr(optimizer, "optimizer_name", None) if "bitsandbytes" in packages else None
    if formula == "lion":
        return stock_rule((Lion, "lion-pytorch"), shared)
    # DeepSpeed's and apex's flag, DeepSpeed's other one, and torchao's.
    flags = [getattr(optimizer, x, None) for x in ("adam_w_mode", "adamw_mode", "is_adamw")]
    flags = [bool(x) for x in flags if x is not None and "Adam" in type(optimizer).__name__]
    if formula == "adam" or (flags and packages & {"deepspeed", "apex", "torchao"}):
        shared |= {key: group[key] for key in ("eps", "amsgrad", "bias_correction") if key in group}
        return stock_rule((AdamW if all(flags) else Adam, "torch"), shared)
    raise TypeError(f"the formula of {type(optimizer).__name__} is not known: pass expect=")


def slots_of(state: Mapping[str, Any], rule: Rule, place: Place) -> dict[str, Source] | None:
    """None if the state is not fresh, and lacks a slot under a name that is known."""
    if not any(isinstance(x, Tensor) for key, x in state.items() if key != "step"):
        return {}
    found, names = {}, rule._slots_of(place.holder.shape).keys() - {*rule._shared}
    state = foreign.respelled(state)
    if "RMS" in state:  # transformers' Adafactor.
        spelled = {"variance": "exp_avg_sq", "row_var": "exp_avg_sq_row"}
        spelled["col_var"] = "exp_avg_sq_col"
        state = {**state, **{name: state.get(its) for name, its in spelled.items()}}
    flat = foreign.flat_slots(type(rule))
    for name in names:
        number = _NUMBERED.get(name)
        if isinstance(slot := state.get(name, state.get(f"state{number}")), Tensor):
            found[name] = place.source(_unflattened(slot, place.holder) if name in flat else slot)
        if f"qmap{number}" in state:
            scaled = state[f"qmap{number}"], state[f"absmax{number}"], _BITSANDBYTES_BLOCK
            found[name] = partial(place._decoded, slot, *scaled)
    if names - found.keys() - foreign.optional_slots(rule).difference(["momentum_buffer"]):
        return None
    return found | ({"carry": carry} if (carry := carry_of(state, place)) else {})


def _unflattened(slot: Tensor, param: Tensor) -> Tensor:
    return slot.expand(param.shape) if not slot.ndim else slot.reshape(param.shape)


def carry_of(state: Mapping[str, Any], place: Place) -> Source | None:
    carry = state.get("carry")
    return place.source(carry) if isinstance(carry, Tensor) and carry.dtype == torch.int16 else None


def is_coarse(state: Mapping[str, Any]) -> bool:
    """Whether a slot has fewer than 32 bits. A subclass that passes for float32 is quantised."""
    slots = (local(x) for key, x in state.items() if isinstance(x, Tensor) and key != "step")
    return any(x.dtype.itemsize < 4 or type(x) is not Tensor for x in slots)


def may_hide_bits(state: Mapping[str, Any], rule: Rule, param: Tensor) -> bool:
    """Whether the state has more tensors of the weight's size than the formula needs."""
    held = sum(isinstance(x, Tensor) and x.shape == param.shape for x in state.values())
    return held > sum(slot.axes is None for slot in rule._slots_of(param.shape).values())
