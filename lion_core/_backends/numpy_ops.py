"""The primitives in NumPy: the reference, and the per-step scalars of the torch adapter."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._ir.graph import Function
from .._ir.ops import Ops
from .._util.dtypes import FORMATS, to_numpy


class NumpyOps(Ops):
    def constant(self, value: Any, dtype: str) -> Any:
        return np.dtype(dtype).type(value)

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        if isinstance(condition, np.ndarray) or getattr(a, "shape", ()) != getattr(b, "shape", ()):
            return np.where(condition, a, b)
        return a if condition else b

    def sqrt(self, x: Any) -> Any:
        return np.sqrt(x)

    def cast(self, x: Any, dtype: str) -> Any:
        return x.astype(to_numpy(dtype))

    def bitcast(self, x: Any, dtype: str) -> Any:
        return x.view(dtype)

    def flush(self, x: Any, dtype: str, inclusive: bool) -> Any:
        if not isinstance(x, np.ndarray) and abs(x) > FORMATS[dtype].tiny:
            return x  # Scalars are on the hot path of every torch step.
        return super().flush(x, dtype, inclusive)

    def fold_bits(self, count: Any, start: Any, body: Callable[[Any, Any], Any]) -> Any:
        for digit in f"{int(count):b}":
            start = body(start, digit == "1")
        return start

    def broadcast(self, x: Any, shape: tuple[int, ...]) -> Any:
        return np.broadcast_to(x, shape).copy()

    def iota(self, shape: tuple[int, ...]) -> Any:
        return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)

    concatenate: Any = staticmethod(np.concatenate)

    def reduce_max(self, x: Any) -> Any:
        return np.max(x, initial=0)

    def reduce_sum(self, x: Any) -> Any:
        return np.sum(x, dtype=np.int64)

    def call(self, function: Function, values: Mapping[str, Any]) -> dict[str, Any]:
        with np.errstate(all="ignore"):  # Infinities and NaN are specified results.
            return function(self, values)


NUMPY = NumpyOps()
