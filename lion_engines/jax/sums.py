"""Traced updates that know their sum with the parameter, so that `p + u` costs no second pass.

`optax.apply_updates` and its like add with `+`, and Python asks the right operand first if its
class derives from the left one's. The sum is then the step's own new parameter, which has the same
value. If nothing else uses the update, it is never stored, and the kernel works in place.
"""

import weakref
from contextlib import suppress
from typing import Any

from jax import Array
from jax.interpreters import partial_eval

#: What `jit` traces with. JAX does not promise this name, and without it `p + u` is computed.
_Tracer: Any = getattr(partial_eval, "DynamicJaxprTracer", object)

#: By the id of a live update: its parameter, their sum, and the reference that removes the entry.
_KNOWN: dict[int, tuple[Array, Array, Any]] = {}


class _Update(_Tracer):
    __slots__ = ()

    def __radd__(self, other: Any) -> Any:
        new = known_sum(other, self)
        return super().__radd__(other) if new is None else new.astype(self.dtype)


def declare_sum(param: Any, update: Any, new: Array) -> None:
    """From now on `param + update` is `new`. Where JAX refuses that, the addition is computed."""
    if type(update) is _Tracer:
        key = id(update)
        with suppress(TypeError):
            _KNOWN[key] = param, new, weakref.ref(update, lambda _: _KNOWN.pop(key))
            update.__class__ = _Update


def known_sum(param: Any, update: Any) -> Array | None:
    """In the parameter's dtype."""
    known = _KNOWN.get(id(update))
    return known[1] if known and known[0] is param else None
