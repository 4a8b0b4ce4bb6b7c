"""What the subcommands share: exit codes, progress, tables, errors and JSON."""

import dataclasses
import json
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from lion_core import Rule
from lion_core._util.lists import one_line

AGREES, DIFFERS, COULD_NOT_RUN = 0, 1, 2

#: Of every subcommand's `--json`. It rises when a field is removed or changes its meaning.
JSON_VERSION = 1

_SECONDS_BETWEEN_LOG_LINES = 10
_ERROR_LINES, _ERROR_WIDTH = 20, 1000
#: The characters of a table's cell or a paragraph.
LONGEST_TEXT = 10_000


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


def print_table(rows: Sequence[Sequence[object]], longest: int = LONGEST_TEXT) -> None:
    """The first row is the heading."""
    texts = [[one_line(cell, longest) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print("  ".join(cells).rstrip())


def print_error(message: str) -> None:
    """Messages quote their input, which may be of any length and hold any character."""
    lines = message.split("\n", _ERROR_LINES - 1)
    print(*(one_line(line, _ERROR_WIDTH) for line in lines), sep="\n", file=sys.stderr)


def print_json(exit_code: int, fields: Mapping[str, Any]) -> None:
    """Rules and their records, such as a `Clip`, take the form that `Rule.to_json` gives them."""
    whole = {"version": JSON_VERSION, "exit_code": exit_code, **fields}
    print(json.dumps(whole, indent=1, allow_nan=False, default=_record))


def as_in_a_rule(setting: str, value: Any) -> Any:
    """A setting's value for `print_json`. A rule holds a dtype for each slot as pairs."""
    return dict(value) if setting == "slot_dtype" and isinstance(value, tuple) else value


def _record(value: Any) -> dict[str, Any]:
    return value._to_saved() if isinstance(value, Rule) else dataclasses.asdict(value)
