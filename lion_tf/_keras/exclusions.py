"""Exclusions from weight decay that are saved with an optimizer, and found again on loading."""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from lion_core import Partition, Rule
from lion_core._util.checks import Several, regular_expression
from lion_core._util.lists import listed

from .._backends.base import Parameter
from .variables import path_of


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

    @classmethod
    def given(cls, var_list: Iterable[Any], var_names: Sequence[str]) -> Self:
        names = Several(regular_expression)("var_names", var_names)
        return cls(names, [path_of(variable) for variable in var_list])

    def config(self) -> dict[str, Any]:
        saved = {name: list(values) for name, values in asdict(self).items()}
        return {"exclusions": saved} if self.names or self.paths or any(self.listed) else {}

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


def without_unmatched(rule: Rule, parameters: Sequence[Parameter]) -> dict[str, Any]:
    """The settings of a saved rule that change, if its layers have been frozen since.

    A pattern that matches no variable is dropped with a warning, and so is a part that gets none.
    """

    def kept(names: Sequence[str], among: Sequence[Parameter], whose: str) -> list[str]:
        found = [name for name in names if any(re.search(name, p.path) for p in among)]
        for name in names:
            if name not in found:
                message = (
                    f"Dropping the {whose} pattern {name!r}: it matches no trainable variable."
                )
                warnings.warn(message, stacklevel=2)
        return found

    def no_decay_of(own: Rule) -> Any:
        if own.no_decay is None:
            return None
        names = kept(own.no_decay.names, parameters, "no_decay")
        has_any = names or own.no_decay.max_rank is not None
        return replace(own.no_decay, names=names) if has_any else None

    settings, left = {"no_decay": no_decay_of(rule)}, list(parameters)
    if isinstance(rule, Partition):
        settings["parts"] = ()
        for part in rule.parts:
            claimed = [p for p in left if part._claims(p.path, len(p.shape))]
            names = kept(part.names, parameters if claimed else (), "Partition's")
            if names or not part.names:
                own = part.rule.replace(no_decay=no_decay_of(part.rule))
                settings["parts"] += (replace(part, rule=own, names=names),)
            left = [p for p in left if p not in claimed]
    return {name: x for name, x in settings.items() if x != getattr(rule, name)}


def _same_variable(a: str, b: str) -> bool:
    """Loading a model may add its name in front of a path, or drop it."""
    return f"/{a}".endswith(f"/{b}") or f"/{b}".endswith(f"/{a}")
