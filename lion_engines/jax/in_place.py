"""Work that the fused kernels take over where they can, as one primitive of JAX's.

Only lowering knows the platform and the number of devices, so the choice waits until then. `vmap`
and `grad` replace the primitive with the plain form, which has the same values.
"""

import warnings
from bisect import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AxisType

from lion_core._backend import (
    FORMATS,
    HALF,
    Gradient,
    Job,
    KernelSchedule,
    Program,
    Target,
    norm_in,
    norm_schedule,
)

from . import fusion, kernels
from .gpu import jvp
from .ops import JAX

#: XLA compiles each tensor's step on its own. From this many, one kernel for all is ready sooner.
MANY = 128
#: The kernel has to store its updates, which XLA adds as it goes. So many elements stay in a cache.
_MOST_UPDATES = 2**22

Shared = Sequence[dict[str, Array]]
#: By the place of a job, its new slots and its new "param" or "update".
Results = dict[int, dict[str, Array]]


def step(jobs: Sequence[Job], shared: Shared, count: Array) -> list[dict[str, Array]]:
    """Each job's new "param" and slots."""
    results = _run("param", dict(enumerate(jobs)), shared, count)
    return [results[at] for at in range(len(jobs))]


def for_the_kernel(jobs: Sequence[Job]) -> dict[int, Job]:
    """By their places, the jobs that a traced `update` had better leave to `updates`.

    Those are many small ones, and what XLA fuses poorly: sums along axes, 8-bit slots and 16-bit
    weights.
    """
    sizes = {
        at: job.operands["grad"].size
        for at, job in enumerate(jobs)
        if isinstance(job.operands["grad"], jax.core.Tracer)
    }
    smallest_first = sorted(sizes, key=sizes.__getitem__)
    fitting = bisect(list(accumulate(sorted(sizes.values()))), _MOST_UPDATES)
    chosen = smallest_first[:fitting] if fitting >= MANY else []
    return {
        at: jobs[at] for at in [*chosen, *(at for at in sizes if _fuses_poorly(jobs[at].program))]
    }


def _fuses_poorly(program: Program) -> bool:
    is_bare = not program.slots and not program.reads("count")  # XLA needs no temporary for it.
    return bool(program.shape or program.coded) or (
        program.outputs["param"].dtype in HALF and not is_bare
    )


def updates(jobs: Mapping[int, Job], shared: Shared, count: Array) -> Results:
    return _run("update", jobs, shared, count)


def norm(ops: Any, gradients: Sequence[Gradient], work: str) -> Array:
    """In place of `norm_in`."""
    return _bind(_Norm(work, tuple(x[1] for x in gradients)), [x[0] for x in gradients])


def _run(wanted: str, jobs: Mapping[int, Job], shared: Shared, count: Array) -> Results:
    results: Results = {}
    alike = (
        (at, (x.program.generic, x.program.schedule(Target(wanted)), id(shared[at])))
        for at, x in jobs.items()
    )
    for (program, schedule, _), places in _places(alike).items():
        places.sort(key=lambda at: jobs[at].program.shape)  # A product takes those of one shape.
        arguments = shared[places[0]], [jobs[at].operands for at in places], count
        results |= zip(places, _bind(_Step(program, wanted, (schedule,)), *arguments), strict=True)
    return results


class _Step(NamedTuple):
    """Gives the new slots, and what is `wanted`: the new "param" or the "update"."""

    program: Program
    wanted: str
    schedules: tuple[KernelSchedule]

    def types(self, shared: Any, tensors: list[dict[str, Any]], count: Any) -> Any:
        dtype = np.dtype(self.program.outputs[self.wanted].dtype)
        return [
            {name: x[name].update(weak_type=False) for name in self.program.slots}
            | {self.wanted: x["param"].update(dtype=dtype, weak_type=False)}
            for x in tensors
        ]

    def fused(self, shared: Any, tensors: list[dict[str, Array]], count: Array) -> Any:
        operands = {name: [x[name] for x in tensors] for name in tensors[0]}
        new = kernels.step(*self.schedules, shared, operands)
        names = (self.wanted, *self.program.slots)
        return [{name: new[name][at] for name in names} for at in range(len(tensors))]

    def plain(self, shared: Any, tensors: list[dict[str, Array]], count: Array) -> Any:
        """The "param" is the program's, since a GPU would not flush `optax.apply_updates`' sum."""
        results = []
        for operands in tensors:
            shape = operands["grad"].shape if self.schedules[0].rank else ()
            program = self.program.of_shape(shape)
            result = JAX.call(program.dense(JAX.guarded), shared | operands)
            if operands["param"].dtype.name in FORMATS:
                new = result["param"] if self.wanted == "param" else None
                result |= fusion.written_last(Job(program, operands), result, count, new)
            results.append({name: result[name] for name in (self.wanted, *self.program.slots)})
        return results


