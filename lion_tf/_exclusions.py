"""Keras's `exclude_from_weight_decay`, in a form that can be saved with the optimizer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Exclusions:
    """The variables whose weight decay is 0.

    Attributes:
        names: The patterns of `var_names`.
        paths: The paths of the variables in `var_list`, which stand for them until the build.
        listed: After the build, whether each variable is in `var_list`. A reloaded model has its
            variables in the same order, but may name them differently.
    """

    names: Sequence[str] = ()
    paths: Sequence[str] = ()
    listed: Sequence[bool] = ()

    def located(self, paths: Sequence[str]) -> Self:
        """These exclusions from a config, with `listed` filled in for the variables at `paths`."""
        if self.listed and len(self.listed) != len(paths):
            raise ValueError(
                f"the saved exclusions from weight decay are for {len(self.listed)} variables, "
                f"but there are {len(paths)}: call exclude_from_weight_decay again"
            )
        if self.listed or not self.paths:
            return self
        for saved in self.paths:
            if sum(_same_variable(saved, path) for path in paths) != 1:
                raise ValueError(
                    f"{saved!r} is excluded from weight decay, but is not the path of exactly one "
                    "variable: build the optimizer before saving it"
                )
        listed = [any(_same_variable(saved, path) for saved in self.paths) for path in paths]
        return replace(self, paths=(), listed=listed)

    def excludes(self, at: int, name: str) -> bool:
        """Whether a variable is excluded. As in Keras, patterns see its name and not its path."""
        listed = bool(self.listed) and self.listed[at]
        return listed or any(re.search(pattern, name) for pattern in self.names)


def _same_variable(a: str, b: str) -> bool:
    """Loading a model may add its name in front of a path, or drop it."""
    return f"/{a}".endswith(f"/{b}") or f"/{b}".endswith(f"/{a}")
