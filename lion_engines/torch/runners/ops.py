"""The primitives in plain torch operations."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lion_core._backend import FORMATS, NUMPY, Function, Loop, Ops, call_on_scalars

_EXACT_TERMS = 2**24 // 64**2


class TorchOps(Ops):
    """Constants are 0-d CPU tensors, which combine with tensors on any device.

    There is no global instance: constants that were made under `FakeTensorMode` are fake.
    """

    def __init__(self, device: torch.device | str = "cpu") -> None:
        """The device is that of the arrays that are made from no other."""
        self._device = torch.device(device)
        self._constant = lru_cache(maxsize=64)(_constant)
        self._placed: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    def constant(self, value: Any, dtype: str) -> Tensor:
        if isinstance(value, Tensor):
            return self.cast(value, dtype)
        number = value.item() if isinstance(value, np.generic) else value
        is_negative_zero = not number and np.signbit(number)  # To a cache, that is 0.
        return (_constant if is_negative_zero else self._constant)(number, dtype)

    def placed(self, x: Tensor, device: torch.device) -> Tensor:
        """A scalar of the host's is filled in on the device, since a copy would wait for it."""
        if device.type == "cpu" or not is_number(x):
            return x
        if (key := (id(x), device)) not in self._placed:
            self._placed[key] = x, torch.full((), x.item(), dtype=x.dtype, device=device)
        return self._placed[key][1]

    def divide(self, a: Tensor, b: Tensor) -> Tensor:
        return a / self.placed(b, a.device)  # CUDA multiplies by a host scalar's reciprocal.

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if is_number(condition):
            return a if condition else b
        a, b = (self.placed(x, condition.device) for x in (a, b))
        return torch.where(condition, a, b)

    def sqrt(self, x: Tensor) -> Tensor:
        if _is_readable(x):  # torch's own is not correctly rounded there.
            with np.errstate(invalid="ignore"):
                return torch.from_numpy(np.asarray(np.sqrt(x.numpy())))
        return x.sqrt()

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return x.view(getattr(torch, dtype))

    def flush(self, x: Tensor, dtype: str, inclusive: bool) -> Tensor:
        if _lacks_hardshrink(x):
            return super().flush(x, dtype, inclusive)
        # One operation that keeps NaN, and many times faster than `where`.
        layout = FORMATS[dtype]
        largest_subnormal = layout.tiny * (1 - 2.0**-layout.fraction_bits)
        return torch.hardshrink(x, layout.tiny if inclusive else largest_subnormal)

    def sign(self, x: Tensor, dtype: str) -> Tensor:
        # Takes every normal number to 1 or beyond. `torch.sign` would turn NaN into 0.
        return (x * 2.0 ** FORMATS[dtype].bias).clamp_(-1, 1)

    def fold_bits(self, count: Tensor, start: Tensor, body: Callable[[Any, Any], Any]) -> Tensor:
        if not is_number(count):
            return super().fold_bits(count, start, body)
        return NUMPY.fold_bits(count, start, lambda x, bit: body(x, self.constant(bit, "bool")))

    def permute(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return x.permute(axes)

    def broadcast(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self.placed(x, self._device).expand(shape)

    def iota(self, shape: tuple[int, ...]) -> Tensor:
        return torch.arange(math.prod(shape), dtype=torch.int32, device=self._device).view(shape)

    concatenate: Any = staticmethod(torch.cat)

    def reduce_max(self, x: Tensor) -> Tensor:
        return self.max_along(x.reshape(-1), (0,))[0]

    def reduce_sum(self, x: Tensor) -> Tensor:
        return x.sum()

    def max_along(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return x.amax(axes, keepdim=True) if x.numel() else x.sum(axes, True, dtype=x.dtype)

    def digit_matmul(self, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool, dtype: str) -> Tensor:
        """Of int8 digits, in slices whose sums float32 holds exactly."""
        x, y = (a.mT if flip_a else a).float(), (b.mT if flip_b else b).float()
        with torch.autocast(a.device.type, enabled=False):
            pairs = zip(x.split(_EXACT_TERMS, 2), y.split(_EXACT_TERMS, 1), strict=True)
            return reduce(torch.add, (self.cast(u @ v, dtype) for u, v in pairs))


def is_number(x: Tensor) -> bool:
    """Whether it is a scalar that Python can have at once."""
    return not x.ndim and _is_readable(x)


def _lacks_hardshrink(x: Tensor) -> bool:
    return x.is_mps and torch.__version__ < "2.8"


def _is_readable(x: Tensor) -> bool:
    """Whether Python can have its values at once. A fake tensor is on a CPU too."""
    return x.is_cpu and type(x) is Tensor


def _constant(value: float, dtype: str) -> Tensor:
    return torch.tensor(value, dtype=getattr(torch, dtype), device="cpu")


def compute(function: Function, values: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Run a function of scalars on the host, where NumPy is the faster, or else on that device."""
    inputs = {name: values[name] for name in function.inputs}
    inputs |= {name: x.to(device) for name, x in inputs.items() if not getattr(x, "is_cpu", True)}
    if any(isinstance(x, Tensor) and not _is_readable(x) for x in inputs.values()):
        return call_on_scalars(TorchOps(), function, inputs)
    numbers = {name: x.item() if isinstance(x, Tensor) else x for name, x in inputs.items()}
    return call_on_scalars(NUMPY, function, numbers)


def set_up(ops: TorchOps, loop: Loop, known: dict[Any, Any]) -> dict[str, Tensor]:
    """Run a kernel's setup on the `known` arrays. What it computes is known to later loops too."""
    held, names = list[Tensor](), loop.names
    for op, dtype, places, attrs in loop.kernel.setup.code:
        args = [held[at] for at in places]
        key = (op, *map(id, args), *attrs)
        if op == "input":
            key = op, names[attrs[0]]
            op, args, attrs = "constant", [known[key[1]]], (dtype,)
        if key not in known:
            x = getattr(ops, op)(*args, *attrs)
            known[key] = x.reshape(()) if x.ndim and x.numel() == 1 else x
        held.append(known[key])
    return {name: held[at] for name, at in loop.kernel.setup.results}
