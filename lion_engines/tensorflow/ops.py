"""The primitives in TensorFlow. Each function of a program is traced once and run by XLA."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf

from lion_core._backend import BLOCK, COUNT_BITS, Function, Ops, sized, wide_quotient, wide_root
from lion_core._util.dtypes import FORMATS, real

from .private import call_flat


class TensorFlowOps(Ops):
    guarded = True

    @cached_property
    def platform(self) -> str | None:
        """What XLA compiles for. None where there is no XLA, as on a plugin's GPU."""
        if not tf.test.is_built_with_xla():
            return None
        if not tf.config.get_visible_devices("GPU"):
            return "cpu"
        return "gpu" if tf.test.is_built_with_gpu_support() else None

    def constant(self, value: Any, dtype: str) -> Any:
        if tf.is_tensor(value):
            return tf.cast(value, dtype)
        return tf.constant(np.dtype(dtype).type(value))

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return tf.where(condition, a, b)

    def equal(self, a: Any, b: Any) -> Any:
        return tf.equal(a, b)  # Inside a `tf.Graph`, `==` compares the objects.

    def quotient(self, a: Any, b: Any) -> Any:
        return wide_quotient(self.cast, a, b) if self._is_approximate(a) else a / b

    def sqrt(self, x: Any) -> Any:
        return wide_root(self.cast, tf.sqrt, x) if self._is_approximate(x) else tf.sqrt(x)

    def _is_approximate(self, x: Any) -> bool:
        return self.platform == "gpu" and x.dtype == tf.float32

    def cast(self, x: Any, dtype: str) -> Any:
        return tf.cast(x, dtype)

    def bitcast(self, x: Any, dtype: str) -> Any:
        return tf.bitcast(x, dtype)

    def absolute(self, x: Any) -> Any:
        # Every flush takes one, and TensorFlow takes 13 ms to hand each `abs` over to XLA.
        layout = FORMATS[x.dtype.name]
        bits = self.bitwise_and(tf.bitcast(x, layout.integer), layout.magnitude_mask)
        return tf.bitcast(bits, x.dtype)

    def bitwise_and(self, a: Any, b: Any) -> Any:
        return tf.bitwise.bitwise_and(a, b)

    def shift_right(self, a: Any, b: Any) -> Any:
        return tf.bitwise.right_shift(a, b)

    def fold_bits(self, count: Any, start: Any, body: Callable[[Any, Any], Any]) -> Any:
        """A loop compiles faster, but on an accelerator each of its turns launches kernels."""
        if self.platform != "cpu":
            return super().fold_bits(count, start, body)

        def take_bit(place: Any, x: Any) -> tuple[Any, Any]:
            return place - 1, tf.reshape(body(x, self.bit(count, place)), ())

        first = COUNT_BITS - 1, tf.reshape(start, ())
        return tf.while_loop(lambda place, _: place >= 0, take_bit, first)[1]

    def reduce_max(self, x: Any) -> Any:
        return tf.maximum(tf.reduce_max(x), 0)

    def reduce_sum(self, x: Any) -> Any:
        return tf.reduce_sum(tf.cast(x, tf.int64))

    def combined(self, op: str, parts: Sequence[Any]) -> Any:
        """An operation for each part would take long to trace, or to run eagerly."""
        return getattr(self, op)(tf.stack(parts))

    def reshape(self, x: Any, shape: tuple[int, ...]) -> Any:
        return tf.reshape(x, _shape(shape))

    def permute(self, x: Any, axes: tuple[int, ...]) -> Any:
        return tf.transpose(x, axes)

    def broadcast(self, x: Any, shape: tuple[int, ...]) -> Any:
        return tf.broadcast_to(x, _shape(shape))

    def concatenate(self, parts: Sequence[Any], axis: int = 0) -> Any:
        return tf.concat(parts, axis)

    def iota(self, shape: tuple[int, ...]) -> Any:
        return self.reshape(tf.range(tf.cast(math.prod(shape), tf.int32)), shape)

    def matmul(self, a: Any, b: Any, flip_a: bool, flip_b: bool, rows: Any, *rest: Any) -> Any:
        """Half of a symmetric product is saved only where Python knows its size."""
        return super().matmul(a, b, flip_a, flip_b, 0 if tf.is_tensor(rows) else rows, *rest)

    @property
    def multiplies_float64(self) -> bool:  # type: ignore[override]
        return self.platform == "cpu"

    def max_along(self, x: Any, axes: tuple[int, ...]) -> Any:
        return tf.maximum(tf.reduce_max(x, axes, keepdims=True), 0)

    def sum_along(self, x: Any, axes: tuple[int, ...]) -> Any:
        return tf.reduce_sum(tf.cast(x, tf.int64), axes, keepdims=True)

    def by_block(self, x: Any, function: Callable[[Any, Any], Any]) -> Any:
        """Python does not know the shape. XLA does, and drops a last part that is empty."""
        size = tf.size(x, tf.int64)
        last = tf.sign(size % BLOCK) * BLOCK + size % BLOCK
        even, rest = tf.split(tf.reshape(x, [-1]), tf.stack([size - last, last]), num=2)
        parts = []
        for rows in (tf.reshape(even, [-1, BLOCK]), rest[None]):
            spread = tf.broadcast_to(function(rows, tf.shape(rows)[1]), tf.shape(rows))
            parts.append(tf.reshape(spread, [-1]))
        return tf.reshape(tf.concat(parts, 0), tf.shape(x))

    def call(self, function: Function, values: Mapping[str, Any]) -> dict[str, Any]:
        return _compiled(function, self.platform)(values)


