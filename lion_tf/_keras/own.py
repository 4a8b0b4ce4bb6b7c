"""The classes at the top of lion_tf: a rule's own arguments, and its slots behind a stamp."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from lion_core import Partition, Rule
from lion_core._frontend import Tensor
from lion_core._util.checks import DEFAULT, finite, refuse_unknown

from .._backends import BACKEND, check_backend
from . import saved_state
from .arguments import KerasOptions, argument_names, from_older_lion, to_arguments, to_rule
from .codes import forget_reads, raw
from .evaluation import Evaluating, serve_models
from .front_end import FORMULA, Own
from .migration import Conversion, LearningRate, lr_meanings
from .misfit import OtherVariablesError
from .step import slots_changed
from .variables import add, holding, is_updated


class _Own(Own):
    #: What decided the slots when they were made.
    storage: tuple[Any, ...] = ()
    is_building = False
    #: See `Evaluating`.
    mode: Any = None
    kept: list[Any] | None = None


class RuleOptimizer(Evaluating, BACKEND.Optimizer):  # type: ignore[name-defined]
    """It replaces Keras's private `_learning_rate` with a float64 variable."""

    #: The arguments that a partition leaves to its parts.
    _of_parts: frozenset[str] = frozenset()

    def __init__(self, arguments: Mapping[str, Any], kind: type[Rule] | None = None) -> None:
        """Takes the `locals()` of a subclass's `__init__`, and a kind if the class has none."""
        check_backend()
        for name in FORMULA:
            if getattr(type(self), name) is not getattr(RuleOptimizer, name):
                raise TypeError(
                    f"{type(self).__name__} has its own {name}, which would never be called. "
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
        self._kind, self._of_parts = kind, frozenset(_settings_of_parts(rule))
        self._own, self._guard = _Own(), BACKEND.guard(rule, self)
        if rule._evaluates:
            serve_models()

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
        if not self._own.is_building:
            with BACKEND.once():
                self._guard.state.added.append(variable)
        return variable

    def get_config(self) -> dict[str, Any]:
        """Every resolved argument as plain values, with the exclusions from weight decay."""
        arguments = to_arguments(self._rule()._to_dict(), self._kind)
        del arguments["learning_rate"]
        return super().get_config() | arguments

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Load a value for each of `variables`. State that does not fit changes nothing."""
        if not self.built:
            raise ValueError("build the optimizer before calling set_weights")
        saved_state.State(self, self.variables, list(weights)).load()
        self._take_over([])

    def save_own_variables(self, store: Any) -> None:
        """Only our own classes load this, so int8 slots are saved as codes."""
        for at, variable in enumerate([*self.variables, *(self._own.kept or ())]):
            store[str(at)] = raw(variable).numpy()
        forget_reads(self.variables)  # A LossScaleOptimizer has saved them too.
        saved_state.save_owners(self, store)

    def load_own_variables(self, store: Any) -> None:
        """Load from a `.keras` or `.weights.h5` file. State that does not fit changes nothing."""
        values = saved_state.Stored(store)
        never_stepped = not len(values) or (values[0].shape == () and values[0] == 0)
        swapped = () if self._own.mode is None else self._swapped()
        kept = values.split_off(len(self.variables), len(swapped))

        def finish() -> None:
            self._keep_patterns()
            self._take_over(kept)

        if self.built and not never_stepped:
            try:
                state = saved_state.State(self, self.variables, values)
            except OtherVariablesError as error:
                self._skip(error)
            else:
                state.load_from(store, then=finish)
        elif self.built or not never_stepped:
            self._skip("the saved one took no step itself" if self.built else "it is not built yet")

    def _lr_meanings(self) -> dict[str, Conversion | None]:
        return lr_meanings(self._rule(), self._own.factor or 1.0)

    def _arguments(self) -> dict[str, Any]:
        """With the lr that it was made with."""
        names = argument_names(self._kind)
        return {x: getattr(self, "_first_lr" if x == "learning_rate" else x) for x in names}

    def _rule_for(self, variables: Sequence[Any]) -> Rule:
        return to_rule(self._arguments(), self._kind)

    def _change(self, settings: Mapping[str, Any]) -> None:
        for name, value in settings.items():
            setattr(self, name, value)

    def _resolved(self, rule: Rule, variables: list[Any], undecayed: list[bool]) -> list[Tensor]:
        if self.built and _storage(rule) != self._own.storage:
            raise slots_changed(self._own.storage[0])
        return super()._resolved(rule, variables, undecayed)

    def _make_state(self, variables: list[Any], tensors: list[Tensor]) -> None:
        rule, first = self._rule(), len(self._variables)
        layout, paths = self._layout(variables, tensors)
        with BACKEND.once():
            self._guard.build(layout, paths, variables)
            # Keras makes the EMA and the accumulators by `add_variable`.
            self._own.storage, self._own.is_building = _storage(rule), True
            try:
                super()._make_state(variables, tensors)
            finally:
                self._own.is_building = False
            if rule._evaluates:
                self._add_mode()
            self._guard.state.made.extend(self._variables[first:])
            with keras.name_scope(self.name, caller=self):
                stamp = saved_state.Stamp(rule, layout, self._lr_meanings(), self._learning_rate)
                self._track_variable(stamp)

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
        shared = self._shared_starts(self._rule(), tensors)
        layout += [f"{name} {start.dtype.name}()" for name, start in shared.items()]
        return layout, paths + ["the model"] * len(shared)


def _storage(rule: Rule) -> tuple[Any, ...]:
    return {name: slot.axes for name, slot in rule._all_slots.items()}, rule.slot_dtype, rule.kahan


def _settings_of_parts(rule: Rule) -> set[str]:
    """The arguments that a partition's optimizer leaves to its parts."""
    theirs = {name for part in rule._parts.values() for name in argument_names(type(part))}
    return theirs - (argument_names(Partition).keys() - {"weight_decay", "decay"})


def _rule_without_lr(given: Mapping[str, Any], kind: type[Rule]) -> Rule:
    """With its default lr, from which no other setting may take its value."""
    rule = to_rule({**given, "learning_rate": DEFAULT}, kind)
    other = to_rule({**given, "learning_rate": np.nextafter(rule.lr, 1e9)}, kind).replace(
        lr=rule.lr
    )
    for name in rule._settings():
        if getattr(rule, name) != getattr(other, name):
            raise ValueError(f"with a learning_rate that is no number, {rule._name} needs {name}")
    return rule
