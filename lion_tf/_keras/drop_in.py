"""Keras's own optimizer classes, with their step taken by the rule that has their formula."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import keras
import numpy as np

from lion_core._backend import DEFAULT, HALF, STORAGE, Rule, Tensor, name_of

from .._backends import BACKEND, check_backend
from .._backends.base import UnsupportedError
from . import saved_state
from .arguments import to_arguments
from .codes import forget_reads, raw
from .dialect import (
    KINDS,
    formula_arguments,
    formula_methods,
    negated_slots,
    own_options,
    stock_rule,
    stock_slots,
)
from .exclusions import Exclusions, decayed_rules, without_unmatched
from .step import Building, RuleStep, is_stochastic
from .variables import add, describe, is_updated, widened


class _Own:
    """All that stock's optimizer lacks. Keras and TensorFlow do not look inside a plain object."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.slots: dict[Any, dict[str, Any]] = {}  # Those that we made, by the variable's key.
        self.names: list[tuple[str, str]] = []  # Stock's and ours, of the slots that we may make.
        self.dropped: dict[str, Any] = {}  # Options as they were saved, if layers seem frozen.
        self.has_warned = self.is_from_config = self.is_widened = self.widens = False


class DropIn(RuleStep):
    """Comes before a stock class, which checks the arguments, and makes and saves the state."""

    _stock: Any
    # Given our variables, stock's `set_weights` reads their `value` there, whatever we do.
    _pads_codes = BACKEND.has_stateless_steps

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

    # Stock's state, but for what our options change and what 16 bits cannot hold.

    def build(self, var_list: Any) -> None:
        """As in Keras. Our options may add a slot, or ask for another dtype or start of one."""
        if self.built:
            return None
        variables, own = list(var_list), self._own
        self._exclusions = self._located_exclusions(variables)
        if own.is_from_config and self._exclusions.config():
            pairs = zip(variables, self._exclusions.of(variables), strict=True)
            self._stock.exclude_from_weight_decay(self, [v for v, is_out in pairs if is_out])
        is_float32 = all(name_of(variable.dtype) == "float32" for variable in variables)
        if not own.options and (is_float32 or self._obstacle(variables, self)):
            return super().build(variables)
        parameters = [describe(variable) for variable in variables]
        if own.is_from_config and "no_decay" in own.options:
            changed = without_unmatched(self._rule(variables), parameters)
            if "no_decay" in changed:
                own.dropped["no_decay"] = own.options["no_decay"]
                own.options["no_decay"] = changed["no_decay"]
        each = self._rules_for(self._rule(variables), variables, [False] * len(variables))
        described = zip(variables, parameters, each, strict=True)
        tensors = {
            self._var_key(v): Tensor((), *p, r, -1) for v, p, r in described if is_updated(v)
        }
        own.names = self._slot_names()
        own.widens = any(is_stochastic(t.rule, t.dtype) for t in tensors.values())
        self._building = Building(tensors)
        try:
            super().build(variables)
        finally:
            self._building, own.widens = None, False
        for variable in filter(is_updated, variables):
            key, found = self._var_key(variable), self._slots_of(variable)
            own.slots[key] = {
                name: raw(self._add_slot(variable, tensors[key], name, name))
                for name in tensors[key].program.slots
                if name not in found
            }
        own.is_widened = any(hasattr(variable, "narrow") for variable in self.variables)
        return None

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> Any:
        own = self._own
        tensor = self._building and self._building.tensors.get(self._var_key(reference_variable))
        for stocks, slot in own.names if tensor else ():
            dtype = tensor and stocks == name and tensor.program.slots.get(slot)
            # Stock would start it from a float32, and leave an imaginary part at 0.
            is_wide = dtype not in ("float32", *HALF)
            if tensor and dtype and (own.options or dtype != tensor.dtype or is_wide):
                return self._add_slot(reference_variable, tensor, slot, stocks)
        widens, own.widens = own.widens, False
        try:
            return super().add_variable_from_reference(reference_variable, name, initializer)
        finally:
            own.widens = widens

    def add_variable(
        self, shape: Any, initializer: Any = "zeros", dtype: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """As in Keras. Adafactor's factors are small, so they can have float32."""
        if self._building and self._own.widens and dtype and name_of(dtype) in HALF:
            return add(self, partial(widened, np.zeros(shape), name_of(dtype)), kwargs["name"])
        return super().add_variable(shape, initializer, dtype, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        """And so can Nadam's product."""
        is_made = self._building and self._own.widens and isinstance(value, keras.Variable)
        if is_made and value.dtype in HALF:
            (start,) = (slot.initial for slot in self._rule().slots.values() if slot.axes == ())
            with BACKEND.once():
                value = widened(start, value.dtype, name=value.name)
        super().__setattr__(name, value)

    def _narrow_dtype(self, tensor: Tensor, slot: str) -> str:
        asked, dtype = self._rule().slot_dtype, tensor.program.slots[slot]
        if isinstance(asked, str) or slot in dict(asked or ()) or slot in tensor.program.axes:
            return super()._narrow_dtype(tensor, slot)
        return tensor.dtype if dtype == "float32" and tensor.dtype in HALF else dtype

    def _slot_names(self) -> list[tuple[str, str]]:
        """The name that stock's `build` gives a slot, and ours. A twin shows them."""
        given = formula_arguments(self._stock).keys() - {"exclude_layers"}
        with BACKEND.once(), BACKEND.scope(self):
            twin = self._stock(**{name: getattr(self, name) for name in given}, name="twin")
            probes = [keras.Variable(x, name="x") for x in ([0.0], [[0.0]])]
            twin.build(probes)
        prefix = f"{probes[0].path.replace('/', '_')}_"  # A first step builds within a name scope.
        found = (stock_slots(twin, self._kind, probe).items() for probe in probes)
        return [(held.name.removeprefix(prefix), slot) for slots in found for slot, held in slots]

    # Saving and loading.

    def get_config(self) -> dict[str, Any]:
        """Stock's, those of our options that were given, and any exclusions from weight decay."""
        config, options = super().get_config(), self._own.options
        plain = to_arguments((rule := self._rule())._to_dict(), type(rule)) if options else {}
        names = [*options, "rounding"] if options.keys() & STORAGE else options
        return config | {name: plain[name] for name in names} | self._exclusions.config()

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        """Storage that was chosen without a `rounding` is from before there was that choice."""
        arguments = {"rounding": "nearest", **config} if config.keys() & STORAGE else dict(config)
        exclusions = Exclusions(**arguments.pop("exclusions", {}))
        optimizer = super().from_config(arguments, custom_objects)
        optimizer._exclusions, optimizer._own.is_from_config = exclusions, True
        return optimizer

    def set_weights(self, weights: Sequence[Any]) -> None:
        """As in Keras. A value for each of `variables` is loaded whole, or not at all."""
        weights = list(weights)
        if not self.built:
            super().set_weights(weights)
        saved_state.State(
            self, self.variables[: len(weights)], weights[: len(self.variables)]
        ).load()

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        forget_reads(self.variables)
        if self.built and not self._obstacle(self._trainable_variables, self):
            saved_state.save_owners(self, store)

    def load_own_variables(self, store: Any) -> None:
        if len(store.keys()) != len(self.variables):
            return super().load_own_variables(store)  # It warns.
        state = saved_state.State(self, self.variables, saved_state.Stored(store))
        # If the state fits, no layer was frozen. A step must refuse a pattern that matches nothing.
        return state.load_from(store, then=lambda: self._own.options.update(self._own.dropped))

    # The rule, and its slots among stock's state.

    def _rule(self, variables: Sequence[Any] = ()) -> Rule:
        """Raises an error that says why, if no rule computes what this optimizer is asked to."""
        for name in formula_methods(self._stock):
            if name in vars(self) or getattr(type(self), name) is not getattr(self._stock, name):
                raise UnsupportedError(f"it has its own {name}")
        return stock_rule(self, self._stock, {"kahan": False, **self._own.options}, variables)

    def _tensor_rules(self, rule: Rule) -> list[Rule]:
        variables = self._trainable_variables
        if rule.clip and BACKEND.replicas() > 1:
            rule = rule._with(clip=None)
        return self._rules_for(rule, variables, [not self._use_weight_decay(v) for v in variables])

    def _summed(self, grads: list[Any]) -> list[Any]:
        """Keras clips each replica's gradient before it sums them."""
        return super()._summed(self._clip_gradients(grads) if BACKEND.replicas() > 1 else grads)

    def _rules_for(self, rule: Rule, variables: list[Any], excluded: list[bool]) -> list[Rule]:
        parameters = [describe(variable) for variable in variables]
        pairs = zip(decayed_rules(rule, parameters, excluded), parameters, strict=True)
        return [as_stored(own, p.dtype) if p.dtype in HALF else own for own, p in pairs]

    def _slots_of(self, variable: Any) -> dict[str, Any]:
        made = self._own.slots.get(self._var_key(variable), {})
        return stock_slots(self, self._kind, variable) | made

    def _obstacle(self, variables: list[Any], optimizer: Any = None) -> UnsupportedError | None:
        """What keeps a rule from the step that is running, or from any of an optimizer's."""
        try:
            rule = self._rule()
            BACKEND.check_variables(variables, optimizer)
        except UnsupportedError as error:
            return error
        is_beyond_stock = self.gradient_accumulation_steps or rule.clip_eps
        if rule.clip and is_beyond_stock and BACKEND.replicas(optimizer) > 1:
            return UnsupportedError("Keras clips each replica's gradient before it sums them")
        return None

    def _falls_back(self, variables: list[Any]) -> bool:
        if not (reason := self._obstacle(variables)):
            return False
        name, own = type(self).__name__, self._own
        if own.options or own.is_widened:
            lacks = ", ".join(own.options) or "float32 state for 16-bit weights"
            message = f"only Keras can take the step of this {name}, and it has no {lacks}"
            raise UnsupportedError(f"{message}: {reason}")
        if not own.has_warned:
            message = f"Keras takes the steps of this {name}, with its own rounding: {reason}."
            warnings.warn(message, stacklevel=2)
            own.has_warned = True
        return True


@lru_cache(maxsize=256)
def as_stored(rule: Rule, dtype: str) -> Rule:
    """Slots have their 16-bit parameter's dtype, unless `slot_dtype` gives them another."""
    if dtype not in HALF or isinstance(rule.slot_dtype, str):
        return rule
    if not rule.slot_dtype:
        return rule._with(slot_dtype=dtype)
    widens = dtype == "float16" and is_stochastic(rule, dtype)
    slots = ((name, slot) for name, slot in rule._all_slots.items() if slot.axes is None)
    full = {name: dtype for name, slot in slots if not (widens and slot.second_moment)}
    return rule._with(slot_dtype=full | dict(rule.slot_dtype))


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
