"""The rule that one of Keras's own optimizers computes, and its slots among that one's state."""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import keras

from lion_core import Clip, Rule
from lion_core._frontend import BUILT_IN, KERAS_CLIPS

from .._backends.base import UnsupportedError
from . import muon
from .arguments import KerasOptions, argument_names, to_arguments, to_rule
from .codes import raw
from .front_end import FORMULA


class StockDialect:
    """For a class whose arguments are settings of one rule.

    Attributes:
        arguments: The default of each but the lr and those that every Keras optimizer has.
        methods: They hold its formula. A subclass that overrides one has another.
        negated: The slots that it keeps with the opposite sign.
    """

    #: Settings of the rule that stock fixes.
    fixed: Collection[str] = ()

    def __init__(self, stock: Any, kind: type[Rule]) -> None:
        self.kind, self._held = kind, kind.dialects["keras"].slots
        common = ("learning_rate", *KerasOptions.__annotations__)
        found = inspect.signature(stock.__init__).parameters.values()
        self.arguments = {
            x.name: x.default for x in found if x.default is not x.empty and x.name not in common
        }
        own = {name for name, member in vars(stock).items() if inspect.isfunction(member)}
        self.methods = {*FORMULA, "assign", "assign_add", "assign_sub", "_clip_by_norm", *own}
        self.methods -= {"__init__", "build", "get_config"}
        self.negated = tuple(name for name, held in self._held.items() if held[0] == "-")

    @cached_property
    def options(self) -> dict[str, Any]:
        """The default of each setting of the rule for which stock has no argument."""
        defaults = to_arguments(vars(self.kind(like="keras", kahan=False)), self.kind)
        taken = {"learning_rate", "like", "clip", *KERAS_CLIPS.values(), *self.arguments}
        return {k: x for k, x in defaults.items() if k not in taken and k not in self.fixed}

    def attributes(self, optimizer: Any) -> dict[str, Any]:
        """Those that decide its rule."""
        return {x: getattr(optimizer, x) for x in (*self.arguments, *KERAS_CLIPS.values())}

    def rule(self, optimizer: Any, options: Mapping[str, Any], variables: Sequence[Any]) -> Rule:
        """With its default lr. Raises an error that says why, if no rule computes the same."""
        given = self.attributes(optimizer)
        given |= {name: None for name in KERAS_CLIPS.values() if _is_off(given[name])}
        try:  # Only settings are checked here. Keras takes some that no rule does.
            return self._rule(given, options, variables)
        except (TypeError, ValueError) as error:
            raise UnsupportedError(str(error)) from None

    def slots(self, optimizer: Any, variable: Any) -> dict[str, Any]:
        """A built optimizer's variables for one weight, by our names and with its own signs."""
        found, at = {}, optimizer._get_variable_index(variable)
        for slot, attribute in self._holders(optimizer, variable).items():
            held = getattr(optimizer, attribute.removeprefix("-"), [])
            found[slot] = held if isinstance(held, keras.Variable) else held[at] if held else None
        return {slot: raw(held) for slot, held in found.items() if held is not None}

    def _holders(self, optimizer: Any, variable: Any) -> Mapping[str, str]:
        """Stock also makes the slots that only tensors of another shape have."""
        unread = self._plain._all_slots.keys() - self._plain._slots_of(variable.shape)
        return {slot: held for slot, held in self._held.items() if slot not in unread}

    @cached_property
    def _plain(self) -> Rule:
        return self.kind()

    def _rule(self, given: Any, options: Mapping[str, Any], variables: Sequence[Any]) -> Rule:
        known = self._known(given, argument_names(self.kind))
        arguments = {name: x for name, x in known.items() if name not in self.fixed}
        return to_rule({**arguments, **options, "like": "keras"}, self.kind)

    def _known(self, given: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        """Any other argument must have its default."""
        for name, default in self.arguments.items():
            if name not in names and given[name] != default and (given[name] or default):
                raise ValueError(f"no rule has {name}={given[name]!r}")
        return {name: x for name, x in given.items() if name in names}


class _Adafactor(StockDialect):
    """Stock limits the lr whatever `relative_step` says."""

    fixed = ("relative_step", "factor", "min_dim_size_to_factor")


class _ScheduleFree(StockDialect):
    """Stock keeps `z` from before the step by its `value`, which only JAX leaves unchanged."""

    @cached_property
    def options(self) -> dict[str, Any]:
        return super().options | {"interpolate": keras.backend.backend() == "jax"}

    def _rule(self, given: Any, options: Mapping[str, Any], variables: Sequence[Any]) -> Rule:
        usual = {"interpolate": self.options["interpolate"]}
        return super()._rule(given, usual | dict(options), variables)


class _Muon(StockDialect):
    """Stock's class is two optimizers, and so a partition."""

    @cached_property
    def options(self) -> dict[str, Any]:
        """Those that hold for both parts."""
        return {name: x for name, x in super().options.items() if name in muon.OPTIONS}

    def _holders(self, optimizer: Any, variable: Any) -> Mapping[str, str]:
        is_adamw = optimizer.adam_velocities[optimizer._get_variable_index(variable)] is not None
        return {"exp_avg": "momentums", "exp_avg_sq": "adam_velocities"} if is_adamw else self._held

    def _rule(self, given: Any, options: Mapping[str, Any], variables: Sequence[Any]) -> Rule:
        limits = {k: given[name] for k, name in KERAS_CLIPS.items() if given[name] is not None}
        stock = SimpleNamespace(**self._known(given, muon.ARGUMENTS))
        return muon.partition_of(
            stock, {"clip": Clip(**limits) if limits else None, **options}, variables
        )


def _is_off(limit: Any) -> bool:
    return limit is None or (isinstance(limit, int | float) and limit <= 0)  # As in Keras.


def _dialects() -> Iterator[tuple[type, StockDialect]]:
    for kind in (x for x in BUILT_IN.values() if "keras" in x.dialects):
        name = (kind.dialects["keras"].optimizer or "").rpartition(".")[2]
        stock = getattr(keras.optimizers, name, None)
        # Before it had `lr_adjust`, Keras's Muon had another formula.
        if stock and (name != "Muon" or hasattr(stock, "lr_adjust")):
            own = {"Adafactor": _Adafactor, "Muon": _Muon, "ScheduleFreeAdamW": _ScheduleFree}
            yield stock, own.get(name, StockDialect)(stock, kind)


#: For each of the classes in `keras.optimizers` whose formula is one of our rules.
DIALECTS = dict(_dialects())
