"""The formulas that a search tries. They follow from the rules' dialects and settings."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from lion_core import Rule
from lion_core._frontend import BUILT_IN, STORAGE, program_for, reads_shapes
from lion_core._util.checks import whole_number

from ..totals import needs_model
from .model import full_program

#: Values that compute what another value does, with other hyperparameters or as another rule.
REDUNDANT = {
    ("decay_scale", "relative"),
    ("trust_ratio", "unless_no_decay"),
    ("trust_ratio", "never"),
}


def own_settings(rule: Rule) -> list[str]:
    """Without those that every rule has."""
    return [name for name in rule._settings() if name not in (*Rule._settings(), "weight_decay")]


def can_fit(rule: Rule) -> bool:
    """A fit follows a sample of elements, which shows no axis and no sum over the model."""
    return not (reads_shapes(rule) or rule._shared or needs_model(program_for(rule, "float32")))


@cache
def families() -> list[list[Rule]]:
    """Each formula in its dialects, and with each other option of the first.

    The simplest comes first, since that is the one to report when two compute the same.
    """
    found: dict[Any, list[Rule]] = {}
    for kind in (kind for kind in BUILT_IN.values() if can_fit(kind())):
        own = own_settings(kind())
        presets = [kind._preset(like).items() for like in (None, *kind.dialects)]
        rules = [kind(**{name: x for name, x in preset if name in own}) for preset in presets]
        rules = [rule for rule in rules if _is_start(rule)]
        rules += [other for name, other in variants(rules[0]) if name in own and _is_start(other)]
        found.setdefault(kind.update, list(dict.fromkeys(rules)))
    return sorted(found.values(), key=lambda rules: len(full_program(rules[0]).dense(False).code))


def _is_start(rule: Rule) -> bool:
    """Without a weight decay, Lamb with another trust_ratio may be Adam."""
    return getattr(rule, "trust_ratio", "always") == "always"


def variants(rule: Rule) -> Iterator[tuple[str, Rule]]:
    """Each option of the formula, with the rule at its other values, or an int's neighbours."""
    for name, about in rule._settings().items():
        own = getattr(rule, name)
        for value in (own - 1, own + 1) if about.check is whole_number else about.choices:
            if name not in STORAGE and value != own and (name, value) not in REDUNDANT:
                yield from ((name, other) for other in changed(rule, **{name: value}))


def changed(rule: Rule, **values: Any) -> list[Rule]:
    """The rule with those values, unless it refuses them."""
    with suppress(TypeError, ValueError):
        full_program(other := rule.replace(**values))
        return [other]
    return []
