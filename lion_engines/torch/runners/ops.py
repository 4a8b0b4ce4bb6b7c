"""The primitives in plain torch operations."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lion_core._backend import NUMPY, Function, Loop, Ops, call_on_scalars
from lion_core._util.dtypes import FORMATS


class TorchOps(Ops):
    """Constants are 0-d CPU tensors, which combine with tensors on any device.

    There is no global instance: constants that were made under `FakeTensorMode` are fake.
    """

    def __init__(self, device: torch.device | str = "cpu", out: Tensor | None = None) -> None:
        """The device is that of the arrays that are made from no other.

        A short product or a concatenation of the size of `out` is written there.
        """
        self._device, self._out = torch.device(device), out
        self.multiplies_float64 = self._device.type == "cpu"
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

    def concatenate(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return torch.cat(list(parts), axis, out=self._room(shape, parts[0].dtype))

    def reduce_max(self, x: Tensor) -> Tensor:
        return self.max_along(x.reshape(-1), (0,))[0]

    def reduce_sum(self, x: Tensor) -> Tensor:
        return x.sum()

    def max_along(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return x.amax(axes, keepdim=True) if x.numel() else x.sum(axes, True, dtype=x.dtype)

    def short_product(self, x: Tensor, y: Tensor, dtype: str) -> Tensor:
        """A lower `float32_matmul_precision` keeps these operands whole, and sums in float32."""
        kind = getattr(torch, dtype)
        widened: dict[str, Any] = {} if x.dtype == kind else {"out_dtype": kind}
        out = self._room([*x.shape[:2], y.shape[2]], kind)
        with torch.autocast(x.device.type, enabled=False) if not x.is_meta else nullcontext():
            return (
                torch.bmm(x, y, **widened) if out is None else torch.bmm(x, y, **widened, out=out)
            )

    def long_product(self, x: Tensor, y: Tensor, dtype: str, depth: int) -> Tensor:
        """The products of its digits have the size of `out` too."""
        return Ops.long_product(TorchOps(x.device), x, y, dtype, depth)

    def _room(self, shape: list[int], dtype: torch.dtype) -> Tensor | None:
        out = self._out
        fits = out is not None and out.dtype == dtype and out.numel() == math.prod(shape)
        return out.view(shape) if out is not None and fits else None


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
