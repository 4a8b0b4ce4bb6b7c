"""Keras's own optimizer classes, with their step taken by the rule that has their formula."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import keras
import numpy as np

from lion_core import Rule
from lion_core._frontend import STORAGE, Tensor, scheduled
from lion_core._util.checks import DEFAULT
from lion_core._util.dtypes import HALF, name_of

from .._backends import BACKEND, check_backend
from .._backends.base import UnsupportedError
from . import saved_state
from .arguments import to_arguments
from .codes import forget_reads
from .dialect import DIALECTS, StockDialect
from .front_end import FrontEnd, Own
from .step import is_stochastic
from .variables import add, widened


class _Own(Own):
    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        self.options = options
        self.names: list[tuple[str, str]] = []  # Stock's and ours, of the slots that we may make.
        self.has_warned = self.is_widened = self.widens = False


class DropIn(FrontEnd):
    """Comes before a stock class, which checks the arguments, and makes and saves the state."""

    _dialect: StockDialect
    # Given our variables, stock's `set_weights` reads their `value` there, whatever we do.
    _pads_codes = BACKEND.has_stateless_steps

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_backend()
        given = dict(zip(("learning_rate", *self._dialect.arguments), args, strict=False)) | kwargs
        scheduled.refuse_in_drop_in(given, f"lion_tf.{self._dialect.kind._name}")
        names = [name for name in self._dialect.options if name in kwargs]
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
        super().build(var_list)

    def _has_rule(self, variables: list[Any]) -> bool:
        is_float32 = all(name_of(variable.dtype) == "float32" for variable in variables)
        if self._own.options:
            return True
        return not (is_float32 or self._obstacle(variables, self))

    def _make_state(self, variables: list[Any], tensors: list[Tensor]) -> None:
        own = self._own
        own.names = self._slot_names()
        own.widens = any(is_stochastic(t.rule, t.dtype) for t in tensors)
        try:
            super()._make_state(variables, tensors)
        finally:
            own.widens = False
        own.is_widened = any(hasattr(variable, "narrow") for variable in self.variables)

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> Any:
        own = self._own
        tensor = own.building.get(self._var_key(reference_variable))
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
        if self._is_widening() and dtype and name_of(dtype) in HALF:
            return add(self, partial(widened, np.zeros(shape), name_of(dtype)), kwargs["name"])
        return super().add_variable(shape, initializer, dtype, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        """And so can Nadam's product."""
        is_made = self._is_widening() and isinstance(value, keras.Variable)
        if is_made and value.dtype in HALF:
            (start,) = (slot.initial for slot in self._rule().slots.values() if slot.axes == ())
            with BACKEND.once():
                value = widened(start, value.dtype, name=value.name)
        super().__setattr__(name, value)

    def _is_widening(self) -> bool:
        own = vars(self).get("_own")
        return bool(own and own.building and own.widens)

    def _narrow_dtype(self, tensor: Tensor, slot: str) -> str:
        asked, dtype = self._rule().slot_dtype, tensor.program.slots[slot]
        if isinstance(asked, str) or slot in dict(asked or ()) or slot in tensor.program.axes:
            return super()._narrow_dtype(tensor, slot)
        return tensor.dtype if dtype == "float32" and tensor.dtype in HALF else dtype

    def _slot_names(self) -> list[tuple[str, str]]:
        """The name that stock's `build` gives a slot, and ours. A twin shows them."""
        given = self._dialect.arguments.keys() - {"exclude_layers"}
        with BACKEND.once(), BACKEND.scope(self):
            twin = self._stock(**{name: getattr(self, name) for name in given}, name="twin")
            probes = [keras.Variable(x, name="x") for x in ([0.0], [[0.0]])]
            twin.build(probes)
        prefix = f"{probes[0].path.replace('/', '_')}_"  # A first step builds within a name scope.
        found = (self._dialect.slots(twin, probe).items() for probe in probes)
        return [(held.name.removeprefix(prefix), slot) for slots in found for slot, held in slots]

    # Saving and loading.

    def get_config(self) -> dict[str, Any]:
        """Stock's, those of our options that were given, and any exclusions from weight decay."""
        config, options = super().get_config(), self._own.options
        plain = to_arguments((rule := self._rule())._to_dict(), type(rule)) if options else {}
        names = [*options, "rounding"] if options.keys() & STORAGE else options
        return config | {name: plain[name] for name in names}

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
        return state.load_from(store, then=self._keep_patterns)

    # The rule, and its slots among stock's state.

    def _arguments(self) -> dict[str, Any]:
        """Raises an error that says why, if a method has another formula than stock's."""
        for name in self._dialect.methods:
            if name in vars(self) or getattr(type(self), name) is not getattr(self._stock, name):
                raise UnsupportedError(f"it has its own {name}")
        return self._dialect.attributes(self) | self._own.options

    def _rule_for(self, variables: Sequence[Any]) -> Rule:
        return self._dialect.rule(self, {"kahan": False, **self._own.options}, variables)

    def _change(self, settings: Mapping[str, Any]) -> None:
        self._own.options |= {name: settings[name] for name in settings.keys() & self._own.options}

    def _resolved(self, rule: Rule, variables: list[Any], undecayed: list[bool]) -> list[Tensor]:
        if rule.clip and BACKEND.replicas() > 1:
            rule = rule.replace(clip=None)
        tensors = super()._resolved(rule, variables, undecayed)
        return [t._replace(rule=as_stored(t.rule, t.dtype)) for t in tensors]

    def _summed(self, grads: list[Any]) -> list[Any]:
        """Keras clips each replica's gradient before it sums them."""
        return super()._summed(self._clip_gradients(grads) if BACKEND.replicas() > 1 else grads)

    def _slots_of(self, variable: Any) -> dict[str, Any]:
        return self._dialect.slots(self, variable) | super()._slots_of(variable)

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
        return rule.replace(slot_dtype=dtype)
    widens = dtype == "float16" and is_stochastic(rule, dtype)
    slots = ((name, slot) for name, slot in rule._all_slots.items() if slot.axes is None)
    full = {name: dtype for name, slot in slots if not (widens and slot.second_moment)}
    return rule.replace(slot_dtype=full | dict(rule.slot_dtype))


@cache
def drop_in_for(stock: type) -> type[DropIn]:
    """Our subclass of a stock optimizer. As stock's AdamW is an Adam, so is ours."""
    kind = (dialect := DIALECTS[stock]).kind
    parent = next((drop_in_for(base) for base in stock.__bases__ if base in DIALECTS), DropIn)
    *given, rest = inspect.signature(stock.__init__).parameters.values()  # type: ignore[misc]
    only = inspect.Parameter.KEYWORD_ONLY
    added = [inspect.Parameter(name, only, default=x) for name, x in dialect.options.items()]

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
        "_dialect": dialect,
        "_negated": dialect.negated,
    }
    made = type(stock.__name__, (parent, stock), members)
    # Saved models name their optimizer as "lion_tf.optimizers>Adam".
    return keras.saving.register_keras_serializable(package="lion_tf.optimizers")(made)
