"""From a rule to its program: all that happens around the formula, in the order of the spec."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from contextvars import copy_context
from itertools import product
from typing import Any

from .._clip import clipped
from .._define.definition import Definition
from .._define.slot import UNSET, Axes, Slot, slot_shape
from .._ir.graph import Extents, Function, Level, Node, ordered
from .._ir.model import flattened
from .._ir.ops import BLOCK
from .._ir.shapes import FORM, MATRIX, Form, ShapeNeeded, broadcast, extents, reshape
from .._ir.storage import Rounding, add_update, carried, load, stochastic, store
from .._ir.symbol import WORK, MaskedSymbol
from .._ir.value import Value, constant, sign, symbol, where
from .._util.dtypes import COMPLEX, HALF, real, working
from . import formula, schedule, swapping
from .program import Program
from .totals import GRAD_NORM
from .variants import as_part

#: None where the formula needs the tensor's form.
_PROGRAMS: dict[tuple[Any, ...], Program | None] = {}
#: By their graph, so that shapes which the formula treats alike are updated together.
_ALIKE: dict[tuple[Any, ...], Program] = {}
_SHARED: dict[tuple[Any, ...], dict[str, Node]] = {}
_MOST_AXES = 8
_COUNT = symbol("count", "int32", Level.STEP)


def program_for(
    rule: Definition, dtype: str, grad_dtype: str | None = None, form: Form | None = None
) -> Program:
    """The program of a rule. Rules that differ only in their numbers share one.

    Without a form, a rule that reads shapes answers for some tensor that it accepts. That tells
    what the formula reads, but is no program to run. 8-bit slots need a form too, as a tensor that
    is smaller than a block has none.
    """
    for prefix, part in rule._parts.items():  # A tensor's own partition has only one.
        return as_part(program_for(part, dtype, grad_dtype, form), prefix)
    if form and rule._has_int8 and math.prod(form.shape) < BLOCK:
        rule = rule._without_int8
    key: tuple[Any, ...] = (rule._structure, dtype, grad_dtype or dtype)
    if key not in _PROGRAMS:
        _PROGRAMS.setdefault(key, _attempt(rule, *key[1:], None, None))
    if program := _PROGRAMS[key]:
        return program
    if form is None:
        return _for_some_tensor(rule, dtype, grad_dtype)
    if not (program := _PROGRAMS.get(key + form[:2])):
        if dtype in COMPLEX:
            tensor = repr(form.path) if form.path else "a tensor"
            raise TypeError(f"{rule._name} works along axes, so {tensor} cannot be {dtype}")
        flat = _attempt(rule, *key[1:], form, None)
        program = flat or _attempt(rule, *key[1:], form, extents(len(form.shape)))
        assert program
        if _SHARED.setdefault(key, program.shared) != program.shared:
            raise formula.mistake(rule, "a shared slot cannot depend on a tensor's shape")
        graph = (*program.slots.items(), program.initial, *program.outputs.values())
        graph += (*program.totals.items(),)
        program = _ALIKE.setdefault(key + graph, program)
        program = _PROGRAMS[key + form[:2]] = program.of_shape(() if flat else form.shape)
    return program


def programs_with_shared_slots(rule: Definition, dtype: str) -> list[Program]:
    """As `program_for` without a form, of a partition's rules or else of the rule itself."""
    if parts := rule._parts.items():
        return [as_part(program_for(x, dtype), prefix) for prefix, x in parts if x._shared]
    return [program_for(rule, dtype)] if rule._shared else []


def reads_shapes(rule: Definition) -> bool:
    """Whether the formula, or its slots, depend on a tensor's shape."""
    if rule._parts:
        return any(map(reads_shapes, rule._parts.values()))
    program_for(rule, "float32")
    return _PROGRAMS[rule._structure, "float32", "float32"] is None


def stored_slots(rule: Definition, programs: Iterable[Program]) -> list[str]:
    """The slots in a state for tensors with these programs: the formula's, and any carry."""
    programs = dict.fromkeys(programs) or [program_for(rule, "float32")]
    return list(dict.fromkeys(name for program in programs for name in program.slots))


def _for_some_tensor(rule: Definition, dtype: str, grad_dtype: str | None) -> Program:
    for length, rank in product((MATRIX.shape[0], 0), range(2, _MOST_AXES + 1)):  # All divide 0.
        with suppress(ValueError):
            return program_for(rule, dtype, grad_dtype, Form((length,) * rank))
    return program_for(rule, dtype, grad_dtype, MATRIX)


def _attempt(*arguments: Any) -> Program | None:
    try:
        return copy_context().run(_trace, *arguments)
    except ShapeNeeded:
        return None


