"""Keras's own optimizer classes, with their step taken by the rule that has their formula."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import keras

from lion_core._backend import BUILT_IN, DEFAULT, HALF, KERAS_CLIPS, Clip, Rule, Tensor, rules

from .._backends import BACKEND, check_backend
from . import muon
from .arguments import KerasOptions, argument_names, to_arguments, to_rule
from .exclusions import decayed_rules, without_unmatched
from .step import RuleStep
from .variables import add_slot, describe, is_updated

#: Our rule for each of the classes in `keras.optimizers` that has one.
KINDS: dict[type, type[Rule]] = {
    getattr(keras.optimizers, name): kind
    for kind in BUILT_IN.values()
    if "keras" in kind.dialects
    and hasattr(keras.optimizers, name := (kind.dialects["keras"].optimizer or "").split(".")[-1])
    # Before it had `rms_rate`, Keras's Muon had another formula.
    and (kind is not rules.Muon or hasattr(keras.optimizers.Muon, "lr_adjust"))
}

#: With a class's own methods, they hold its formula. A subclass that overrides one has another.
_FORMULA = (
    *("update_step", "assign", "assign_add", "assign_sub"),
    *("_backend_update_step", "_apply_weight_decay", "_clip_gradients", "_clip_by_norm"),
)
#: Settings that stock fixes. It limits Adafactor's lr whatever `relative_step` says.
_FIXED: dict[type[Rule], Any] = {
    rules.Adafactor: ("relative_step", "factor", "min_dim_size_to_factor")
}


class _Own:
    """All that stock's optimizer lacks. Keras and TensorFlow do not look inside a plain object."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.slots: dict[Any, dict[str, Any]] = {}  # Those that we made, by the variable's key.
        self.making: Any = None  # During the build, our own way to make one of stock's slots.
        self.has_warned = self.is_from_config = False


