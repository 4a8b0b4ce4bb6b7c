"""What matching two sets of weights yields."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lion_core._util.lists import shortened


class Link(NamedTuple):
    """Where one target tensor comes from.

    Attributes:
        sources: The names of the source tensors.
        arrange: From arrays shaped like those, to the array shaped like the target.
        whole: Whether the target is all of one source: neither split nor joined.
        how: "values", "name", "structure" or "mapping".
        verified: Whether the sources' weights, so arranged, are the target's.
    """

    sources: tuple[str, ...]
    arrange: Callable[..., np.ndarray]
    whole: bool
    how: str
    verified: bool

    def apply(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """The target's array, from weights, gradients or a slot by source name. May be a view."""
        return np.asarray(self.arrange(*(arrays[name] for name in self.sources)))


class Matching(NamedTuple):
    """The outcome, by target name. A target that the mapping skips is in neither dict.

    Attributes:
        links: The targets that are settled.
        problems: For each other target, a sentence that says why not, with the candidates.
        unused: The sources that no link reads.
        drafts: For each problem, what its entry in a mapping has to choose from.
        assumed: By target, the other layout, where one was taken for being its library's default.
    """

    links: dict[str, Link]
    problems: dict[str, str]
    unused: list[str]
    drafts: Mapping[str, Any] = {}
    assumed: Mapping[str, Callable[..., np.ndarray]] = {}

    def check(self) -> None:
        """Raise ValueError unless every target is settled."""
        if self.problems:
            lines = [f"{name!r} {problem}" for name, problem in self.problems.items()]
            heading = f"cannot tell where {len(lines)} of the target's tensors come from:"
            raise ValueError("\n  ".join([heading, *shortened(lines)]))
