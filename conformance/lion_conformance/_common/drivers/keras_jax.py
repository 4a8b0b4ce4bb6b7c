"""Our optimizers in Keras on JAX: a compiled `stateless_apply`, as in `fit`."""

from functools import partial
from typing import Any

import jax

from lion_core import Rule

from ..arrays import Tensors
from .base import Driver, is_wide
from .keras import Ours, device_name, from_rule

__all__ = ["device_name", "start"]

#: Runs of one rule on the same shapes share their compiled step, which has no state.
_STEPS: dict[Any, Any] = {}


class _Compiled(Ours):
    def __init__(self, rule: Rule, params: Tensors) -> None:
        super().__init__(partial(from_rule, rule), params)
        forms = tuple((name, x.shape, x.dtype) for name, x in params.items())
        self._update = _STEPS.setdefault((rule, forms), jax.jit(self.optimizer.stateless_apply))

    def _apply(self, grads: dict[str, Any]) -> None:
        held = [*self._variables.values()], self.optimizer.variables
        weights, state = ([variable.value for variable in each] for each in held)
        new = self._update(state, [grads[name] for name in self._variables], weights)
        for variables, values in zip(held, new, strict=True):
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)


def start(rule: Rule, params: Tensors, device: str) -> Driver:
    """The process is this backend's own, so the precision need not be set back."""
    jax.config.update("jax_enable_x64", is_wide(params))
    return _Compiled(rule, params)
