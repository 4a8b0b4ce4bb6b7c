"""Kernels of one program, which put a step's numbers on the device."""

from ..._ir.graph import Function
from .text_ops import Source, TextOps


def scalar_source(function: Function, numbers: tuple[str, ...]) -> Source:
    """A kernel in which each program writes the function's outputs to its row of "_out".

    Inputs among the `numbers` are passed as the bits of a float64, and the others as pointers to
    an element for each program.
    """
    ops = TextOps()
    inputs = {
        name: ops.cast(ops.bitcast(ops.assign(f"{name}.to(tl.int64)", "int64"), "float64"), dtype)
        if name in numbers
        else ops.read(f"{name} + tl.program_id(0)", dtype)
        for name, dtype in function.inputs.items()
    }
    for at, result in enumerate(function(ops, inputs).values()):
        ops.line(f"tl.store(_out + {len(function.outputs)} * tl.program_id(0) + {at}, {result})")
    return ops.finish(["_out", *function.inputs], numbers)


def upload_source(words: int) -> Source:
    """A kernel of one program, which writes its int64 arguments to the array "_out"."""
    ops, names = TextOps(), [f"word{at}" for at in range(words)]
    for at, name in enumerate(names):
        ops.line(f"tl.store(_out + {at}, {name})")
    return ops.finish(["_out", *names], names)
