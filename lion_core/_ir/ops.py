"""The primitives that a backend supplies. Every formula is a graph of these."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

from .._util.dtypes import FORMATS

COUNT_BITS = 31
#: The elements of a block of an 8-bit slot, and those of its head. A tensor is cut into blocks in
#: row-major order, and the last also takes the remainder.
BLOCK, HEAD = 256, 16
#: A long product's integers have two digits in [-64, 64], and float32 holds so many products' sum.
_DIGIT, _DIGIT_TERMS = 128, 2**24 // 64**2
#: From so many rows, a quarter of a symmetric product costs more than the calls that save it.
_LEAST_HALVED = 1024


class Ops(ABC):
    """Primitives over a backend's own arrays, with dtypes given by name.

    Operands of one primitive share a dtype, and scalars broadcast. Floating-point results must be
    correctly rounded, one primitive at a time.
    """

    #: True where a compiler may drop a narrowing cast, or the step may be differentiated.
    guarded = False
    #: False where float64 products are slow or missing, as on accelerators.
    multiplies_float64 = True

    @abstractmethod
    def constant(self, value: Any, dtype: str) -> Any:
        """A Python number, or one of the backend's scalars, rounded to `dtype`."""

    @abstractmethod
    def where(self, condition: Any, a: Any, b: Any) -> Any: ...

    @abstractmethod
    def sqrt(self, x: Any) -> Any: ...

    @abstractmethod
    def cast(self, x: Any, dtype: str) -> Any:
        """Convert by value: to the nearest float, or towards zero into an integer."""

    @abstractmethod
    def bitcast(self, x: Any, dtype: str) -> Any:
        """Read the same bits as another dtype of the same width."""

    def add(self, a: Any, b: Any) -> Any:
        return a + b

    def subtract(self, a: Any, b: Any) -> Any:
        return a - b

    def multiply(self, a: Any, b: Any) -> Any:
        return a * b

    def divide(self, a: Any, b: Any) -> Any:
        """True division, never a multiplication by the reciprocal."""
        if self.guarded:  # XLA keeps a division whose divisor depends on the dividend.
            b = self.where(self.equal(a, a), b, a)
        return self.quotient(a, b)

    def quotient(self, a: Any, b: Any) -> Any:
        """`divide`, after its guard."""
        return a / b

    def negative(self, x: Any) -> Any:
        return -x

    def absolute(self, x: Any) -> Any:
        return abs(x)

    def less(self, a: Any, b: Any) -> Any:
        return a < b

    def less_equal(self, a: Any, b: Any) -> Any:
        return a <= b

    def equal(self, a: Any, b: Any) -> Any:
        return a == b

    def bitwise_and(self, a: Any, b: Any) -> Any:
        return a & b

    def shift_right(self, a: Any, b: Any) -> Any:
        return a >> b

    def flush(self, x: Any, dtype: str, inclusive: bool) -> Any:
        """Zero below the smallest normal number, and at it if `inclusive`.

        The select also stops compilers from fusing or reordering the arithmetic around it.
        """
        below = self.less_equal if inclusive else self.less
        small = below(self.absolute(x), self.constant(FORMATS[dtype].tiny, dtype))
        return self.where(small, self.constant(0.0, dtype), x)

    def sign(self, x: Any, dtype: str) -> Any:
        """-1, 0, 1 or NaN, for an `x` that is not subnormal."""
        zero, one, minus_one = (self.constant(n, dtype) for n in (0.0, 1.0, -1.0))
        return self.where(self.less(zero, x), one, self.where(self.less(x, zero), minus_one, x))

    def keep_nan(self, rounded: Any, x: Any) -> Any:
        """`x` where that is NaN, whose low bits may have carried over into those of a number."""
        return self.where(self.equal(x, x), rounded, x)

    def fold_bits(self, count: Any, start: Any, body: Callable[[Any, Any], Any]) -> Any:
        """Apply `x = body(x, bit)` for the bits of `count`, highest first.

        Leading zeros change nothing, so a backend may skip them.
        """
        for place in reversed(range(COUNT_BITS)):
            start = body(start, self.bit(count, self.constant(place, "int32")))
        return start

    def bit(self, count: Any, place: Any) -> Any:
        """Whether an int32 has a 1 at that place."""
        one = self.constant(1, "int32")
        return self.equal(self.bitwise_and(self.shift_right(count, place), one), one)

    def reduce_max(self, x: Any) -> Any:
        """The largest of non-negative integers, or 0 of none. Kernels reduce in their own loop."""
        raise NotImplementedError(f"{type(self).__name__} cannot reduce a whole tensor")

    def reduce_sum(self, x: Any) -> Any:
        """The int64 sum of int32 values from 0 to below 2**30. Kernels reduce in their own loop."""
        raise NotImplementedError(f"{type(self).__name__} cannot reduce a whole tensor")

    def combined(self, op: str, parts: Sequence[Any]) -> Any:
        """Those of a "reduce_sum" or a "reduce_max", as one."""
        if op == "reduce_sum":
            return reduce(self.add, parts)
        return reduce(lambda a, b: self.where(self.less(a, b), b, a), parts)

    # Only graphs with shapes have the next. Their operands broadcast along axes of length 1.

    def reshape(self, x: Any, shape: tuple[int, ...]) -> Any:
        return x.reshape(shape)

    def permute(self, x: Any, axes: tuple[int, ...]) -> Any:
        return x.transpose(axes)

    def broadcast(self, x: Any, shape: tuple[int, ...]) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no shapes")

    def iota(self, shape: tuple[int, ...]) -> Any:
        """The int32 numbers from 0, in row-major order."""
        raise NotImplementedError(f"{type(self).__name__} has no shapes")

    def slice(self, x: Any, axis: int, start: int, length: int) -> Any:
        return x[(*[slice(None)] * axis, slice(start, start + length))]

    def join(self, *parts_axis_and_length: Any) -> Any:
        *parts, axis, _ = parts_axis_and_length
        return self.concatenate(parts, axis)

    def max_along(self, x: Any, axes: tuple[int, ...]) -> Any:
        """`reduce_max` along some axes, which keep a length of 1."""
        return x.max(axes, keepdims=True, initial=0)

    def sum_along(self, x: Any, axes: tuple[int, ...]) -> Any:
        """`reduce_sum` along some axes, which keep a length of 1."""
        return self.cast(x, "int64").sum(axes, keepdims=True)

    def matmul(
        self,
        a: Any,
        b: Any,
        flip_a: bool,
        flip_b: bool,
        rows: int,
        depth: int,
        symmetric: bool,
        short: bool,
        dtype: str,
    ) -> Any:
        """Of two batches of matrices that hold whole numbers: exact, then rounded once.

        The lengths are given since TensorFlow does not know them.
        """
        x = self.permute(a, (0, 2, 1)) if flip_a else a
        y = self.permute(b, (0, 2, 1)) if flip_b else b
        multiply = self.short_product if short else partial(self.long_product, depth=depth)
        if not symmetric or rows < _LEAST_HALVED:
            return multiply(x, y, dtype)
        half = rows // 128 * 64
        top, corner = multiply(x[:, :half], y, dtype), multiply(x[:, half:], y[..., half:], dtype)
        bottom = self.concatenate([self.permute(top[..., half:], (0, 2, 1)), corner], 2)
        return self.concatenate([top, bottom], 1)

    def short_product(self, x: Any, y: Any, dtype: str) -> Any:
        """Of whole numbers that bfloat16 holds, whose partial sums float32 holds."""
        return self.cast(self.cast(x, "float32") @ self.cast(y, "float32"), dtype)

    def long_product(self, x: Any, y: Any, dtype: str, depth: int) -> Any:
        """Of whole numbers up to 2**13: in float64, or from the short products of their digits."""
        if self.multiplies_float64 or dtype == "float64":
            return self.cast(self.cast(x, "float64") @ self.cast(y, "float64"), dtype)

        def digits(whole: Any) -> list[Any]:
            whole = self.cast(whole, "int32")
            high = self.shift_right(whole + _DIGIT // 2, self.constant(7, "int32"))
            return [self.cast(digit, "float32") for digit in (high, whole - high * _DIGIT)]

        total: Any = 0
        for at in range(0, depth or 1, _DIGIT_TERMS):
            rows, columns = (
                digits(x[..., at : at + _DIGIT_TERMS]),
                digits(y[:, at : at + _DIGIT_TERMS]),
            )
            high, one, other, low = (
                self.cast(self.short_product(u, v, "float32"), "int64")
                for u in rows
                for v in columns
            )
            total = total + (high * _DIGIT + one + other) * _DIGIT + low
        return self.cast(total, dtype)

    # Only graphs with 8-bit slots have the next. Each result has its operand's shape.

    def block_max(self, x: Any) -> Any:
        """For each element, the largest int32 in its block. For a negative one, 0 may stand."""
        return self.by_block(x, lambda rows, _: self.max_along(rows, (1,)))

    def block_head(self, x: Any) -> Any:
        """For each element, the int32 sum over its block's head."""
        return self.by_block(
            x, lambda rows, _: self.cast(self.sum_along(rows[:, :HEAD], (1,)), "int32")
        )

    def block_place(self, x: Any) -> Any:
        """Each element's index in its block."""
        return self.by_block(x, lambda _, length: self.iota((1, length)))

    def by_block(self, x: Any, function: Callable[[Any, int], Any]) -> Any:
        """The function takes blocks of one length as rows, and its result is broadcast to them."""
        size = math.prod(x.shape)
        last = size % BLOCK and BLOCK + size % BLOCK
        flat, parts = self.reshape(x, (size,)), []
        for part, length in ((flat[: size - last], BLOCK), (flat[size - last :], last)):
            if part.shape[0]:
                rows = self.reshape(part, (part.shape[0] // length, length))
                spread = self.broadcast(function(rows, length), rows.shape)
                parts.append(self.reshape(spread, part.shape))
        return self.reshape(self.concatenate(parts) if parts[1:] else parts[0], x.shape)

    def concatenate(self, parts: Sequence[Any], axis: int = 0) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no shapes")

    # The rest return their first operand. They say what it means, for derivatives and error bounds.

    def rounded_from(self, x: Any, source: Any) -> Any:
        """`x`, which has the derivative of `source`."""
        return x

    def decoded_from(self, x: Any, codes: Any) -> Any:
        return x

    def encoded_from(self, codes: Any, x: Any, phase: Any) -> Any:
        return codes

    def total_of(self, total: Any, kind: str, terms: Sequence[tuple[Any, Any]]) -> Any:
        """`total`, which has the derivative of the "sum", "norm" or "max" of all these terms.

        Each is the "term" of a function and its values, and is computed only if it is needed.
        """
        return total

    def norm_of(self, norm: Any, *tensors: Any) -> Any:
        """`norm`, which has the derivative of the Euclidean norm of `tensors`."""
        return norm

    def mean_of(self, mean: Any, x: Any) -> Any:
        """`mean`, which has the derivative of the mean of `x`."""
        return mean

    def norm_along(self, norm: Any, x: Any, axes: tuple[int, ...]) -> Any:
        return norm

    def mean_along(self, mean: Any, x: Any, axes: tuple[int, ...]) -> Any:
        return mean

    def iterated(self, result: Any, *inputs_and_function: Any) -> Any:
        """`result`, which is the "y" of an iteration from "x0", "x1" and so on."""
        return result

    def matrices_of(self, result: Any, x: Any, batch_axes: tuple[int, ...]) -> Any:
        """`result`, each of whose matrices comes from all of that matrix of `x`, and no other."""
        return result

    def exp_of(self, exp: Any, x: Any) -> Any:
        """`exp`, which has the derivative of `e**x`."""
        return exp

    def log_of(self, log: Any, x: Any) -> Any:
        """`log`, which has the derivative of the logarithm of `x`."""
        return log

    def call(self, function: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        """Run a `Function`. A backend may compile it here."""
        return function(self, values)
