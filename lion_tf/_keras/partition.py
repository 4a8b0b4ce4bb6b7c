"""A partition's `learning_rate`: a real lr, where files may hold a factor on each part's."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lion_core._backend import Partition, Rule

from .._backends import BACKEND
from .arguments import argument_names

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

    `applied` is a factor that `with_real_lr` has moved into the parts.
    """
    if not isinstance(rule, Partition):
        return {"": None}
    unit, first = rule.reference_lr or 0.0, rule._first_lr
    own = "real" if unit == first else "" if unit == 1 else f"real at {unit}"
    others = {"": lambda lr: lr / applied * unit, "real": lambda lr: lr / (first or 1) * unit}
    return {own: None} | {word: convert for word, convert in others.items() if word != own}


def with_real_lr(config: Mapping[str, Any]) -> tuple[dict[str, Any], float]:
    """A config whose lr is a factor, with a real one. Also the factor that went into its parts."""
    factor, rule = config["learning_rate"], Partition(config["parts"])
    if factor > 0:
        rules = [part.rule._with(lr=_product(factor, part.rule.lr)) for part in rule.parts]
        rule, applied = rule._with_rules(rules), factor
    else:
        applied = 1.0
    lrs = {"learning_rate": factor / applied * rule._first_lr, "reference_lr": None}
    return {**config, "parts": rule.parts, **lrs}, applied


def settings_of_parts(rule: Rule) -> set[str]:
    """The arguments that a partition's optimizer leaves to its parts."""
    theirs = {name for part in rule._parts.values() for name in argument_names(type(part))}
    return theirs - (argument_names(Partition).keys() - {"weight_decay", "decay"})


def _product(factor: float, lr: float) -> float:
    """The lr at which a step in float32 was taken, with all its digits if that is the same."""
    narrow = np.float32(factor) * np.float32(lr)
    return factor * lr if np.float32(factor * lr) == narrow else float(narrow)
