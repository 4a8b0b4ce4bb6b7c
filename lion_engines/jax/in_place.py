"""A whole step as one primitive of JAX's, which the fused kernels take over where they can.

Only lowering knows the platform, the number of devices and which results are used, so the choice
waits until then. `vmap` and `grad` replace the primitive with XLA's own operations.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import AxisType

from lion_core import Rule
from lion_core._backend import VAST, Function, Job, Program, call_on_scalars, measure, model_totals
from lion_core._frontend import SharedSlots
from lion_core._util.dtypes import HALF

from .. import kernels
from . import custom_calls, fusion, matrices
from .custom_calls import XLA
from .gpu import jvp
from .ops import JAX

#: The kernel needs a temporary for an update, or a copy of what was not donated. XLA's own loops
#: need neither, but each costs time to compile and to start. They pay from so many elements.
_LEAST_FOR_XLA = 2**15
#: The place of the shared slots among the results, and of the numbers that advance them.
_SHARED = -1

Arrays = dict[str, Array]


def run(
    rules: Sequence[Rule],
    jobs: Sequence[Job],
    count: Array,
    live: Mapping[str, Any],
    wanted: tuple[str, ...],
    shared: SharedSlots,
) -> tuple[list[Arrays], Arrays]:
    """Each job's new slots and what is `wanted` of its new "param" and its "update".

    Then the shared slots that change, whose old values are `live`. What a compiled program leaves
    unused costs nothing.
    """
    advance = shared.advance(job.program for job in jobs)
    if not jobs and not advance.code:
        return [], {}
    keys = [(job.program.generic, rule) for job, rule in zip(jobs, rules, strict=True)]
    places = {key: at for at, key in enumerate(dict.fromkeys(keys))}
    read, numbers = [(program.numbers, rule) for program, rule in places], []
    for dtypes, rule in [*read, (advance.inputs, shared.rule)]:
        values = {**rule._hypers, **live, "count": count, "index": count}
        numbers.append({k: JAX.constant(values[k], x) for k, x in dtypes.items() if k in values})
    arrays, tree = jax.tree.flatten((count, numbers, [job.operands for job in jobs]))
    outputs = tuple((at, x) for at, job in enumerate(jobs) for x in (*wanted, *job.program.slots))
    outputs += tuple((_SHARED, name) for name in advance.outputs)
    programs, sources = tuple(job.program for job in jobs), tuple(places[key] for key in keys)
    step = _Step(programs, sources, advance, tree, outputs, is_asked_for="update" not in wanted)

    is_eager_update = "update" in wanted and not any(isinstance(x, jax.core.Tracer) for x in arrays)
    meshes = {jax.typeof(x).sharding.mesh for x in arrays} | {jax.sharding.get_abstract_mesh()}
    if is_eager_update or any(x.size > 1 or set(x.axis_types) - {AxisType.Auto} for x in meshes):
        found = step.run((), *arrays)
    else:
        found = _STEP.bind(*arrays, step=step)
    results: list[Arrays] = [{} for _ in range(len(jobs) + 1)]
    for (at, name), array in zip(outputs, found, strict=True):
        results[at][name] = array
    return results[:_SHARED], results[_SHARED]


@dataclass(frozen=True, repr=False)
class _Step:
    """All of a step but its arrays.

    Attributes:
        programs: Each tensor's.
        sources: For each tensor, the place of the numbers that its scalars come from.
        advance: To the new shared slots.
        tree: Of the arrays: the count, those numbers, and each tensor's operands.
        outputs: The place of a tensor and a name, for each result.
        is_asked_for: Whether the caller counts on the kernel.
    """

    programs: tuple[Program, ...]
    sources: tuple[int, ...]
    advance: Function
    tree: Any
    outputs: tuple[tuple[int, str], ...]
    is_asked_for: bool

    def types(self, *types: Any) -> list[Any]:
        count, _, tensors = self.tree.unflatten(types)

        def of(at: int, name: str) -> Any:
            if at == _SHARED:
                return count.update(dtype=np.dtype(self.advance.outputs[name]), weak_type=False)
            dtype = np.dtype(self.programs[at].outputs[name].dtype)
            return tensors[at].get(name, tensors[at]["param"]).update(dtype=dtype, weak_type=False)

        return [of(*output) for output in self.outputs]

    @property
    def stored(self) -> dict[int, str]:
        """By tensor, which of "param" and "update" is stored. Where both are used, XLA adds."""
        used = set(self.outputs)
        alone = {at for at, name in used if name == "param" and (at, "update") not in used}
        return {at: "param" if at in alone else "update" for at, _ in self.outputs if at >= 0}

    def run(self, fused: Sequence[int], *arrays: Array) -> list[Array]:
        """The tensors in the places `fused` go to the kernels."""
        count, numbers, tensors = self.tree.unflatten(arrays)
        jobs, stored = list(map(Job, self.programs, tensors)), self.stored
        batches = defaultdict(list)
        for at in fused:
            target = kernels.target(program := jobs[at].program, stored[at])
            batches[self.sources[at], program.schedule(target)].append(at)
        results: dict[int, Arrays] = {}
        with jax.enable_x64(True):
            is_vast = sum(x["grad"].size for x in tensors) >= VAST
            how = partial(kernels.measure, XLA) if fused else partial(measure, is_vast=is_vast)
            totals = model_totals(JAX, jobs, [numbers[at] for at in self.sources], how)
            shared, results[_SHARED] = self._scalars(bool(fused), totals, numbers, count)
            for (source, schedule), places in batches.items():
                places.sort(key=lambda at: jobs[at].program.shape)  # A product takes one shape.
                new = kernels.step(XLA, schedule, shared[source], [tensors[at] for at in places])
                for at, own in zip(places, new, strict=True):
                    results[at] = own if stored[at] == "param" else _added(tensors[at], own)
            with_param = {at for at, name in self.outputs if name == "param"}
            left = {at: jobs[at] for at in sorted(stored.keys() - results.keys())}
            named = {x: custom_calls.unpacked(shared[x]) for x in {self.sources[at] for at in left}}
            given = {at: named[self.sources[at]] for at in left}
            last = sum(x.astype("float32") for x in totals.values() if left)
            for at, job in matrices.remaining(left, given).items():
                results[at] = _by_xla(job, given[at], last, count, at in with_param)
        return [results[at][name] for at, name in self.outputs]

    def _scalars(self, fused: bool, totals: Arrays, numbers: list[Arrays], count: Array) -> Any:
        """For each set of numbers, the step's scalars. Then the new shared slots."""
        shared = {}
        for at, program in dict(zip(self.sources, self.programs, strict=True)).items():
            given = numbers[at] | {x: JAX.constant(totals[x], program.work) for x in program.totals}
            if fused:
                shared[at] = kernels.scalars(XLA, program.generic.scalars, given)
            else:
                shared[at] = _scalars(program.generic, given, count)
        if not self.advance.code:
            return shared, {}
        if fused:
            return shared, kernels.outputs(XLA, self.advance, numbers[_SHARED] | totals)
        return shared, call_on_scalars(JAX, self.advance, numbers[_SHARED] | totals)


