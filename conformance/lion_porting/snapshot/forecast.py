"""Where a framework's own scheduler will take the lr. No file can hold the scheduler itself."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

#: Pairs of a number of steps from now, and the lr then.
Forecast = tuple[tuple[int, float], ...]

#: Four for each doubling, up to two million.
AHEAD = sorted({round(2 ** (quarter / 4)) for quarter in range(85)})


def forecast(lr_after: Callable[[int], Any]) -> Forecast:
    """It ends where the function fails or gives no lr, as many do past the end of their run."""
    found = []
    with suppress(Exception):
        for steps in AHEAD:
            if not 0 <= (lr := float(lr_after(steps))) < math.inf:
                break
            found.append((steps, lr))
    return tuple(found)
