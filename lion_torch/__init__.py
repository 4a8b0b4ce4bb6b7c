"""lion-suite's optimizers for PyTorch."""

import typing as _typing

from lion_core._util.doors import adopt as _adopt
from lion_core._util.doors import doors as _doors
from lion_core._util.extras import require as _require

_require("lion_torch", "torch", "torch")

from lion_engines.torch.int8_slot import Int8Slot as _Int8Slot

from . import _optimizers
from . import optim as optim  # Not in `__all__`, where it would hide a script's `torch.optim`.
from ._from_rule import _blank, from_rule
from ._optim.functional import lion
from ._optimizers import *

if _typing.TYPE_CHECKING:
    from lion_porting.libraries.torch.live import audit, record, restore, snapshot
    from lion_porting.libraries.torch.live.trainer import AuditCallback as AuditCallback
else:
    __getattr__, __dir__ = _doors(
        __name__,
        dict.fromkeys(
            ["audit", "record", "restore", "snapshot"], "lion_porting.libraries.torch.live"
        )
        # Not in `__all__`, since it needs transformers.
        | {"AuditCallback": "lion_porting.libraries.torch.live.trainer"},
    )

__all__ = ["audit", "from_rule", "lion", "record", "restore", "snapshot"]
__all__ += _optimizers.__all__

# Pickles name this package, so that its modules may move.
_adopt(globals())
from_rule.__module__ = _blank.__module__ = _Int8Slot.__module__ = __name__
_Int8Slot.__qualname__ = "_Int8Slot"
