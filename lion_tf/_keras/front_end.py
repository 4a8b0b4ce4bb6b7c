"""The one front end. Our own classes and the drop-ins each give it a dialect and a state layout.

The dialect says which rule an optimizer's attributes describe, and the layout where its slots are.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from lion_core import Rule
from lion_core._backend import NUMPY
from lion_core._frontend import Tensor, resolve

from .._backends import BACKEND
from .codes import Codes, raw
from .exclusions import Exclusions, without_unmatched
from .migration import in_todays_terms
from .misfit import warn_of_skipping
from .step import Memo, RuleStep, is_stochastic, shared_of
from .variables import (
    add,
    add_beside,
    describe,
    dtype_of,
    holding,
    is_updated,
    path_of,
    start_of,
    widened,
)

#: Keras's methods that hold a formula. A rule takes their place, so they are never called.
FORMULA = ("update_step", "_backend_update_step", "_apply_weight_decay", "_clip_gradients")


class Own(Memo):
    """All that Keras's optimizer lacks.

    Attributes:
        building: While Keras makes the state, each variable that has a rule, by its key.
        slots: Those that we have added, by the variable's key.
        dropped: Settings as they were saved, if layers seem frozen.
        factor: For one from a config, what `in_todays_terms` has moved from its lr into its parts.
    """

    def __init__(self) -> None:
        super().__init__()
        self.building: dict[Any, Tensor] = {}
        self.slots: dict[Any, dict[str, Any]] = {}
        self.dropped: dict[str, Any] = {}
        self.factor: float | None = None


class FrontEnd(RuleStep):
    """A Keras optimizer whose decay, clipping and update are those of a rule of lion_core.

    As in Keras, every argument is also an attribute, which is read whenever a step is traced.
    """

    _own: Any
    _exclusions = Exclusions()
    #: The class of Keras's that a drop-in extends.
    _stock: Any = None
    #: Whether int8 codes get a last axis of length 1.
    _pads_codes = False

    # The dialect.

    def _arguments(self) -> dict[str, Any]:
        """All that decides the rule, as it is now."""
        raise NotImplementedError

    def _rule_for(self, variables: Sequence[Any]) -> Rule:
        raise NotImplementedError

    def _change(self, settings: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def _rule(self) -> Rule:
        """The attributes are read once a step, and the rule is made only if they have changed."""
        own, make = self._own, lambda: self._rule_for(self._trainable_variables)

        def read() -> Rule:
            return own.get("rule", (self.built, _frozen(self._arguments())), [], make)

        return own.get("rule of a call", (self.built, own.call), [], read) if own.call else read()

    def _tensors(self) -> list[Tensor]:
        rule, variables = self._rule(), self._trainable_variables

        def resolved() -> list[Tensor]:
            undecayed = [not self._use_weight_decay(variable) for variable in variables]
            return self._resolved(rule, variables, undecayed)

        return self._own.get("tensors", (rule, BACKEND.replicas()), [], resolved)

    def _resolved(self, rule: Rule, variables: list[Any], undecayed: list[bool]) -> list[Tensor]:
        found = [describe(variable) for variable in variables]
        rules = resolve(rule, [p.path for p in found], [p.shape for p in found], undecayed)
        return [Tensor((), *p, own, -1) for p, own in zip(found, rules, strict=True)]

    def exclude_from_weight_decay(
        self, var_list: Iterable[Any] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """As in Keras, and kept by `get_config`. Unlike `no_decay`, it leaves LAMB's ratio on."""
        var_list = list(var_list or ())
        names = sorted(var_names) if isinstance(var_names, set) else var_names or ()
        exclusions = Exclusions.given(var_list, names)
        super().exclude_from_weight_decay(var_list, var_names)
        self._exclusions, self._listed_keys = exclusions, frozenset(map(self._var_key, var_list))

    def _located_exclusions(self, variables: list[Any]) -> Exclusions:
        if keys := getattr(self, "_listed_keys", None):
            listed = [self._var_key(variable) in keys for variable in variables]
            return replace(self._exclusions, listed=listed)
        return self._exclusions.located([path_of(variable) for variable in variables])

    def get_config(self) -> dict[str, Any]:
        """As in Keras, with any exclusions from weight decay."""
        return super().get_config() | self._exclusions.config()

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Self:
        """The optimizer that `get_config` describes."""
        kind = getattr(cls, "_kind", Rule)
        arguments, factor = in_todays_terms(config, kind, is_drop_in=bool(cls._stock))
        exclusions = Exclusions(**arguments.pop("exclusions", {}))
        lr = arguments.get("learning_rate")
        # A scheduler may have left the lr below 0, where no rule can start.
        if overshot := isinstance(lr, float) and lr < 0:
            arguments["learning_rate"] = 0.0
        optimizer = super().from_config(arguments, custom_objects)
        if overshot:
            optimizer.learning_rate = lr
        optimizer._exclusions, optimizer._own.factor = exclusions, factor
        return optimizer

    # The layout.

    def build(self, variables: Iterable[Any]) -> None:
        """Make the slots of these variables. The first step does it, if nothing else has."""
        if self.built:
            return
        variables, tensors, self._own.call = list(variables), None, None  # Settings may change.
        exclusions = self._located_exclusions(variables)
        undecayed = exclusions.of(variables)
        if self._has_rule(variables):
            self._fit_settings(variables)
            tensors = self._resolved(self._rule_for(variables), variables, undecayed)
        if self._own.factor is not None and exclusions.config():
            listed = [v for v, is_out in zip(variables, undecayed, strict=True) if is_out]
            super().exclude_from_weight_decay(listed)
        if tensors is None:
            super().build(variables)
        else:
            self._make_state(variables, tensors)
        self._exclusions = exclusions
        BACKEND.prepare_count(self._iterations)

    def _has_rule(self, variables: list[Any]) -> bool:
        """Whether one decides the state of these variables."""
        return True

    def _fit_settings(self, variables: list[Any]) -> None:
        """A recipe is saved with this model's names, and opens if one of those is frozen."""
        rule, parameters = self._rule_for(variables), list(map(describe, variables))
        own = rule._for_model({p.path: p.shape for p in parameters})
        if own is not rule:
            self._change(
                {x: getattr(own, x) for x in own._settings().keys() & {"no_decay", "parts"}}
            )
        if self._own.factor is not None:
            changed = without_unmatched(own, parameters)
            self._own.dropped = {name: getattr(own, name) for name in changed}
            self._change(changed)

    def _keep_patterns(self) -> None:
        """If the state fits, no layer was frozen. A step must refuse one that matches nothing."""
        self._change(self._own.dropped)

    def _make_state(self, variables: list[Any], tensors: list[Tensor]) -> None:
        """Keras makes what its class has, and we add the slots that it lacks."""
        pairs = [(v, t) for v, t in zip(variables, tensors, strict=True) if is_updated(v)]
        self._own.building = {self._var_key(variable): tensor for variable, tensor in pairs}
        try:
            super().build(variables)
        finally:
            self._own.building = {}
        self._own.slots = {
            self._var_key(variable): {
                name: raw(self._add_slot(variable, tensor, name, name))
                for name in tensor.program.slots
                if name not in self._slots_of(variable)
            }
            for variable, tensor in pairs
        }
        for name, start in self._shared_starts(self._rule_for(variables), tensors).items():
            with BACKEND.once(), BACKEND.scope(self, beside=next(iter(variables), None)):
                self._own.shared[name] = add(self, partial(holding, start), name)

    def _shared_starts(self, rule: Rule, tensors: list[Tensor]) -> dict[str, np.ndarray]:
        starts = shared_of(rule, tensors).initial(NUMPY, rule._hypers)
        return {name: np.asarray(start) for name, start in starts.items()}

    def _slots_of(self, variable: Any) -> dict[str, Any]:
        return self._own.slots.get(self._var_key(variable), {})

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> Any:
        """As in Keras, but 16-bit gradients are accumulated in float32."""
        tensor = self._own.building.get(self._var_key(reference_variable))
        if tensor and name == "gradient_accumulator" and is_stochastic(tensor.rule, tensor.dtype):
            make = partial(widened, np.zeros(tensor.shape, np.float32), tensor.dtype)
            return add_beside(self, reference_variable, make, name)
        return super().add_variable_from_reference(reference_variable, name, initializer)

    def _add_slot(self, variable: Any, tensor: Tensor, slot: str, name: str) -> Any:
        start, narrow = start_of(tensor, slot), self._narrow_dtype(tensor, slot)
        if start.dtype == np.int8:
            make = partial(Codes, start, slot in self._negated, self._pads_codes)
        elif narrow != tensor.program.slots[slot]:
            make = partial(widened, start, narrow)
        else:
            make = partial(holding, start)
        is_sharded = start.shape == tensor.shape and BACKEND.can_shard(start.dtype.name)
        return add_beside(self, variable, make, name, is_sharded)

    def _narrow_dtype(self, tensor: Tensor, slot: str) -> str:
        """That of the slot under `rounding="nearest"`."""
        dtype, is_full = tensor.program.slots[slot], slot not in tensor.program.axes
        asked = tensor.rule._alone().slot_dtype == "float16" and is_full and dtype == "float32"
        return "float16" if asked else dtype

    def _negated_slots(self) -> set[int]:
        """The ids of their variables."""
        each = map(self._slots_of, filter(is_updated, self._trainable_variables))
        return {id(x) for slots in each for name, x in slots.items() if name in self._negated}

    def _skip(self, reason: object) -> None:
        """A model's weights are being loaded, without a state for this optimizer."""
        warn_of_skipping(reason)

    def _start_anew(self) -> None:
        """Give the count and the slots the values that they were built with."""
        for held in (self._iterations, *getattr(self, "_accumulated_gradients", ())):
            held.assign(np.zeros(held.shape, dtype_of(held)))
        for variable, tensor in zip(self._trainable_variables, self._tensors(), strict=True):
            for slot, held in self._slots_of(variable).items() if is_updated(variable) else ():
                held.assign(start_of(tensor, slot))
        for name, start in self._shared_starts(self._rule(), self._tensors()).items():
            self._own.shared[name].assign(start)


def _frozen(value: Any) -> Any:
    """What tells whether an argument has changed, also in place. A tensor is never compared."""
    if isinstance(value, float | int | str | np.generic | np.dtype | None):
        return type(value), value
    if isinstance(value, Mapping):
        return [*value], [*map(_frozen, value.values())]
    if isinstance(value, list | tuple):
        return [*map(_frozen, value)]
    return type(value), value if is_dataclass(value) or isinstance(value, type) else object()
