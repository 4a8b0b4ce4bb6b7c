"""Keras on torch, where a step runs eagerly."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import torch

from lion_core._backend import COMPLEX, FORMATS, NUMPY, Ops

from .base import Backend, Parameter


class TorchOps(Ops):
    def constant(self, value: Any, dtype: str) -> Any:
        """On Keras's device: CUDA would multiply by the reciprocal of a divisor from the host."""
        if isinstance(value, torch.Tensor):
            return self.cast(value, dtype)
        return keras.ops.convert_to_tensor(np.asarray(value).item(), dtype)

    where: Any = staticmethod(torch.where)

    def sqrt(self, x: Any) -> Any:
        if not x.is_cpu:
            return x.sqrt()
        with np.errstate(invalid="ignore"):  # torch's own is not correctly rounded here.
            return torch.as_tensor(NUMPY.sqrt(x.numpy()), device="cpu")

    def cast(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(torch, dtype))

    def bitcast(self, x: Any, dtype: str) -> Any:
        return x.view(getattr(torch, dtype))

    def flush(self, x: Any, dtype: str, inclusive: bool) -> Any:
        if not x.is_cpu:
            return super().flush(x, dtype, inclusive)
        tiny = NUMPY.constant(FORMATS[dtype].tiny, dtype)  # One pass over memory in place of three.
        return torch.hardshrink(x, float(tiny if inclusive else np.nextafter(tiny, tiny * 0)))

    def fold_bits(self, count: Any, start: Any, body: Callable[[Any, Any], Any]) -> Any:
        def take_bit(x: Any, bit: bool) -> Any:
            return body(x, self.constant(bit, "bool"))

        return NUMPY.fold_bits(count, start, take_bit)

    def reduce_max(self, x: Any) -> Any:
        return x.max() if x.numel() else x.new_zeros(())

    def reduce_sum(self, x: Any) -> Any:
        return x.sum(dtype=torch.int64)

    permute: Any = staticmethod(torch.permute)
    concatenate: Any = staticmethod(torch.cat)
    broadcast: Any = staticmethod(torch.broadcast_to)

    def iota(self, shape: tuple[int, ...]) -> Any:
        return keras.ops.arange(int(np.prod(shape)), dtype="int32").reshape(shape)

    def max_along(self, x: Any, axes: tuple[int, ...]) -> Any:
        return x.amax(axes, keepdim=True) if x.numel() else x.sum(axes, True, dtype=x.dtype)


class TorchBackend(Backend):
    ops = TorchOps()

    # Inductor would fuse products with sums.
    untranslated: Any = staticmethod(torch.compiler.disable)

    def storable(self, dtype: str) -> str:
        is_narrow = dtype == "float64" and keras.ops.zeros(()).is_mps
        return "float32" if is_narrow else dtype

    def can_shard(self, dtype: str) -> bool:
        return dtype != "int16"  # No collective takes it.

    def read(self, variable: Any) -> Any:
        return _whole(variable.value.detach())

    def copy(self, variable: Any) -> Any:
        return self.read(variable).clone()

    def read_only(self, tensor: Any) -> Any:
        """torch refuses a write to a tensor of its inference mode, but only after it is done."""
        with torch.inference_mode():
            return tensor.clone()

    def from_reals(self, tensor: Any, dtype: str) -> Any:
        return torch.complex(*tensor) if dtype in COMPLEX else tensor

    def dense(self, grad: Any, parameter: Parameter) -> Any:
        return _whole(super().dense(grad, parameter).detach()).to_dense().resolve_conj()

    def computing(self) -> AbstractContextManager[Any]:
        return torch.no_grad()


def _whole(tensor: Any) -> Any:
    """Under `keras.distribution`, each rank steps the whole tensor, and `assign` keeps its part."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


BACKEND = TorchBackend()
