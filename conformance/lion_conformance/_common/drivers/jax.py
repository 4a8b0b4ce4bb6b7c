"""Optimizers in optax."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lion_core import Rule

from ..arrays import Tensors, Values
from .base import Driver, check_devices, is_wide, slot_values

#: From a learning rate, or None for its own, to a gradient transformation.
Factory = Callable[[Any], Any]

#: What JAX and its plugins call each of our devices.
_PLATFORMS = {"cpu": ("cpu",), "cuda": ("cuda", "rocm"), "mps": ("mps", "METAL")}
#: By its call, so that runs share their compiled step.
_DROP_IN_UPDATES: dict[str, Any] = {}


class Transformation(Driver):
    """Any optax transformation. Its lr changes by building it anew and keeping the state."""

    framework = "jax"

    def __init__(
        self, factory: Factory, params: Tensors, takes_lr: bool = True, device: str = "cpu"
    ) -> None:
        self.takes_lr = takes_lr
        self._device = find_device(device)
        self._wide = is_wide(params)
        factory = lru_cache(maxsize=1)(factory)  # A new closure in `lax.cond` is compiled anew.
        self._update: Callable[..., Any] = partial(_update, factory)
        self._names = list(params)
        with self._context():
            self._params = jax.tree.map(jnp.array, params)
            self.optimizer = factory(None)
            self._state = self.optimizer.init(self._params)

    def step(self, grads: Tensors, lr: float | None) -> None:
        with self._context():
            arrays = jax.tree.map(jnp.array, grads)
            self._params, self._state = self._update(self._params, arrays, self._state, lr)

    def save(self) -> Any:
        return self._state

    def load(self, saved: Any) -> None:
        self._state = saved

    def skip(self, steps: int) -> bool:
        """A count is any whole number in the state that an update raises by one."""

        def later(now: Any, then: Any) -> Any:
            is_whole = np.ndim(now) == 0 and np.asarray(now).dtype.kind in "iu"
            return now + steps if is_whole and then == now + 1 else now

        with self._context():
            _, after = self._update(self._params, self._params, self._state, None)
            structures: list[Any] = [jax.tree.structure(x) for x in (self._state, after)]
            if structures[0] != structures[1]:
                return False
            self._state = jax.tree.map(later, self._state, after)
        return True

    def params(self) -> Tensors:
        return {name: np.array(self._params[name]) for name in self._names}

    @contextmanager
    def _context(self) -> Iterator[None]:
        before = jax.config.read("jax_enable_x64")
        jax.config.update("jax_enable_x64", self._wide)
        try:
            with jax.default_device(self._device):
                yield
        finally:
            jax.config.update("jax_enable_x64", before)


class _OnDevice(Transformation):
    def check_placement(self) -> None:
        found = (str(device) for param in self._params.values() for device in param.devices())
        check_devices(found, str(self._device))


class _Ours(_OnDevice):
    def __init__(self, rule: Rule, params: Tensors, device: str, jit: bool, step: bool) -> None:
        super().__init__(partial(_from_rule, rule), params, device=device)
        self._rule = rule
        if jit:
            self._update = _compiled_update(rule, step)

    def slots(self) -> Values:
        return slot_values(self._rule, self._params, self._state.slots)


class _DropIn(_OnDevice):
    def __init__(self, build: partial[Any], params: Tensors, device: str) -> None:
        def factory(lr: Any) -> Any:
            return build() if lr is None else build(learning_rate=lr)

        super().__init__(factory, params, device=device)
        self._update = _DROP_IN_UPDATES.setdefault(repr(build), jax.jit(partial(_update, factory)))


def _update(factory: Factory, params: Any, grads: Any, state: Any, lr: Any) -> tuple[Any, Any]:
    updates, state = factory(lr).update(grads, state, params)
    return optax.apply_updates(params, updates), state


def _from_rule(rule: Rule, lr: Any) -> Any:
    import lion_jax

    return lion_jax.from_rule(rule, learning_rate=lr)


def _step(factory: Factory, params: Any, grads: Any, state: Any, lr: Any) -> tuple[Any, Any]:
    import lion_jax

    return lion_jax.step(factory(lr), grads, state, params)


@lru_cache(maxsize=16)
def _compiled_update(rule: Rule, step: bool) -> Callable[..., Any]:
    """Runs of one rule on the same shapes share their compiled step."""
    factory = partial(_from_rule, rule)
    if step:  # It overwrites what is donated.
        return jax.jit(partial(_step, factory), donate_argnums=(0, 2))
    return jax.jit(partial(_update, factory))


def start(rule: Rule, params: Tensors, device: str, jit: bool, step: bool = False) -> Driver:
    """With `step`, a compiled run calls `lion_jax.step`."""
    return _Ours(rule, params, device, jit, step)


def start_drop_in(build: partial[Any], params: Tensors, device: str) -> Driver:
    return _DropIn(build, params, device)


def find_device(device: str) -> Any:
    for platform in _PLATFORMS[device]:
        with suppress(RuntimeError):
            return jax.devices(platform)[0]
    raise LookupError(f"JAX finds no {device} device")


def device_name(device: str) -> str | None:
    try:
        return "CPU" if device == "cpu" else find_device(device).device_kind
    except LookupError:
        return None