def _for_the_kernel(step: _Step, values: Sequence[Any]) -> list[int]:
    """The tensors that it steps in place, the small ones, and those that XLA fuses poorly."""
    *_, tensors = step.tree.unflatten(values)
    return [
        at
        for at, name in step.stored.items()
        if (name == "param" and (step.is_asked_for or not _is_kept(tensors[at]["param"])))
        or math.prod(tensors[at]["grad"].type.shape) < _LEAST_FOR_XLA
        or _fuses_poorly(step.programs[at])
    ]


def _is_kept(value: Any) -> bool:
    """Whether it is an argument of the whole program that its caller has not donated."""
    function: Any = getattr(value.owner, "owner", None)
    if str(getattr(function, "sym_name", "")) != '"main"':
        return False
    marks = function.arg_attrs[value.arg_number] if "arg_attrs" in function.attributes else ()
    return "tf.aliasing_output" not in marks and "jax.buffer_donor" not in marks


def _fuses_poorly(program: Program) -> bool:
    """Sums along axes, 8-bit slots and 16-bit weights."""
    is_bare = not program.slots and not program.reads("count")  # XLA needs no temporary for it.
    return bool(program.shape or program.coded) or (
        program.outputs["param"].dtype in HALF and not is_bare
    )


def _added(old: Arrays, new: Arrays) -> Arrays:
    param, update = old["param"], new["update"]
    return new | {"param": (param.astype(update.dtype) + update).astype(param.dtype)}


