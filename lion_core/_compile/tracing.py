"""From a rule to its program: all that happens around the formula, in the order of the spec."""

from collections.abc import Iterable, Mapping
from contextvars import copy_context
from typing import Any

from .._clip import clipped
from .._define.definition import Definition
from .._define.slot import Axes
from .._ir.dtypes import COMPLEX, HALF, real, working
from .._ir.graph import Function, Level, Node, node, ordered
from .._ir.storage import add_update, load, store
from .._ir.symbol import WORK
from .._ir.value import Value, constant, symbol, where
from . import formula, schedule
from .program import SPREAD, Program

_PROGRAMS: dict[tuple[Any, ...], Program] = {}


def program_for(rule: Definition, dtype: str, grad_dtype: str | None = None) -> Program:
    """The program of a rule. Rules that differ only in their numbers share one."""
    key = (rule._structure, dtype, grad_dtype or dtype)
    if key not in _PROGRAMS:
        _PROGRAMS.setdefault(key, copy_context().run(_trace, rule, dtype, grad_dtype or dtype))
    return _PROGRAMS[key]


def stored_slots(rule: Definition, dtypes: Iterable[str]) -> list[str]:
    """The slots in a state for parameters of these dtypes: the formula's, and any carry."""
    programs = [program_for(rule, dtype) for dtype in set(dtypes) or ["float32"]]
    return list(dict.fromkeys(name for program in programs for name in program.slots))


def _trace(rule: Definition, dtype: str, grad_dtype: str) -> Program:
    WORK.set(work := working(dtype))
    hypers = {
        name: constant(0, work)
        if name in rule._absent
        else symbol(name, work, Level.STEP).flushed()
        for name in rule._hypers
    }
    declared = formula.declared_slots(rule, formula.symbolic(rule, hypers))
    axes = {name: slot.axes for name, (slot, _) in declared.items() if slot.axes is not None}
    slots = {name: work if name in axes else _slot_dtype(rule, name, dtype) for name in declared}
    if rule.schedule:
        hypers["lr"] = hypers["lr"] * schedule.factor(rule.schedule, work)

    p, g = _operand("param", dtype, None), _operand("grad", grad_dtype, None)
    p, g = load(p, work), load(g, work)
    old = {name: load(_operand(name, kind, axes.get(name)), work) for name, kind in slots.items()}
    new = _new_values(rule, hypers, p, g, old)
    new = {name: _shaped(rule, name, value, g, axes) for name, value in new.items()}

    outputs = {name: store(new[name], real(kind)) for name, kind in slots.items()}
    initial = {name: store(start, real(slots[name])) for name, (_, start) in declared.items()}
    carry = None
    if dtype in HALF and rule.kahan:
        slots["carry"] = "int16"
        initial["carry"] = constant(0, "int16")
        carry = symbol("carry", "int16", Level.ELEMENT)
    outputs |= add_update(p, new["update"], real(dtype), carry)
    starts = Function.cut(_nodes(initial))
    return Program(work, real(grad_dtype), slots, axes, starts, _nodes(outputs))


def _new_values(
    rule: Definition, hypers: Mapping[str, Value], p: Value, g: Value, old: Mapping[str, Value]
) -> dict[str, Value]:
    """The new slots and the "update". A formula that reads `weight_decay` decouples it itself."""
    lr, decay = hypers["lr"], hypers["weight_decay"]
    if rule.maximize:
        g = -g
    if rule.clip:
        norm = symbol("grad_norm", g.dtype, Level.TENSOR)
        g = clipped(rule.clip, g, hypers["clip_limit"], hypers["clip_eps"], norm)
    if rule.decay == "l2":
        g = where(decay == 0, g, g + decay * p)

    def evaluated(**options: str) -> dict[str, Value]:
        own, step = formula.symbolic(rule, hypers), symbol("count", "int32", Level.STEP) + 1
        vars(own).update(options)
        return formula.evaluate(rule, own, p, g, old, step)

    new = evaluated()
    reads_decay = decay.known is None and decay.node in ordered(_nodes(new).values(), {g.node})
    if rule.decay == "decoupled" and not reads_decay:
        new["update"] = where(decay == 0, new["update"], new["update"] - lr * decay * p)
    if rule.decay == "l2" and reads_decay and _nodes(new) == _nodes(evaluated(decay="decoupled")):
        raise formula.mistake(rule, 'update applies weight_decay, and decay="l2" would do so again')
    return new


def _slot_dtype(rule: Definition, name: str, dtype: str) -> str:
    if dtype in COMPLEX:
        return dtype
    if isinstance(rule.slot_dtype, str):
        return rule.slot_dtype
    return dict(rule.slot_dtype or ()).get(name, working(dtype))


def _operand(name: str, dtype: str, axes: Axes) -> Value:
    if axes:
        return symbol(SPREAD + name, dtype, Level.AXES)
    return symbol(name, real(dtype), Level.ELEMENT if axes is None else Level.TENSOR)


def _shaped(rule: Definition, name: str, new: Value, g: Value, axes: Mapping[str, Axes]) -> Value:
    """A slot's new value or the update, repeated or refused if its shape is not the right one."""
    if name not in axes:
        return new if new.node.level == Level.ELEMENT else where(g == g, new, new)
    # The same graph, from the slots as they are stored and not as they are spread.
    stored: dict[Node, Node] = {}
    uniform = {x for x in ordered([new.node], guarded=True) if x.level < Level.AXES}
    for current in ordered([new.node], uniform, guarded=True):
        if current in uniform:
            stored[current] = current
        elif current.op != "input":
            args = tuple(stored[arg] for arg in current.args)
            stored[current] = node(current.op, current.dtype, args, current.attrs)
        elif axes.get(source := current.attrs[0].removeprefix(SPREAD)) == axes[name]:
            stored[current] = symbol(source, current.dtype, Level.AXES).node
        else:
            raise formula.mistake(
                rule,
                f"the slot {name!r} has axes={axes[name]}, but its new value varies with "
                f"{source!r}, which has others. ex.mean, ex.rms and ex.norm give one number",
            )
    new, old = Value(stored[new.node]), symbol(name, g.dtype, Level.AXES)
    return where(old == old, new, new) if axes[name] and new.node.level < Level.AXES else new


def _nodes(values: Mapping[str, Value]) -> dict[str, Node]:
    return {name: value.node for name, value in values.items()}
