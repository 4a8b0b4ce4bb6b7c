"""The spec: each optimizer written once, with a NumPy reference that all backends match.

>>> import numpy as np
>>> rule = Lion(lr=0.25)
>>> params = {"w": np.ones(2, np.float32)}
>>> params, state = rule.step(params, {"w": np.float32([3, -3])}, rule.init(params))
>>> params["w"].tolist()
[0.75, 1.25]
"""

from ._clip import Clip
from ._no_decay import NoDecay
from ._porting.snapshot import Snapshot
from ._reference import State
from ._rule import Rule
from ._rules.adagrad import Adagrad
from ._rules.adam import Adam, AdamW
from ._rules.lamb import Lamb
from ._rules.lion import Lion
from ._rules.rmsprop import RMSprop
from ._rules.sgd import SGD
from ._rules.yogi import Yogi
from ._schedule import Schedule

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Clip",
    "Lamb",
    "Lion",
    "NoDecay",
    "RMSprop",
    "Rule",
    "Schedule",
    "Snapshot",
    "State",
    "Yogi",
]
