"""Keras on JAX, where a step is traced and its variables only collect new values."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import keras
import numpy as np
from jax import numpy as jnp

from lion_core._frontend import SharedSlots
from lion_core._util.checks import MAX_COUNT
from lion_engines import jax as engine
from lion_engines.jax.ops import JAX

from .base import Backend, Parameter, Step, Stepped, Values, Weight


class JaxBackend(Backend):
    ops = JAX
    as_reals, from_reals = staticmethod(engine.as_reals), staticmethod(engine.from_reals)

    def storable(self, dtype: str) -> str:
        return jax.dtypes.canonicalize_dtype(dtype).name

    def known(self, value: Any) -> Any:
        value = self.read(value) if isinstance(value, keras.Variable) else value
        return None if isinstance(value, jax.core.Tracer) else super().known(value)

    def holds_value(self, variable: Any) -> bool:
        """`fit` takes the array away, and a loop may have donated it."""
        value = variable._value
        return value is not None and (isinstance(value, jax.core.Tracer) or not value.is_deleted())

    def dense(self, grad: Any, parameter: Parameter) -> Any:
        return super().dense(grad.todense() if hasattr(grad, "todense") else grad, parameter)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Norms are summed in int64. Run one by one, our selects would trip `jax_debug_nans`."""
        with jax.enable_x64(True), jax.disable_jit(False):
            yield

    def stepper(self, weights: Sequence[Weight], shared: SharedSlots, is_partial: bool) -> Step:
        return partial(self._step, weights, shared)

    def _step(
        self, weights: Any, shared: Any, grads: Any, values: Values, hypers: Mapping, count: Any
    ) -> Stepped:
        """A variable that is listed twice takes a second turn, with the same global norm."""
        seen, turns = Counter[int](), []
        for weight in weights:
            turns.append(seen[key := id(weight.variables["param"])])
            seen[key] += 1
        rules, count = [x.rule for x in weights], jnp.minimum(count, MAX_COUNT).astype("int32")
        for turn in range(max(turns) + 1):
            old = [{name: self._stored(x) for name, x in w.variables.items()} for w in weights]
            params = [own.pop("param") for own in old]
            slots = [own | small for own, small in zip(old, values, strict=True)]
            params, slots, advanced = engine.step(
                rules, params, grads, slots, count, hypers, shared
            )
            for weight, own, param, new in zip(weights, turns, params, slots, strict=True):
                for name, variable in weight.variables.items() if own == turn else ():
                    self.write(variable, new.get(name, param))
        values = [{k: new[k] for k in own} for own, new in zip(values, slots, strict=True)]
        return values, advanced

    def _stored(self, variable: Any) -> Any:
        """The kernel trusts each dtype."""
        dtype = getattr(variable, "_dtype", variable.dtype)
        if (value := self.read(variable)).dtype != self.storable(dtype):
            raise TypeError(
                f"{dtype} variables read as {value.dtype} here: "
                "apply gradients outside the call of a layer with mixed precision"
            )
        return value

    def when(self, condition: Any, action: Callable[[], None], variables: Sequence[Any]) -> None:
        """A traced branch cannot assign. So, as in Keras, the action runs and may be undone."""
        if self.known(condition) is not None:
            return super().when(condition, action, variables)
        before = [self.read(variable) for variable in variables]
        action()
        for variable, old in zip(variables, before, strict=True):
            if (new := self.read(variable)) is not old:
                self.write(variable, jnp.where(condition, new, old))
        return None

    def call_python(self, function: Callable[..., None], tensors: Sequence[Any]) -> None:
        if any(isinstance(tensor, jax.core.Tracer) for tensor in tensors):
            jax.debug.callback(lambda *x: function(*map(np.asarray, x)), *tensors, ordered=True)
        else:
            super().call_python(function, tensors)


BACKEND = JaxBackend()
