"""Refusing a pickle that would take too long or too much memory, before anything is built.

A few bytes can stand for a great deal: tuples that share their children take exponential time to
hash, and deep ones overflow the C stack. So the opcodes are first followed on a stack of sizes.
"""

import pickletools
from typing import NamedTuple

#: Lists, tuples, dicts, sets and instances.
MAX_OBJECTS = 1_000_000
#: More, for each tensor or shard that the checkpoint has. torch pickles 6 or 15 for one.
OBJECTS_PER_TENSOR = 20
#: Python's own pickler stops before it, at the default limit on recursion.
MAX_DEPTH = 1000
#: The opcodes that are allowed for each object, which bounds the numbers and strings.
_OPCODES = 10
#: What a name of a class, and a byte of a string that is used again, count as, in opcodes.
_CLASS, _BYTE = 200, 1 / 64

_ROLES = {
    "get": "GET BINGET LONG_BINGET",
    "put": "PUT BINPUT LONG_BINPUT MEMOIZE",
    "mark": "MARK",
    "make": "EMPTY_LIST EMPTY_TUPLE EMPTY_DICT EMPTY_SET LIST TUPLE TUPLE1 TUPLE2 TUPLE3 DICT "
    "FROZENSET REDUCE NEWOBJ NEWOBJ_EX OBJ INST",
    "fill": "APPEND APPENDS SETITEM SETITEMS ADDITEMS",
    "build": "BUILD",
    "class": "GLOBAL STACK_GLOBAL EXT1 EXT2 EXT4",
    "drop": "POP POP_MARK",
    "copy": "DUP",
    "stop": "STOP",
    "none": "PROTO FRAME BINPERSID READONLY_BUFFER",
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names.split()}
_PREFIXES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


class _Opcode(NamedTuple):
    """Its argument has `width` bytes, a `prefix` that says how many, or `lines` of text.

    Attributes:
        takes: The items that it takes from the stack, or -1 for all since the last mark.
    """

    role: str
    width: int
    prefix: int
    lines: int
    takes: int


def _described(opcode: pickletools.OpcodeInfo) -> _Opcode:
    role, n = _ROLE_OF.get(opcode.name, "value"), opcode.arg.n if opcode.arg else 0
    lines = (n == pickletools.UP_TO_NEWLINE) + (opcode.name in ("GLOBAL", "INST"))
    marked = pickletools.markobject in opcode.stack_before
    takes = -1 if marked else len(opcode.stack_before) - (role in ("fill", "build"))
    return _Opcode(role, max(n, 0), _PREFIXES.get(n, 0), lines, takes)


_TABLE = {ord(opcode.code): _described(opcode) for opcode in pickletools.opcodes}


def check(data: bytes, tensors: int = 0) -> None:
    """Raises ValueError past a limit."""
    try:
        _follow(data, MAX_OBJECTS + OBJECTS_PER_TENSOR * tensors)
    except (IndexError, KeyError):
        raise ValueError("its pickle breaks off, or is not in Python's format") from None


def _follow(data: bytes, limit: int) -> None:
    """One flat loop, since a call for each opcode would double the time.

    An item is its size with all that it shares written out, and its depth. An instance hides its
    state, which is neither hashed nor printed.
    """
    stack: list[list[float]] = []
    memo: dict[int, list[float]] = {}
    marks, scalar = list[int](), [1.0, 0.0]
    at, objects, work, most = 0, 0, 0.0, limit * _OPCODES
    while objects <= limit and work <= most:
        role, width, prefix, lines, takes = _TABLE[data[at]]
        start = at + 1
        if prefix:
            width = prefix + int.from_bytes(data[start : start + prefix], "little")
        while lines:
            width, lines = (data.find(b"\n", start + width) + 1 or len(data)) - start, lines - 1
            if start + width >= len(data):
                raise IndexError
        at, work = start + width, work + 1
        if role == "value":
            stack.append(scalar if width < 64 else [width * _BYTE, 0])
        elif role in ("put", "get"):
            argument = data[start:at]
            is_text = data[start - 1] in b"pg"
            key = int(argument) if is_text else int.from_bytes(argument, "little")
            if role == "get":
                stack.append(memo[key])
                work += stack[-1][0] - 1
            elif key > work:  # A table of that size would be allocated.
                raise ValueError(f"its pickle numbers an object {key}, past the limit for so few")
            else:
                memo[key if width else len(memo)] = stack[-1]
        elif role == "make" and not takes:
            stack.append([1, 1])
            objects += 1
        elif role == "drop" and marks and marks[-1] == len(stack):
            marks.pop()
        elif role == "mark":
            marks.append(len(stack))
        elif role == "copy":
            stack.append(stack[-1])
            work += stack[-1][0]
        elif role == "stop":
            return
        elif role != "none":
            first = marks.pop() if takes < 0 else len(stack) - takes
            size, depth = 0.0, 0.0
            for own_size, own_depth in stack[first:]:
                size += own_size
                depth = own_depth if own_depth > depth else depth
            del stack[first:]
            if depth >= MAX_DEPTH:
                raise ValueError(f"its pickle nests more than {MAX_DEPTH} levels deep, the limit")
            if role == "make":
                stack.append([size + 1, depth + 1])
                objects += 1
            elif role == "class":
                stack.append([1, 0])
                work += _CLASS
            elif role != "drop" and (filled := stack[-1]) is not scalar:
                filled[:] = filled[0] + size * (role == "fill"), max(filled[1], depth + 1)
    raise ValueError(
        f"its pickle has more than {limit:,} objects or {most:,} values, the limit, "
        "where what is shared counts each time that it is used"
    )
