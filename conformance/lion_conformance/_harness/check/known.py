"""An adopter's list of known failures. It is strict: an entry that passes has to be removed."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from ..._common.files import decoded, read_bytes
from .outcome import Outcome

Source = Iterable[str] | os.PathLike[str]


class KnownFailures:
    """Entries are a vector's name, or `backend/mode:name` for one mode only."""

    def __init__(self, source: Source, names: Collection[str], modes: Collection[str] = ()) -> None:
        """`source` holds the entries, or is the path of a file with one a line and # comments."""
        if isinstance(source, str):
            raise TypeError("known_failures must be a list of names, or a pathlib.Path, not a str")
        if isinstance(source, os.PathLike):
            # Names are ASCII, so a comment may be in any code page.
            text = decoded(read_bytes(Path(source), "list of known failures"), "replace")
            lines = text.splitlines()
            source = filter(None, (line.partition("#")[0].strip() for line in lines))
        self._entries = list(dict.fromkeys(source))
        for entry in self._entries:
            mode, _, name = str(entry).rpartition(":")
            if name not in names or (mode and mode not in modes):
                raise ValueError(f"the known failure {entry!r} is not the name of a vector")

    def mark(self, outcomes: Iterable[Outcome], mode: str = "") -> list[Outcome]:
        """The outcomes, with the listed failures marked as known."""
        return [
            replace(x, known=x.failed and any(_names(entry, mode, x) for entry in self._entries))
            for x in outcomes
        ]

    def stale(self, by_mode: Mapping[str, Iterable[Outcome]]) -> list[str]:
        """The entries that were run, and passed every time."""
        runs = [(mode, outcome) for mode, outcomes in by_mode.items() for outcome in outcomes]
        return [
            entry
            for entry in self._entries
            if {outcome.passed for mode, outcome in runs if _names(entry, mode, outcome)} == {True}
        ]


def _names(entry: str, mode: str, outcome: Outcome) -> bool:
    return entry in (outcome.vector, f"{mode}:{outcome.vector}")


def complaint(entry: str) -> str:
    return f"{entry} is listed as a known failure, but it passes: remove it from the list"
