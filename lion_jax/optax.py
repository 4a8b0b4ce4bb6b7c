"""optax itself, except that the optimizers which `lion_core` has a rule for run in our engine.

They keep optax's signatures, defaults and state, so a checkpoint passes both ways. The settings of
`lion_core.Rule` follow as keywords. What those add to the state comes at its end, and optax cannot
load it. `contrib.muon` takes only `rounding`, and uses the `ns_coeffs` of its call whatever a
checkpoint holds. Every other name is optax's own object.

16-bit weights and slots are rounded stochastically, and `inject_hyperparams` steps with your
numbers unrounded. The state then differs from optax's: `sgd`, `rmsprop`, `adagrad` and `adadelta`
keep a count, and float16's second moments and Adafactor's factors are float32. The first update
brings optax's own state into that form. So take that update outside `scan`, `lax.cond` and
`MultiSteps`, or cast with `optax.tree.cast_like`. `rounding="nearest"` gives exactly optax's state,
which the loaders of equinox and nnx need as their target for a file of optax's.

optax's own code takes the step, with a warning, in these cases:

- Parameters are complex, except in `sgd`. optax takes the modulus, where a rule sees two reals.
- A gradient has another shape or kind than its parameter, or a slot is wider.
- No rule has the setting: a number outside its range, an lr that is no scalar, an integer
  `mu_dtype`, `adagrad` with `eps` and `initial_accumulator_value` both 0, `adafactor`'s
  `decay_offset`, or `contrib.muon`'s `adaptive` and `preconditioning`.
- `inject_hyperparams` traces a number that shapes the formula, such as `decay_rate` or `ns_steps`.
  Name those in `static_args`.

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