class _Norm(NamedTuple):
    work: str
    dtypes: tuple[str, ...]

    @property
    def schedules(self) -> list[KernelSchedule]:
        return [norm_schedule(dtype, self.work, speculate=False) for dtype in self.dtypes]

    def types(self, grads: list[Any]) -> Any:
        return jax.core.ShapedArray((), self.work)

    def fused(self, grads: list[Array]) -> Array:
        places = _places(enumerate(self.schedules)).items()
        return kernels.norm({x: [grads[at] for at in own] for x, own in places})

    def plain(self, grads: list[Array]) -> Array:
        pairs = zip(grads, self.dtypes, strict=True)
        return norm_in(JAX, [(grad, dtype, self.work) for grad, dtype in pairs], self.work)


def _places(keys: Iterable[tuple[int, Hashable]]) -> dict[Any, list[int]]:
    places = defaultdict(list)
    for at, key in keys:
        places[key].append(at)
    return places


_TASK = Primitive("lion_suite")
_TASK.multiple_results = True


def _bind(task: _Step | _Norm, *arguments: Any) -> Any:
    arrays, tree = jax.tree.flatten(arguments)
    types = [jax.typeof(x) for x in arrays]
    for mesh in {x.sharding.mesh for x in types} | {jax.sharding.get_abstract_mesh()}:
        if mesh.size > 1 or set(mesh.axis_types) - {AxisType.Auto}:
            return task.plain(*arguments)
    outputs = jax.tree.structure(task.types(*jax.tree.unflatten(tree, types)))
    return jax.tree.unflatten(outputs, _TASK.bind(*arrays, task=task, tree=tree))


def _flat(form: Any, tree: Any, *arrays: Any) -> list[Any]:
    with jax.enable_x64(True):
        return jax.tree.leaves(form(*tree.unflatten(arrays)))


@partial(jax.jit, static_argnames=("task", "tree"))
def _compiled(*arrays: Array, task: Any, tree: Any) -> Any:
    return _TASK.bind(*arrays, task=task, tree=tree)


@_TASK.def_impl
def _eagerly(*arrays: Array, task: Any, tree: Any) -> Any:
    with jax.disable_jit(False), jax.enable_x64(True):
        return _compiled(*arrays, task=task, tree=tree)


@_TASK.def_abstract_eval
def _types(*types: Any, task: Any, tree: Any) -> Any:
    return _flat(task.types, tree, *types)


def _lowered(context: Any, *values: Any, task: Any, tree: Any) -> Any:
    module = context.module_context
    fused = (
        tuple(module.platforms) == ("cpu",)
        and getattr(module.axis_context, "num_devices", None) == 1
        and not module.lowering_parameters.for_export  # Another process lacks the kernel.
    )
    if fused and (reason := kernels.obstacle(task.schedules)):
        fused = False
        if isinstance(task, _Step) and task.wanted == "param":  # Only `step` promises a kernel.
            message = f"lion_jax.step runs without its kernel: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    with jax.enable_x64(True):
        form = partial(_flat, task.fused if fused else task.plain, tree)
        return mlir.lower_fun(form)(context, *values)


def _differentiated(arrays: Any, tangents: Any, *, task: Any, tree: Any) -> Any:
    return jvp(partial(_flat, task.plain, tree), arrays, tangents)


def _batched(arrays: Any, axes: Any, *, task: Any, tree: Any) -> Any:
    with jax.enable_x64(True):
        results = jax.vmap(partial(_flat, task.plain, tree), tuple(axes))(*arrays)
    return results, [0] * len(results)


mlir.register_lowering(_TASK, _lowered)
ad.primitive_jvps[_TASK] = _differentiated
batching.primitive_batchers[_TASK] = _batched
