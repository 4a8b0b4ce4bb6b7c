"""Rounding a float32 to 16 bits: to the nearest, or stochastically. The spec has both.

The results are float32s. Integers do the work, since a compiler may optimise a narrowing cast away.
"""

from typing import NamedTuple

from .._util.dtypes import FORMATS
from .value import Value, either, primitive, where

FRACTION_BITS = {"bfloat16": 7, "float16": 10}
_LEAST_NORMAL, _LARGEST = 2.0**-14, 65504  # Of float16.

# Multipliers with well-spread bits. The even ones drop a float's sign, so -0 counts as +0.
_PER_COUNT, _PER_VALUE, _PER_GRADIENT = 0x2C1B3C6D, 0x61C88646, 0x5DB3D742


class Noise(NamedTuple):
    """A multiply-add hash of an element, whose factor and offset are drawn anew at each step.

    The offset makes each rounding right on average, and the factor makes any two independent.
    Without the gradient, weights that are equal would share their noise and stay together.
    """

    bits: Value
    factor: Value

    @classmethod
    def of(cls, count: Value, gradient: Value, work: str) -> "Noise":
        """From the count of earlier steps and an element's float32 gradient."""
        seed = count + 1
        for _ in range(3):
            seed = seed * _PER_COUNT
            seed = seed + (seed >> 15) - 2 * (seed & (seed >> 15))  # Their exclusive or.
        # A step's scalars are floats, which hold half of an int32.
        low, high = ((x & 0xFFFF).cast(work).cast("int32") for x in (seed, seed >> 16))
        return cls(low * 2**16, 2 * high + 1).mixed(gradient, _PER_GRADIENT)

    def mixed(self, x: Value, weight: int) -> "Noise":
        return self._replace(bits=self.bits + x.bitcast("int32") * (self.factor * weight))


def nearest(x: Value, dtype: str) -> Value:
    """The nearest 16-bit number, ties to even."""
    dropped, bits = _dropped_bits(dtype), x.bitcast("int32")
    rounded = _truncated(bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1), dtype)
    if dtype == "bfloat16":
        return _finished(rounded, x)
    # Sums between 0.5 and 1 have the spacing of float16's subnormals.
    rounded = where(abs(x) < _LEAST_NORMAL, (x + 0.75) - 0.75, rounded)
    rounded = rounded.raw("multiply", where(abs(rounded) > _LARGEST, x.like(float("inf")), 1))
    return either(x.cast(dtype).cast("float32"), _finished(rounded, x))


def stochastic(x: Value, dtype: str, noise: Noise) -> Value:
    """One of the two 16-bit neighbours, with the odds that make their mean `x`.

    Above float16's range it is not yet infinite.
    """
    dropped = _dropped_bits(dtype)
    below = (noise.bits >> (32 - dropped)) & (2**dropped - 1)
    if dtype == "bfloat16":
        return _finished(_truncated(x.bitcast("int32") + below, dtype), x)
    # float16's lowest normal numbers have the spacing of its subnormals.
    lift = where(abs(x) < _LEAST_NORMAL, where(x < 0, x.like(-_LEAST_NORMAL), _LEAST_NORMAL), 0)
    rounded = _truncated(x.raw("add", lift).bitcast("int32") + below, dtype)
    return _finished(rounded.raw("subtract", lift), x)


def step_towards(p: Value, target: Value, dtype: str, noise: Noise) -> Value:
    """The 16-bit number that takes a weight to a neighbour of the target, as optax needs it.

    The difference is itself rounded only if it is larger than one of the two.
    """
    new = stochastic(target, dtype, noise.mixed(target, _PER_VALUE))
    step = where(new == p, 0, new - p)  # An infinite weight stays.
    if dtype == "float16":
        return nearest(step, dtype)
    return _finished(_truncated(step.bitcast("int32") + 2**15, dtype), step)  # Cheaper ties.


def _dropped_bits(dtype: str) -> int:
    return FORMATS["float32"].fraction_bits - FRACTION_BITS[dtype]


def _truncated(bits: Value, dtype: str) -> Value:
    return (bits & -(2 ** _dropped_bits(dtype))).bitcast("float32")


def _finished(rounded: Value, x: Value) -> Value:
    rounded = primitive("keep_nan", "float32", rounded, x)
    return either(rounded, primitive("rounded_from", "float32", rounded, x))