def _trace(
    rule: Definition, dtype: str, grad_dtype: str, form: Form | None, shape: Extents | None
) -> Program:
    """The formula may read the `form`. The graph has shapes if there is a `shape`."""
    FORM.set(form)
    WORK.set(work := working(dtype))
    hypers = _hypers(rule, work)
    declared = formula.declared_slots(rule, formula.symbolic(rule, hypers))
    starts = {name: start for name, (slot, start) in declared.items() if slot.shared}
    declared = {name: about for name, about in declared.items() if name not in starts}
    axes = {name: slot.axes for name, (slot, _) in declared.items() if slot.axes is not None}
    if shape is None and any(axes.values()):
        raise ShapeNeeded
    slots = {name: _slot_dtype(rule, name, slot, dtype) for name, (slot, _) in declared.items()}
    if rule.schedule:
        hypers["lr"] = hypers["lr"] * schedule.factor(rule.schedule, work)

    def operand(name: str, kind: str) -> Value:
        return _operand(name, kind, axes.get(name), shape)

    # What the formula reads.
    p, g = load(operand("param", dtype), work), load(operand("grad", grad_dtype), work)
    old = {name: load(operand(name, kind), work) for name, kind in slots.items()}
    old |= {name: symbol(name, work, Level.STEP).flushed() for name in starts}
    firsts = [name for name, (slot, _) in declared.items() if slot.first_weights]
    for name in firsts:  # A state that was reset by zeroing it has lost the mark.
        least = where(_COUNT.cast(work) == 0, constant(-math.inf, work), UNSET)
        old[name] = where(old[name] >= least, p, old[name])
    carry = operand("carry", "int16") if dtype in HALF and rule.kahan else None

    # What it gives.
    if rule._swapping:
        weights = swapping.new_weights(rule, hypers, p, g, old, _COUNT, carry, real(dtype))
        new = old | {"update": weights}
    else:
        if rule._scheduled and rule._evaluates:
            _check_evaluate(rule, hypers, p, old)
        old["carry"] = constant(0, work) if carry is None else carried(p, carry, dtype)
        new = _new_values(rule, hypers, p, g, old)
    for name in old.keys() & {"carry", *firsts}:
        if new.pop(name).node is not old[name].node:
            raise formula.mistake(rule, f"s.{name} cannot be assigned")
    totals = {name: new.pop(name) for name in list(new) if _is_total(name)}
    shared = {name: _single(rule, name, new.pop(name)) for name in starts}
    new = {name: _fitted(rule, name, x, old.get(name, g), g, axes) for name, x in new.items()}

    # What is stored.
    rounding = stochastic(_COUNT, g) if rule.rounding == "stochastic" else Rounding(_COUNT, None)
    outputs = {
        name: old[name].cast(real(kind))
        if name in firsts
        else store(new[name], real(kind), rounding)
        for name, kind in slots.items()
    }
    plain = {name: "float32" if kind == "int8" else real(kind) for name, kind in slots.items()}
    initial = {name: store(start, plain[name]) for name, (_, start) in declared.items()}
    if dtype == "float16":  # To round the mark would warn of an overflow.
        initial |= dict.fromkeys(firsts, constant(math.inf, work).cast(dtype))
    unrounded = {"update": new["update"]}
    if carry is not None:
        unrounded["carry"] = carry & -1  # A loop stores only what it computes.
        slots["carry"] = "int16"
        initial["carry"] = constant(0, "int16")
    outputs |= add_update(p, new["update"], real(dtype), carry, rounding)
    if rule._swapping:
        outputs["param"] = store(new["update"], real(dtype))
    if shape:
        outputs |= {name: reshape(outputs[name], slot_shape(axes[name], shape)) for name in axes}
    graphs = _nodes(outputs), _nodes(unrounded), _nodes(totals), _nodes(shared)
    first, first_shared = Function.cut(_nodes(initial)), Function.cut(_nodes(starts))
    return Program(work, real(grad_dtype), slots, axes, first, *graphs, first_shared)


def _hypers(rule: Definition, work: str) -> dict[str, Value]:
    """Each is an input, a constant 0 if its term is absent, or its own schedule's value."""
    inputs = {name: symbol(name, work, Level.STEP).flushed() for name in rule._hypers}
    absent = {name: constant(0, work) for name in inputs.keys() & rule._absent}
    return inputs | absent | {k: schedule.factor(x, work, k) for k, x in rule._schedules.items()}


def _check_evaluate(
    rule: Definition, hypers: Mapping[str, Value], p: Value, slots: Mapping[str, Value]
) -> None:
    weights = formula.weights(rule, formula.symbolic(rule, hypers), "evaluate", p, slots, _COUNT)
    read = set(ordered([weights.node]))
    if moving := [name for name in rule._schedules if hypers[name].node in read]:
        raise ValueError(
            f"{rule._name}'s {moving[0]} cannot be a Schedule: the weights to evaluate are "
            "computed from it, and would change with it"
        )