TF = TensorFlowOps()


def as_reals(tensor: Any) -> Any:
    """The tensor, with a complex number as two reals along a new first axis."""
    if not tensor.dtype.is_complex:
        return tensor
    return tf.stack([tf.math.real(tensor), tf.math.imag(tensor)])


def from_reals(tensor: Any, dtype: str) -> Any:
    """The inverse of `as_reals`, for a tensor whose dtype was `dtype`."""
    return tensor if dtype == real(dtype) else tf.complex(*tf.unstack(tensor, num=2))


def evaluate(function: Function, values: Mapping[str, Any]) -> dict[str, Any]:
    """With the lengths of the gradient's axes for a `generic` program's, which is traced once."""
    lengths: Any = _Lengths(values)
    return sized(function, lengths)(TF, values)


class _Lengths(dict):
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def __missing__(self, axis: int) -> Any:
        return self.setdefault(axis, tf.shape(self._values["grad"], tf.int64)[axis])


def _shape(lengths: Sequence[Any]) -> Any:
    return tf.convert_to_tensor(lengths, tf.int64)


def compile_once(body: Callable[[dict[str, Any]], Any], dtypes: Mapping[str, str]) -> Callable:
    """`body`, which takes tensors by name, as one XLA function for every shape and every caller.

    Outside XLA, TensorFlow would run each primitive as its own pass over memory, and Grappler would
    rewrite the arithmetic. Shapes are left open so that Python traces the body only once; XLA
    compiles it for each shape that it meets. Where there is no XLA, the selects hold Grappler back.
    """

    def lion_step(*tensors: Any) -> Any:
        return body(dict(zip(dtypes, tensors, strict=True)))

    specs = [tf.TensorSpec(None, dtype) for dtype in dtypes.values()]
    traced = tf.function(lion_step, jit_compile=TF.platform is not None, autograph=False)
    # The first caller's graph, device and debugging checks must not stick, and are its thread's.
    with ThreadPoolExecutor(1) as pool:
        concrete = pool.submit(traced.get_concrete_function, *specs).result()
    return lambda values: call_flat(concrete, [values[name] for name in dtypes])


@cache
def _compiled(function: Function, platform: str | None) -> Callable:
    return compile_once(partial(evaluate, function), function.inputs)
