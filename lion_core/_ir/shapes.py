"""Shapes. Most graphs have none, and so serve every tensor. One that works along axes has them."""

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, TypeVar

from .graph import Extent, Extents, Shape
from .value import Value, primitive

_T = TypeVar("_T")


class Form(NamedTuple):
    """What a formula may know of a tensor beside its values.

    Attributes:
        output_axis: Where the framework puts a kernel's outputs: 0 in torch and NumPy, -1 in JAX
            and Keras.
        path: Its name, for errors.
    """

    shape: Shape
    output_axis: int = 0
    path: str = ""


def output_axis_of(framework: str) -> int:
    return -1 if framework in ("jax", "keras") else 0


#: Stand-ins, for questions about a rule that come with no tensor.
MATRIX, VECTOR = Form((128, 128)), Form((128,))
#: The tensor that a rule is asked about. None while a formula is tried without one.
FORM: ContextVar[Form | None] = ContextVar("form", default=MATRIX)


class ShapeNeeded(Exception):
    """The formula must be traced again, knowing more of the tensor."""


def current_form() -> Form:
    if (form := FORM.get()) is None:
        raise ShapeNeeded
    return form


def asked_of(form: Form, question: Callable[[], _T]) -> _T:
    """A rule's answer for that tensor."""
    context = copy_context()
    context.run(FORM.set, form)
    return context.run(question)


def checked_axes(name: str, axes: Any, rank: int) -> tuple[int, ...]:
    """One axis or several, counted from the front and sorted."""
    several = axes if isinstance(axes, Sequence) else [axes]
    if not all(hasattr(axis, "__index__") and not isinstance(axis, bool) for axis in several):
        raise TypeError(f"{name} must be an integer or a tuple of integers, got {axes!r}")
    if not all(-rank <= axis < rank for axis in several):
        raise ValueError(f"{name}={axes!r} is out of range for {rank} axes")
    found = tuple(sorted(operator.index(axis) % rank for axis in several))
    if len(set(found)) < len(found):
        raise ValueError(f"{name}={axes!r} has an axis twice")
    return found


def extents(rank: int) -> Extents:
    """The shape of any parameter with so many axes."""
    return tuple(Extent((axis,)) for axis in range(rank))


def reshape(x: Value, shape: Extents) -> Value:
    if x.node.op == "reshape":
        x = Value(x.node.args[0])
    if x.shape == shape and x.node.op != "input":  # A backend may hold an operand flat.
        return x
    return primitive("reshape", x.dtype, x, attrs=(shape,))


def permute(x: Value, axes: tuple[int, ...]) -> Value:
    return x if axes == tuple(sorted(axes)) else primitive("permute", x.dtype, x, attrs=(axes,))


def iota(shape: Extents) -> Value:
    return primitive("iota", "int32", attrs=(shape,))


def broadcast(x: Value, shape: Extents) -> Value:
    return x if x.shape == shape else primitive("broadcast", x.dtype, x, attrs=(shape,))
