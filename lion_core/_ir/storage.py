"""Between stored dtypes and the working precision: rounding, and the carried error."""

from . import int8
from .dtypes import FORMATS, HALF
from .value import Value, clamp_max, clamp_min, either, primitive, where

_FLOAT32 = FORMATS["float32"]
_FRACTION_BITS = {"bfloat16": 7, "float16": 10}
# Below these exponents the carry's unit stops shrinking: it must stay a normal float32, and
# float16's own spacing is constant.
_LOWEST_CARRY_EXPONENT = {"bfloat16": -103, "float16": -14}
_CARRY_BITS = 16
_ROUNDER = 1.5 * 2.0**23  # Adding this leaves the nearest integer in the low bits.


def load(stored: Value, work: str) -> Value:
    """A stored tensor or hyperparameter in the working precision."""
    if stored.dtype == "int8":
        x = int8.decode(stored)
        return either(x, primitive("decoded_from", "float32", x, stored)).cast(work)
    if stored.dtype not in HALF:
        return stored.flushed() if stored.dtype == work else _convert(stored.flushed(), work)
    wide = stored.cast("float32")
    # XLA may hand over the float32 that a 16-bit tensor was cast from.
    wide = either(wide, _round_to_half(wide, stored.dtype))
    return (wide.flushed() if stored.dtype == "bfloat16" else wide).cast(work)


def store(x: Value, dtype: str, count: Value | None = None) -> Value:
    """A value of the working precision, rounded to the dtype that it is stored in.

    8-bit codes need the count of earlier steps, for their dither.
    """
    if dtype == "int8":
        assert count is not None
        x, phase = _convert(x, "float32"), int8.phase_of(count, x.dtype)
        codes = int8.encode(x, phase)
        return either(codes, primitive("encoded_from", dtype, codes, x, phase))
    if dtype in HALF:
        return _round_to_half(_convert(x, "float32"), dtype).cast(dtype)
    return _convert(x, dtype)


def add_update(p: Value, u: Value, dtype: str, carry: Value | None) -> dict[str, Value]:
    """The new "param" and "carry", and the "update" for a framework that does the addition."""
    if dtype not in HALF:
        return {"param": p + u, "update": u}
    if carry is None:
        u = _round_to_half(u, dtype)
        return {"param": store(p + u, dtype), "update": u.cast(dtype)}

    t = u + carry.cast("float32").raw("multiply", _carry_unit(p, dtype).bitcast("float32"))
    # A carry alone never moves a weight: it is stale if the weight was set from outside.
    u = where(u == 0, u, t)
    new = _round_to_half(p + u, dtype)
    per_unit = (2 * _FLOAT32.power_of_two(0) - _carry_unit(new, dtype)).bitcast("float32")
    lost = (t - (new - p)).raw("multiply", per_unit)  # What a flush would change rounds to 0.
    lost = where(abs(lost) < float("inf"), clamp_max(clamp_min(lost, -(2**15)), 2**15 - 1), 0)
    rounder_bits = _FLOAT32.power_of_two(23) + 2**22
    units = lost.raw("add", _ROUNDER).bitcast("int32") - rounder_bits
    return {"param": new.cast(dtype), "update": u, "carry": units.cast("int16")}


def _convert(x: Value, dtype: str) -> Value:
    if x.dtype == dtype:
        return x
    return x.cast(dtype).flushed(inclusive=True) if dtype == "float32" else x.cast(dtype)


def _carry_unit(p: Value, dtype: str) -> Value:
    """The float32 bits of `ulp(p) / 65536`."""
    power = p.bitcast("int32") & _FLOAT32.exponent_mask
    power = clamp_min(power, _FLOAT32.power_of_two(_LOWEST_CARRY_EXPONENT[dtype]))
    return power - ((_FRACTION_BITS[dtype] + _CARRY_BITS) << _FLOAT32.fraction_bits)


def _round_to_half(x: Value, dtype: str) -> Value:
    """The nearest 16-bit number, ties to even, as a float32. A cast could be optimised away."""
    dropped = _FLOAT32.fraction_bits - _FRACTION_BITS[dtype]
    bits = x.bitcast("int32")
    bits = (bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)) & -(2**dropped)
    rounded = bits.bitcast("float32")
    if dtype == "float16":
        # Sums between 0.5 and 1 have the spacing of float16's subnormals.
        rounded = where(abs(x) < 2.0**-14, (x + 0.75) - 0.75, rounded)
        rounded = where(abs(rounded) > 65504, x * float("inf"), rounded)
    rounded = where(x == x, rounded, x)
    return either(rounded, primitive("rounded_from", "float32", rounded, x))
