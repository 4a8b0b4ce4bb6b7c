"""What an optimizer in any language made of a vector: a file with its values after each step."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, deserialize

from lion_core._files.streaming import DTYPES
from lion_core._util.dtypes import COMPLEX, to_numpy
from lion_core._util.lists import listed, one_line

from ..._common.arrays import Tensors, Values
from ..._common.drivers.base import Driver
from ..._common.files import read_bytes
from ..vectors import Vector
from .judge import judge
from .outcome import Outcome

_DTYPES = {code: name for name, code in DTYPES.items()}


def judge_results(path: Path, vector: Vector, *, close: bool) -> Outcome:
    """A file that is missing or unsound is a failure of that vector."""
    try:
        rows = _rows(path, vector)
    except (OSError, ValueError) as error:
        return Outcome(vector.name, vector.catches, "error", one_line(error))
    outcome = judge(partial(_Recorded, rows), vector, close=close)
    if outcome.passed and len(rows) < len(vector.expected[vector.stream.steps]):
        return replace(outcome, detail="only in the parameters, since no slot was given")
    return outcome


def _rows(path: Path, vector: Vector) -> Values:
    """Each parameter, and each slot if there is any, with the steps on a first axis."""
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    try:
        stored = dict(deserialize(read_bytes(path, "result")))
    except SafetensorError as error:
        raise ValueError(f"the result is not a safetensors file: {error}") from None
    last = vector.expected[vector.stream.steps]
    places = {f"result/{part}/{name}": (part, name) for part, name in last}
    if unknown := sorted(stored.keys() - places.keys()):
        raise ValueError(f"the result has {listed(unknown)}; its keys are {listed(list(places))}")
    has_slots = any(places[key][0] != "param" for key in stored)
    rows = {}
    for key, place in places.items():
        if place[0] != "param" and not has_slots:
            continue
        if key not in stored:
            raise ValueError(f"the result lacks {key!r}")
        like, found = last[place], stored[key]
        pairs = like.dtype.name in COMPLEX
        dtype = COMPLEX.get(like.dtype.name, like.dtype.name)
        shape = [vector.stream.steps, *like.shape, *[2] * pairs]
        if (given := _DTYPES.get(found["dtype"], found["dtype"])) != dtype or found[
            "shape"
        ] != shape:
            raise ValueError(f"{key!r} must be {dtype} {shape}, but is {given} {found['shape']}")
        array = np.frombuffer(found["data"], to_numpy(dtype)).reshape(shape)
        rows[place] = array.view(like.dtype)[..., 0] if pairs else array
    return rows


class _Recorded(Driver):
    """Plays the rows back."""

    framework = "numpy"

    def __init__(self, rows: Values, params: Tensors) -> None:
        self._rows, self._at = rows, -1

    def step(self, grads: Tensors, lr: float | None) -> None:
        self._at += 1

    def params(self) -> Tensors:
        return {name: x[self._at, ...] for (part, name), x in self._rows.items() if part == "param"}

    def slots(self) -> Values | None:
        slots = {place: x[self._at, ...] for place, x in self._rows.items() if place[0] != "param"}
        return slots or None
