"""A functional optimizer's work around the dense step: from trees to jobs, and back to trees."""

from collections.abc import Container, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .._define.definition import Definition
from .._define.mismatch import check_shape, check_slot_dtype, check_slot_names, check_slot_shape
from .._define.resolve import resolve
from .._define.slot import slot_shape
from .._ir.graph import Shape
from .._ir.ops import Ops
from .._ir.shapes import Form
from .._util.dtypes import COMPLEX, check_gradient, check_parameter, name_of, real, to_numpy
from .._util.nest import Keys, Leaves, Trees
from .codes import constant_codes
from .dense import Job, run, step_numbers
from .program import Program
from .shared import SharedSlots
from .tracing import program_for, stored_slots

Results = Sequence[Mapping[str, Any]]
_name = cache(name_of)  # NumPy works out a dtype's name anew each time.


class Tensor(NamedTuple):
    """All that is known of a parameter without its values."""

    keys: Keys
    path: str
    shape: Shape
    dtype: str
    rule: Any
    output_axis: int = 0

    @property
    def form(self) -> Form:
        return Form(self.shape, self.output_axis, self.path)

    @property
    def program(self) -> Program:
        return program_for(self.rule, self.dtype, form=self.form)

    def slot(self, name: str) -> tuple[str, Shape]:
        """The dtype and shape of a slot. For any other name, the parameter's."""
        program = self.program
        return program.slots.get(name, self.dtype), slot_shape(program.axes.get(name), self.shape)


def apply_no_decay(
    rule: Definition, tensors: list[Tensor], undecayed: Sequence[bool] | None = None
) -> list[Tensor]:
    """A model's tensors, each with its own rule: see `resolve`."""
    rules = resolve(rule, [t.path or None for t in tensors], [t.shape for t in tensors], undecayed)
    return [tensor._replace(rule=own) for tensor, own in zip(tensors, rules, strict=True)]


def shared_slots(rule: Definition, tensors: Sequence[Tensor]) -> SharedSlots:
    return SharedSlots(rule, {tensor.dtype for tensor in tensors})


def filled(shape: Shape, dtype: str, start: Any) -> np.ndarray:
    if dtype == "int8" and start:
        return constant_codes(shape, start)
    return np.full(shape, complex(start, start) if dtype in COMPLEX else start, to_numpy(dtype))


