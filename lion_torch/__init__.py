"""lion-suite's optimizers for PyTorch."""

from lion_core._backend import require as _require

_require("lion_torch", "torch", "torch")

from . import _optimizers
from . import optim as optim  # Not in `__all__`, where it would hide a script's `torch.optim`.
from ._from_rule import from_rule
from ._optim.functional import lion
from ._optimizers import *
from ._porting.record import record
from ._porting.snapshot import restore, snapshot

__all__ = ["from_rule", "lion", "record", "restore", "snapshot"]
__all__ += _optimizers.__all__
