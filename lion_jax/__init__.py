"""The rules of `lion_core` as optax transformations, with the values of the NumPy reference.

>>> import jax.numpy as jnp
>>> import optax
>>> optimizer = lion(learning_rate=0.25)
>>> params = {"w": jnp.ones(2)}
>>> updates, state = optimizer.update({"w": jnp.array([3.0, -3.0])}, optimizer.init(params), params)
>>> optax.apply_updates(params, updates)["w"].tolist()
[0.75, 1.25]
"""

from lion_core._util.extras import require as _require

_require("lion_jax", "jax", "jax", "optax")

from ._engine.arguments import from_rule  # noqa: E402
from ._factories import adagrad, adam, adamw, lamb, lion, rmsprop, sgd, yogi  # noqa: E402
from ._porting.record import record  # noqa: E402
from ._porting.snapshot import restore, snapshot  # noqa: E402
from ._state import State  # noqa: E402

__all__ = [
    "State",
    "adagrad",
    "adam",
    "adamw",
    "from_rule",
    "lamb",
    "lion",
    "record",
    "restore",
    "rmsprop",
    "sgd",
    "snapshot",
    "yogi",
]
