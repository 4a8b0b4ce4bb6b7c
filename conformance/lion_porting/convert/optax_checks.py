"""Holding the user's rule to all that a saved optax state shows."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from lion_core import Rule
from lion_core._frontend import BUILT_IN, hyperparameter_names
from lion_core._util.lazy import Stored
from lion_core._util.lists import listed

from ..libraries.optax import codec
from ..snapshot import Reading
from .optax_tree import Keys, Layout, Saved, Tree, as_slot, is_in, shown

#: What else optax's wrappers keep, on which no later update depends, or which is checked.
_EXPLAINED = re.compile(
    r".*/(notfinite_count|last_finite|total_notfinite|ns_coeffs|hyperparams/\w+|b1|step_count)"
    r"|.*/(acc_grads|found_nan|skip_state|rule_name)(/.*)?"
)

#: By the path of a state: by field, and then by the parameter's name.
Slots = dict[Keys, dict[str, dict[str, Stored]]]


def check_explained(tree: Tree, at: Layout, rest: list[Keys]) -> None:
    """Refuses what a transformation keeps that the rule does not compute, wherever it lies."""
    strays = [keys for keys in rest if not _EXPLAINED.fullmatch("/".join(keys))]
    known = [at.root, *at.copies, *at.others, *([] if at.state is None else [at.state])]
    fields = {field for kind in BUILT_IN.values() for field in codec.slot_names(kind())} - {"ema"}
    for keys in tree:
        if not any(is_in(keys, path) for path in known):
            strays += [keys for x in as_slot(keys, fields) if (*at.root, *x.param) in tree][:1]
    strays += [keys for x in at.copies if x[-1] in fields for keys in tree if is_in(keys, x)]
    if strays:
        raise ValueError(
            f"the rule has no slot, or no parameter, for {shown(strays)}: "
            "it computes something else than the transformation that kept those"
        )


def _label(keys: Keys) -> str | None:
    return keys[keys.index("inner_states") + 1] if "inner_states" in keys[:-1] else None


def check_labels(
    rule: Rule, slots: Slots, trained: Mapping[str, Reading], empty: list[Keys]
) -> None:
    """`optax.partition` shows which tensors share a transformation, though not its settings.

    Args:
        empty: The stateless transformations, if any tensor has no slot. A lone one freezes it.
    """
    rules: dict[str, set[Rule]] = defaultdict(set)
    for owner, fields in slots.items():
        if (label := _label(owner)) is not None:
            rules[label] |= {trained[name].rule for own in fields.values() for name in own}
    mixed = [
        x for x, own in rules.items() if len({r._alone().excluded_from_decay() for r in own}) > 1
    ]
    chains = (keys for keys in empty if keys[-1].isdecimal() or not slots)
    stateless = sorted(set(filter(None, map(_label, chains))) - rules.keys())
    is_one = stateless or len(set().union(*rules.values())) == 1
    if mixed or (len(rules) + len(stateless) > 1 and is_one and not rule._parts):
        raise ValueError(
            f"optax.partition divides its tensors into {listed([*rules, *stateless])}, and the "
            "rule does not: give --rule (rule=) a Partition with a Part for each"
        )


def check_injected(state: Tree, slots: Slots, trained: Mapping[str, Reading]) -> None:
    """Refuses a rule that contradicts the settings in the state, as of `inject_hyperparams`."""
    for keys, array in state.items():
        is_injected = keys[-2:-1] == ("hyperparams",)
        if not is_injected and keys[-1] != "ns_coeffs":
            continue
        owner, argument, saved = keys[: -1 - is_injected], keys[-1], np.asarray(array)
        names = [n for x in slots if is_in(x, owner) for own in slots[x].values() for n in own]
        rules = list(dict.fromkeys(trained[name].rule._alone() for name in names or trained))
        moving = state.get((*owner, "hyperparams_states", argument, "count"))
        if not is_injected:
            own: Any = getattr(rules[0], "ns_coefficients", saved)
            fits = not names or (np.size(own) == saved.size and np.allclose(own, saved, 1e-2))
        elif moving is None:
            found = [codec.moved(rule, {argument: saved}) for rule in rules]
            fits = not all(found)
            own = fits or rules[0]._hypers[found[0][argument][0]]
        elif argument == "learning_rate":  # It is that of the last update.
            own = rules[0]._next_lr(max(int(np.asarray(moving)) - 1, 0))
            error = max(1e-4, 2 * float(np.spacing(saved.dtype.type(1))))
            fits = not rules[0].schedule or np.isclose(own, float(saved), error, 1e-6 * rules[0].lr)
        elif any(hyperparameter_names(rule).get(argument) in rule._schedules for rule in rules):
            continue
        else:
            note = f"optax schedules {argument}, but the rule takes it for a constant"
            warnings.warn(f"{note}: its last value was {float(saved):.6g}", stacklevel=5)
            continue
        if not fits:
            value = ", ".join(f"{float(x):.6g}" for x in saved.flat)
            raise ValueError(f"its state has {argument}={value}, but the rule has {own}")


def unsaid(
    saved: Saved, empty: list[Keys], rule: Rule, slots: Slots, numbers: Mapping[Keys, int]
) -> dict[str, str]:
    """What the state shows a trace of, and the rule lacks."""
    rules, found = codec.rules_in(rule), {}
    injected = {keys[:-2] for keys in saved.arrays if keys[-2:-1] == ("hyperparams",)}
    ours = {keys[:-1] for keys in numbers if keys[-1] == "rule_id"}
    counted = {keys[:-1] for keys in numbers if keys[-1] == "count"} - {*slots, *ours, *injected}
    indexed = [x for x in counted if "hyperparams_states" not in x or x[-1] == "learning_rate"]
    if indexed and not (rule._has_schedule or codec.warms_up(rule)):
        found["schedule"] = "its state has a count that may be a schedule's, but the rule has none"
    masks = [k for k in empty if k[-1] == "inner_state" and k[-3:-2] != ("inner_states",)]
    is_masked = any(keys[:-1] not in injected for keys in masks)
    if is_masked and not any(x.no_decay or not x.lr for x in rules):
        found["no_decay"] = (
            "its state shows a mask, but the rule has none. If it freezes tensors, they need a "
            "Part with lr=0 in --rule. If it is for weight decay"
        )
    chained = [keys for keys in empty if keys[-1].isdecimal()]
    first = min(slots, default=())
    is_preceded = any(is_in(first, k[:-1]) and k < first[: len(k)] for k in chained)
    if is_preceded and not any(x.clip or (x.weight_decay and x.decay == "l2") for x in rules):
        found["clip"] = "its chain begins with a step that may be a clip, but the rule has none"
    return found
