"""What a rule's `update` computes with: values that mix with Python numbers and with conditions."""

import numbers
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn, Union

import numpy as np

from . import powers
from .graph import Level
from .value import Value, clamp_max, constant, where

#: The working precision, while an `update` is being traced.
WORK: ContextVar[str] = ContextVar("work")

Number = Union["Symbol", float]
_Binary = Callable[["Symbol", Number], "Symbol"]


def as_number(x: Any) -> Value:
    """In the working precision. A condition counts as 1 or 0."""
    if (work := WORK.get(None)) is None:
        raise TypeError("the functions of lion_core.extend work only inside a rule's update")
    if isinstance(x, Symbol):
        return where(x._value, constant(1, work), 0) if x._value.dtype == "bool" else x._value
    if not isinstance(x, numbers.Real | np.bool_):
        raise TypeError(f"expected a Symbol or a Python number, got {type(x).__name__}")
    return constant(float(x), work)


def as_condition(x: Any) -> Value:
    if isinstance(x, bool | np.bool_):
        return constant(bool(x), "bool")
    if not isinstance(x, Symbol) or x._value.dtype != "bool":
        raise TypeError("expected a condition, such as `(g > 0) & (p > 0)`, but got a number")
    return x._value


def _operator(function: Callable[[Value, Value], Value]) -> _Binary:
    return lambda a, b: Symbol(function(as_number(a), as_number(b)))


def _reflected(function: Callable[[Value, Value], Value]) -> _Binary:
    return _operator(lambda a, b: function(b, a))


def _divide(a: Value, b: Value) -> Value:
    """Backends differ in the sign of a negated zero, which a quotient would bring to light."""
    return a / (b if b.node.op == "flush" or b.known is not None else b.flushed())


class Symbol:
    """A tensor, a number or a condition inside `update`. It stands for the values of every step."""

    __array_ufunc__ = None  # A NumPy number on the left then leaves the operator to us.

    def __init__(self, value: Value) -> None:
        self._value = value

    __add__, __radd__ = _operator(operator.add), _operator(operator.add)
    __sub__, __rsub__ = _operator(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul)
    __truediv__, __rtruediv__ = _operator(_divide), _reflected(_divide)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__: _Binary = _operator(operator.eq)  # type: ignore[assignment]

    def __ne__(self, other: Number) -> "Symbol":  # type: ignore[override]
        return ~Symbol(as_number(self) == as_number(other))

    def __pow__(self, exponent: Number) -> "Symbol":
        base = as_number(self)
        if isinstance(exponent, Count) and base.node.level <= Level.STEP:
            return _CountedPower(base, exponent._integer)
        return Symbol(powers.power(base, as_number(exponent)))

    def __rpow__(self, base: float) -> "Symbol":
        return Symbol(as_number(base)) ** self

    def __neg__(self) -> "Symbol":
        return Symbol(-as_number(self))

    def __pos__(self) -> "Symbol":
        return self

    def __abs__(self) -> "Symbol":
        return Symbol(abs(as_number(self)))

    # Not every backend has logic on its booleans, but each compares numbers.

    def __and__(self, other: "Symbol | bool") -> "Symbol":
        return Symbol(where(as_condition(self), as_number(Symbol(as_condition(other))), 0) == 1)

    def __or__(self, other: "Symbol | bool") -> "Symbol":
        return Symbol(where(as_condition(self), 1, as_number(Symbol(as_condition(other)))) == 1)

    def __invert__(self) -> "Symbol":
        return Symbol(as_number(Symbol(as_condition(self))) == 0)

    __rand__, __ror__ = __and__, __or__

    def __bool__(self) -> bool:
        raise TypeError(
            "a tensor, s.step or a float setting has no value yet, so `if`, `and`, `or`, `not`, "
            "`min` and `max` cannot look at it. Use ex.where(condition, a, b), the operators "
            "&, | and ~, ex.minimum or ex.maximum. To choose a formula, add a bool setting"
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a Symbol is no array")

    def __repr__(self) -> str:
        return "<Symbol>"


class TermSymbol(Symbol):
    """A setting that is 0, and then a constant, or else part of the formula."""

    def __bool__(self) -> bool:
        return self._value.known != 0


def _of_setting(name: str) -> _Binary:
    return lambda a, b: getattr(vars(a)["_setting"], name)(b)


class MaskedSymbol(TermSymbol):
    """A setting that is 0 for some elements. A comparison still asks about the setting."""

    def __init__(self, value: Value, setting: Value) -> None:
        self._value, self._setting = value, Symbol(setting)

    __eq__, __ne__ = _of_setting("__eq__"), _of_setting("__ne__")  # type: ignore[assignment]
    __lt__, __le__ = _of_setting("__lt__"), _of_setting("__le__")
    __gt__, __ge__ = _of_setting("__gt__"), _of_setting("__ge__")


class Count(Symbol):
    """The step's number, give or take a little. It stays an int32 for exact powers."""

    _LARGEST = 2**31 - 1

    def __init__(self, step: Value, offset: int = 0) -> None:
        self._step, self._offset = step, offset
        self._integer = (clamp_max(step, self._LARGEST - offset) if offset > 0 else step) + offset
        super().__init__(self._integer.cast(WORK.get()))

    def __add__(self, other: Number) -> Symbol:
        if isinstance(other, int) and -1 <= self._offset + other <= self._LARGEST // 2:
            return Count(self._step, self._offset + other)
        return Symbol.__add__(self, other)

    __radd__ = __add__

    def __sub__(self, other: Number) -> Symbol:
        return self + -other


class _CountedPower(Symbol):
    """`base ** s.step`. Taken from 1, as in a bias correction, it does not cancel."""

    def __init__(self, base: Value, count: Value) -> None:
        super().__init__(powers.counted_power(base, count))
        self._complement = powers.one_minus_power(base, count)

    def __rsub__(self, other: Number) -> Symbol:
        is_one = as_number(other).known == 1
        return Symbol(self._complement) if is_one else Symbol.__rsub__(self, other)
