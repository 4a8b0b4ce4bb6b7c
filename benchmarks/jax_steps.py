"""The contenders in JAX: a step under one `jit`, with the parameters and state donated."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import lion_jax

from . import own_rules
from .cases import OURS, Case
from .measure import Step
from .shapes import random_arrays

_ARGUMENTS: dict[str, dict[str, float]] = {
    "Lion": {"weight_decay": 0.1},
    "Lamb": {"weight_decay": 0.1},
    "AdamW": {"weight_decay": 0.1},
    "SGD": {"momentum": 0.9},
}


class _Run:
    def __init__(self, optimizer: Any, params: Any, grads: Any, in_place: bool) -> None:
        @partial(jax.jit, donate_argnums=(0, 1))
        def step(params: Any, state: Any, grads: Any) -> Any:
            if in_place:
                return lion_jax.step(optimizer, grads, state, params)
            updates, state = optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self._step, self._grads = step, grads
        self._carried = jax.block_until_ready((params, optimizer.init(params)))

    def __call__(self) -> None:
        self._carried = jax.block_until_ready(self._step(*self._carried, self._grads))


def optimizer_steps(case: Case) -> dict[str, Step]:
    def tensors(scale: float) -> list[jax.Array]:
        return [jnp.array(x, case.dtype) for x in random_arrays(case.model, scale)]

    name, arguments, grads = case.rule.lower(), _ARGUMENTS.get(case.rule, {}), tensors(1e-3)
    own = {label: lion_jax.from_rule(x) for label, x in own_rules.contenders(case).items()}
    optimizers = own or {
        OURS: getattr(lion_jax, name)(1e-4, **arguments, like="optax"),
        "optax": getattr(optax.contrib if name == "muon" else optax, name)(1e-4, **arguments),
    }
    return {
        label: _Run(optimizer, tensors(0.02), grads, case.suite == "jax-step" and label != "optax")
        for label, optimizer in optimizers.items()
    }
