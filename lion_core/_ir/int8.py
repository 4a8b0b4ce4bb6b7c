"""Slots in 8 bits: small floats under a scale for each block. The spec has the format.

A block's scale is kept in the lowest bits of its first codes. So a slot is one array of its
parameter's shape, which frameworks shard and save like any other. A float's bits rise with its
magnitude, evenly within each power of two, so integer operations on them do all the rounding.
"""

from .._util.dtypes import FORMATS
from .graph import Node, ordered
from .value import Value, clamp_max, clamp_min, constant, primitive, where

_FLOAT32 = FORMATS["float32"]
_OCTAVE = 2**_FLOAT32.fraction_bits
HEADER_BITS = 9
_SIGNED, _NAN = 256, 255  # Of a header: the flag above the exponent, and the highest exponent.
_SIGN = 128  # Of a code in a signed block.
_HALF_BITS, _HALF_NAN = 16, 2**15 - 1

# An octave has 16 levels near the top of a block's range, and 4 below.
_FINE_BITS, _COARSE_BITS = 19, 21
# The highest level, and the octaves that are fine. Second moments need twice the range.
_SIGNED_LEVELS, _UNSIGNED_LEVELS = (126, 5), (254, 11)

# The golden ratio and the root of 2, as fractions of a level: their multiples spread most evenly.
_PER_STEP, _PER_PLACE = 324027, 217167
_FRACTION = 2**_FINE_BITS - 1


def decode(stored: Value) -> Value:
    """The float32 values of int8 codes. Only their upper halves are computed: the rest is 0."""
    weight = _header_weight(primitive("block_place", "int32", stored))
    header = primitive("block_head", "int32", where((stored & 1) == 0, 0, weight))
    is_signed, exponent = header >= _SIGNED, header & _NAN
    fine, coarse = (at >> _HALF_BITS for at in _origins(is_signed, exponent))
    # Level 0 is zero, and so is all up to the smallest normal number.
    lowest = where(exponent == _NAN, _HALF_NAN, clamp_min(coarse, _OCTAVE >> _HALF_BITS) - fine)
    below_lowest = _choice(exponent == _NAN, _HALF_NAN, 0)

    def half(x: Value) -> Value:
        return x.cast("int16")

    codes = half(stored)
    level = codes & half(_choice(is_signed, _SIGN - 1, 255)) & half(0 - _stride(weight))
    among_fine, among_coarse = (level * 2 ** (x - _HALF_BITS) for x in (_FINE_BITS, _COARSE_BITS))
    height = clamp_max(among_fine, among_coarse + half(coarse - fine))
    bits = height + half(fine) + (codes & half(_choice(is_signed, -(2**15), 0)))
    bits = where(height > half(lowest), bits, half(below_lowest))
    return (bits.cast("int32") * 2**_HALF_BITS).bitcast("float32")


def encode(x: Value, phase: Value | None) -> Value:
    """The codes of float32 values: dithered from a step's `phase`, or else the nearest."""
    bits = x.bitcast("int32")
    place = primitive("block_place", "int32", bits)
    above, below = (primitive("block_max", "int32", each) for each in (bits, bits + -(2**31)))
    exponent = (clamp_min(clamp_min(above, below), 1) - 1) >> _FLOAT32.fraction_bits
    is_signed = where(exponent == _NAN, 0, below) > 0
    fine, coarse = _origins(is_signed, exponent)
    usable = where(exponent == _NAN, 0, _choice(exponent == 0, 0, _FLOAT32.magnitude_mask))
    header = exponent + _choice(is_signed, _SIGNED, 0)

    weight, size, middle = _header_weight(place), bits & usable, 2 ** (_FINE_BITS - 1)
    stride = _stride(weight)
    dither = middle if phase is None else (phase.cast("int32") + place * _PER_PLACE) & _FRACTION
    position = clamp_min(size - fine, (size - coarse) >> (_COARSE_BITS - _FINE_BITS))
    level = ((position + stride * dither) >> _FINE_BITS) & (0 - stride)
    level = clamp_min(level, stride & _choice(is_signed, 0, -1))
    codes = clamp_max(where(bits < 0, level + _SIGN, level), size)  # Only a size of 0 is less.
    return (codes + clamp_max(header & weight, 1)).cast("int8")


def encoded_in(codes: Node) -> Node:
    """The float32 values that `encode` has made the codes from."""
    terms = (x.args[0] for x in ordered([codes]) if x.op == "block_max")
    return next(bits for bits in terms if bits.op == "bitcast").args[0]


def phase_of(count: Value, work: str) -> Value:
    """Where the dither starts after `count` steps. It is a float, as a step's scalars are."""
    return ((count * _PER_STEP) & _FRACTION).cast(work)


def _header_weight(place: Value) -> Value:
    """What an element's lowest bit is worth in its block's header: 256, 128, ..., 1, and then 0."""
    return constant(2 ** (HEADER_BITS - 1), "int32") >> clamp_max(place, HEADER_BITS)


def _stride(weight: Value) -> Value:
    """A code that holds a bit of the header has only the even levels."""
    return 1 + clamp_max(weight, 1)


def _origins(is_signed: Value, exponent: Value) -> tuple[Value, Value]:
    """The bits that level 0 would have among the fine levels, and among the coarse."""

    def origins(top: int, octaves: int) -> tuple[int, int]:
        knee = top - (octaves * _OCTAVE >> _FINE_BITS)
        return -(top << _FINE_BITS), -octaves * _OCTAVE - (knee << _COARSE_BITS)

    fine, coarse = zip(origins(*_SIGNED_LEVELS), origins(*_UNSIGNED_LEVELS), strict=True)
    highest = (clamp_max(exponent, _NAN - 1) + 1) * _OCTAVE
    return highest + _choice(is_signed, *fine), highest + _choice(is_signed, *coarse)


def _choice(condition: Value, a: int, b: int) -> Value:
    return where(condition, constant(a, "int32"), b)
