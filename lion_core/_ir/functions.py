"""The functions that a rule's `update` may call. Each gives the same bits on every backend."""

from . import powers, reductions, value
from .graph import Level
from .symbol import WORK, Number, Symbol, as_condition, as_number
from .value import Value


def sqrt(x: Number) -> Symbol:
    """The square root, correctly rounded."""
    return Symbol(value.sqrt(as_number(x)))


def sign(x: Number) -> Symbol:
    """-1, 0 or 1, and NaN for NaN."""
    return Symbol(value.sign(as_number(x)))


def abs(x: Number) -> Symbol:
    """The magnitude."""
    return Symbol(as_number(x)).__abs__()


def exp(x: Number) -> Symbol:
    """`e ** x`, within 1.5 ulps."""
    return Symbol(powers.exp(as_number(x)))


def log(x: Number) -> Symbol:
    """The natural logarithm, within 1.5 ulps."""
    return Symbol(powers.log(as_number(x)))


def where(condition: Symbol | bool, a: Number, b: Number) -> Symbol:
    """`a` where the condition holds, else `b`. A NaN on the other side does no harm."""
    return Symbol(value.where(as_condition(condition), as_number(a), as_number(b)))


def minimum(a: Number, b: Number) -> Symbol:
    """The smaller of the two, and NaN if either is."""
    return _keeping_nan(value.clamp_max(as_number(a), as_number(b)), as_number(b))


def maximum(a: Number, b: Number) -> Symbol:
    """The larger of the two, and NaN if either is."""
    return _keeping_nan(value.clamp_min(as_number(a), as_number(b)), as_number(b))


def norm(x: Symbol) -> Symbol:
    """The Euclidean norm of a whole tensor, however it is sharded."""
    return Symbol(reductions.norm(_tensor("norm", x)))


def rms(x: Symbol) -> Symbol:
    """The root mean square of a whole tensor."""
    return Symbol(reductions.rms(_tensor("rms", x)))


def mean(x: Symbol) -> Symbol:
    """The mean of a whole tensor. Of a condition, the share of the elements for which it holds."""
    tensor = _tensor("mean", x)
    if x._value.dtype == "bool":
        return Symbol(reductions.share(x._value, WORK.get()))
    return Symbol(reductions.mean(tensor))


def _keeping_nan(result: Value, b: Value) -> Symbol:
    return Symbol(value.where(b == b, result, b))


def _tensor(function: str, x: Symbol) -> Value:
    tensor = as_number(x)
    if tensor.node.level != Level.ELEMENT:
        raise TypeError(f"ex.{function} takes a value with the parameter's shape")
    return tensor
