"""What the classes at the top of lion_tf share: a rule's own arguments, slots and saved state."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import keras
import numpy as np

from lion_core._backend import (
    DEFAULT,
    Partition,
    Rule,
    Tensor,
    finite,
    refuse_unknown,
)

from .._backends import BACKEND, check_backend
from .._backends.base import Parameter
from . import saved_state
from .arguments import KerasOptions, argument_names, from_older_lion, to_arguments, to_rule
from .codes import forget_reads, raw
from .exclusions import Exclusions, decayed_rules, without_unmatched
from .misfit import OtherVariablesError, warn_of_skipping
from .partition import Conversion, LearningRate, lr_meanings, settings_of_parts, with_real_lr
from .step import Building, RuleStep, slots_changed
from .variables import add, describe, holding, is_updated


class _Built:
    """What `build` learns, by position. Keras and TensorFlow do not look inside a plain object."""

    def __init__(self, parameters: list[Parameter]) -> None:
        self.parameters = parameters
        self.storage: tuple[Any, ...] = ()
        self.slots: list[dict[str, Any]] = []
        self.dropped: dict[str, Any] = {}  # Settings as they were saved, if layers seem frozen.


class RuleOptimizer(RuleStep, BACKEND.Optimizer):  # type: ignore[name-defined]
    """A Keras optimizer whose decay, clipping and update are those of a rule of lion_core.

    As in Keras, every argument is also an attribute, which is read whenever a step is traced.
    """

    #: The factor on a saved partition's lr that is now in its parts, and the names that are theirs.
    _applied_factor = 1.0
    _of_parts: frozenset[str] = frozenset()

    def __init__(self, arguments: Mapping[str, Any], kind: type[Rule] | None = None) -> None:
        """Takes the `locals()` of a subclass's `__init__`, and a kind if the class has none."""
        check_backend()
        if type(self).update_step is not RuleOptimizer.update_step:
            raise TypeError(
                f"{type(self).__name__} has its own update_step, which would never be called. "
                "Subclass one of lion_tf.optimizers, or write a rule with lion_core.extend"
            )
        if "use_triton" in arguments:
            arguments = from_older_lion(arguments)
        kind = kind or self._kind
        options, names = dict(arguments["keras_options"]), argument_names(kind)
        refuse_unknown(type(self).__name__, options, list(names | KerasOptions.__annotations__))
        given = {name: options.pop(name, arguments.get(name, DEFAULT)) for name in names}
        lr_function = given["learning_rate"] if callable(given["learning_rate"]) else None
        rule = _rule_without_lr(given, kind) if lr_function else to_rule(given, kind)

        # Given a number, Keras would make a float32 variable, too coarse for float64 parameters.
        super().__init__(learning_rate=lr_function or (lambda: rule.lr), **options)
        if lr_function is None:
            lr = np.array(rule.lr, BACKEND.storable("float64"))
            make = partial(holding, lr, LearningRate, aggregation="only_first_replica")
            self._learning_rate = add(self, make, "learning_rate")
        for name, value in to_arguments(vars(rule), kind).items():
            setattr(self, "_first_lr" if name == "learning_rate" else name, value)
        self._kind, self._of_parts = kind, frozenset(settings_of_parts(rule))
        self._guard = BACKEND.guard(rule, self)
        self._is_from_config = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._of_parts:
            raise AttributeError(f"{name} belongs to the Partition's parts: change it in `parts`")
        super().__setattr__(name, value)

    @property
    def learning_rate(self) -> Any:
        """The live learning rate, before the rule's `schedule` multiplies it."""
        return self._get_current_learning_rate()

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if not callable(value) and (known := BACKEND.known(value)) is not None:
            value = finite("learning_rate", known)
        keras.optimizers.Optimizer.learning_rate.fset(self, value)

    @property
    def variables(self) -> list[Any]:
        """As in Keras, but the stamp that tells this state from any other comes first."""
        return sorted(self._variables, key=lambda own: not isinstance(own, saved_state.Stamp))

    def add_variable(self, *args: Any, **kwargs: Any) -> Any:
        """As in Keras. What a subclass adds is saved in every format."""
        variable = super().add_variable(*args, **kwargs)
        if not self._building:
            with BACKEND.once():
                self._guard.state.added.append(variable)
        return variable

    def build(self, variables: Iterable[Any]) -> None:
        """Make the slots of these variables. The first step does it, if nothing else has."""
        if self.built:
            return
        variables, rule = list(variables), self._rule()
        built = _Built([describe(variable) for variable in variables])
        own = rule._for_model({p.path: p.shape for p in built.parameters})
        if own is not rule:  # A recipe is saved with this model's names.
            for name in own._settings().keys() & {"no_decay", "parts"}:
                setattr(self, name, getattr(own, name))
        if self._is_from_config:  # A saved model must open, even if a pattern's layer is frozen.
            for name, value in without_unmatched(own, built.parameters).items():
                built.dropped[name] = getattr(own, name)
                setattr(self, name, value)
        exclusions, built.storage = self._located_exclusions(variables), _storage(self._rule())
        rules = decayed_rules(self._rule(), built.parameters, exclusions.of(variables))
        tensors = [Tensor((), *p, own, -1) for p, own in zip(built.parameters, rules, strict=True)]
        layout, paths = self._layout(variables, tensors)

        first = len(self._variables)
        with BACKEND.once():
            self._guard.build(layout, paths, variables)
            # Keras makes the EMA and the accumulators by `add_variable`.
            self._building = Building(
                dict(zip(map(self._var_key, variables), tensors, strict=True))
            )
            try:
                super().build(variables)
            finally:
                self._building = None
            built.slots.extend(map(self._add_slots, variables, tensors))
            self._guard.state.made.extend(self._variables[first:])
            with keras.name_scope(self.name, caller=self):
                stamp = saved_state.Stamp(rule, layout, self._lr_meanings(), self._learning_rate)
                self._track_variable(stamp)
        self._built, self._exclusions = built, exclusions

    def get_config(self) -> dict[str, Any]:
        """Every resolved argument as plain values, with the exclusions from weight decay."""
        arguments = to_arguments(self._rule()._to_dict(), self._kind)
        del arguments["learning_rate"]
        return super().get_config() | arguments | self._exclusions.config()

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Self:
        """The optimizer that `get_config` describes."""
        arguments, applied = _in_todays_terms(config)
        exclusions = Exclusions(**arguments.pop("exclusions", {}))
        lr = arguments.get("learning_rate")
        # A scheduler may have left the lr below 0, where no optimizer can start.
        overshot = isinstance(lr, float) and lr < 0
        if overshot:
            arguments["learning_rate"] = 0.0
        optimizer = super().from_config(arguments, custom_objects)
        if overshot:
            optimizer.learning_rate = lr
        optimizer._exclusions, optimizer._is_from_config = exclusions, True
        optimizer._applied_factor = applied
        return optimizer

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Load a value for each of `variables`. State that does not fit changes nothing."""
        if not self.built:
            raise ValueError("build the optimizer before calling set_weights")
        saved_state.State(self, self.variables, list(weights)).load()

    def save_own_variables(self, store: Any) -> None:
        """Only our own classes load this, so int8 slots are saved as codes."""
        for at, variable in enumerate(self.variables):
            store[str(at)] = raw(variable).numpy()
        forget_reads(self.variables)  # A LossScaleOptimizer has saved them too.
        saved_state.save_owners(self, store)

    def load_own_variables(self, store: Any) -> None:
        """Load from a `.keras` or `.weights.h5` file. State that does not fit changes nothing."""
        values = saved_state.Stored(store)
        never_stepped = not len(values) or (values[0].shape == () and values[0] == 0)
        if self.built and not never_stepped:
            try:
                state = saved_state.State(self, self.variables, values)
            except OtherVariablesError as error:
                warn_of_skipping(error)
            else:
                state.load_from(store, then=self._keep_patterns)
        elif self.built or not never_stepped:
            reason = "the saved one took no step itself" if self.built else "it is not built yet"
            warn_of_skipping(reason)

    def _keep_patterns(self) -> None:
        """If the state fits, no layer was frozen. A step must refuse one that matches nothing."""
        for name, value in self._built.dropped.items():
            setattr(self, name, value)

    def _lr_meanings(self) -> dict[str, Conversion | None]:
        return lr_meanings(self._rule(), self._applied_factor)

    # What the step asks for.

    def _slots_of(self, variable: Any) -> dict[str, Any]:
        return self._built.slots[self._get_variable_index(variable)]

    def _tensor_rules(self, rule: Rule) -> list[Rule]:
        if _storage(rule) != self._built.storage:
            raise slots_changed(self._built.storage[0])
        excluded = self._exclusions.of(self._trainable_variables)
        return decayed_rules(rule, self._built.parameters, excluded)

    def _goes_straight_to_rule(self) -> bool:
        hooks = ("_backend_apply_gradients", "_clip_gradients", "_backend_update_step")
        plain = all(getattr(type(self), x) is getattr(RuleOptimizer, x) for x in hooks)
        return plain and super()._goes_straight_to_rule()

    def _update(self, grads: list[Any], variables: list[Any]) -> None:
        """Through the hooks that Keras gives its backends, which a subclass may extend."""
        grads = self._clip_gradients(grads)
        self._apply_weight_decay(variables)
        self._backend_update_step(grads, variables, self.learning_rate)

    def _clip_gradients(self, grads: list[Any]) -> list[Any]:
        """Clipping is part of the rule."""
        return grads

    def _apply_weight_decay(self, variables: list[Any]) -> None:
        """Weight decay is part of the rule."""

    def _backend_update_step(
        self, grads: list[Any], trainable_variables: list[Any], learning_rate: Any
    ) -> None:
        self._run_rule(grads, trainable_variables, learning_rate)

    def _rule(self) -> Rule:
        """The rule that the attributes describe, with the lr that it was made with."""
        names = argument_names(self._kind).keys() - {"learning_rate"}
        arguments = {name: getattr(self, name) for name in names}
        return to_rule({**arguments, "learning_rate": self._first_lr}, self._kind)

    # Helpers.

    def _layout(self, variables: list[Any], tensors: list[Tensor]) -> tuple[list[str], list[str]]:
        """A line for each variable that `build` makes, and the path of its parameter."""
        options = {"average": self.use_ema, "accumulator": self.gradient_accumulation_steps}
        layout, paths = [], []
        for variable, t in zip(variables, tensors, strict=True):
            made = [(name, t.dtype, t.shape) for name, used in options.items() if used]
            if is_updated(variable):
                made += [(x, self._narrow_dtype(t, x), t.slot(x)[1]) for x in t.program.slots]
            layout += [f"{name} {dtype}{shape}" for name, dtype, shape in made]
            paths += [t.path] * len(made)
        return layout, paths

    def _add_slots(self, variable: Any, tensor: Tensor) -> dict[str, Any]:
        names = tensor.program.slots if is_updated(variable) else ()
        return {name: raw(self._add_slot(variable, tensor, name, name)) for name in names}


def _storage(rule: Rule) -> tuple[Any, ...]:
    return {name: slot.axes for name, slot in rule._all_slots.items()}, rule.slot_dtype, rule.kahan


def _in_todays_terms(config: Mapping[str, Any]) -> tuple[dict[str, Any], float]:
    """With what a config means by the keys that it lacks. Also as for `with_real_lr`."""
    is_partition = config.get("rule") == Partition._name
    implied = (Partition if is_partition else Rule)._implied(config)
    if config.get("use_ema") or config.get("gradient_accumulation_steps"):  # They round too.
        implied["rounding"] = "nearest"
    has_factor = "reference_lr" not in config and isinstance(config.get("learning_rate"), float)
    return (
        with_real_lr(implied | dict(config))
        if is_partition and has_factor
        else (implied | dict(config), 1.0)
    )


def _rule_without_lr(given: Mapping[str, Any], kind: type[Rule]) -> Rule:
    """With its default lr, from which no other setting may take its value."""
    rule = to_rule({**given, "learning_rate": DEFAULT}, kind)
    other = to_rule({**given, "learning_rate": np.nextafter(rule.lr, 1e9)}, kind)._with(lr=rule.lr)
    for name in rule._settings():
        if getattr(rule, name) != getattr(other, name):
            raise ValueError(f"with a learning_rate that is no number, {rule._name} needs {name}")
    return rule
