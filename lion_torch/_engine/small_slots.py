"""Slots that lack some of their parameter's axes. Every rank holds and computes them whole."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lion_core._backend import Program, call_on_scalars, slot_shape

from .._runners.addresses import Operands
from .._runners.ops import TorchOps
from .sharding import placed_like


def for_passes(program: Program, operands: Operands) -> Operands:
    """The operands without small slots. Those that elements read are repeated to full size."""
    full = {name: tensors for name, tensors in operands.items() if name not in program.axes}
    for name, key in program.spread.items():
        full[key] = []
        for slot, param in zip(operands[name], operands["param"], strict=True):
            slot = torch.complex(slot, slot) if param.is_complex() else slot
            upright = slot.reshape(slot_shape(program.axes[name], param.shape, keepdims=True))
            full[key].append(placed_like(upright.expand(param.shape), param))
    return full


def update(program: Program, operands: Operands, inputs: Mapping[str, Any]) -> None:
    """Write the new values, for all tensors at once. `inputs` has the totals and old scalars."""
    for axes, function in program.small.items():
        ops = TorchOps()
        slots = operands[next(iter(function.outputs))]
        values = dict(inputs)
        if axes:
            sizes = [slot.numel() for slot in slots]
            for name in function.inputs:
                if program.axes.get(name):
                    values[name] = torch.cat([slot.reshape(-1) for slot in operands[name]])
                elif isinstance(x := inputs[name], Tensor) and x.ndim:
                    values[name] = torch.cat([v.expand(n) for v, n in zip(x, sizes, strict=True)])
        for name, new in call_on_scalars(ops, function, values).items():
            new = ops.placed(new, slots[0].device)
            if axes:
                pieces = zip(new.expand(sum(sizes)).split(sizes), slots, strict=True)
                torch._foreach_copy_(operands[name], [x.view_as(slot) for x, slot in pieces])
            else:
                torch._foreach_copy_(operands[name], new.expand(len(slots)).unbind())
