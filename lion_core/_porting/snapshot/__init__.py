"""Snapshots: what they hold, their file, and all that a restore checks and converts.

An adapter only reads and writes its framework's objects. It builds a snapshot with `taken`, and
asks a `Plan` for the values to put back.
"""

from .contents import Reading, Snapshot, check_snapshot, taken
from .forecast import Forecast, forecast
from .restoring import Plan, Target, warn

__all__ = [
    "Forecast",
    "Plan",
    "Reading",
    "Snapshot",
    "Target",
    "check_snapshot",
    "forecast",
    "taken",
    "warn",
]
