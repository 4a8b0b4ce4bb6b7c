"""What the subcommands share: exit codes, progress, tables, JSON, and rules given as text."""

import ast
import json
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lion_core import Clip, NoDecay, Rule, Schedule
from lion_core._rule import RULES

AGREES, DIFFERS, COULD_NOT_RUN = 0, 1, 2

#: Of every subcommand's `--json`. It rises when a field is removed or changes its meaning.
JSON_VERSION = 1

_SECONDS_BETWEEN_LOG_LINES = 10


class Progress:
    """A counter on stderr: rewritten in place on a terminal, and a line now and then in a log."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._start = self._logged = time.monotonic()
        self._live = sys.stderr.isatty()

    def __enter__(self) -> "Progress":
        return self

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        line = f"{done} of {total} {self._unit}, {now - self._start:.0f} s"
        if self._live:
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
        elif now - self._logged >= _SECONDS_BETWEEN_LOG_LINES:
            self._logged = now
            print(line, file=sys.stderr, flush=True)

    def __exit__(self, *exception: object) -> None:
        if self._live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """The first row is the heading."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (str(cell).ljust(width) for cell, width in zip(row, widths, strict=True))
        print("  ".join(cells).rstrip())


def print_json(fields: Mapping[str, Any]) -> None:
    print(json.dumps({"version": JSON_VERSION, **fields}, indent=1, allow_nan=False))


def rule_named(name: str) -> type[Rule] | None:
    """In any case of letters."""
    return next((kind for own, kind in RULES.items() if own.lower() == name.lower()), None)


def parse_rule(text: str) -> Rule:
    """A rule from its name, from a call with literal arguments, or from the path of its JSON."""
    if text.endswith(".json"):
        return Rule.from_json(Path(text).read_bytes())
    if kind := rule_named(text):
        return kind()
    try:
        call = ast.parse(text.strip(), mode="eval").body
    except SyntaxError:
        call = None
    if not isinstance(call, ast.Call) or not rule_named(ast.unparse(call.func)):
        raise ValueError(
            f"{text!r} is not a rule. Give one of {', '.join(RULES)}, a call such as "
            "\"AdamW(lr=1e-3, like='keras')\", or a .json file"
        )
    return _evaluate(call)


def _evaluate(node: ast.expr) -> Any:
    """Literals, and calls of our own classes. No other code runs."""
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        records = {record.__name__: record for record in (Clip, NoDecay, Schedule)}
        if kind := rule_named(name) or records.get(name):
            named = {str(keyword.arg): _evaluate(keyword.value) for keyword in node.keywords}
            return kind(*map(_evaluate, node.args), **named)
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(f"a rule's arguments must be literals, got {ast.unparse(node)}") from None
