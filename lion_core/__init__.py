"""The spec: each optimizer written once, with a NumPy reference that all backends match.

>>> import numpy as np
>>> rule = Lion(lr=0.25)
>>> params = {"w": np.ones(2, np.float32)}
>>> params, state = rule.step(params, {"w": np.float32([3, -3])}, rule.init(params))
>>> params["w"].tolist()
[0.75, 1.25]
"""

import typing as _typing

from . import _moved, _rules, extend  # noqa: F401
from ._clip import Clip
from ._no_decay import NoDecay
from ._partition import Part, Partition
from ._reference import State
from ._rule import Rule
from ._rules import *
from ._schedule import Schedule
from ._util.doors import adopt as _adopt
from ._util.doors import doors as _doors

if _typing.TYPE_CHECKING:
    from lion_porting.snapshot import Snapshot
else:
    __getattr__, __dir__ = _doors(__name__, {"Snapshot": "lion_porting.snapshot"})

__all__ = [
    "Clip",
    "NoDecay",
    "Part",
    "Partition",
    "Rule",
    "Schedule",
    "Snapshot",
    "State",
    "extend",
]
__all__ += _rules.__all__
_adopt(vars())
_adopt(vars(extend))
