"""Our rules that are one formula with other defaults, as Adam and AdamW are."""

from lion_core import Rule
from lion_core._frontend import BUILT_IN


def relatives(rule: Rule) -> list[type[Rule]]:
    """The rule's own class comes first. A user's rule has none."""
    own = BUILT_IN.get(rule._name)
    found = [kind for kind in BUILT_IN.values() if own and kind.update is own.update]
    return sorted(found, key=lambda kind: kind is not own)
