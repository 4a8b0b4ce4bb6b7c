"""optax's `clip_by_global_norm` inside the step that follows it, so that nothing is stored between.

XLA fuses that clip into optax's own loops, and cannot fuse it into a kernel. The norm stays XLA's,
and each element is divided and multiplied as optax writes it.
"""

import inspect
import weakref
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import optax

from lion_core._backend import Job
from lion_core._frontend import with_scaled_gradient
from lion_core._util.dtypes import working

#: By the id of a live clipped gradient: what it was before, and its divisor and factor by name.
_ORIGINS: dict[int, tuple[Any, dict[str, Any]]] = {}


def watched(member: Any) -> Any:
    """A member of a chain. If it is that clip, it now tells what it has done to each gradient."""
    name = getattr(member.update, "__qualname__", "")
    if not name.startswith("clip_by_global_norm.") or not hasattr(optax.tree_utils, "tree_norm"):
        return member
    limit = inspect.getclosurevars(member.update).nonlocals.get("max_norm")
    if limit is None or not member.update.__module__.startswith("optax."):
        return member

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        clipped, state = member.update(updates, state, params)
        pairs = zip(jax.tree.leaves(updates), jax.tree.leaves(clipped), strict=True)
        traced = [pair for pair in pairs if isinstance(pair[0], jax.core.Tracer)]
        if traced and jax.default_backend() == "cpu":
            square = optax.tree_utils.tree_norm(updates, squared=True)  # XLA computes it once.
            is_short = jnp.sqrt(square) < limit
            over, times = jnp.sqrt(jnp.where(is_short, 1, square)), jnp.where(is_short, 1, limit)
            in_dtype = cache(lambda x: {f"norm_{x}": over.astype(x), f"limit_{x}": times.astype(x)})
            for old, new in traced:
                _ORIGINS[id(new)] = old, in_dtype(old.dtype.name)
                weakref.finalize(new, _ORIGINS.pop, id(new), None)
        return clipped, state

    return member._replace(update=update)


def absorbed(jobs: list[Job]) -> tuple[list[Job], dict[str, Any]]:
    """The jobs on the gradients from before any such clip, and the numbers that they now read."""
    found, numbers = [], dict[str, Any]()
    for program, operands in jobs:
        old, own = _ORIGINS.get(id(operands["grad"]), (None, {}))
        fits = working(program.grad_dtype) == program.work and not program.reads("grad_norm")
        if own and fits and all(numbers.setdefault(name, x) is x for name, x in own.items()):
            program, operands = with_scaled_gradient(program, *own), operands | {"grad": old}
        found.append(Job(program, operands))
    return found, numbers
