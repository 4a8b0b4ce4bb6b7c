"""A measure of work that does not depend on the machine."""

import sys
from pathlib import Path

import lion_core

_OURS = str(Path(lion_core.__file__).parents[1] / "lion_")


def lines_run(function):
    """How many lines of the suite's packages the function runs, and its result."""
    count = 0

    def on_line(frame, event, argument):
        nonlocal count
        count += 1
        return on_line

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(_OURS) else None)
    try:
        result = function()
    finally:
        sys.settrace(previous)
    return count, result
