"""What the reader of each format is told, and what it returns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lion_core import Rule
from lion_core._util.lazy import Stored

from ..snapshot import Reading, Scheduled


class Given(NamedTuple):
    """What the user adds to the checkpoint. See `convert`."""

    names: Any
    weights: str | None
    optimizer: str | None
    rule: Rule | None


class Run(NamedTuple):
    """A checkpoint's content. Each tensor's rule has the live lr.

    Attributes:
        base_lrs: By tensor, the lr that the framework's scheduler started from, if one moves it.
        schedules: By tensor, our equal of that scheduler.
        scheduler: The counters of a torch scheduler.
        lacks: By the argument of `convert` that can supply it, what the checkpoint does not say.
    """

    framework: str
    count: int | None  # type: ignore[assignment]  # It hides `tuple.count`.
    readings: dict[str, Reading]
    untrained: Mapping[str, Stored]
    base_lrs: Mapping[str, float | None] = {}
    schedules: Mapping[str, Scheduled] = {}
    scheduler: dict[str, Any] | None = None
    lacks: Mapping[str, str] = {}
