"""One step of any rules over JAX's arrays. It knows nothing of trees, optax or Keras.

`step` is the entry. On one CPU device it runs the fused kernels (`kernels.py`), and elsewhere XLA's
own operations (`ops.py`), with the same values. `in_place.py` chooses between them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lion_core._backend import COMPLEX, Form, Job, Program, Rule, global_norm, program_for

from . import fusion, in_place
from .ops import JAX

Slots = dict[str, Array]


def step(
    rules: Sequence[Rule],
    params: Sequence[Array],
    grads: Sequence[Array],
    slots: Sequence[Slots],
    count: Array,
    live: Mapping[str, Any],
) -> tuple[list[Array], list[Slots]]:
    """The new parameters and slots. Under a `jax.jit` that donates the old, it overwrites them.

    Args:
        rules: Each tensor's own. A global norm is taken over all tensors whose rule has one.
        params: Real or complex arrays, with their outputs along the last axis.
        grads: A dense gradient for each.
        slots: For each tensor by name, in the dtypes and shapes of its program. Nothing is checked.
        count: The steps before this one, an int32 scalar.
        live: Numbers or scalar arrays in place of the rules' hyperparameters, such as "lr".
    """
    jobs = []
    for rule, param, grad, own in zip(rules, params, grads, slots, strict=True):
        program = program_for(rule, param.dtype.name, grad.dtype.name, Form(param.shape, -1))
        arrays = {"param": param, "grad": grad, **own}
        jobs.append(Job(program, {name: as_reals(x) for name, x in arrays.items()}))
    shared = shared_inputs(rules, jobs, count, live, in_place.norm)
    with jax.enable_x64(True):
        results = in_place.step(jobs, shared, count)
    pairs = zip(params, results, strict=True)
    return [from_reals(new["param"], old.dtype.name) for old, new in pairs], [
        {name: from_reals(new[name], old.dtype.name) for name, old in own.items()}
        for own, new in zip(slots, results, strict=True)
    ]


def shared_inputs(
    rules: Sequence[Rule], jobs: Sequence[Job], count: Array, live: Mapping[str, Any], measure: Any
) -> list[dict[str, Array]]:
    """For each job, the step's scalars and any "grad_norm". Equal ones are one object."""
    found: dict[tuple[Program, Rule], dict[str, Array]] = {}
    gradients = [(x["grad"], p.grad_dtype, p.work) for p, x in jobs if p.reads("grad_norm")]
    # Dividing by an unknown 1 has XLA compute a schedule once, and not in each tensor's loop.
    one = jnp.where(count < 0, -1.0, 1.0)
    keys = [(job.program.generic, rule) for job, rule in zip(jobs, rules, strict=True)]
    with jax.enable_x64(True):
        norms = global_norm(JAX, gradients, measure)
        for program, rule in dict.fromkeys(keys):
            scalars = program.step_scalars(JAX, {**rule._hypers, **live}, count, count)
            for name in fusion.outputs_reading(program.scalars, "lr"):
                scalars[name] = JAX.quotient(scalars[name], one.astype(program.work))
            if program.reads("grad_norm"):
                scalars["grad_norm"] = norms[program.work]
            found[program, rule] = scalars
    return [found[key] for key in keys]


def as_reals(array: Any) -> Array:
    """The array itself, or a complex one with its two parts along a new last axis."""
    array = array if isinstance(array, Array) else jnp.asarray(array)
    return jnp.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def from_reals(reals: Array, dtype: str) -> Array:
    return jax.lax.complex(reals[..., 0], reals[..., 1]) if dtype in COMPLEX else reals