def _scalars(program: Program, numbers: Arrays, count: Array) -> Arrays:
    """Dividing by an unknown 1 has XLA compute a schedule once, and not in each tensor's loop."""
    scalars, one = JAX.call(program.scalars, numbers), jnp.where(count < 0, -1, 1)
    for name in fusion.outputs_reading(program.scalars, "lr"):
        scalars[name] = JAX.quotient(scalars[name], one.astype(program.work))
    return scalars


def _by_xla(job: Job, shared: Arrays, last: Any, count: Array, with_param: bool) -> Arrays:
    """The "param" is the program's, since a GPU would not flush `optax.apply_updates`' sum."""
    operands = job.operands | fusion.after_totals(job, last, count)
    result = JAX.call(job.program.dense(JAX.guarded), shared | operands)
    if job.operands["param"].dtype.name in HALF:
        return result
    return result | fusion.written_last(job, result, count, with_param)


_STEP = Primitive("lion_suite")
_STEP.multiple_results = True
_STEP.def_abstract_eval(lambda *types, step: step.types(*types))


@partial(jax.jit, static_argnames="step")
def _compiled(*arrays: Array, step: _Step) -> Any:
    return _STEP.bind(*arrays, step=step)


@_STEP.def_impl
def _eagerly(*arrays: Array, step: _Step) -> Any:
    with jax.disable_jit(False), jax.enable_x64(True):
        return _compiled(*arrays, step=step)


def _lowered(context: Any, *values: Any, step: _Step) -> Any:
    module = context.module_context
    fused = (
        tuple(module.platforms) == ("cpu",)
        and getattr(module.axis_context, "num_devices", None) == 1
        and not module.lowering_parameters.for_export  # Another process lacks the kernel.
    )
    if fused and (reason := custom_calls.obstacle(set(step.programs))):
        fused = False
        if step.is_asked_for:
            message = f"the optimizer's step runs without its kernel: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    chosen = _for_the_kernel(step, values) if fused else ()
    with jax.enable_x64(True):
        return mlir.lower_fun(partial(step.run, chosen))(context, *values)


def _pruned(used: list[bool], *rest: Any) -> Any:
    """JAX's removal of dead code tells which results are used."""
    equation = rest[-1]  # Newer versions pass more before it.
    step, inputs = equation.params["step"], [any(used)] * len(equation.invars)
    if not any(used):
        return inputs, None
    params = {"step": replace(step, outputs=tuple(compress(step.outputs, used)))}
    return inputs, equation.replace(params=params, outvars=list(compress(equation.outvars, used)))


def _batched(arrays: Any, axes: Any, *, step: _Step) -> Any:
    with jax.enable_x64(True):
        results = jax.vmap(partial(step.run, ()), tuple(axes))(*arrays)
    return results, [0] * len(results)


mlir.register_lowering(_STEP, _lowered, cacheable=False)
getattr(partial_eval, "dce_rules", {})[_STEP] = _pruned  # Without it, updates are stored.
ad.primitive_jvps[_STEP] = lambda *both, step: jvp(partial(step.run, ()), *both)
batching.primitive_batchers[_STEP] = _batched
