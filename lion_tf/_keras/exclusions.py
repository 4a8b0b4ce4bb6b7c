"""Exclusions from weight decay that are saved with an optimizer, and found again on loading."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

from lion_core._backend import NoDecay, Rule, listed, tensor_rules

from .._backends.base import Parameter


@dataclass(frozen=True)
class Exclusions:
    """The variables that Keras's `exclude_from_weight_decay` names.

    Attributes:
        names: The patterns of `var_names`.
        paths: The paths of the variables in `var_list`, which stand for them until the build,
            and when a reloaded model trains another number of variables.
        listed: After the build, whether each variable is in `var_list`. A reloaded model has its
            variables in the same order, but may name them differently.
    """

    names: Sequence[str] = ()
    paths: Sequence[str] = ()
    listed: Sequence[bool] = ()

    def located(self, paths: Sequence[str]) -> Self:
        """These exclusions from a config, with `listed` filled in for the variables at `paths`."""
        if len(self.listed) == len(paths) or not (self.paths or self.listed):
            return self
        found = [[path for path in paths if _same_variable(saved, path)] for saved in self.paths]
        chosen = {matches[0] for matches in found if len(matches) == 1}
        if self.listed or any(len(matches) != 1 for matches in found):
            warnings.warn(
                "exclude_from_weight_decay was saved with other variables than these. By their "
                f"paths, its var_list now holds {listed(sorted(chosen)) if chosen else 'none'}.",
                stacklevel=2,
            )
        return replace(self, listed=[path in chosen for path in paths])

    def of(self, variables: Sequence[Any]) -> list[bool]:
        """Whether each is excluded. As in Keras, patterns see its name and not its path."""
        pairs = zip(variables, self.listed or [False] * len(variables), strict=True)
        return [out or any(re.search(name, v.name) for name in self.names) for v, out in pairs]


def decayed_rules(rule: Rule, parameters: Sequence[Parameter], out: Sequence[bool]) -> list[Rule]:
    """Each parameter's rule, after `no_decay`, and without decay for those that are left `out`."""
    rule = rule._for_model({p.path: p.shape for p in parameters})
    rules = tensor_rules(rule, [p.path for p in parameters], [len(p.shape) for p in parameters])
    undecayed = cache(lambda own: own._with(weight_decay=0.0))
    return [undecayed(own) if x else own for own, x in zip(rules, out, strict=True)]


def without_unmatched(no_decay: NoDecay | None, paths: Sequence[str]) -> NoDecay | None:
    """`no_decay` without the patterns that match no path, each of which gives a warning."""
    if no_decay is None:
        return None
    names = [name for name in no_decay.names if any(re.search(name, path) for path in paths)]
    for name in no_decay.names:
        if name not in names:
            warnings.warn(
                f"Dropping the no_decay pattern {name!r}: it matches no trainable variable.",
                stacklevel=2,
            )
    return replace(no_decay, names=names) if names or no_decay.max_rank is not None else None


def _same_variable(a: str, b: str) -> bool:
    """Loading a model may add its name in front of a path, or drop it."""
    return f"/{a}".endswith(f"/{b}") or f"/{b}".endswith(f"/{a}")
