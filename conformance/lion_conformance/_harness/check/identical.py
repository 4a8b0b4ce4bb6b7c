"""Comparing an optimizer with a vector's stored values, bit for bit."""

import numpy as np

from ..._common.arrays import Values, same, wide
from ..._common.drivers.base import Driver
from ..vectors import Vector
from .outcome import Difference, Differs


def check_identical(driver: Driver, vector: Vector) -> None:
    """Raises `Differs` at the first checkpoint with a value that is not identical."""
    for step, grads, lr in vector.stream:
        driver.step(grads, lr)
        if step not in vector.expected:
            continue
        expected = vector.expected[step]
        for place, actual in read(driver, step, expected).items():
            if actual.tobytes() == expected[place].tobytes():  # Quicker, and the usual case.
                continue
            pair = wide(expected[place]), wide(actual)
            if (wrong := ~same(*pair)).any():
                raise Differs(Difference.first(step, place, actual, wrong, *pair))


def read(driver: Driver, step: int, like: Values) -> Values:
    """The driver's parameters and any slots that it shows, with the shapes and dtypes of `like`."""
    driver.check_placement()
    slots = driver.slots()
    found = {("param", name): param for name, param in driver.params().items()} | (slots or {})
    due = [place for place in like if place[0] == "param" or slots is not None]
    for place in dict.fromkeys([*due, *found]):
        if _form(like.get(place)) != _form(found.get(place)):
            part, name = place
            expected, actual = _describe(like.get(place)), _describe(found.get(place))
            raise Differs(f"step {step}, {part} of {name!r}: expected {expected}, got {actual}")
    return {place: found[place] for place in due}


def _form(array: np.ndarray | None) -> tuple[np.dtype, tuple[int, ...]] | None:
    return None if array is None else (array.dtype, array.shape)


def _describe(array: np.ndarray | None) -> str:
    return "nothing" if array is None else f"{array.dtype.name} of shape {array.shape}"
