"""The functions that a rule's `update` may call. Each gives the same bits on every backend."""

import builtins
import math
from collections.abc import Sequence
from typing import Literal

from . import matrices, model, powers, reductions, value
from .graph import Level
from .shapes import FORM, ShapeNeeded, checked_axes, current_form
from .symbol import WORK, Number, Symbol, as_condition, as_number
from .value import Value

Axis = int | Sequence[int]
Over = Literal["tensor", "model"]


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
    return Symbol(value.smaller(as_number(a), as_number(b)))


def maximum(a: Number, b: Number) -> Symbol:
    """The larger of the two, and NaN if either is."""
    return Symbol(value.larger(as_number(a), as_number(b)))


def clip(x: Number, low: Number, high: Number) -> Symbol:
    """`x` within these bounds, and NaN if any of the three is."""
    return minimum(maximum(x, low), high)


def sum(x: Symbol, axis: Axis | None = None, *, over: Over = "tensor") -> Symbol:
    """The sum of a whole tensor, or along some axes. It is NaN if an element is not finite.

    With `over="model"` it is one number for all tensors that have this rule and a gradient, on any
    threads and shards. Those that a formula takes together cost one more pass over what they read.
    """
    return _reduced("sum", x, axis, over)


def max(x: Symbol, axis: Axis | None = None, *, over: Over = "tensor") -> Symbol:
    """The largest element of a whole tensor, along some axes, or over the model as in `sum`."""
    return _reduced("max", x, axis, over)


def norm(x: Symbol, axis: Axis | None = None, *, over: Over = "tensor") -> Symbol:
    """The Euclidean norm of a whole tensor, along some axes, or over the model as in `sum`."""
    return _reduced("norm", x, axis, over)


def rms(x: Symbol, axis: Axis | None = None) -> Symbol:
    """The root mean square of a whole tensor, or along some of its axes."""
    return Symbol(reductions.rms(as_number(x), _reduced_axes("rms", x, axis)))


def mean(x: Symbol, axis: Axis | None = None) -> Symbol:
    """The mean of a whole tensor, or along some axes. Of a condition, the share where it holds."""
    axes = _reduced_axes("mean", x, axis)
    if x._value.dtype == "bool":
        return Symbol(reductions.share(x._value, WORK.get(), axes))
    return Symbol(reductions.mean(as_number(x), axes))


def orthogonalize(
    x: Symbol,
    coefficients: Sequence[Sequence[Number]] = ((3.4445, -4.775, 2.0315),) * 5,
    eps: Number = 1e-7,
    *,
    eps_in_max: bool = True,
    out_axes: Axis | None = None,
    in_axes: Axis | None = None,
    precision: Literal["bfloat16", "float32"] = "float32",
    split: Sequence[int] = (),
    scales: Sequence[Number] = (),
) -> Symbol:
    """The matrix with its singular values taken close to 1, by Newton-Schulz steps.

    Args:
        coefficients: `(a, b, c)` for each step `X = a*X + (b*A + c*A@A) @ X`, with `A = X @ X.T`.
        eps: The first `X` is `x / maximum(norm(x), eps)`.
        eps_in_max: If false, it is `x / (norm(x) + eps)`.
        out_axes: The matrix's rows. By default the framework's: the rule's `output_axis`.
        in_axes: Its columns, by default all other axes. Those that are left count matrices.
        precision: Of the products' operands: "bfloat16", or 14 bits for "float32". Both are exact
            products. float64 parameters have 42 bits.
        split: Cut the rows, in these proportions, into separate matrices.
        scales: A factor for each of those, by default 1.
    """
    tensor = _with_shape("orthogonalize", x)
    rank = len(tensor.shape)
    out_axes = current_form().output_axis if out_axes is None else out_axes
    rows = checked_axes("out_axes", out_axes, rank)
    rest = [axis for axis in range(rank) if axis not in rows]
    columns = checked_axes("in_axes", rest if in_axes is None else in_axes, rank)
    if not rows or not columns or set(rows) & set(columns):
        raise ValueError(f"a matrix needs two separate sets of axes, got {rows} and {columns}")
    if any(len(step) != 3 for step in coefficients):
        raise TypeError("coefficients must hold three numbers for each step")
    steps = [[as_number(number) for number in step] for step in coefficients]
    if any(number.shape for step in steps for number in step) or as_number(eps).shape:
        raise TypeError("the coefficients and eps must be the same for all tensors")
    if precision not in ("bfloat16", "float32"):
        raise TypeError(f"precision must be 'bfloat16' or 'float32', got {precision!r}")
    if not all(type(share) is int and share > 0 for share in split):
        raise TypeError(f"split must hold whole numbers above 0, got {split!r}")
    factors = [as_number(x) for x in scales or [1] * len(split)]
    if len(factors) != len(split) or any(x.shape for x in factors):
        raise TypeError("scales must hold one number for each part of split")
    shares = [share // math.gcd(*split) for share in split]
    if split and (height := math.prod(current_form().shape[at] for at in rows)) % builtins.sum(
        shares
    ):
        raise ValueError(f"its {height} outputs cannot be split in the proportions {tuple(split)}")
    is_short = precision == "bfloat16" and tensor.dtype == "float32"
    iteration = matrices.Iteration(steps, as_number(eps), eps_in_max, is_short)
    return Symbol(matrices.orthogonalized(tensor, rows, columns, iteration, shares, factors))


def _reduced(kind: str, x: Symbol, axis: Axis | None, over: Over) -> Symbol:
    if over == "tensor":
        return Symbol(reductions.KINDS[kind].reduce(as_number(x), _reduced_axes(kind, x, axis)))
    if over != "model":
        raise TypeError(f"over must be 'tensor' or 'model', got {over!r}")
    if axis is not None:
        raise TypeError(f"ex.{kind} takes either an axis or over='model'")
    return Symbol(model.total(kind, as_number(x)))


def _reduced_axes(function: str, x: Symbol, axis: Axis | None) -> tuple[int, ...] | None:
    tensor = as_number(x)
    if axis is None and not tensor.shape and tensor.node.level == Level.ELEMENT:
        return None
    rank = len(_with_shape(function, x).shape)
    return checked_axes("axis", range(rank) if axis is None else axis, rank)


def _with_shape(function: str, x: Symbol) -> Value:
    tensor = as_number(x)
    if tensor.node.level < Level.AXES:
        raise TypeError(f"ex.{function} takes a tensor, not one number")
    if not tensor.shape and ((form := FORM.get()) is None or form.shape):
        raise ShapeNeeded
    return tensor
