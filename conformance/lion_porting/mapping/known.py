"""What a live model's classes and code show, beyond its tensors' names and shapes."""

import ast
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

#: How a layer holds its weight. A transposed convolution holds either that of the convolution
#: whose "adjoint" it is, or that of a convolution over its "dilated" input.
LAYOUTS = ("table", "inputs_first", "outputs_first", "adjoint", "dilated")


class Known(NamedTuple):
    """Any of it may be missing, as it is for a checkpoint or a plain tree of arrays.

    Attributes:
        layouts: By tensor, one of `LAYOUTS`.
        in_turn: By numbered module, whether it and its namesakes run in the order of their numbers.
    """

    framework: str = ""
    layouts: Mapping[str, str] = {}
    in_turn: Mapping[str, bool] = {}


def in_turn(children: Mapping[str, str], forward: Any = None) -> dict[str, bool]:
    """`Known.in_turn` for one module's children.

    Args:
        children: Their names in the model, by attribute: "up1", or "ups.0" for one in a list.
        forward: The method that calls them. Its source is read, not run. Without one they run in
            the order given.
    """
    namesakes = defaultdict(list)
    for attribute, name in children.items():
        namesakes[re.sub(r"\d+", "", name)].append(attribute)
    found: dict[str, bool] = {}
    for group in (x for x in namesakes.values() if len(x) > 1):
        order, backwards = _uses(forward) if forward else (list(children), set())
        ran = [_numbers(children[attribute]) for attribute in order if attribute in group]
        is_reversed = any(attribute.split(".")[0] in backwards for attribute in group)
        if is_reversed or ran != sorted(ran) or len(ran) == len(group):
            found |= {children[x]: not is_reversed and ran == sorted(ran) for x in group}
    return found


def _numbers(name: str) -> list[int]:
    return [int(x) for x in re.findall(r"\d+", name)]


@lru_cache(maxsize=256)
def _uses(method: Any) -> tuple[Sequence[str], set[str]]:
    """The attributes of `self` in the order of first use, and those that it takes backwards."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    except (OSError, TypeError, SyntaxError):
        return (), set()
    turned = (node for node in ast.walk(tree) if _goes_backwards(node))
    return list(dict.fromkeys(_used(tree))), {x for node in turned for x in _used(node)}


def _used(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Subscript(ast.Attribute(ast.Name("self"), name), ast.Constant(index)):
            yield f"{name}.{index!s}"
        case ast.Attribute(ast.Name("self"), name):
            yield name
        case _:
            children = list(ast.iter_child_nodes(node))
            if isinstance(node, ast.Call):  # Its arguments come first.
                children.append(children.pop(0))
            for child in children:
                yield from _used(child)


def _goes_backwards(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("reversed")) | ast.Subscript(slice=ast.Slice(step=ast.UnaryOp())):
            return True
        case ast.Subscript(ast.Attribute(), index):  # As in `[-i]` and `[n - i - 1]`.
            return any(map(_subtracts_a_variable, ast.walk(index)))
    return False


def _subtracts_a_variable(node: ast.AST) -> bool:
    match node:
        case ast.UnaryOp(ast.USub(), term) | ast.BinOp(_, ast.Sub(), term):
            return not isinstance(term, ast.Constant)
    return False
