"""Running error analysis: a backend whose every value carries a bound on its rounding error.

It runs a rule's own program, so the bound follows from the formula, for any rule and settings.

Let `u` be the unit roundoff, 2^-24 in float32 and 2^-53 in float64. An operation `x` inherits the
worst case of its operands' errors `e`, and adds `r = 4u` times its result. That is four roundings:
ours, and three for another way to write the same thing, such as `p * (1 - lr*wd)` or `lerp`.

    parameter, gradient, whole constant    0
    other hyperparameter or constant h     r|h|
    slot                                   what it had at the end of the last step
    a + b, a - b                           e(a) + e(b) + r|x|
    a * b                                  |a|e(b) + |b|e(a) + e(a)e(b) + r|x|
    a / b                                  (e(a) + |x|e(b)) / (|b| - e(b)) + r|x|
    sqrt(a)                                min(sqrt(a) - sqrt(a - e(a)), sqrt(e(a))) + rx
    norm(a), of n elements                 norm(e(a)) + (nu/2 + r)x, for summing one by one
    mean(a)                                mean(e(a)) + u sum(|a|) + r|x|
    exp(a)                                 exp(a + e(a)) - x + 3rx
    log(a)                                 x - log(a - e(a)) + 3r|x|
    a subnormal a, flushed to 0            e(a) + |a|
    a choice that could go the other way   the distance between the two, plus the larger error
    an inexact a, rounded to 16 bits       e(a) plus bfloat16's spacing there, at least 2^-24
    sign(a)                                0, but 2 if |a| <= e(a) and e(a) > 0

A quotient or logarithm is unbounded if its divisor or argument may be 0. The last operation is
`p + update`, so a step may be off by `r|p| + e(update)`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from lion_core._backend import NUMPY, Function, Ops, Program, call_on_scalars
from lion_core._frontend import as_reals, converted
from lion_core._util.dtypes import FORMATS, to_numpy

from .arrays import same, wide

#: The roundings allowed for each of ours: our own, and three for another way to write the same.
ROUNDINGS = 4
#: What they may cost, as a share of the result. By dtype, since a dtype's name is slow to get.
_ROUNDING = {
    np.dtype(name): np.float64(ROUNDINGS * 2.0 ** -(layout.fraction_bits + 1))
    for name, layout in FORMATS.items()
}
#: The 1.5 ulps of `exp` and `log`, in roundings.
_SERIES = 3
#: An iteration may be off by this share of its largest element, and this multiple of a disturbance.
_ITERATED, _DISTURBED = 2.0**-4, 3


class Bounded(NamedTuple):
    """The reference's value, and how far from it another correct implementation may land.

    A condition has an error of 1 where it could go either way. 8-bit codes have their values'.
    """

    value: Any
    error: Any = 0.0

    @property
    def size(self) -> Any:
        return np.abs(self.value, dtype=np.float64)

    @property
    def errors(self) -> np.ndarray:
        return np.broadcast_to(self.error, np.shape(self.value))

    @property
    def exact(self) -> bool:
        """Whether it has one error for all elements, which is 0."""
        return not isinstance(self.error, np.ndarray) and self.error == 0


def spacing(x: Any, dtype: str) -> Any:
    """At least the gap between two numbers of `dtype` around `x`."""
    about = ml_dtypes.finfo(to_numpy(dtype))
    return np.maximum(np.abs(np.asarray(x, np.float64)), float(about.tiny)) * float(about.eps)


def beyond(expected: Bounded, actual: np.ndarray) -> np.ndarray:
    """Where flat float64 reals are further from the reference than its error allows."""
    value = wide(expected.value)
    apart = np.abs(actual - value)
    return ~(same(actual, value) | (np.isfinite(apart) & (apart <= expected.error)))


def operands(
    param: np.ndarray, grad: np.ndarray, slots: Mapping[str, Bounded]
) -> dict[str, Bounded]:
    """What `Program.dense` reads of one tensor. The slots are flat, and the others are not."""
    return {"param": Bounded(as_reals(param)), "grad": Bounded(as_reals(grad)), **slots}


def step_scalars(program: Program, hypers: Mapping[str, Any], count: int) -> dict[str, Bounded]:
    """The `hypers` include any totals and shared slots, which may be `Bounded`."""
    numbers = {**hypers, "count": count, "index": count}
    return call_on_scalars(RoundingOps(flips=True), program.scalars, numbers)


def _any(condition: Any) -> bool:
    """Most of a small tensor's step is scalars, for which NumPy's reductions are slow."""
    return bool(condition.any() if isinstance(condition, np.ndarray) else condition)


def _zero_where(condition: Any, error: Any) -> Any:
    return np.where(condition, 0.0, error) if _any(condition) else error


def _rounded(value: Any, inherited: Any, times: int = 1) -> Bounded:
    if value.dtype.kind != "f":
        return Bounded(value, inherited)
    error = np.abs(value, dtype=np.float64)
    error *= times * _ROUNDING[value.dtype]
    error += inherited
    return Bounded(value, _zero_where(~np.isfinite(value), error))


def _gap(a: Bounded, b: Bounded) -> Any:
    return abs(np.subtract(a.value, b.value, dtype=np.float64))


def _either_way(holds: Any, a: Bounded, b: Bounded) -> Bounded:
    if a.exact and b.exact:
        return Bounded(holds)
    gap, reach = _gap(a, b), a.error + b.error
    return Bounded(holds, 1.0 * ((gap <= reach) & (reach > 0)))


class RoundingOps(Ops):
    """The reference's arithmetic on `Bounded` values.

    Attributes:
        flips: Whether a sign whose argument is within its error of zero may go the other way.
        doubts: Where the signs of the latest `call` had such an argument.
    """

    guarded = True  # For `norm_of` and the like, which say what their bit fiddling means.

    def __init__(self, flips: bool) -> None:
        self.flips = flips
        self.doubts: Any = np.False_

    def call(self, function: Function, values: Mapping[str, Any]) -> dict[str, Any]:
        self.doubts = np.False_
        with np.errstate(all="ignore"):
            results = function(self, values)
        return {k: self.reshape(x, (-1,)) if x.value.ndim > 1 else x for k, x in results.items()}

    def constant(self, value: Any, dtype: str) -> Bounded:
        if isinstance(value, Bounded):
            return value if value.value.dtype == dtype else self.cast(value, dtype)
        number = NUMPY.constant(value, dtype)
        return _rounded(number, 0.0) if dtype in FORMATS and value % 1 > 0 else Bounded(number)

    def add(self, a: Bounded, b: Bounded) -> Bounded:
        return _rounded(a.value + b.value, a.error + b.error)

    def subtract(self, a: Bounded, b: Bounded) -> Bounded:
        return _rounded(a.value - b.value, a.error + b.error)

    def multiply(self, a: Bounded, b: Bounded) -> Bounded:
        if isinstance(a.value, np.ndarray):  # Cheaper with a scalar as `a`.
            a, b = b, a
        inherited = 0.0 if a.exact else a.error * b.size
        if not b.exact:
            inherited = inherited + (a.size + a.error) * b.error
        # Zero times an unbounded error is no error.
        return _rounded(a.value * b.value, _zero_where(np.isnan(inherited), inherited))

    def divide(self, a: Bounded, b: Bounded) -> Bounded:
        quotient = Bounded(a.value / b.value)
        spread = a.error + quotient.size * b.error
        inherited = spread / np.maximum(b.size - b.error, 0)
        return _rounded(quotient.value, _zero_where(~(spread > 0), inherited))

    def sqrt(self, x: Bounded) -> Bounded:
        size = x.size
        inherited = x.error / (np.sqrt(size) + np.sqrt(np.maximum(size - x.error, 0)))
        inherited = np.where(x.error > 0, np.minimum(inherited, np.sqrt(x.error)), 0.0)
        return _rounded(np.sqrt(x.value), inherited)

    def flush(self, x: Bounded, dtype: str, inclusive: bool) -> Bounded:
        """Others may keep a subnormal number."""
        if not _any(abs(x.value) <= FORMATS[dtype].tiny):
            return x
        value = NUMPY.flush(x.value, dtype, inclusive)
        return Bounded(value, x.error + np.where(value == 0, x.size, 0.0))

    def sign(self, x: Bounded, dtype: str) -> Bounded:
        doubtful = (x.size <= x.error) & (x.error > 0)
        self.doubts = self.doubts | doubtful
        return Bounded(NUMPY.sign(x.value, dtype), 2.0 * doubtful if self.flips else 0.0)

    def where(self, condition: Bounded, a: Bounded, b: Bounded) -> Bounded:
        value = NUMPY.where(condition.value, a.value, b.value)
        error = NUMPY.where(condition.value, a.error, b.error)
        if _any(condition.error):
            gap = _gap(a, b)
            either = gap + np.maximum(a.error, b.error)
            error = np.where((condition.error > 0) & ~np.isnan(gap), either, error)
        return Bounded(value, error)

    def less(self, a: Bounded, b: Bounded) -> Bounded:
        return _either_way(a.value < b.value, a, b)

    def less_equal(self, a: Bounded, b: Bounded) -> Bounded:
        return _either_way(a.value <= b.value, a, b)

    def equal(self, a: Bounded, b: Bounded) -> Bounded:
        holds = a.value == b.value
        return Bounded(holds) if a is b else _either_way(holds, a, b)  # A test for NaN is sure.

    def negative(self, x: Bounded) -> Bounded:
        return Bounded(-x.value, x.error)

    def absolute(self, x: Bounded) -> Bounded:
        return Bounded(abs(x.value), x.error)

    def cast(self, x: Bounded, dtype: str) -> Bounded:
        value = NUMPY.cast(x.value, dtype)
        narrows = x.value.dtype == np.float64 and dtype == "float32"
        return _rounded(value, x.error) if narrows else Bounded(value, x.error)

    def reduce_sum(self, x: Bounded) -> Bounded:
        return Bounded(NUMPY.reduce_sum(x.value), np.sum(x.errors))

    def sum_along(self, x: Bounded, axes: tuple[int, ...]) -> Bounded:
        return Bounded(NUMPY.sum_along(x.value, axes), np.sum(x.errors, axes, keepdims=True))

    def reshape(self, x: Bounded, shape: tuple[int, ...]) -> Bounded:
        return Bounded(x.value.reshape(shape), x.errors.reshape(shape))

    def permute(self, x: Bounded, axes: tuple[int, ...]) -> Bounded:
        return Bounded(x.value.transpose(axes), x.errors.transpose(axes))

    def broadcast(self, x: Bounded, shape: tuple[int, ...]) -> Bounded:
        return Bounded(NUMPY.broadcast(x.value, shape), x.error)

    def total_of(self, total: Bounded, kind: str, terms: Sequence[tuple[Any, Any]]) -> Bounded:
        tensors = [self.call(*term)["term"] for term in terms]
        if kind == "norm":
            return self.norm_of(total, *tensors)
        whole = self.concatenate(tensors)
        if kind == "max":
            return Bounded(total.value, whole.errors.max(initial=0.0))
        return _rounded(total.value, self.mean_of(total, whole).error * whole.value.size)

    def norm_of(self, norm: Bounded, *tensors: Bounded) -> Bounded:
        """Others may add up the squares one by one, which costs a rounding for every second."""
        errors = np.concatenate([x.errors for x in tensors])
        summation = spacing(norm.value, norm.value.dtype.name) * errors.size / 4
        inherited = np.hypot.reduce(errors, initial=0.0) + np.where(norm.value > 0, summation, 0.0)
        return _rounded(norm.value, inherited)

    def mean_of(self, mean: Bounded, x: Bounded) -> Bounded:
        """Added one by one, each term costs a rounding of a sum that nothing has cancelled yet."""
        summation = x.size.sum() * _ROUNDING[mean.value.dtype] / ROUNDINGS
        return _rounded(mean.value, self.reduce_sum(x).error / max(x.value.size, 1) + summation)

    def norm_along(self, norm: Bounded, x: Bounded, axes: tuple[int, ...]) -> Bounded:
        terms = x.value.size // max(norm.value.size, 1)
        summation = np.where(norm.value > 0, spacing(norm.value, norm.value.dtype.name), 0)
        inherited = np.sqrt(np.sum(x.errors**2, axes, keepdims=True))
        return _rounded(norm.value, inherited + summation * terms / 4)

    def mean_along(self, mean: Bounded, x: Bounded, axes: tuple[int, ...]) -> Bounded:
        terms = max(x.value.size // max(mean.value.size, 1), 1)
        each = x.errors / terms + x.size * _ROUNDING[mean.value.dtype] / ROUNDINGS
        return _rounded(mean.value, np.sum(each, axes, keepdims=True))

    def iterated(self, result: Bounded, *inputs_and_function: Any) -> Bounded:
        """An estimate, from a second run on a disturbed start. Others iterate in bfloat16."""
        *inputs, function = inputs_and_function
        start, signs = inputs[0], np.random.default_rng(0).choice([-1, 1], inputs[0].value.shape)
        moved = start.value + signs * (start.error + spacing(start.value, "bfloat16"))
        values = {f"x{at}": x.value for at, x in enumerate(inputs)}
        other = NUMPY.call(function, values | {"x0": moved.astype(start.value.dtype)})["y"]
        reach = _ITERATED * result.size + _DISTURBED * np.abs(other - result.value)
        return Bounded(result.value, np.max(reach, (1, 2), keepdims=True, initial=0))

    def exp_of(self, exp: Bounded, x: Bounded) -> Bounded:
        """From the largest result, which need not underflow where ours does."""
        largest = np.exp(np.add(x.value, x.error, dtype=np.float64))
        flushed = np.where(exp.value == 0, largest, 0.0)
        return _rounded(exp.value, largest * -np.expm1(-x.error) + flushed, _SERIES)

    def log_of(self, log: Bounded, x: Bounded) -> Bounded:
        """An inexact 0 gets a finite logarithm, since an infinite value could carry no error."""
        inherited = _zero_where(x.error == 0, -np.log1p(-np.minimum(x.error / x.size, 1)))
        finite = np.log(np.finfo(log.value.dtype).tiny)
        value = NUMPY.where((x.value == 0) & (x.error > 0), finite, log.value)
        return _rounded(value, inherited, _SERIES)

    def rounded_from(self, x: Bounded, source: Bounded) -> Bounded:
        """Numbers that differ at all may round to neighbours in 16 bits, of either format."""
        gap = np.maximum(spacing(x.value, "bfloat16"), spacing(0, "float16"))
        return Bounded(x.value, np.where(source.error > 0, source.error + gap, 0.0))

    def decoded_from(self, x: Bounded, codes: Bounded) -> Bounded:
        return Bounded(x.value, codes.error)

    def encoded_from(self, codes: Bounded, x: Bounded, phase: Bounded) -> Bounded:
        """An error is mostly rounded away. Near the border of two levels it becomes their gap."""
        stored, reach = converted(codes.value, "float32"), np.zeros(codes.value.shape)
        for end in (x.value - x.error, x.value + x.error):
            other = converted(converted(end, "int8", phase.value), "float32")
            reach = np.fmax(reach, _gap(Bounded(other), Bounded(stored)))
        return Bounded(codes.value, reach)

    def fold_bits(self, count: Bounded, start: Any, body: Callable[[Any, Any], Any]) -> Any:
        return NUMPY.fold_bits(count.value, start, lambda x, bit: body(x, Bounded(bit)))

    # What is made from bits ends in `norm_of` or the like, which gives it its error.

    def bitcast(self, x: Bounded, dtype: str) -> Bounded:
        return Bounded(NUMPY.bitcast(x.value, dtype))

    def bitwise_and(self, a: Bounded, b: Bounded) -> Bounded:
        return Bounded(a.value & b.value)

    def shift_right(self, a: Bounded, b: Bounded) -> Bounded:
        return Bounded(a.value >> b.value)

    def reduce_max(self, x: Bounded) -> Bounded:
        return Bounded(NUMPY.reduce_max(x.value))

    def max_along(self, x: Bounded, axes: tuple[int, ...]) -> Bounded:
        return Bounded(NUMPY.max_along(x.value, axes))

    def block_max(self, x: Bounded) -> Bounded:
        return Bounded(NUMPY.block_max(x.value))

    def block_head(self, x: Bounded) -> Bounded:
        return Bounded(NUMPY.block_head(x.value))

    def block_place(self, x: Bounded) -> Bounded:
        return Bounded(NUMPY.block_place(x.value))

    def iota(self, shape: tuple[int, ...]) -> Bounded:
        return Bounded(NUMPY.iota(shape))

    def slice(self, x: Bounded, axis: int, start: int, length: int) -> Bounded:
        return Bounded(*(NUMPY.slice(own, axis, start, length) for own in (x.value, x.errors)))

    def concatenate(self, parts: Sequence[Bounded], axis: int = 0) -> Bounded:
        values, errors = zip(*((x.value, x.errors) for x in parts), strict=True)
        return Bounded(np.concatenate(values, axis), np.concatenate(errors, axis))

    def matmul(self, a: Bounded, b: Bounded, *how: Any) -> Bounded:
        return Bounded(NUMPY.matmul(a.value, b.value, *how))
