"""Tracing a rule into the program that every backend runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _schedule
from .._clip import clipped
from .._ir.dtypes import COMPLEX, FORMATS, HALF, real, working
from .._ir.graph import Function, Level, Node, ordered
from .._ir.ops import Ops
from .._ir.reductions import norm
from .._ir.storage import add_update, load, store
from .._ir.value import Value, constant, symbol, where
from .passes import Pass, cut_passes, name_totals

if TYPE_CHECKING:
    from .._rule import Rule


@dataclass(frozen=True, eq=False)
class Program:
    """A rule for tensors of one dtype. Complex tensors are passed to it as pairs of reals.

    Attributes:
        work: The working precision.
        slots: The dtype of each slot, in stored order; complex for a complex parameter.
        initial: From hyper-parameters to each slot's (real) starting value.
        outputs: The graph of the new "param", the new slots, and the "update".
    """

    work: str
    slots: dict[str, str]
    initial: Function
    outputs: dict[str, Node]

    @cached_property
    def scalars(self) -> Function:
        """What is computed once per step: from hyper-parameters and counts to working floats.

        The int32 "count" of a tensor's earlier updates corrects bias, and the "index" of the
        optimizer's earlier updates drives the schedule.
        """
        return Function.cut({name: node for node, name in self._scalars.items()})

    @cached_property
    def passes(self) -> tuple[Pass, ...]:
        """The step as sweeps between reductions, for kernels and for tensors held in parts."""
        stored = {name: node for name, node in self.outputs.items() if name != "update"}
        totals = name_totals(stored.values())
        early = {name for name in self.slots if _can_be_stored_early(name, stored, self.work)}
        return cut_passes(stored, totals, self._scalars, early)

    @cache  # noqa: B019 - Programs are cached for good in any case.
    def whole(self, guarded: bool) -> Function:
        """The step of a whole tensor, from the step's scalars, "grad_norm" and the operands."""
        return Function.cut(self.outputs, self._scalars, guarded)

    @cached_property
    def grad_dtype(self) -> str:
        """The dtype of the gradient's reals."""
        return self.dense(False).inputs["grad"]

    def reads(self, name: str) -> bool:
        """Whether the "update" or a slot depends on an input, such as "param" or "grad_norm"."""
        return name in self._inputs

    def step_scalars(
        self, ops: Ops, hypers: Mapping[str, Any], count: Any, index: Any
    ) -> dict[str, Any]:
        """Run `scalars`, on Python numbers or the backend's own scalars."""
        return call_on_scalars(ops, self.scalars, {**hypers, "count": count, "index": index})

    def initial_values(self, ops: Ops, hypers: Mapping[str, Any]) -> dict[str, Any]:
        """Run `initial`, on Python numbers or the backend's own scalars."""
        return call_on_scalars(ops, self.initial, hypers)

    @cached_property
    def _inputs(self) -> frozenset[str]:
        rest = [node for name, node in self.outputs.items() if name != "param"]
        return frozenset(node.attrs[0] for node in ordered(rest) if node.op == "input")

    @cached_property
    def _scalars(self) -> dict[Node, str]:
        """Names for the per-step floats that the rest of the graph reads."""
        graph = ordered(self.outputs.values())
        floats = {node for node in graph if node.level == Level.STEP and node.dtype in FORMATS}
        read = [node for node in ordered(self.outputs.values(), floats) if node in floats]
        return {node: f"s{at}" for at, node in enumerate(read)}


class NormProgram(NamedTuple):
    """The norm of gradients of one dtype: passes whose totals add up over any number of tensors."""

    passes: tuple[Pass, ...]
    finish: Function  # From the totals to the "norm".
    totals: dict[Node, str]


_PROGRAMS: dict[tuple[Any, ...], Program] = {}


def program_for(rule: "Rule", dtype: str, grad_dtype: str | None = None) -> Program:
    """The program of a rule. Rules that differ only in their numbers share one."""
    key = (rule._structure, dtype, grad_dtype or dtype)
    if key not in _PROGRAMS:
        _PROGRAMS.setdefault(key, _trace(rule, dtype, grad_dtype or dtype))
    return _PROGRAMS[key]


@cache
def norm_program(grad_dtype: str, work: str) -> NormProgram:
    result = norm(load(symbol("grad", real(grad_dtype), Level.ELEMENT), work)).node
    totals = name_totals([result])
    finish = Function.cut({"norm": result}, totals)
    return NormProgram(cut_passes({}, totals, {}, set())[:-1], finish, totals)


def _trace(rule: "Rule", dtype: str, grad_dtype: str) -> Program:
    work = working(dtype)
    slots = _slot_dtypes(rule, dtype)
    h = _hyper_symbols(rule, work)

    def operand(name: str, stored: str) -> Value:
        return load(symbol(name, real(stored), Level.ELEMENT), work)

    p, g = operand("param", dtype), operand("grad", grad_dtype)
    s = SimpleNamespace(**{name: operand(name, stored) for name, stored in slots.items()})
    if rule.maximize:
        g = -g
    if rule.clip:
        g = clipped(rule.clip, g, h.clip_limit, h.clip_eps, symbol("grad_norm", work, Level.TENSOR))
    if rule.decay == "l2":
        g = where(h.weight_decay == 0, g, g + h.weight_decay * p)
    u = rule._update(p, g, s, h)

    outputs = {name: store(getattr(s, name), real(stored)) for name, stored in slots.items()}
    initial = {
        name: store(getattr(h, start) if start else constant(0, work), real(slots[name]))
        for name, start in rule._slots().items()
    }
    carry = None
    if dtype in HALF and rule.kahan:
        slots["carry"] = "int16"
        initial["carry"] = constant(0, "int16")
        carry = symbol("carry", "int16", Level.ELEMENT)
    outputs |= add_update(p, u, real(dtype), carry)
    return Program(work, slots, Function.cut(_nodes(initial)), _nodes(outputs))


def _slot_dtypes(rule: "Rule", dtype: str) -> dict[str, str]:
    if dtype in COMPLEX:
        return dict.fromkeys(rule._slots(), dtype)
    if isinstance(rule.slot_dtype, str):
        return dict.fromkeys(rule._slots(), rule.slot_dtype)
    chosen = dict(rule.slot_dtype or ())
    return {name: chosen.get(name, working(dtype)) for name in rule._slots()}


def _hyper_symbols(rule: "Rule", work: str) -> SimpleNamespace:
    h = SimpleNamespace(t=symbol("count", "int32", Level.STEP) + 1)
    for name in rule._hypers:
        live = load(symbol(name, work, Level.STEP), work)
        setattr(h, name, constant(0, work) if name in rule._absent else live)
    if rule.schedule:
        h.lr = h.lr * _schedule.factor(rule.schedule, work)
    return h


def _nodes(values: Mapping[str, Value]) -> dict[str, Node]:
    return {name: value.node for name, value in values.items()}


def call_on_scalars(ops: Ops, function: Function, values: Mapping[str, Any]) -> dict[str, Any]:
    """Run a function on values that are first converted to the dtypes that it reads."""
    inputs = function.inputs.items()
    return ops.call(function, {name: ops.constant(values[name], dtype) for name, dtype in inputs})


def _can_be_stored_early(slot: str, outputs: dict[str, Node], work: str) -> bool:
    """Whether later passes can read the slot's new value in place of computing it again."""
    elsewhere = ordered(outputs.values(), stop={outputs[slot]})
    old_value_is_read = any(node.op == "input" and node.attrs == (slot,) for node in elsewhere)
    return outputs[slot].dtype == work and not old_value_is_read