class DropIn(RuleStep):
    """Comes before a stock class, which checks the arguments, and makes and saves the state."""

    _stock: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_backend()
        names = [name for name in own_options(self._stock) if name in kwargs]
        # Stock has a `decay` too, a number, which it ignores with a warning.
        ours = [name for name in names if name != "decay" or isinstance(kwargs[name], str)]
        options = {name: kwargs.pop(name) for name in ours}
        super().__init__(*args, **kwargs)
        self._own = _Own({name: x for name, x in options.items() if x is not DEFAULT})
        if self._own.options:
            self._rule()

    def build(self, var_list: Any) -> None:
        """As in Keras. Our options may add a slot, or ask for another dtype or start of one."""
        if self.built or not self._own.options:
            return super().build(var_list)
        variables, own = list(var_list), self._own
        parameters = [describe(variable) for variable in variables]
        if own.is_from_config and "no_decay" in own.options:  # A pattern's layer may be frozen.
            paths = [parameter.path for parameter in parameters]
            own.options["no_decay"] = without_unmatched(self._rule().no_decay, paths)
        each = self._rules_for(self._rule(variables), variables, [False] * len(variables))
        described = zip(variables, parameters, each, strict=True)
        tensors = {
            self._var_key(v): Tensor((), *p, r, -1) for v, p, r in described if is_updated(v)
        }
        own.making = partial(self._make_slot, tensors, self._slot_names())
        try:
            super().build(variables)
        finally:
            own.making = None
        for variable in filter(is_updated, variables):
            key, found = self._var_key(variable), self._slots_of(variable)
            own.slots[key] = {
                name: add_slot(self, variable, tensors[key], name, name)
                for name in tensors[key].program.slots
                if name not in found
            }
        return None

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> Any:
        made = self._own.making and self._own.making(reference_variable, name)
        if made is None:
            return super().add_variable_from_reference(reference_variable, name, initializer)
        return made

    def get_config(self) -> dict[str, Any]:
        """Stock's, and those of our options that were given."""
        config, options = super().get_config(), self._own.options
        plain = to_arguments((rule := self._rule())._to_dict(), type(rule)) if options else {}
        return config | {name: plain[name] for name in options}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        optimizer = super().from_config(dict(config), custom_objects)
        optimizer._own.is_from_config = True
        return optimizer

    # The rule, and its slots among stock's state.

    def _rule(self, variables: Sequence[Any] = ()) -> Rule:
        """Raises an error that says why, if no rule computes what this optimizer is asked to."""
        for name in _formula_methods(self._stock):
            if name in vars(self) or getattr(type(self), name) is not getattr(self._stock, name):
                raise TypeError(f"it has its own {name}")
        return stock_rule(self, self._stock, {"kahan": False, **self._own.options}, variables)

    def _tensor_rules(self, rule: Rule) -> list[Rule]:
        variables = self._trainable_variables
        return self._rules_for(rule, variables, [not self._use_weight_decay(v) for v in variables])

    def _rules_for(self, rule: Rule, variables: list[Any], excluded: list[bool]) -> list[Rule]:
        parameters = [describe(variable) for variable in variables]
        pairs = zip(decayed_rules(rule, parameters, excluded), parameters, strict=True)
        return [self._as_stored(own, parameter.dtype) for own, parameter in pairs]

    def _as_stored(self, rule: Rule, dtype: str) -> Rule:
        """Slots have their 16-bit parameter's dtype, unless `slot_dtype` gives them another."""
        if dtype not in HALF or isinstance(rule.slot_dtype, str):
            return rule
        full = {name: dtype for name, slot in rule._all_slots.items() if slot.axes is None}
        return rule._with(slot_dtype=full | dict(rule.slot_dtype) if rule.slot_dtype else dtype)

    def _slots_of(self, variable: Any) -> dict[str, Any]:
        made = self._own.slots.get(self._var_key(variable), {})
        return stock_slots(self, self._kind, variable) | made

    def _stands_aside(self, variables: list[Any]) -> bool:
        try:
            rule = self._rule()
            BACKEND.check_variables(variables)
            if rule.clip and BACKEND.replicas() > 1:
                raise ValueError("Keras clips each replica's gradient before it sums them")
        except (TypeError, ValueError) as reason:
            name, own = type(self).__name__, self._own
            if own.options:
                message = f"only Keras can take the step of this {name}, and it has no"
                raise type(reason)(f"{message} {', '.join(own.options)}: {reason}") from None
            if not own.has_warned:
                message = f"Keras takes the steps of this {name}, with its own rounding: {reason}."
                warnings.warn(message, stacklevel=2)
                own.has_warned = True
            return True
        return False

    def _slot_names(self) -> list[tuple[str, str]]:
        """The name that stock's `build` gives a slot, and ours. A twin shows them."""
        given = _formula_arguments(self._stock).keys() - {"exclude_layers"}
        with BACKEND.once(), BACKEND.scope(self):
            twin = self._stock(**{name: getattr(self, name) for name in given}, name="twin")
            probes = [keras.Variable(x, name="x") for x in ([0.0], [[0.0]])]
            twin.build(probes)
        prefix = f"{probes[0].path.replace('/', '_')}_"  # A first step builds within a name scope.
        found = (stock_slots(twin, self._kind, probe).items() for probe in probes)
        return [(held.name.removeprefix(prefix), slot) for slots in found for slot, held in slots]

    def _make_slot(
        self, tensors: dict[Any, Tensor], slots: list[tuple[str, str]], variable: Any, name: str
    ) -> Any:
        tensor = tensors.get(self._var_key(variable))
        for stocks, slot in slots:
            if tensor and stocks == name and slot in tensor.program.slots:
                return add_slot(self, variable, tensor, slot, name)
        return None


def stock_rule(
    optimizer: Any, stock: type, options: Mapping[str, Any], variables: Sequence[Any] = ()
) -> Rule:
    """The rule that a stock optimizer's attributes describe, with its default lr.

    Muon's depends on the variables, which are by default those that it was built for.
    """
    kind, arguments = KINDS[stock], {}
    known = muon.ARGUMENTS if kind is rules.Muon else argument_names(kind)
    for name, default in _formula_arguments(stock).items():
        value = getattr(optimizer, name)
        if name not in known and value != default and (value or default):
            raise ValueError(f"no rule has {name}={value!r}")
        if name in known and name not in _FIXED.get(kind, ()):
            arguments[name] = value
    limits = {k: getattr(optimizer, name) for k, name in KERAS_CLIPS.items()}
    limits = {k: x for k, x in limits.items() if not _is_off(x)}
    if kind is rules.Muon:
        shared = {"clip": Clip(**limits) if limits else None, **options}
        return muon.partition_of(optimizer, shared, variables or optimizer._trainable_variables)
    clips = {name: limits.get(k) for k, name in KERAS_CLIPS.items()}
    return to_rule({**arguments, **clips, **options, "like": "keras"}, kind)


