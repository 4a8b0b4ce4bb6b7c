"""What another library makes of a rule: its formula and defaults, and its stock optimizer."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Dialect:
    """An entry of a rule's `dialects`, which `like=` chooses.

    Args:
        settings: Those in which the library departs from the rule's defaults.
        optimizer: The import path of its class or factory.
        arguments: The settings that it takes, by our names and in its order. In Keras and optax,
            our own optimizer takes those before a `*` by position, and then `weight_decay`.
        names: Its names for our settings, beyond those that it uses in every optimizer.
        options: By a setting and one value of it, the arguments that ask for that value.
        slots: Its names for our slots: in Keras, an attribute that lists the variables, with a
            "-" in front if they have the opposite sign; in optax, a field of one of its `states`.
        states: The names of optax's state classes.
        counts: Where a torch optimizer keeps its "step": in each tensor's state, or each group.
        flat: The slots that a torch optimizer keeps in one dimension, or as a single 0.
        unless: Values of settings at which, all together, it computes something else.
        variants: The library's other optimizers that compute this rule, such as optax's adamaxw.
            Each gives only what it adds to this dialect's settings, options, slots and states.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    optimizer: str | None = None
    arguments: str = ""
    _: KW_ONLY
    names: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[tuple[str, Any], Mapping[str, Any]] = field(default_factory=dict)
    slots: Mapping[str, str] = field(default_factory=dict)
    states: str = ""
    counts: Literal["state", "group", None] = "state"
    flat: str = ""
    unless: Mapping[str, Any] = field(default_factory=dict)
    variants: Sequence["Dialect"] = ()

    def _family(self) -> list["Dialect"]:
        """This dialect, and each variant with all that it inherits."""
        return [self, *map(self._inheriting, self.variants)]

    def _inheriting(self, variant: "Dialect") -> "Dialect":
        return replace(
            self,
            settings={**self.settings, **variant.settings},
            optimizer=variant.optimizer,
            arguments=variant.arguments or self.arguments,
            options={**self.options, **variant.options},
            slots={**self.slots, **variant.slots},
            states=f"{self.states} {variant.states}",
            variants=(),
        )
