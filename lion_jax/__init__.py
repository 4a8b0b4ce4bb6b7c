"""The rules of `lion_core` as optax transformations, with the values of the NumPy reference.

A factory takes optax's arguments in optax's order, and the rule's other settings by keyword. In
`rmsprop`, our `decay` is called `weight_decay_mode`. Use `nadam` for Adam with `nesterov`, and
`mask` for `weight_decay_mask`.

- Any number may be traced, and is then not checked. `learning_rate` and `weight_decay` may be optax
  schedules, and Lion's `decay_scale` then needs a `reference_lr`.
- `no_decay` searches paths such as `layers/0/bias`. Under `optax.masked` and `optax.partition`, it
  and a global norm see only that part's tensors.
- `update` needs `params` if the rule reads them, as weight decay, Lamb and 16-bit parameters do.
- A gradient of `None` leaves the slots alone. Integer and float8 arrays have none. For complex
  parameters, conjugate what `jax.grad` returns. In equinox, give `init` `eqx.filter(model,
  eqx.is_array)`.
- `jax.grad` through an update gives the derivative of the real formula. The slope is 0 for `sign`,
  for roots, norms and `log` at 0, and for a `weight_decay` of exactly 0.
- Under `jax.sharding` the values are those of one device, and each slot is sharded like its
  parameter. Under `pmap`, and `shard_map` with `check_vma=False`, each device's arrays count as
  whole tensors.
- `optax.inject_hyperparams` injects only the numbers that you pass. A term that it injects stays in
  the formula at 0. With 16-bit or complex parameters, give it a `hyperparam_dtype`.
- `optax.tree.map_params` needs an earlier `init`. Pass `is_leaf`, since a tensor without a slot has
  None.

**With 16-bit parameters** the update is fitted to the weight, so add it unchanged. To change it
first, use a chain, which rounds once, after its last member. For that, importing `lion_jax` wraps
optax's `chain`, `named_chain`, `MultiSteps` and conditional wrappers. Around optax's own optimizers
they compute what they did. With a carry the update is float32, which matters in these places:

- Give `apply_if_finite`, `conditionally_mask` and `conditionally_transform` float32 gradients.
- Under `lax.cond`, put `apply_updates` inside the branch.
- Call `optax.apply_updates`, since `eqx.apply_updates` would widen the parameters. Under
  `jax.numpy_dtype_promotion("strict")`, use `lion_jax.step`.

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
from ._eval_params import eval_params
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

__all__ = ["State", "audit", "eval_params", "from_rule", "record", "restore", "snapshot", "step"]
__all__ += _factories.__all__
