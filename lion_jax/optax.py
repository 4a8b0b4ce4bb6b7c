"""optax itself, except that the optimizers which `lion_core` has a rule for run in our engine.

They keep optax's signatures, defaults and state. `inject_hyperparams` loses nothing to 16-bit
parameters. Every other name is optax's own object.

>>> import jax.numpy as jnp
>>> from lion_jax import optax
>>> optimizer = optax.chain(optax.clip(1.0), optax.sgd(0.25, momentum=0.9))
>>> params = {"w": jnp.ones(2)}
>>> updates, state = optimizer.update({"w": jnp.array([3.0, -3.0])}, optimizer.init(params), params)
>>> optax.apply_updates(params, updates)["w"].tolist()
[0.75, 1.25]
"""

import typing as _typing

from lion_core._frontend import BUILT_IN as _BUILT_IN

from ._drop_in.factories import factories as _factories
from ._drop_in.inject import inject_hyperparams as _inject
from ._drop_in.modules import mirror as _mirror

if _typing.TYPE_CHECKING:
    from optax import *  # noqa: F403

    def __getattr__(name: str) -> _typing.Any: ...


_WRAPPERS = {f"optax{x}.inject_hyperparams": _inject for x in ("", ".schedules")}
_mirror("optax", _factories(_BUILT_IN) | _WRAPPERS)
