"""Variables, loops, memory and intrinsics, on top of llvmlite's instruction builder."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

INDEX = ir.IntType(64)
BYTE_POINTER = ir.IntType(8).as_pointer()


def variable(builder: Any, start: Any) -> Any:
    """A place to load from and store to, which LLVM turns into a register."""
    with builder.goto_entry_block():
        place = builder.alloca(start.type)
    builder.store(start, place)
    return place


@contextmanager
def counting(builder: Any, start: Any, stop: Any, step: int) -> Iterator[Any]:
    """Code emitted in this block runs for each index of the range."""
    counter = variable(builder, start)
    test, body, done = (builder.append_basic_block(name) for name in ("test", "body", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    index = builder.load(counter)
    builder.cbranch(builder.icmp_signed("<", index, stop), body, done)
    builder.position_at_end(body)
    yield index
    builder.store(builder.add(index, INDEX(step)), counter)
    builder.branch(test)
    builder.position_at_end(done)


def element(builder: Any, address: Any, index: Any, kind: Any = INDEX) -> Any:
    """The pointer to one element of the array at an integer address."""
    array = builder.inttoptr(address, kind.as_pointer())
    return builder.gep(array, [INDEX(index) if isinstance(index, int) else index])


def word(builder: Any, address: Any, index: Any) -> Any:
    """One element of the int64 array at an address."""
    return builder.load(element(builder, address, index))


def local_memory(builder: Any, size: int) -> Any:
    """The address of so many bytes on the stack."""
    with builder.goto_entry_block():
        place = builder.alloca(ir.IntType(8), size)
    place.align = 64
    return builder.ptrtoint(place, INDEX)


def least(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def call(builder: Any, address: Any, *args: Any, result: Any = None) -> Any:
    """The function at an integer address."""
    kind = ir.FunctionType(result or ir.VoidType(), [INDEX] * len(args))
    return builder.call(builder.inttoptr(address, kind.as_pointer()), args)


def prefetch(builder: Any, address: Any) -> None:
    """A hint for a read into the nearest cache. It cannot fault beyond a tensor's end."""
    pointer, number = builder.bitcast(address, BYTE_POINTER), ir.IntType(32)
    intrinsic(builder, "prefetch.p0", ir.VoidType(), pointer, number(0), number(3), number(1))


def intrinsic(builder: Any, name: str, result_type: Any, *args: Any) -> Any:
    """Call `llvm.NAME`."""
    module, name = builder.module, f"llvm.{name}"
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result_type, [arg.type for arg in args]), name)
    return builder.call(module.globals[name], args)
