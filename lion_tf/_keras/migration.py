"""Opening what earlier versions saved.

Their configs have no `rounding`, and mean the nearest. Their partitions have an lr that is a factor
on each part's, in configs, variables and functional states alike, where today's is a real lr.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lion_core import Partition, Rule
from lion_core._backend import Ops
from lion_core._frontend import STORAGE

from .._backends import BACKEND

#: Added to a partition's number in a functional state. No rule's number reaches it.
REAL_LR = 2**24
#: Turns a saved lr into the optimizer's.
Conversion = Callable[[Any], Any]


class LearningRate(BACKEND.Variable):  # type: ignore[name-defined]
    """What is loaded just before it tells how to convert a saved value.

    Attributes:
        next_assigned: For the next `assign` alone.
        restored: For a `tf.train.Checkpoint`.
    """

    next_assigned: Conversion | None = None
    restored: Conversion | None = None

    def assign(self, value: Any) -> Any:
        convert, self.next_assigned = self.next_assigned, None
        return super().assign(convert(np.float64(BACKEND.known(value))) if convert else value)


def lr_meanings(rule: Rule, applied: float) -> dict[str, Conversion | None]:
    """By the word with which saved state says what its lr is. The rule's own comes first.

    `applied` is a factor that `_with_real_lr` has moved into the parts.
    """
    if not isinstance(rule, Partition):
        return {"": None}
    unit, first = rule.reference_lr or 0.0, rule._first_lr
    own = "real" if unit == first else "" if unit == 1 else f"real at {unit}"
    others = {"": lambda lr: lr / applied * unit, "real": lambda lr: lr / (first or 1) * unit}
    return {own: None} | {word: convert for word, convert in others.items() if word != own}


def in_todays_terms(
    config: Mapping[str, Any], kind: type[Rule], is_drop_in: bool
) -> tuple[dict[str, Any], float]:
    """With what a config means by the keys that it lacks. Also as for `_with_real_lr`."""
    if is_drop_in:
        return ({"rounding": "nearest"} if config.keys() & STORAGE else {}) | dict(config), 1.0
    is_partition = config.get("rule") == Partition._name
    implied = (Partition if is_partition else kind)._implied(config)
    if config.get("use_ema") or config.get("gradient_accumulation_steps"):  # They round too.
        implied["rounding"] = "nearest"
    has_factor = "reference_lr" not in config and isinstance(config.get("learning_rate"), float)
    config = implied | dict(config)
    return _with_real_lr(config) if is_partition and has_factor else (config, 1.0)


def functional_id(rule: Rule) -> int:
    return rule._id + REAL_LR * isinstance(rule, Partition)


def real_hyperparams(ops: Ops, rule: Rule, saved: dict[str, Any], is_factor: Any) -> dict[str, Any]:
    """Those of a functional state, whose "lr" `is_factor` if its number lacks `REAL_LR`."""
    if not isinstance(rule, Partition):
        return saved
    found = {"reference_lr": rule._hypers["reference_lr"], **saved}
    if "lr" in found:
        lr, unit = (ops.constant(found[name], "float64") for name in ("lr", "reference_lr"))
        found["lr"] = ops.where(is_factor, lr * unit, lr)
    return found


def _with_real_lr(config: Mapping[str, Any]) -> tuple[dict[str, Any], float]:
    """A config whose lr is a factor, with a real one. Also the factor that went into its parts."""
    factor, rule = config["learning_rate"], Partition(config["parts"])
    if factor > 0:
        rules = [part.rule.replace(lr=_product(factor, part.rule.lr)) for part in rule.parts]
        rule, applied = rule._with_rules(rules), factor
    else:
        applied = 1.0
    lrs = {"learning_rate": factor / applied * rule._first_lr, "reference_lr": None}
    return {**config, "parts": rule.parts, **lrs}, applied


def _product(factor: float, lr: float) -> float:
    """The lr at which a step in float32 was taken, with all its digits if that is the same."""
    narrow = np.float32(factor) * np.float32(lr)
    return factor * lr if np.float32(factor * lr) == narrow else float(narrow)
