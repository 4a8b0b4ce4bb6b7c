"""Which libraries' dialects have the formula that was found."""

from typing import Any

from lion_core import Clip, Rule
from lion_core._porting.differences import differences

from ..fit import Fit

_LIBRARIES = {"torch": ("torch", "timm", "lion-pytorch"), "keras": ("keras",), "jax": ("optax",)}


def labelled(found: Fit, framework: str) -> list[Rule]:
    """The found rule under each dialect whose switches fit, the likeliest first.

    That is one of the target's own framework, and then the one whose defaults it changes least.
    """
    rule = found.rule
    dialects = {like: rule._preset(like) for like in rule.dialects}
    # Numbers and options, such as amsgrad, are the user's choice in any library.
    formula = {"decay", "eps_in_root"} | {
        name
        for preset in dialects.values()
        for name, value in preset.items()
        if not isinstance(value, float | Clip) or name in ("clip_eps", "caution_floor")
    }
    settings: dict[str, Any] = {name: getattr(rule, name) for name in rule._settings()}
    chosen = {name: value for name, value in settings.items() if name not in formula}
    candidates = [_defaulted(type(rule)(like=like, **chosen), found) for like in dialects]
    fitting = [x for x in candidates if not differences(x, rule) or found.allows(x)]
    own = _LIBRARIES.get(framework, ())
    return sorted(fitting, key=lambda x: (x.like not in own, _departures(x), x != rule))


def _defaulted(rule: Rule, found: Fit) -> Rule:
    """With the dialect's own eps, if the runs leave that open."""
    if "eps" not in found.undetermined:
        return rule
    usual = rule._with(eps=type(rule)(like=rule.like)._hypers["eps"])
    return usual if found.allows(usual) else rule


def _departures(rule: Rule) -> int:
    return len(differences(rule, type(rule)(like=rule.like), "float64"))
