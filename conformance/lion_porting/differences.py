"""The settings in which two rules compute differently."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lion_core import Adam, AdamW, Clip, Lamb, Rule
from lion_core._frontend import STORAGE, kind_and_limit, program_for, reads_shapes
from lion_core._rules.moments import Moments
from lion_core._util.checks import axis_numbers
from lion_core._util.dtypes import working


class Difference(NamedTuple):
    """A setting, or "rule" for the kind of rule, with its value on each side.

    Attributes:
        in_formula: Whether the formula itself differs, and not just a number, a schedule, a clip
            or the storage. A number counts if it decides which slots there are.
    """

    setting: str
    a: Any
    b: Any
    in_formula: bool

    def __str__(self) -> str:
        return f"{self.setting}: {self.a!r} against {self.b!r}"


@lru_cache(maxsize=256)
def differences(a: Rule, b: Rule, dtype: str = "float32") -> tuple[Difference, ...]:
    """What differs for parameters of this dtype, in the order of the rule's arguments.

    A setting is left out if it is inert on either side, as `decay` is without a weight decay.
    Numbers are compared in the working precision. Adam and AdamW are one formula.
    """
    plain_a, plain_b = _plainest(a), _plainest(b)
    if (plain_a._name, *plain_a._settings()) != (plain_b._name, *plain_b._settings()):
        return (Difference("rule", a._name, b._name, True),)
    found = []
    for name in a._settings():
        x, y = getattr(plain_a, name), getattr(plain_b, name)
        if _rounded(x, dtype) == _rounded(y, dtype):
            continue
        if _matters(plain_a, name, y, dtype) and _matters(plain_b, name, x, dtype):
            named = isinstance(x, int | str) and name not in (*STORAGE, "precision")
            adds_slot = _adds_slot(plain_a, name, y)
            given = getattr(a, name), getattr(b, name)
            shown = given if given[0] != given[1] else (x, y)
            found.append(Difference(name, shown[0], shown[1], named or adds_slot))
    return tuple(found)


def _plainest(rule: Rule) -> Rule:
    """One way to write each formula that has several, equal but for rounding."""
    if type(rule) is AdamW:
        rule = Adam(**{name: getattr(rule, name) for name in rule._settings()})
    if getattr(rule, "lr_in_buffer", False) and "momentum" in rule._absent:
        rule = rule.replace(lr_in_buffer=False)
    if isinstance(rule, Lamb) and rule.trust_ratio == "if_decayed":
        rule = rule.replace(trust_ratio="unless_no_decay" if rule.weight_decay else "never")
    if rule._scheduled.keys() & {"eps", "eps_root"}:
        return rule
    if isinstance(rule, Moments) and rule.eps_root and (rule.eps_in_root or not rule.eps):
        rule = rule.replace(eps=rule.eps + rule.eps_root, eps_in_root=True, eps_root=0.0)
    return rule


def _adds_slot(rule: Rule, name: str, other: Any) -> bool:
    is_switch = rule._settings()[name].term or name == "normuon_beta"
    return is_switch and [*rule.replace(**{name: other}).slots] != [*rule.slots]


def _rounded(value: Any, dtype: str) -> Any:
    if isinstance(value, Clip):
        value = kind_and_limit(value)
    if isinstance(value, tuple):
        return tuple(_rounded(part, dtype) for part in value)
    return float(np.dtype(working(dtype)).type(value)) if isinstance(value, float) else value


def _matters(rule: Rule, name: str, other: Any, dtype: str) -> bool:
    """Whether the rule would compute something else with the `other` value of a setting."""
    about = rule._settings()[name]
    if about.check is axis_numbers or name == "infer_axes":  # They change with the layout.
        return False
    if reads_shapes(rule) and name not in Rule._settings() and isinstance(other, int | str):
        return True  # For some tensor.
    try:
        changed = rule.replace(**{name: other})
        before, after = _graphs(rule, dtype), _graphs(changed, dtype)
    except (TypeError, ValueError):  # It does not go with the others, so it means something.
        return name != "slot_dtype" or bool(rule.slots)
    if name == "no_decay":
        return before[0] != before[1]
    if name == "eps_in_root" and rule._hypers.get("eps") == 0:
        return False
    if before[0] != after[0] or (rule.no_decay is not None and before[1] != after[1]):
        return True
    program = program_for(rule, dtype)
    return any(
        program.reads(number) or number in program.initial.inputs
        for number, value in rule._hypers.items()
        if changed._hypers.get(number) != value
    )


def _graphs(rule: Rule, dtype: str) -> list[Any]:
    """The graphs with and without weight decay. Equal expressions are the same nodes."""
    return [program_for(each, dtype).outputs for each in (rule, rule.excluded_from_decay())]
