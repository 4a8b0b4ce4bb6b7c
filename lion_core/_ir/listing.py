"""A function of primitives as text, for people to read."""

from collections.abc import Iterator

from .graph import Function

_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "bitwise_and": "&",
    "shift_right": ">>",
}


def listing(function: Function, numbers: Iterator[int], known: dict[str, str]) -> list[str]:
    """A line for each primitive but the flushes, which follow nearly all of them.

    `known` has what earlier listings call the inputs, and learns that of the outputs.
    """
    lines: list[str] = []
    shown: list[str] = []
    for op, _, places, attrs in function.code:
        args = [shown[place] for place in places]
        if op in ("input", "constant", "flush"):
            shown.append(args[0] if args else known.get(attrs[0], str(attrs[0])))
            continue
        if op in _INFIX:
            expression = f" {_INFIX[op]} ".join(args)
        else:
            args += [str(x) for x in attrs if op.endswith("cast") or isinstance(x, tuple | bool)]
            expression = f"{op}({', '.join(args)})"
        shown.append(f"%{next(numbers)}")
        lines.append(f"{shown[-1]} = {expression}")
    known |= {name: shown[place] for name, place in function.results}
    return lines
