"""optax's `contrib.schedule_free_adamw`, whose state wraps a chain's."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from lion_core._util.dtypes import HALF

from .._checked import Checked
from .._engine.transformation import Transformation
from .._engine.trees import TREES
from .._engine.unsupported import UnsupportedError
from .layout import StockLayout, foreign_state


@dataclass(frozen=True, eq=False)
class _Layout(StockLayout):
    """Our additions go in the inner chain, so optax's `schedule_free_eval_params` takes it all."""

    def init(self, tx: Transformation, params: Any) -> Any:
        state, weights = super().init(tx, params), TREES.leaves(params)
        starts = {k: jnp.array(weights[k], x.dtype) for k, x in TREES.present(state.z).items()}
        state = state._replace(z=TREES.replaced(state.z, starts))
        if TREES.dtype_of(state.b1) not in HALF or tx.rule.rounding == "nearest":
            return state
        return state._replace(b1=jnp.array((tx.rule._hypers | tx.numbers(0))["beta1"]))

    def _as_chain(self, state: Any) -> Any:
        if not isinstance(state, optax.contrib.ScheduleFreeState):
            raise foreign_state(self.name, type(state).__name__)
        inner = state.base_optimizer_state
        return _like(inner, (state._replace(base_optimizer_state=()), *inner))

    def _as_stock(self, chain: Any) -> Any:
        return chain[0]._replace(base_optimizer_state=_like(chain, chain[1:]))


def serve(plainly: Any, theirs: Any, arguments: dict[str, Any], own: dict[str, Any]) -> Any:
    if isinstance(steps := arguments["warmup_steps"], jax.core.Tracer) or steps == 0:
        raise UnsupportedError(
            "warmup_steps must be None or a Python number above 0, as inject_hyperparams leaves "
            "one that is in its static_args"
        )
    ours = plainly(theirs, arguments, own)
    layout = ours.layout
    return replace(ours, layout=_Layout(layout.name, theirs, layout.plain, layout.extended))


def _like(chain: Any, members: Any) -> Any:
    return chain._trusted(members, chain._fault) if isinstance(chain, Checked) else tuple(members)
