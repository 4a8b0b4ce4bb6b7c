"""The options to try on a rule that does not fit what an optimizer did."""

from contextlib import suppress
from typing import Any

from lion_core import Rule
from lion_core._frontend import STORAGE


def other_options(rule: Rule) -> list[dict[str, Any]]:
    """One at a time, and then each dialect's together. All go with the rule's other settings."""
    choices = {
        name: about.choices for name, about in rule._settings().items() if name not in STORAGE
    }
    candidates = [{name: value} for name, values in choices.items() for value in values]
    varied = {name for like in rule.dialects for name in rule._preset(like) if choices.get(name)}
    for like in (None, *rule.dialects):
        usual = {**rule._defaults(), **rule._preset(like)}
        candidates.append({name: usual[name] for name in sorted(varied)})
    tried: list[dict[str, Any]] = [{}]
    for candidate in candidates:
        options = {name: x for name, x in candidate.items() if x != getattr(rule, name)}
        with suppress(TypeError, ValueError):
            rule.replace(**options)
            if options not in tried:
                tried.append(options)
    return tried[1:]
