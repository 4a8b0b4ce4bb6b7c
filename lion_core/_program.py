"""Tracing a rule into the program that every backend runs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _schedule
from ._clip import clipped
from ._dtypes import COMPLEX, FORMATS, HALF, real, working
from ._functions import norm
from ._graph import REDUCTIONS, Function, Level, Node, operands_of, ordered
from ._ops import Ops
from ._storage import add_update, load, store
from ._value import Value, constant, symbol, where

if TYPE_CHECKING:
    from ._rule import Rule


class Pass(NamedTuple):
    """One sweep over a tensor's elements.

    Attributes:
        setup: Runs once per tensor, from the step's scalars, "grad_norm" and earlier totals to the
            values that all elements share.
        body: Runs per element, from those values and the operands ("param", "grad", the slots).
        totals: The outputs of the body that are reduced, by "largest" or "total". Parts of a tensor
            combine in the same way. The last pass has none. Other outputs are new operands.
    """

    setup: Function
    body: Function
    totals: tuple[tuple[str, str], ...]

    @property
    def operands(self) -> dict[str, str]:
        """The dtype of each operand that the pass reads."""
        return {k: v for k, v in self.body.inputs.items() if k not in self.setup.outputs}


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
        totals = _totals(stored.values())
        early = {name for name in self.slots if _can_be_stored_early(name, stored, self.work)}
        return _passes(stored, totals, self._scalars, early)

    @cache  # noqa: B019 - Programs are cached for good in any case.
    def whole(self, guarded: bool) -> Function:
        """The step of a whole tensor, from the step's scalars, "grad_norm" and the operands."""
        return Function.cut(self.outputs, self._scalars, guarded)

    @cached_property
    def grad_dtype(self) -> str:
        """The dtype of the gradient's reals."""
        return self.whole(False).inputs["grad"]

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
    totals = _totals([result])
    finish = Function.cut({"norm": result}, totals)
    return NormProgram(_passes({}, totals, {}, set())[:-1], finish, totals)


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
        h.lr = h.lr * _schedule.factor(rule.schedule, symbol("index", "int32", Level.STEP), work)
    return h


def _nodes(values: Mapping[str, Value]) -> dict[str, Node]:
    return {name: value.node for name, value in values.items()}


def call_on_scalars(ops: Ops, function: Function, values: Mapping[str, Any]) -> dict[str, Any]:
    """Run a function on values that are first converted to the dtypes that it reads."""
    inputs = function.inputs.items()
    return ops.call(function, {name: ops.constant(values[name], dtype) for name, dtype in inputs})


def _totals(outputs: Iterable[Node]) -> dict[Node, str]:
    reductions = [node for node in ordered(outputs) if node.op in REDUCTIONS]
    return {node: f"t{at}" for at, node in enumerate(reductions)}


def _can_be_stored_early(slot: str, outputs: dict[str, Node], work: str) -> bool:
    """Whether later passes can read the slot's new value in place of computing it again."""
    elsewhere = ordered(outputs.values(), stop={outputs[slot]})
    old_value_is_read = any(node.op == "input" and node.attrs == (slot,) for node in elsewhere)
    return outputs[slot].dtype == work and not old_value_is_read


def _passes(
    outputs: dict[str, Node], totals: dict[Node, str], scalars: dict[Node, str], early: set[str]
) -> tuple[Pass, ...]:
    """A pass for each stage of the totals, and a last one for the outputs that are not `early`."""
    last = max((node.stage for node in totals), default=0)
    turn = {name: node.stage if name in early else last for name, node in outputs.items()}
    passes = []
    for stage in range(last + 1):
        due = {name: node for node, name in totals.items() if node.stage == stage + 1}
        results = {name: node.args[0] for name, node in due.items()}
        results |= {name: node for name, node in outputs.items() if turn[name] == stage}
        stored = {node: name for name, node in outputs.items() if turn[name] < stage}
        setup, body = _setup_and_body(results, {**scalars, **totals}, stored)
        passes.append(Pass(setup, body, tuple((name, node.op) for name, node in due.items())))
    return tuple(passes)


def _setup_and_body(
    outputs: dict[str, Node], given: dict[Node, str], stored: dict[Node, str]
) -> tuple[Function, Function]:
    graph = ordered(outputs.values(), given | stored)
    shared = dict.fromkeys(
        arg
        for node in graph
        if node.level == Level.ELEMENT and node not in stored
        for arg in operands_of(node)
        if arg.level != Level.ELEMENT and arg.op != "constant"
    )
    names = {node: f"u{at}" for at, node in enumerate(shared)}
    setup = Function.cut({name: node for node, name in names.items()}, given)
    return setup, Function.cut(outputs, names | stored)
