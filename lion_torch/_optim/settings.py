"""A group's settings as a step reads them. Schedulers and users may rewrite any between steps."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lion_core import Rule
from lion_core._frontend import BUILT_IN, SharedSlots, hyperparameters
from lion_engines.torch.modes import Choice
from lion_engines.torch.unsupported import unsupported

from . import groups
from .groups import Group

#: Between 0 and 1, these decide nothing about a built-in rule, which need not be made anew.
_CYCLED = ("betas", "momentum", "weight_decay")
_NEARLY_ONE = 1 - 2.0**-24  # In float32, a larger number may be 1.
_IMMUTABLE = {float, int, bool, str, type(None)}


class Checked(NamedTuple):
    """What groups with the same `values` of all settings but the lr have in common."""

    values: list[Any]
    rule: Rule
    choice: Choice
    hypers: dict[str, float]


def checked(kind: type[Rule], group: Group, known: Sequence[Checked]) -> Checked:
    """Of a group in our own spelling. It may be one of those that are `known`."""
    values = [kind, *map(group.get, own_keys(kind))]
    if found := next((each for each in known if each.values == values), None):
        return found
    if is_device_scalar(group["lr"]):
        group = {**group, "lr": 1.0}  # To read it would wait.
    with unsupported():
        rule, choice = groups.rule_of(kind, group), Choice.of(group)
    signed = {name: float(group[name]) for name in groups.below_zero(kind, group)}
    return Checked(copy.deepcopy(values), rule, choice, rule._hypers | signed)


def own_keys(kind: type[Rule]) -> list[str]:
    return [*(name for name in kind._settings() if name != "lr"), "rule_id", *groups.MODES]


class Settings:
    """Follows the `keys` of one group, as its class spells them.

    Attributes:
        hypers: The rule's, as of the last look. The lr is read apart.
        shared: Its shared slots, if it has any. A plan sets them.
        form: All about the group that a plan depends on, beside its tensors.
    """

    def __init__(self, group: Group, keys: Sequence[str], found: Checked) -> None:
        self.checked, self.hypers, rule = found, found.hypers, found.rule
        self.shared: SharedSlots | None = None
        self._keys = [*keys, "param_names"] if rule._selectors else keys
        self._values = [
            x if type(x) in _IMMUTABLE else copy.deepcopy(x) for x in map(group.get, self._keys)
        ]
        self._cycled = [
            (at, x) for at, x in enumerate(keys) if x in _CYCLED and x in rule._settings()
        ]
        self._size = len(group["params"])
        names = rule._selectors and (rule._selectors, list(groups.names_of(group)))
        self.form = rule._structure, names, found.choice, self._size

    def follow(self, group: Group) -> bool:
        """Look again. False if the group must be read anew."""
        values = list(map(group.get, self._keys))
        return (values == self._values or self._cycle(values)) and len(
            group["params"]
        ) == self._size

    def _cycle(self, values: list[Any]) -> bool:
        """Take over numbers that a scheduler such as OneCycleLR changes at every step."""
        kind, expected, hypers = type(self.checked.rule), self._values[:], dict(self.hypers)
        for at, key in self._cycled if BUILT_IN.get(kind._name) is kind else ():
            if values[at] is not expected[at]:
                new, old = hyperparameters(key, values[at]), hyperparameters(key, expected[at])
                is_within = all(0 < x < _NEARLY_ONE for x in (*new.values(), *old.values()))
                if new and new.keys() == old.keys() and is_within:
                    expected[at] = values[at]
                    hypers |= new
        if values != expected:
            return False
        self.hypers, self._values = hypers, expected
        return True


def is_device_scalar(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.is_cpu and x.numel() == 1 and x.is_floating_point()
