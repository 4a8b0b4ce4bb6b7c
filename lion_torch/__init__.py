"""lion-suite's optimizers for PyTorch."""

from lion_core._util.extras import require as _require

_require("lion_torch", "torch", "torch")

from ._optim.functional import lion  # noqa: E402
from ._optimizers import SGD, Adagrad, Adam, AdamW, Lamb, Lion, RMSprop, Yogi, from_rule  # noqa: E402
from ._porting.record import record  # noqa: E402
from ._porting.snapshot import restore, snapshot  # noqa: E402

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lamb",
    "Lion",
    "RMSprop",
    "Yogi",
    "from_rule",
    "lion",
    "record",
    "restore",
    "snapshot",
]
