"""Choosing the tensors that weight decay leaves alone."""

import re
from collections.abc import Sequence, Set
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from ._util.checks import (
    Optional,
    Several,
    brief,
    checked,
    record,
    regular_expression,
    whole_number,
)
from ._util.lists import listed


@dataclass(frozen=True)
class NoDecay:
    """Tensors to exclude from weight decay: those that match a name, and those of low rank.

    `no_decay=["bias", "norm"]` is short for `no_decay=NoDecay(["bias", "norm"])`.

    Args:
        names: Regular expressions, searched for in each tensor's path as its framework spells it.
            One that matches no tensor is an error.
        max_rank: Exclude tensors with at most this many axes: 1 for biases and norm scales.
    """

    names: Sequence[str] = ()
    _: KW_ONLY
    max_rank: int | None = None
    #: In a snapshot's recipe, what finds the same tensors under another model's names.
    _origin: ClassVar[Any] = None

    def __repr__(self) -> str:
        return brief(self)

    def __post_init__(self) -> None:
        if isinstance(self.names, str):
            object.__setattr__(self, "names", (self.names,))
        elif isinstance(self.names, Set):  # As from a timm model's `no_weight_decay()`.
            object.__setattr__(self, "names", sorted(self.names, key=str))
        checked(
            self, "no_decay", names=Several(regular_expression), max_rank=Optional(whole_number)
        )
        if not self.names and self.max_rank is None:
            raise ValueError("no_decay needs names or max_rank")


def check_no_decay(name: str, value: Any) -> NoDecay | None:
    if isinstance(value, Sequence | Set):
        return NoDecay(value) if value else None  # type: ignore[arg-type]
    return record(NoDecay, 'NoDecay(max_rank=1), or patterns such as ["bias"]')(name, value)


def is_excluded(no_decay: NoDecay | None, path: str | None, rank: int) -> bool:
    """Whether one tensor is excluded. Its path is None if it has no name."""
    if no_decay is None:
        return False
    if no_decay.names and path is None:
        raise ValueError(
            "no_decay matches names, but the parameters have none: "
            "pass named parameters, or use NoDecay(max_rank=...)"
        )
    if no_decay.max_rank is not None and rank <= no_decay.max_rank:
        return True
    return any(re.search(pattern, path or "") for pattern in no_decay.names)


def exclusions(
    no_decay: NoDecay | None, paths: Sequence[str | None], ranks: Sequence[int]
) -> list[bool]:
    """Whether each of a model's tensors is excluded. Every pattern must match one."""
    result = [is_excluded(no_decay, path, rank) for path, rank in zip(paths, ranks, strict=True)]
    for pattern in no_decay.names if no_decay and paths else ():
        if not any(re.search(pattern, path or "") for path in paths):
            shown = listed([path or "" for path in paths])
            raise ValueError(f"no_decay pattern {pattern!r} matches none of {shown}")
    return result
