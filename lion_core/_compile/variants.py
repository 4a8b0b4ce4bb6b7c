"""Programs that are rewritten from another, without tracing its formula again."""

from dataclasses import replace
from functools import cache, partial

from .._ir.graph import Function, Level, Node, ordered, rewritten
from .._ir.storage import load, store
from .._ir.value import Value, symbol, where
from .program import Program


@cache
def with_scaled_gradient(program: Program, divisor: str, factor: str) -> Program:
    """Its gradient is first divided and multiplied, in its own dtype, by those hyperparameters."""
    if program.shape:
        return with_scaled_gradient(program.generic, divisor, factor).of_shape(program.shape)
    dtype, work = program.grad_dtype, program.work

    def scaled(g: Value) -> Node:
        for op, name in (("divide", divisor), ("multiply", factor)):
            number = symbol(name, work, Level.STEP).flushed()
            g = store(load(g, work).raw(op, number).flushed(), dtype)
        return g.node

    grad = symbol("grad", dtype, Level.ELEMENT).node
    shaped = [x for x in ordered(program.outputs.values()) if x.op == "reshape" and grad in x.args]
    given = {x: scaled(Value(x)) for x in [*shaped, grad]}
    return program.mapped(partial(rewritten, plain=False, given=given))


@cache
def left_unrounded(program: Program) -> Program:
    """Its "update" is in the working precision, and its carry stays as it is."""
    if program.shape:
        return left_unrounded(program.generic).of_shape(program.shape)
    return replace(program, outputs=program.outputs | program.unrounded)


@cache
def as_part(program: Program, prefix: str) -> Program:
    """With the prefix on each hyperparameter and shared slot, and its lr in proportion."""
    if program.shape:
        return as_part(program.generic, prefix).of_shape(program.shape)

    common = {"count", "index", *program.totals}

    def renamed(old: Node) -> Node:
        if old.op != "input" or old.level != Level.STEP or old.attrs[0] in common:
            return old
        own = symbol(prefix + old.attrs[0], old.dtype, Level.STEP)
        if old.attrs == ("lr",):
            lr, unit = (symbol(x, old.dtype, Level.STEP).flushed() for x in ("lr", "reference_lr"))
            own = where(own.flushed() == unit, lr, lr / unit * own.flushed())
        return own.node

    def reading_prefixed(function: Function, results: str = "") -> Function:
        code = tuple(
            step._replace(attrs=(prefix + step.attrs[0],)) if step.op == "input" else step
            for step in function.code
        )
        return Function(code, tuple((results + name, at) for name, at in function.results))

    part = program.mapped(partial(rewritten, replace=renamed, plain=False))
    return replace(
        part,
        initial=reading_prefixed(program.initial),
        shared={prefix + name: new for name, new in part.shared.items()},
        shared_initial=reading_prefixed(program.shared_initial, prefix),
    )
