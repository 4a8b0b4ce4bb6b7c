"""Which libraries' dialects have the formula that was found."""

from lion_conformance._common.targets.spelling import LIBRARIES
from lion_core import Clip, Rule
from lion_core._frontend import stock_settings

from ..differences import differences
from ..fit import Fit


def labelled(found: Fit, framework: str) -> list[Rule]:
    """The found rule under each dialect whose options fit, the likeliest first.

    That is one of the target's own framework, and then the one whose defaults it changes least.
    """
    rule = found.rule
    candidates = [_defaulted(_under(like, rule), found) for like in rule.dialects]
    fitting = [x for x in candidates if not differences(x, rule) or found.allows(x)]
    own = LIBRARIES.get(framework, ())
    return sorted(fitting, key=lambda x: (x.like not in own, _departures(x), x != rule))


def _under(like: str, rule: Rule) -> Rule:
    """With the dialect's formula. Other settings, such as amsgrad, are the user's choice."""
    presets = [rule._preset(other).items() for other in rule.dialects]
    fixed = {name for preset in presets for name, x in preset if not isinstance(x, float | Clip)}
    fixed |= {"decay", "eps_in_root", "clip_eps"}
    if rule.dialects[like].optimizer:
        fixed |= rule._preset(like).keys() - {"clip", *stock_settings(type(rule), like)}
    if ("decay", rule.decay) in rule.dialects[like].options:
        fixed.remove("decay")
    chosen = {name: getattr(rule, name) for name in rule._settings() if name not in fixed}
    return type(rule)(like=like, **chosen)


def _defaulted(rule: Rule, found: Fit) -> Rule:
    """With the dialect's own eps, if the runs leave that open."""
    if "eps" not in found.undetermined:
        return rule
    usual = rule.replace(eps=type(rule)(like=rule.like)._hypers["eps"])
    return usual if found.allows(usual) else rule


def _departures(rule: Rule) -> int:
    return len(differences(rule, type(rule)(like=rule.like), "float64"))
