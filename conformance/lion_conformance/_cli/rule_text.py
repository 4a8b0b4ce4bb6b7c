"""A rule given on the command line."""

import ast
from pathlib import Path
from typing import Any

from lion_core import Clip, NoDecay, Rule, Schedule
from lion_core._define.registry import BUILT_IN, RULES

from .._common.files import read_rule
from .._common.targets.text import arguments_of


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
    if kind := rule_named(text):
        return kind()
    try:
        call = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        call = None
    if not isinstance(call, ast.Call) or not rule_named(_callee(call)):
        raise ValueError(
            f"{text!r} is not a rule. Give one of {', '.join(BUILT_IN)}, a call such as "
            "\"AdamW(lr=1e-3, like='keras')\", or a .json file. For your own, add --import MODULE"
        )
    return _evaluate(call)


def parse_setting(name: str, text: str) -> Any:
    """A literal, or a call such as `Clip(value=1.0)`."""
    try:
        return _evaluate(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{name} must be written as in Python, got {text!r}") from None


def _callee(call: ast.Call) -> str:
    return ast.unparse(call.func).removeprefix("lion_core.")


def _evaluate(node: ast.expr) -> Any:
    """Literals, and calls of our own classes. No other code runs."""
    if isinstance(node, ast.Call):
        name = _callee(node)
        records = {record.__name__: record for record in (Clip, NoDecay, Schedule)}
        if kind := rule_named(name) or records.get(name):
            positional, named = arguments_of(node)
            return kind(*map(_evaluate, positional), **{k: _evaluate(v) for k, v in named.items()})
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(f"a rule's arguments must be literals, got {ast.unparse(node)}") from None