class Driver(Trees):
    """Over NumPy's arrays. A framework overrides the operations on them, which come first."""

    output_axis = 0

    def parameter(self, path: str, leaf: Any) -> tuple[str, Shape, str]:
        """The path, shape and dtype of a parameter that a rule can update."""
        check_parameter(path, dtype := self.dtype_of(leaf))
        return path, np.shape(leaf), dtype

    def dtype_of(self, leaf: Any) -> str:
        return _name(np.asarray(leaf).dtype)

    def array(self, leaf: Any, shape: Shape) -> Any:
        """A leaf as an operand, which is yet to be checked for that shape."""
        return np.asarray(leaf)

    def full(self, tensor: Tensor, name: str, start: Any, param: Any) -> Any:
        """A new slot, all of whose reals are `start`."""
        dtype, shape = tensor.slot(name)
        return filled(shape, dtype, start)

    def scalar(self, value: Any) -> Any:
        """A shared slot, as a state holds it."""
        return np.asarray(value)

    def as_reals(self, array: Any) -> Any:
        """The array in one dimension, with a complex number as two reals. A view if contiguous."""
        dtype = _name(array.dtype)
        flat = np.ascontiguousarray(array, to_numpy(dtype)).reshape(-1)
        return flat.view(real(dtype)) if dtype in COMPLEX else flat

    def from_reals(self, reals: Any, dtype: str, shape: Shape) -> Any:
        return np.asarray(reals).view(to_numpy(dtype)).reshape(shape)

    # What all frameworks share.

    def describe(self, rule: Any, params: Any, among: Container | None = None) -> list[Tensor]:
        """The checked parameters of a tree, or those `among` some keys. They may be abstract."""
        leaves = self.leaves(params)
        paths = {k: path for k, path in self.paths(params).items() if among is None or k in among}
        described = ((k, self.parameter(path, leaves[k])) for k, path in paths.items())
        return [Tensor(k, *about, rule, self.output_axis) for k, about in described]

    def initial_slots(
        self, ops: Ops, rule: Any, tensors: list[Tensor], params: Any, hypers: Any, gap: Any = None
    ) -> dict[str, Any]:
        """By name, a tree like the parameters, with `gap` where a tensor has no such slot.

        A shared slot is one scalar in place of the tree.
        """
        leaves, names = self.leaves(params), stored_slots(rule, (t.program for t in tensors))
        starts = {own: own.initial_values(ops, hypers) for own in {t.program for t in tensors}}
        slots = {name: {tensor.keys: gap for tensor in tensors} for name in names}
        for tensor in tensors:
            for name, start in starts[tensor.program].items():
                slots[name][tensor.keys] = self.full(tensor, name, start, leaves[tensor.keys])
        trees = {name: self.replaced(params, new) for name, new in slots.items()}
        shared = shared_slots(rule, tensors).initial(ops, hypers)
        return trees | {name: self.scalar(start) for name, start in shared.items()}

    def jobs(
        self, rule: Any, tensors: list[Tensor], params: Leaves, grads: Leaves, slots: dict[str, Any]
    ) -> tuple[list[Tensor], list[Job]]:
        """The tensors that have a gradient, and their jobs. Refuses what does not fit."""
        names = stored_slots(rule, (t.program for t in tensors))
        check_slot_names(rule, slots, names + (shared := shared_slots(rule, tensors)).names)
        for name in shared.names:
            leaf = self.leaves(slots[name]).get(())
            if leaf is None or len(np.shape(self.array(leaf, ()))):
                raise ValueError(f"the slot {name!r} is shared, and must be one scalar")
        held = {name: self.matching(params, slots[name], f"slot {name!r}") for name in names}
        moving = [tensor for tensor in tensors if grads[tensor.keys] is not None]
        return moving, [self._job(t, params[t.keys], grads[t.keys], held) for t in moving]

    def evaluated(
        self, ops: Ops, rule: Any, tensors: list[Tensor], params: Any, state: Any, hypers: Any
    ) -> Any:
        """The parameters, with the weights to evaluate in the place of those `tensors`."""
        arrays = self.leaves(params)
        grads = {t.keys: arrays[t.keys] if t.rule._evaluates else None for t in tensors}
        swaps = {own: own._swap() for own in {t.rule for t in tensors}}
        tensors = [t._replace(rule=swaps[t.rule]) for t in tensors]
        moving, jobs = self.jobs(rule, tensors, arrays, grads, state.slots)
        shared = {name: state.slots[name] for name in shared_slots(rule, tensors).names}
        results = run(ops, jobs, step_numbers(ops, jobs, hypers | shared, state.count))
        return self.replaced(params, self.outputs("param", moving, results))

    def outputs(self, name: str, moving: list[Tensor], results: Results) -> Leaves:
        """The new "param", the "update" or a new slot, for each tensor that has it."""
        pairs = zip(moving, results, strict=True)
        return {t.keys: self.from_reals(x[name], *t.slot(name)) for t, x in pairs if name in x}

    def new_slots(
        self, old: dict[str, Any], moving: list[Tensor], results: Results, shared: Any = ()
    ) -> Any:
        """`shared` has the new values of those slots."""
        return {
            name: self.scalar(shared[name])
            if name in shared
            else self.replaced(old[name], self.outputs(name, moving, results))
            for name in old
        }

    def _job(self, tensor: Tensor, param: Any, grad: Any, held: Mapping[str, Leaves]) -> Job:
        keys, path, shape, dtype, rule, _ = tensor
        param, grad = self.array(param, shape), self.array(grad, shape)
        check_gradient(path, grad_dtype := self.dtype_of(grad), dtype)
        check_shape("the gradient", path, np.shape(grad), shape)
        program = program_for(rule, dtype, grad_dtype, tensor.form)
        operands = {"param": self.as_reals(param), "grad": self.as_reals(grad)}
        for name, stored in program.slots.items():
            if held[name][keys] is None:
                raise ValueError(f"the state has no slot {name!r} for {path!r}")
            slot = self.array(held[name][keys], tensor.slot(name)[1])
            check_slot_shape(rule, name, path, np.shape(slot), shape)
            check_slot_dtype(name, path, self.dtype_of(slot), stored)
            operands[name] = self.as_reals(slot)
        return Job(program, operands)
