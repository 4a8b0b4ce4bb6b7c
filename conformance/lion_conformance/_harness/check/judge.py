"""Running one vector on one optimizer, to an outcome."""

from ..._common.drivers.base import Start
from ..._common.targets.target import describe
from ..vectors import Vector
from ..vectors.layouts import with_outputs_last
from .close import check_close
from .identical import check_identical
from .outcome import Differs, Outcome


def judge(start: Start, vector: Vector, *, close: bool) -> Outcome:
    """Identical if it is, or else close if that is allowed. An exception becomes an outcome too."""
    about = vector.name, vector.catches
    try:
        try:
            driver = start(vector.stream.params)
            if driver.output_axis and (turned := with_outputs_last(vector)) is not vector:
                driver, vector = start(turned.stream.params), turned
            check_identical(driver, vector)
            return Outcome(*about, "identical")
        except Differs:
            if not close:
                raise
        found = check_close(start(vector.stream.params), vector.rule, vector.stream)
        return Outcome(*about, "close", flips=found.flips, error=found.error)
    except Differs as differs:
        return Outcome(*about, "differs", str(differs), differs.difference)
    except Exception as error:
        return Outcome(*about, "error", describe(error))
