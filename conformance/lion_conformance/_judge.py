"""Running one vector on one optimizer, to an outcome."""

import traceback

from . import _close, _identical
from ._drivers.base import Start
from ._outcome import Differs, Outcome
from ._vectors import Vector


def judge(start: Start, vector: Vector, *, close: bool) -> Outcome:
    """Identical if it is, or else close if that is allowed. An exception becomes an outcome too."""
    about = vector.name, vector.catches
    try:
        try:
            _identical.compare(start(vector.stream.params), vector)
            return Outcome(*about, "identical")
        except Differs:
            if not close:
                raise
        found = _close.compare(start(vector.stream.params), vector.rule, vector.stream)
        return Outcome(*about, "close", flips=found.flips, error=found.error)
    except Differs as differs:
        return Outcome(*about, "differs", str(differs), differs.difference)
    except Exception as error:
        return Outcome(*about, "error", describe(error))


def describe(error: BaseException) -> str:
    """An exception with the place that raised it, and no traceback."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = str(error).strip()
    return f"{type(error).__name__}: {message} ({frame.filename}, line {frame.lineno})"
