"""A rule given on the command line."""

import ast
import math
from pathlib import Path
from typing import Any

from lion_core import Clip, NoDecay, Part, Partition, Rule, Schedule
from lion_core._frontend import BUILT_IN, RULES

from .._common.files import read_rule
from .._common.targets.text import arguments_of

_MAKERS: dict[str, Any] = {kind.__name__: kind for kind in (Clip, NoDecay, Part, Schedule)}
_MAKERS["Partition.muon"] = Partition.muon


def rule_named(name: str) -> type[Rule] | None:
    """Ours go by their name in any case of letters."""
    alike = (kind for own, kind in BUILT_IN.items() if own.lower() == name.lower())
    return RULES.get(name) or next(alike, None)


def rule_file(text: str | None) -> Path | None:
    return Path(text) if text and text.lower().endswith(".json") else None


def parse_rule(text: str) -> Rule:
    """A rule from its name, from a call with literal arguments, or from the path of its JSON."""
    if path := rule_file(text):
        return read_rule(path)
    if kind := rule_named(text.strip()):
        return kind()
    try:
        call = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        call = None
    rule = _evaluate(call) if isinstance(call, ast.Call) and _maker(call) else None
    if not isinstance(rule, Rule):
        raise ValueError(
            f"{text!r} is not a rule. Give one of {', '.join(BUILT_IN)}, a call such as "
            "\"AdamW(lr=1e-3, like='keras')\", or a .json file. For your own, add --import MODULE"
        )
    return rule


def parse_setting(name: str, text: str) -> Any:
    """A literal, or a call such as `Clip(value=1.0)`."""
    try:
        return _evaluate(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{name} must be written as in Python, got {text!r}") from None


def _maker(call: ast.Call) -> Any:
    """One of our own classes, or None. No other code runs."""
    name = ast.unparse(call.func).removeprefix("lion_core.")
    return rule_named(name) or _MAKERS.get(name)


def _evaluate(node: ast.expr) -> Any:
    """Literals and calls of our own classes, also within each other, as `repr` writes them."""
    if isinstance(node, ast.Call) and (make := _maker(node)):
        positional, named = arguments_of(node)
        return make(*map(_evaluate, positional), **{k: _evaluate(v) for k, v in named.items()})
    if isinstance(node, ast.List | ast.Tuple):
        return (list if isinstance(node, ast.List) else tuple)(map(_evaluate, node.elts))
    if isinstance(node, ast.Name) and node.id == "inf":
        return math.inf
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise ValueError(f"a rule's arguments must be literals, got {ast.unparse(node)}") from None
