"""Work that the fused kernels take over where they can, as one primitive of JAX's.

Only lowering knows the platform and the number of devices, so the choice waits until then. `vmap`
and `grad` replace the primitive with the plain form, which has the same values.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AxisType

from lion_core._backend import FORMATS, Gradient, Job, Pass, Program, norm_in, norm_program

from . import fusion, kernels
from .gpu import jvp
from .ops import JAX


def step(
    jobs: Sequence[Job], shared: Mapping[Program, dict[str, Array]], count: Array
) -> list[dict[str, Array]]:
    """Each job's new "param" and slots."""
    results: dict[int, dict[str, Array]] = {}
    for program, places in _places(job.program for job in jobs).items():
        arguments = shared[program], [jobs[at].operands for at in places], count
        task = _Step(program)
        found = _bind(task, *arguments) if kernels.serves(program) else task.plain(*arguments)
        results |= zip(places, found, strict=True)
    return [results[at] for at in range(len(jobs))]


def norm(ops: Any, gradients: Sequence[Gradient], work: str) -> Array:
    """In place of `norm_in`."""
    return _bind(_Norm(work, tuple(x[1] for x in gradients)), [x[0] for x in gradients])


class _Step(NamedTuple):
    program: Program

    @property
    def passes(self) -> Sequence[Pass]:
        return self.program.passes

    def types(self, shared: Any, tensors: list[dict[str, Any]], count: Any) -> Any:
        stored = ("param", *self.program.slots)
        return [{name: x[name].update(weak_type=False) for name in stored} for x in tensors]

    def fused(self, shared: Any, tensors: list[dict[str, Array]], count: Array) -> Any:
        operands = {name: [x[name] for x in tensors] for name in tensors[0]}
        new = kernels.step(self.program, shared, operands)
        return [dict(zip(new, arrays, strict=True)) for arrays in zip(*new.values(), strict=True)]

    def plain(self, shared: Any, tensors: list[dict[str, Array]], count: Array) -> Any:
        """As `update` and `optax.apply_updates`."""
        results = []
        for operands in tensors:
            result = JAX.call(self.program.dense(JAX.guarded), shared | operands)
            param = operands["param"]
            if param.dtype.name in FORMATS:
                result |= fusion.written_last(Job(self.program, operands), result, count)
            update = result.pop("update")
            results.append(
                result | {"param": (param.astype(update.dtype) + update).astype(param.dtype)}
            )
        return results


class _Norm(NamedTuple):
    work: str
    dtypes: tuple[str, ...]

    @property
    def passes(self) -> Sequence[Pass]:
        return [sweep for x in set(self.dtypes) for sweep in norm_program(x, self.work).passes]

    def types(self, grads: list[Any]) -> Any:
        return jax.core.ShapedArray((), self.work)

    def fused(self, grads: list[Array]) -> Array:
        places = _places(self.dtypes).items()
        return kernels.norm(self.work, {x: [grads[at] for at in own] for x, own in places})

    def plain(self, grads: list[Array]) -> Array:
        pairs = zip(grads, self.dtypes, strict=True)
        return norm_in(JAX, [(grad, dtype, self.work) for grad, dtype in pairs], self.work)


def _places(keys: Iterable[Hashable]) -> dict[Any, list[int]]:
    places = defaultdict(list)
    for at, key in enumerate(keys):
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
    outputs = jax.tree.structure(task.types(*tree.unflatten(types)))
    return outputs.unflatten(_TASK.bind(*arrays, task=task, tree=tree))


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
        and kernels.are_ready(task.passes)
    )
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