def _is_off(limit: Any) -> bool:
    return limit is None or (isinstance(limit, int | float) and limit <= 0)  # As in Keras.


def stock_slots(optimizer: Any, kind: type[Rule], variable: Any) -> dict[str, Any]:
    """A built stock optimizer's variables for one weight, by our names and with its own signs."""
    found, at = {}, optimizer._get_variable_index(variable)
    attributes = kind.dialects["keras"].slots
    if kind is rules.Muon and optimizer.adam_velocities[at] is not None:
        attributes = muon.ADAMW_SLOTS
    elif kind is rules.Adafactor:  # Stock makes all three, and reads only these.
        attributes = {slot: attributes[slot] for slot in kind()._slots_of(variable.shape)}
    for slot, attribute in attributes.items():
        held = getattr(optimizer, attribute.removeprefix("-"), [])
        found[slot] = held if isinstance(held, keras.Variable) else held[at] if held else None
    return {slot: held for slot, held in found.items() if held is not None}


@cache
def _formula_methods(stock: type) -> set[str]:
    own = {name for name, member in vars(stock).items() if inspect.isfunction(member)}
    return {*_FORMULA, *own} - {"__init__", "build", "get_config"}


@cache
def _formula_arguments(stock: type) -> dict[str, Any]:
    """The default of each argument but the lr and those that every Keras optimizer has."""
    common = ("learning_rate", *KerasOptions.__annotations__)
    found = inspect.signature(stock.__init__).parameters.values()  # type: ignore[misc]
    return {x.name: x.default for x in found if x.default is not x.empty and x.name not in common}


@cache
def own_options(stock: type) -> dict[str, Any]:
    """The default of each setting of the rule for which stock has no argument."""
    kind = KINDS[stock]
    defaults = to_arguments(vars(kind(like="keras", kahan=False)), kind)
    taken = {"learning_rate", "like", "clip", *KERAS_CLIPS.values(), *_formula_arguments(stock)}
    taken |= {*_FIXED.get(kind, ())}
    names = muon.OPTIONS if kind is rules.Muon else defaults.keys() - taken
    return {name: value for name, value in defaults.items() if name in names}


def negated_slots(kind: type[Rule]) -> tuple[str, ...]:
    """Those that stock keeps with the opposite sign."""
    slots = kind.dialects["keras"].slots if "keras" in kind.dialects else {}  # Not a partition's.
    return tuple(name for name, held in slots.items() if held[0] == "-")


@cache
def drop_in_for(stock: type) -> type[DropIn]:
    """Our subclass of a stock optimizer. As stock's AdamW is an Adam, so is ours."""
    kind = KINDS[stock]
    parent = next((drop_in_for(base) for base in stock.__bases__ if base in KINDS), DropIn)
    *given, rest = inspect.signature(stock.__init__).parameters.values()  # type: ignore[misc]
    only = inspect.Parameter.KEYWORD_ONLY
    added = [inspect.Parameter(name, only, default=x) for name, x in own_options(stock).items()]

    def __init__(self: DropIn, *args: Any, **kwargs: Any) -> None:
        DropIn.__init__(self, *args, **kwargs)

    __init__.__signature__ = inspect.Signature([*given, *added, rest])  # type: ignore[attr-defined]
    members = {
        "__module__": "lion_tf.optimizers",
        "__doc__": f"`keras.optimizers.{stock.__name__}`, with the values of "
        f'`lion_core.{kind._name}(like="keras")`, which describes the keyword-only arguments.',
        "__init__": __init__,
        "_kind": kind,
        "_stock": stock,
        "_negated": negated_slots(kind),
    }
    made = type(stock.__name__, (parent, stock), members)
    # Saved models name their optimizer as "lion_tf.optimizers>Adam".
    return keras.saving.register_keras_serializable(package="lion_tf.optimizers")(made)
