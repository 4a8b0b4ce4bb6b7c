"""Between stored dtypes and the working precision: rounding, and the carried error."""

from typing import NamedTuple

from .._util.dtypes import FORMATS, HALF
from . import half, int8
from .value import Value, clamp_max, clamp_min, either, primitive, where

_FLOAT32 = FORMATS["float32"]
# Below these exponents the carry's unit stops shrinking: it must stay a normal float32, and
# float16's own spacing is constant.
_LOWEST_CARRY_EXPONENT = {"bfloat16": -103, "float16": -14}
_CARRY_BITS = 16
_ROUNDER = 1.5 * 2.0**23  # Adding this leaves the nearest integer in the low bits.


class Rounding(NamedTuple):
    """What a step's roundings vary with.

    Attributes:
        earlier: The count of steps, for the dither of 8-bit codes.
        noise: For rounding to 16 bits stochastically. Without it, values are rounded to nearest.
    """

    earlier: Value
    noise: half.Noise | None


def stochastic(count: Value, gradient: Value) -> Rounding:
    return Rounding(count, half.Noise.of(count, _convert(gradient, "float32"), gradient.dtype))


def load(stored: Value, work: str) -> Value:
    """A stored tensor or hyperparameter in the working precision."""
    if stored.dtype == "int8":
        x = int8.decode(stored)
        return either(x, primitive("decoded_from", "float32", x, stored)).cast(work)
    if stored.dtype not in HALF:
        return stored.flushed() if stored.dtype == work else _convert(stored.flushed(), work)
    wide = stored.cast("float32")
    # XLA may hand over the float32 that a 16-bit tensor was cast from.
    wide = either(wide, half.nearest(wide, stored.dtype))
    return (wide.flushed() if stored.dtype == "bfloat16" else wide).cast(work)


def store(x: Value, dtype: str, rounding: Rounding | None = None) -> Value:
    """A value of the working precision, rounded to the dtype that it is stored in.

    Outside a step it goes to the nearest, and cannot be an 8-bit code.
    """
    if dtype == "int8":
        assert rounding
        x, phase = _convert(x, "float32"), int8.phase_of(rounding.earlier, x.dtype)
        codes = int8.encode(x, phase)
        return either(codes, primitive("encoded_from", dtype, codes, x, phase))
    if dtype not in HALF:
        return _convert(x, dtype)
    x = _convert(x, "float32")
    if rounding and rounding.noise is not None:
        return half.stochastic(x, dtype, rounding.noise).cast(dtype)
    return half.nearest(x, dtype).cast(dtype)


def add_update(
    p: Value, u: Value, dtype: str, carry: Value | None, rounding: Rounding
) -> dict[str, Value]:
    """The new "param" and "carry", and the "update" for a framework that does the addition."""
    if dtype not in HALF:
        return {"param": p + u, "update": u}
    if carry is None:
        if rounding.noise is None:
            u = half.nearest(u, dtype)
        else:
            u = half.step_towards(p, p + u, dtype, rounding.noise)
        return {"param": store(p + u, dtype), "update": u.cast(dtype)}

    t = u + carried(p, carry, dtype)
    # A carry alone never moves a weight: it is stale if the weight was set from outside.
    u = where(u == 0, u, t)
    new = half.nearest(p + u, dtype)
    per_unit = (2 * _FLOAT32.power_of_two(0) - _carry_unit(new, dtype)).bitcast("float32")
    lost = (t - (new - p)).raw("multiply", per_unit)  # What a flush would change rounds to 0.
    lost = where(abs(lost) < float("inf"), clamp_max(clamp_min(lost, -(2**15)), 2**15 - 1), 0)
    rounder_bits = _FLOAT32.power_of_two(23) + 2**22
    units = lost.raw("add", _ROUNDER).bitcast("int32") - rounder_bits
    # Whoever scales or sums updates must not meet the same carry again at every step.
    u = where(p + (new - p) == new, new - p, u)
    return {"param": new.cast(dtype), "update": u, "carry": units.cast("int16")}


def carried(p: Value, carry: Value, dtype: str) -> Value:
    """What a 16-bit weight lacks of its true value."""
    return carry.cast("float32").raw("multiply", _carry_unit(p, dtype).bitcast("float32"))


def _convert(x: Value, dtype: str) -> Value:
    if x.dtype == dtype:
        return x
    return x.cast(dtype).flushed(inclusive=True) if dtype == "float32" else x.cast(dtype)


def _carry_unit(p: Value, dtype: str) -> Value:
    """The float32 bits of `ulp(p) / 65536`."""
    power = p.bitcast("int32") & _FLOAT32.exponent_mask
    power = clamp_min(power, _FLOAT32.power_of_two(_LOWEST_CARRY_EXPONENT[dtype]))
    return power - ((half.FRACTION_BITS[dtype] + _CARRY_BITS) << _FLOAT32.fraction_bits)
