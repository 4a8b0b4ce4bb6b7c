"""A line of progress on stderr, for work that turns out to be long."""

import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")

#: Seconds before the first line, and between lines.
PATIENCE = 2.0


def progress(items: Collection[T], doing: str) -> Iterator[T]:
    """The items. Quick work prints nothing."""
    shown, last = False, time.monotonic()
    end = "\r" if sys.stderr.isatty() else "\n"
    for done, item in enumerate(items):
        if time.monotonic() - last >= PATIENCE:
            print(f"lion-suite: {doing}: {done} of {len(items)}", end=end, file=sys.stderr)
            shown, last = True, time.monotonic()
        yield item
    if shown:
        print(f"lion-suite: {doing}: {len(items)} of {len(items)}", file=sys.stderr)
