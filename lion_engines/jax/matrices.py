"""Orthogonalising in XLA's own operations: compiled once for a shape, and run once on a mesh.

The matrices of one shape are stacked. On a mesh each device takes its share of the stack, so XLA
moves them with one collective each way, however many they are.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec, auto_axes

from lion_core._backend import Job, Program

from .ops import JAX

#: Elements that a device orthogonalises at a time, unless one matrix has more.
_AT_ONCE = 2**24

Arrays = dict[str, Array]


def remaining(jobs: Mapping[int, Job], shared: Mapping[int, Arrays]) -> dict[int, Job]:
    """The jobs that are left once these have their orthogonal matrices."""
    alike = defaultdict(list)
    for at, (program, _) in jobs.items():
        if program.stages:
            alike[program, id(shared[at])].append(at)
    left = dict(jobs)
    for (program, _), places in alike.items():
        stages = program.stages
        assert stages
        before, after = stages.before.of_shape(program.shape), stages.after.of_shape(program.shape)
        starts = [
            JAX.call(before.dense(JAX.guarded), shared[at] | jobs[at].operands)["update"]
            for at in places
        ]
        is_stack = stages.batch_axes[:1] == (0,) and program.shape[0] > 0
        one = stages.matrices.of_shape((1, *program.shape[1:]) if is_stack else program.shape)
        for at, x in zip(places, _orthogonalized(one, shared[places[0]], starts), strict=True):
            left[at] = Job(after, jobs[at].operands | {"update": x})
    return left


@partial(jax.jit, static_argnums=0)
def _orthogonalized(one: Program, shared: Arrays, tensors: list[Array]) -> list[Array]:
    shardings = [jax.typeof(x).sharding for x in tensors]
    mesh = max((x.mesh for x in shardings), key=lambda mesh: mesh.size)
    if AxisType.Explicit not in mesh.axis_types:
        return _stacked(one, mesh, shared, tensors)
    with jax.sharding.use_abstract_mesh(mesh):

        def run(*arguments: Any) -> list[Array]:
            return _stacked(one, jax.sharding.get_abstract_mesh(), *arguments)

        return auto_axes(run, out_sharding=[x.spec for x in shardings])(shared, tensors)


def _moved(stack: Array, mesh: Any, ways: list[tuple[str, ...]]) -> Array:
    """Along one more axis of the mesh at a time. Asked for two at once, XLA gathers everything.

    The first way has none, or XLA would move the tensors one by one.
    """
    for axes in ways:
        spec = PartitionSpec(axes or None, *[PartitionSpec.UNCONSTRAINED] * (stack.ndim - 1))
        stack = lax.with_sharding_constraint(stack, NamedSharding(mesh, spec))
    return stack


def _stacked(one: Program, mesh: Any, shared: Arrays, tensors: list[Array]) -> list[Array]:
    def each(shared: Arrays, stack: Array) -> Array:
        def single(x: Array) -> Array:
            return JAX.call(one.dense(JAX.guarded), shared | {"grad": x})["update"]

        size = max(n for n in range(1, len(stack) + 1) if len(stack) % n == 0 and n <= most)
        return (
            jax.vmap(single)(stack)
            if size == len(stack)
            else lax.map(single, stack, batch_size=size)
        )

    most = max(_AT_ONCE // max(math.prod(one.shape), 1), 1)
    count = len(tensors) * (len(tensors[0]) // one.shape[0] if one.shape[0] else 1)
    stack = jnp.stack(tensors).reshape(count, *one.shape)
    if mesh.size < 2 or AxisType.Manual in mesh.axis_types:
        stack = each(shared, stack)
    else:
        padded = jnp.pad(stack, [(0, -count % mesh.size), *[(0, 0)] * len(one.shape)])
        names = mesh.axis_names[::-1]  # Where two cut one axis, the last moves most easily.
        spec, same = PartitionSpec(names), PartitionSpec()
        spread = jax.shard_map(
            each, mesh=mesh, in_specs=(same, spec), out_specs=spec, check_vma=False
        )
        firsts = [names[:at] for at in range(len(names))]
        stack = _moved(spread(shared, _moved(padded, mesh, firsts)), mesh, firsts[::-1])[:count]
    return list(stack.reshape(len(tensors), *tensors[0].shape))
