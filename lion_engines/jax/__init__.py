"""One step of any rules over JAX's arrays. It knows nothing of trees, optax or Keras.

`step` is the entry. On one CPU device it runs the fused kernels (`../kernels.py`), and elsewhere
XLA's operations (`ops.py`), with the same values. `in_place.py` chooses between them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lion_core import Rule
from lion_core._backend import Job
from lion_core._frontend import Form, SharedSlots, program_for
from lion_core._util.dtypes import COMPLEX

from .in_place import run

Slots = dict[str, Array]


def step(
    rules: Sequence[Rule],
    params: Sequence[Array],
    grads: Sequence[Array],
    slots: Sequence[Slots],
    count: Array,
    live: Mapping[str, Any],
    shared: SharedSlots,
) -> tuple[list[Array], list[Slots], Slots]:
    """The new parameters, slots and shared slots. It overwrites what a `jax.jit` has donated.

    Args:
        rules: Each tensor's own. A global norm is taken over all tensors whose rule has one.
        params: Real or complex arrays, with their outputs along the last axis.
        grads: A dense gradient for each.
        slots: For each tensor by name, in the dtypes and shapes of its program. Nothing is checked.
        count: The steps before this one, an int32 scalar.
        live: Numbers or scalar arrays in place of the rules' hyperparameters, such as "lr".
        shared: The whole rule's. Their values are `live`, and only those that change are returned.
    """
    jobs = []
    for rule, param, grad, own in zip(rules, params, grads, slots, strict=True):
        program = program_for(rule, param.dtype.name, grad.dtype.name, Form(param.shape, -1))
        arrays = {"param": param, "grad": grad, **own}
        jobs.append(Job(program, {name: as_reals(x) for name, x in arrays.items()}))
    results, advanced = run(rules, jobs, count, live, ("param",), shared)
    pairs = zip(params, results, strict=True)
    new_params = [from_reals(new["param"], old.dtype.name) for old, new in pairs]
    new_slots = [
        {name: from_reals(new[name], old.dtype.name) for name, old in own.items()}
        for own, new in zip(slots, results, strict=True)
    ]
    return new_params, new_slots, advanced


def as_reals(array: Any) -> Array:
    """The array itself, or a complex one with its two parts along a new last axis."""
    array = array if isinstance(array, Array) else jnp.asarray(array)
    return jnp.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def from_reals(reals: Array, dtype: str) -> Array:
    return jax.lax.complex(reals[..., 0], reals[..., 1]) if dtype in COMPLEX else reals
