"""Snapshots: what they hold, their file, and all that a restore checks and converts.

The code in `libraries` only reads and writes a framework's state. It makes a `Run`, and
asks a `Plan` for the values to put back.
"""

from .companions import Averages, LossScale
from .contents import Snapshot, check_snapshot
from .file import Scheduled
from .forecast import Forecast, forecast
from .modes import RESTORE_IN_TRAIN_MODE, in_train_mode
from .outside import checked_schedule, with_torch_clip
from .placing import Model
from .precision import own_copy
from .restoring import Plan, Target, warn
from .run import Reading, Run

__all__ = [
    "RESTORE_IN_TRAIN_MODE",
    "Averages",
    "Forecast",
    "LossScale",
    "Model",
    "Plan",
    "Reading",
    "Run",
    "Scheduled",
    "Snapshot",
    "Target",
    "check_snapshot",
    "checked_schedule",
    "forecast",
    "in_train_mode",
    "own_copy",
    "warn",
    "with_torch_clip",
]