def _is_total(name: str) -> bool:
    return name == GRAD_NORM or name.startswith("_")


def _new_values(
    rule: Definition, hypers: Mapping[str, Value], p: Value, g: Value, old: Mapping[str, Value]
) -> dict[str, Value]:
    """As `formula.evaluate`. A formula that reads `weight_decay` decouples it itself."""
    lr, decay = hypers["lr"], hypers["weight_decay"]
    clip_term = {GRAD_NORM: flattened(g)} if rule.clip and rule.clip.global_norm else {}
    if rule.maximize:
        g = -g
    if rule.clip:
        norm = symbol(GRAD_NORM, g.dtype, Level.STEP).flushed()
        g = clipped(rule.clip, g, hypers["clip_limit"], hypers["clip_eps"], norm)
    if rule.decay == "l2":
        g = where(decay == 0, g, g + decay * p)

    def evaluated(depth: int, **options: Any) -> dict[str, Value]:
        own, step = formula.symbolic(rule, hypers, depth), _COUNT + 1
        vars(own).update(given | options)
        return formula.evaluate(rule, own, p, g, old, step)

    given: dict[str, Any] = {"decay": "decoupled"} if rule.decay == "cautious" else {}
    rate, bare = decay, evaluated(0) if given and decay.known is None else {}
    if bare:
        rate = where(sign(bare["update"]) * p > 0, 0, decay)
        given["weight_decay"] = MaskedSymbol(rate, decay)

    # Of a class and the parents whose `update` it calls, the first that reads the decay applies it.
    for depth in range(1, 1 + formula.layers(rule)):
        new = evaluated(depth)
        reads_decay = decay.known is None and decay.node in ordered(_nodes(new).values(), {g.node})
        if reads_decay:
            break
    if any(_is_total(name) and x is not _nodes(new).get(name) for name, x in _nodes(bare).items()):
        raise formula.mistake(rule, "no sum over the model may read a cautious weight decay")
    if rule.decay in ("decoupled", "cautious") and not reads_decay:
        new["update"] = where(decay == 0, new["update"], new["update"] - lr * rate * p)
    is_l2_too = rule.decay == "l2" and reads_decay
    if is_l2_too and _nodes(new) == _nodes(evaluated(depth, decay="decoupled")):
        raise formula.mistake(rule, 'update applies weight_decay, and decay="l2" would do so again')
    return clip_term | new


def _slot_dtype(rule: Definition, name: str, slot: Slot, dtype: str) -> str:
    if slot.axes is not None:
        return working(dtype)
    if dtype in COMPLEX or slot.first_weights:
        return dtype
    if rule.slot_dtype == "float16" and slot.second_moment and rule.rounding == "stochastic":
        return "float32"
    if isinstance(rule.slot_dtype, str):
        return rule.slot_dtype
    return dict(rule.slot_dtype or ()).get(name, working(dtype))


def _operand(name: str, dtype: str, axes: Axes, shape: Extents | None) -> Value:
    if shape:
        stored = symbol(name, dtype, Level.ELEMENT if axes is None else Level.AXES)
        return reshape(stored, slot_shape(axes, shape, keepdims=True))
    return symbol(name, real(dtype), Level.ELEMENT if axes is None else Level.TENSOR)


def _single(rule: Definition, name: str, new: Value) -> Value:
    if new.node.level > Level.STEP:
        raise formula.mistake(
            rule,
            f"the slot {name!r} is shared, but its new value differs between tensors. "
            'ex.sum, ex.norm and ex.max give one number for all with over="model"',
        )
    return new


def _fitted(
    rule: Definition, name: str, new: Value, old: Value, g: Value, axes: Mapping[str, Axes]
) -> Value:
    """A slot's new value or the update, repeated or refused if its shape is not the right one."""
    if g.shape:
        if all(n in (1, own) for n, own in zip(new.shape, old.shape, strict=False)):
            return broadcast(new, old.shape)
    elif name not in axes:
        return new if new.node.level == Level.ELEMENT else where(g == g, new, new)
    elif new.node.level < Level.AXES or axes[name]:  # With those, the tensor is a scalar.
        return new
    raise formula.mistake(
        rule,
        f"the slot {name!r} has axes={axes[name]}, but its new value varies along others. "
        "ex.mean, ex.rms and ex.norm reduce a tensor, or the axes that you give them",
    )


def _nodes(values: Mapping[str, Value]) -> dict[str, Node]:
    return {name: value.node for name, value in values.items()}
