"""optax's `adafactor` and `contrib.muon`, whose arguments a dialect's names cannot all say."""

import warnings
from collections.abc import Mapping
from typing import Any

from lion_core import Adafactor, Muon, Part, Partition, Rule


def read(name: str, arguments: Mapping[str, Any]) -> Rule:
    """The rule that `lion_jax.optax` runs for that call. Raises ValueError if it has none."""
    from lion_jax import optax

    per_tensor = {"weight_decay_mask", "muon_weight_dimension_numbers"}
    if found := per_tensor & arguments.keys():
        raise ValueError(f"{min(found)} is not translated: leave it out")
    if callable(arguments.get("adam_learning_rate")):
        raise ValueError("a schedule as adam_learning_rate is not translated: give a number")
    with warnings.catch_warnings(action="error", category=UserWarning):
        try:
            factory = optax.adafactor if name == "Adafactor" else optax.contrib.muon
            served = factory(**arguments).update.__self__.ours
        except UserWarning as refusal:
            raise ValueError(str(refusal).partition(": ")[2]) from None
    if name == "Adafactor":
        return served.rule.replace(kahan=True)
    muon, others = (half.rule.replace(kahan=True) for half in (served.matrices, served.others))
    return Partition([Part(muon, min_rank=2, max_rank=2), others])


def more_arguments(rule: Rule) -> tuple[dict[str, Any], dict[str, Any]]:
    """Beyond those that the dialect names: optax's arguments, and the settings that they match."""
    found: list[tuple[str, str, Any]] = []
    if isinstance(rule, Adafactor):
        found += [("beta2_decay", "decay_rate", -rule.beta2_decay)] * (rule.beta2_decay != -0.8)
        found += [("factor", "factored", False)] * (rule.factor == "none")
        found += [("weight_decay", "weight_decay_rate", rule.weight_decay)] * (
            rule.weight_decay > 0 and (rule.decay, rule.decay_scale) == ("decoupled", "none")
        )
    if isinstance(rule, Muon) and rule.adjust_lr_fn == "match_rms_adamw":
        found += [
            (name, "consistent_rms", rule.target_rms) for name in ("adjust_lr_fn", "target_rms")
        ]
    return {key: x for _, key, x in found}, {name: getattr(rule, name) for name, _, _ in found}
