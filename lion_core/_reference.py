"""The NumPy reference: a rule's `init` and `step` over a nest of arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ._backends.numpy_ops import NUMPY
from ._compile.dense import Job, run, tensor_rules
from ._compile.program import Program
from ._compile.tracing import program_for, stored_slots
from ._define.definition import Definition
from ._define.mismatch import (
    check_rule_id,
    check_shape,
    check_slot_dtype,
    check_slot_names,
    check_slot_shape,
)
from ._define.slot import slot_shape
from ._ir.dtypes import COMPLEX, check_gradient, check_parameter, real, to_numpy
from ._util import nest as _nest
from ._util.checks import MAX_COUNT, finite, whole_number


@dataclass(frozen=True, eq=False)
class State:
    """What a rule remembers between steps.

    Attributes:
        count: The updates so far.
        rule_id: The number of the rule that made this state.
        slots: By name, a nest like the parameters, with None where a tensor has no such slot.
    """

    count: int
    rule_id: int
    slots: dict[str, Any]


@dataclass(frozen=True)
class _Tensor:
    at: int  # Among the nest's leaves.
    path: str
    param: np.ndarray
    rule: Definition

    @property
    def program(self) -> Program:
        return program_for(self.rule, self.param.dtype.name)


def init(rule: Definition, params: Any) -> State:
    tensors, size = _tensors(rule, params)
    names = stored_slots(rule, (tensor.param.dtype.name for tensor in tensors))
    slots: dict[str, list[Any]] = {name: [None] * size for name in names}
    for tensor in tensors:
        for name, value in tensor.program.initial_values(NUMPY, rule._hypers).items():
            slot = np.empty(
                rule._slot_shape(name, tensor.param.shape), to_numpy(tensor.program.slots[name])
            )
            as_reals(slot)[...] = value
            slots[name][tensor.at] = slot
    return State(0, rule._id, {name: _nest.rebuild(params, flat) for name, flat in slots.items()})


def step(
    rule: Definition, params: Any, grads: Any, state: State, lr: float | None
) -> tuple[Any, State]:
    hypers = rule._hypers if lr is None else {**rule._hypers, "lr": finite("lr", lr)}
    tensors, _ = _tensors(rule, params)
    if not isinstance(state, State):
        raise TypeError(f"state must come from the rule's init or step, got {type(state).__name__}")
    check_rule_id(rule, state.rule_id)
    check_slot_names(rule, state.slots, stored_slots(rule, (t.param.dtype.name for t in tensors)))
    count = whole_number("state.count", state.count)
    flat_grads = list(_nest.matching(params, grads, "the gradients"))
    flat = {
        name: list(_nest.matching(params, nest, f"slot {name!r}"))
        for name, nest in state.slots.items()
    }
    moving = [tensor for tensor in tensors if flat_grads[tensor.at] is not None]
    jobs = [_job(tensor, flat_grads[tensor.at], flat) for tensor in moving]

    flat["param"] = [leaf for _, leaf in _nest.leaves(params)]
    for tensor, result in zip(moving, run(NUMPY, jobs, hypers, count), strict=True):
        for name, dtype in {"param": tensor.param.dtype.name, **tensor.program.slots}.items():
            shape = rule._slot_shape(name, tensor.param.shape)
            flat[name][tensor.at] = np.asarray(result[name]).view(to_numpy(dtype)).reshape(shape)
    nests = {name: _nest.rebuild(params, leaves) for name, leaves in flat.items()}
    return nests.pop("param"), State(min(count + 1, MAX_COUNT), rule._id, nests)


def as_reals(array: np.ndarray) -> np.ndarray:
    """The array in one dimension, with a complex number as two reals. A view if contiguous."""
    dtype = array.dtype.name
    flat = np.ascontiguousarray(array, to_numpy(dtype)).reshape(-1)
    return flat.view(real(dtype)) if dtype in COMPLEX else flat


def spread(program: Program, name: str, slot: np.ndarray, param: np.ndarray) -> np.ndarray:
    """A slot with some axes, repeated for each of `as_reals(param)`."""
    upright = slot.reshape(slot_shape(program.axes[name], param.shape, keepdims=True))
    return np.broadcast_to(upright, param.shape).repeat(2 if param.dtype.name in COMPLEX else 1)


def _tensors(rule: Definition, params: Any) -> tuple[list[_Tensor], int]:
    """The checked parameters, and the number of leaves, of which some may be None."""
    leaves = list(_nest.leaves(params))
    found = [(at, path, np.asarray(x)) for at, (path, x) in enumerate(leaves) if x is not None]
    for _, path, param in found:
        check_parameter(path, param.dtype.name)
    paths, ranks = [path or None for _, path, _ in found], [x.ndim for _, _, x in found]
    rules = tensor_rules(rule, paths, ranks)
    return [_Tensor(*leaf, own) for leaf, own in zip(found, rules, strict=True)], len(leaves)


def _job(tensor: _Tensor, grad: Any, slots: dict[str, list[Any]]) -> Job:
    path, param, grad = tensor.path, tensor.param, np.asarray(grad)
    check_gradient(path, grad.dtype.name, param.dtype.name)
    check_shape("the gradient", path, grad.shape, param.shape)
    operands = {"param": param, "grad": grad}
    for name, dtype in tensor.program.slots.items():
        if slots[name][tensor.at] is None:
            raise ValueError(f"the state has no slot {name!r} for {path!r}")
        operands[name] = np.asarray(slots[name][tensor.at])
        check_slot_shape(tensor.rule, name, path, operands[name].shape, param.shape)
        check_slot_dtype(name, path, operands[name].dtype.name, dtype)
    program = program_for(tensor.rule, param.dtype.name, grad.dtype.name)
    operands |= {
        key: spread(program, name, operands[name], param) for name, key in program.spread.items()
    }
    return Job(program, {name: as_reals(array) for name, array in operands.items()})
