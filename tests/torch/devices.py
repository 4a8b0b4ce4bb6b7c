"""What a step would ask of an accelerator, seen on `meta` tensors. Reading one of them raises."""

import weakref
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lion_torch

_NO_KERNEL = {"empty", "new_empty", "empty_like", "_unsafe_view"}
_IRREGULAR = ("scatter", "index", "gather", "repeat_interleave", "put", "take", "nonzero")
# These take a host's scalar as an argument of their kernel, and compute with it as it is.
_TAKE_SCALARS = {"add", "sub", "mul", "lt", "le", "eq", "bitwise_and", "__rshift__"}


class Call(NamedTuple):
    operator: object
    inputs: list
    outputs: list

    @property
    def name(self):
        return self.operator.overloadpacket.__name__

    @property
    def bytes(self):
        """Read and written. An expanded tensor is read once, and a copy's target not at all."""
        tensors = self.inputs if "copy_" in self.name else self.inputs + self.outputs
        return sum(size for _, _, size in tensors)

    @property
    def fault(self):
        """Why this would be slow or wrong on a GPU, if it would."""
        on_host = [at for at, (is_meta, _, _) in enumerate(self.inputs) if not is_meta]
        if any(word in self.name for word in _IRREGULAR):
            return f"{self.name} moves elements one by one"
        if self.name == "div" and (on_host == [1] or len(self.inputs) == 1):
            return "a division by the host's scalar is a multiplication by its reciprocal"
        if self.name == "lift_fresh" or (on_host and self.name not in {*_TAKE_SCALARS, "div"}):
            return f"{self.name} copies from the host"
        return None


class Watch(TorchDispatchMode):
    """Keeps the `calls` that would launch a kernel, and the `peak` bytes of their results."""

    def __init__(self):
        super().__init__()
        self.calls, self.peak, self._held = [], 0, {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        inputs, outputs = _tensors(args), _tensors(result)
        call = Call(operator, _described(inputs), _described(outputs))
        launches = call.name == "lift_fresh" or not (operator.is_view or call.name in _NO_KERNEL)
        if launches and any(x.is_meta for x in inputs + outputs):
            self.calls.append(call)
        if not (operator.is_view or operator._schema.is_mutable):
            for storage in (x.untyped_storage() for x in outputs if x.is_meta):
                self._held[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._held.pop, id(storage), None)
            self.peak = max(self.peak, sum(self._held.values()))
        return result

    @property
    def faults(self):
        return {call.fault for call in self.calls} - {None}


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _described(tensors):
    return [(x.is_meta, x.dtype, min(x.nbytes, x.untyped_storage().nbytes())) for x in tensors]


def warm_optimizer(rule, shapes, dtype=torch.float32, **mode):
    """After its first step, on `meta` tensors."""
    params = [torch.empty(x, dtype=dtype, device="meta", requires_grad=True) for x in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer = lion_torch.from_rule(rule, params, **mode)
    watched(optimizer.step)  # A plan holds only under the dispatch keys that it was made with.
    return optimizer


def watched(function):
    with Watch() as watch:
        function()
    return watch
