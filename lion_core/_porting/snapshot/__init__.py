"""Snapshots: what they hold, their file, and all that a restore checks and converts.

An adapter only reads and writes its framework's objects. It calls `build_snapshot`, and asks
a `Plan` for the values to put back.
"""

from .contents import Reading, Snapshot, build_snapshot, check_snapshot
from .forecast import Forecast, forecast
from .restoring import Plan, Target, warn

__all__ = [
    "Forecast",
    "Plan",
    "Reading",
    "Snapshot",
    "Target",
    "build_snapshot",
    "check_snapshot",
    "forecast",
    "warn",
]
