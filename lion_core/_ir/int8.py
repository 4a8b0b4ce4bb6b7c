"""Slots in 8 bits: small floats under a scale for each block. `docs/spec.md` has the format.

A block's scale is kept in the lowest bits of its first codes. So a slot is one array of its
parameter's shape, which frameworks shard and save like any other. A float's bits rise with its
magnitude, evenly within each power of two, so integer operations on them do all the rounding.
"""

from .dtypes import FORMATS
from .value import Value, clamp_max, clamp_min, constant, primitive, where

_FLOAT32 = FORMATS["float32"]
_OCTAVE = 2**_FLOAT32.fraction_bits
_HEADER_BITS = 9
_SIGNED, _NAN = 256, 255  # Of a header: the flag above the exponent, and the highest exponent.
_SIGN = 128  # Of a code in a signed block.

# An octave has 16 levels near the top of a block's range, and 4 below.
_FINE_BITS, _COARSE_BITS = 19, 21
# The highest level, and the octaves that are fine. Second moments need twice the range.
_SIGNED_LEVELS, _UNSIGNED_LEVELS = (126, 5), (254, 11)

# The golden ratio and the root of 2, as fractions of a level: their multiples spread most evenly.
_PER_STEP, _PER_PLACE = 324027, 217167
_FRACTION = 2**_FINE_BITS - 1


def decode(stored: Value) -> Value:
    """The float32 values of int8 codes."""
    codes = stored.cast("int32")
    weight = _header_weight(primitive("block_place", "int32", codes))
    header = primitive("block_head", "int32", (codes & 1) * weight)
    is_signed, exponent = header >= _SIGNED, header & _NAN
    fine, coarse = _origins(is_signed)

    level = codes & _choice(is_signed, _SIGN - 1, 255) & (-1 - clamp_max(weight, 1))
    size = clamp_max(level * 2**_FINE_BITS + fine, level * 2**_COARSE_BITS + coarse)
    bits = where(level == 0, 0, size) + (codes & _choice(is_signed, -(2**31), 0))
    scale = where(exponent == _NAN, _FLOAT32.magnitude_mask, exponent * _OCTAVE)
    return bits.bitcast("float32") * scale.bitcast("float32")


def encode(x: Value, phase: Value | None) -> Value:
    """The codes of float32 values: dithered from a step's `phase`, or else the nearest."""
    bits = x.bitcast("int32")
    size = bits & _FLOAT32.magnitude_mask
    place = primitive("block_place", "int32", bits)
    exponent = clamp_min(_block_max(size) - 1, 0) >> _FLOAT32.fraction_bits
    is_signed = _block_max((x < 0).cast("int32")) > 0
    fine, coarse = (at + (exponent - _FLOAT32.bias) * _OCTAVE for at in _origins(is_signed))

    weight = _header_weight(place)
    stride = 1 + clamp_max(weight, 1)  # A code that holds a bit of the header has even levels.
    half = 2 ** (_FINE_BITS - 1)
    dither = half if phase is None else (phase.cast("int32") + place * _PER_PLACE) & _FRACTION
    exact = clamp_min(size - fine, (size - coarse) >> (_COARSE_BITS - _FINE_BITS))
    level = ((exact + stride * dither) >> _FINE_BITS) & (0 - stride)
    level = clamp_min(level, stride & _choice(is_signed, 0, -1))

    none = _FLOAT32.magnitude_mask
    is_kept = size > where(exponent == _NAN, none, _choice(exponent == 0, none, 0))
    header = exponent + _choice(is_signed, _SIGNED, 0)
    codes = where(is_kept, level + ((bits >> 24) & _SIGN), 0) + clamp_max(header & weight, 1)
    return codes.cast("int8")


def phase_of(count: Value, work: str) -> Value:
    """Where the dither starts after `count` steps. It is a float, as a step's scalars are."""
    return ((count * _PER_STEP) & _FRACTION).cast(work)


def _header_weight(place: Value) -> Value:
    """What an element's lowest bit is worth in its block's header: 256, 128, ..., 1, and then 0."""
    return constant(2 ** (_HEADER_BITS - 1), "int32") >> clamp_max(place, _HEADER_BITS)


def _origins(is_signed: Value) -> tuple[Value, Value]:
    """The bits that level 0 would have among the fine levels, and the coarse. The highest is 2."""

    def origins(top: int, octaves: int) -> tuple[int, int]:
        knee, two = top - (octaves * _OCTAVE >> _FINE_BITS), _FLOAT32.power_of_two(1)
        return two - (top << _FINE_BITS), two - octaves * _OCTAVE - (knee << _COARSE_BITS)

    fine, coarse = zip(origins(*_SIGNED_LEVELS), origins(*_UNSIGNED_LEVELS), strict=True)
    return _choice(is_signed, *fine), _choice(is_signed, *coarse)


def _block_max(x: Value) -> Value:
    return primitive("block_max", "int32", x)


def _choice(condition: Value, a: int, b: int) -> Value:
    return where(condition, constant(a, "int32"), b)
