"""The rules of `lion_core` as optax transformations, with the values of the NumPy reference.

>>> import jax.numpy as jnp
>>> import optax
>>> optimizer = lion(learning_rate=0.25)
>>> params = {"w": jnp.ones(2)}
>>> updates, state = optimizer.update({"w": jnp.array([3.0, -3.0])}, optimizer.init(params), params)
>>> optax.apply_updates(params, updates)["w"].tolist()
[0.75, 1.25]
"""

import typing as _typing

from lion_core._util.doors import doors as _doors
from lion_core._util.extras import require as _require

_require("lion_jax", "jax", "jax", "optax")

from . import _factories
from ._drop_in.wrappers import install as _install
from ._engine.arguments import from_rule
from ._factories import *
from ._state import State
from ._step import step

_install()

if _typing.TYPE_CHECKING:
    from lion_porting.libraries.optax.live import audit, record, restore, snapshot
else:
    __getattr__, __dir__ = _doors(
        __name__,
        dict.fromkeys(
            ["audit", "record", "restore", "snapshot"], "lion_porting.libraries.optax.live"
        ),
    )

__all__ = ["State", "audit", "from_rule", "record", "restore", "snapshot", "step"]
__all__ += _factories.__all__
