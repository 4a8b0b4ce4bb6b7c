"""The rules of `lion_core` as optax transformations, with the values of the NumPy reference.

>>> import jax.numpy as jnp
>>> import optax
>>> optimizer = lion(learning_rate=0.25)
>>> params = {"w": jnp.ones(2)}
>>> updates, state = optimizer.update({"w": jnp.array([3.0, -3.0])}, optimizer.init(params), params)
>>> optax.apply_updates(params, updates)["w"].tolist()
[0.75, 1.25]
"""

from lion_core._backend import require as _require

_require("lion_jax", "jax", "jax", "optax")

from . import _factories, _moved  # noqa: F401
from ._engine.arguments import from_rule
from ._factories import *
from ._porting.record import record
from ._porting.snapshot import restore, snapshot
from ._state import State
from ._step import step

__all__ = ["State", "from_rule", "record", "restore", "snapshot", "step"]
__all__ += _factories.__all__
