"""What the user adds to a checkpoint."""

from typing import Any, NamedTuple

from lion_core import Rule


class Given(NamedTuple):
    """See `convert`."""

    names: Any
    weights: str | None
    optimizer: str | None
    rule: Rule | None
    order: str | None
    updates: int | None
