"""docs/reference/rules.md: the settings, slots and formula of each rule, from its own source."""

import ast
import inspect
import json
from typing import Any

from lion_core import Rule
from lion_core._define.registry import BUILT_IN
from lion_core._define.settings import Setting
from lion_core._rules import terms
from lion_core._rules.moments import Moments
from lion_core._util import checks

from . import docstrings, rule_files
from .markdown import table

_HEAD = """# The rules

This page is part of [the spec](spec.md), and is generated from `lion_core/_rules`. Each rule also
has the [settings of every rule](spec.md#settings-of-every-rule).

A formula is Python in [the spec's arithmetic](spec.md#arithmetic). `p` is the parameter, `g` its
gradient, `s.NAME` a slot, `s.step` the step number and `self.NAME` a setting. `update` returns what
is added to `p`. Where it does not read `weight_decay`, [the step](spec.md#a-step) applies that.
A slot starts at 0 and has its parameter's shape unless it says otherwise: `axes=()` is one scalar.
Slots are stored in the order given. These parts are shared:"""
_RANGES: dict[Any, str] = {
    checks.non_negative: "at least 0",
    checks.positive: "positive",
    checks.fraction: "in [0, 1]",
    checks.decay_rate: "in [0, 1), also in float32",
    checks.flag: "boolean",
    checks.finite: "finite",
    checks.whole_number: "an integer of at least 0",
    checks.axis_numbers: "a list of axes, or null",
}


def page() -> str:
    module = ast.parse(inspect.getsource(terms))
    shared = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    shared += [node for node in _methods(Moments) if node.name != "slots"]
    kinds = [BUILT_IN[name] for name in sorted(BUILT_IN)]
    return "\n\n".join([_HEAD, _code(shared), *map(_section, kinds)]) + "\n"


def _section(kind: type[Rule]) -> str:
    common, meanings = Rule._settings(), {}
    for base in reversed(kind.__mro__[: kind.__mro__.index(Rule)]):
        meanings |= docstrings.parsed(base).fields
    rows = [
        [f"`{name}`", _values(about), f"`{json.dumps(about.default)}`", meanings.get(name, "")]
        for name, about in kind._settings().items()
        if name not in common or name in ("lr", "decay")
    ]
    parents = [base for base in reversed(kind.__mro__) if base.__name__ in rule_files.classes()]
    parts = [
        node
        for base in parents
        for node in _parts(base)
        if base is not Moments or node.name == "slots"
    ]
    last = {getattr(node, "name", "slots"): node for node in parts}
    summary, *more = docstrings.parsed(kind).paragraphs
    return "\n\n".join(
        [
            f"## {kind._name}",
            f"{summary} Its id is {kind._id}.",
            *more,
            table(["Setting", "Values", "Default", "Meaning"], rows),
            _code(list(last.values())),
        ]
    )


def _values(about: Setting) -> str:
    if isinstance(about.check, checks.OneOf):
        return ", ".join(f'`"{choice}"`' for choice in about.choices)
    if isinstance(about.check, checks.Several):
        if about.check.each is checks.whole_number:
            return "a list of integers"
        return f"{about.check.length or 'some'} numbers {_RANGES[about.check.each]}"
    if isinstance(about.check, checks.Optional):
        return f"{_values(about._replace(check=about.check.given))}, or null"
    return _RANGES[about.check]


def _body(kind: type) -> list[ast.stmt]:
    return rule_files.classes()[kind.__name__][1].body


def _methods(kind: type) -> list[ast.FunctionDef]:
    return [node for node in _body(kind) if isinstance(node, ast.FunctionDef)]


def _parts(kind: type) -> list[Any]:
    """The slots and the methods."""
    assigned = [node for node in _body(kind) if isinstance(node, ast.Assign)]
    methods = [node for node in _methods(kind) if node.name not in ("__post_init__", "_implied")]
    return [node for node in assigned if ast.unparse(node.targets[0]) == "slots"] + methods


def _code(nodes: list[Any]) -> str:
    """Without annotations and docstrings."""
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            node.returns, node.decorator_list = None, []
            node.body = node.body[1:] if ast.get_docstring(node) else node.body
            for argument in node.args.args:
                argument.annotation = None
    return "```py\n" + "\n".join(map(ast.unparse, nodes)) + "\n```"
