"""Snapshots: what they hold, their file, and all that a restore checks and converts.

An adapter only reads and writes its framework's objects. It calls `build_snapshot`, and asks
a `Plan` for the values to put back.
"""

from .contents import Reading, Snapshot, build_snapshot, check_snapshot
from .file import Scheduled
from .forecast import Forecast, forecast
from .outside import check_torch_steps, checked_schedule, with_torch_clip
from .placing import Other, is_statistic
from .restoring import Plan, Target, warn

__all__ = [
    "Forecast",
    "Other",
    "Plan",
    "Reading",
    "Scheduled",
    "Snapshot",
    "Target",
    "build_snapshot",
    "check_snapshot",
    "check_torch_steps",
    "checked_schedule",
    "forecast",
    "is_statistic",
    "warn",
    "with_torch_clip",
]
