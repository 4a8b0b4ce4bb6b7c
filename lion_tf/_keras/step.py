"""A Keras optimizer's step as a rule takes it: from `apply` to the moving average.

It overrides private parts of Keras, and tests in tests/tf and tests/keras fail if one changes.
`_backend_apply_gradients` sums over replicas outside the branch on accumulation, where an
all-reduce cannot be. `lion_tf.optimizers` needs no other. Our own classes also

- turn off `_apply_weight_decay` and `_clip_gradients`, since Keras would decay before the step, and
  clip before the all-reduce with sparse repeats unmerged;
- replace `_backend_update_step`, so that each replica writes its own copy of a variable;
- replace `_learning_rate` with a float64 variable.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np

from lion_core._backend import (
    HALF,
    MAX_COUNT,
    Form,
    Rule,
    Tensor,
    check_parameter,
    is_row_local,
    name_of,
    program_for,
)

from .._backends import BACKEND
from .._backends.base import Update
from . import averages
from .arguments import rule_lr
from .codes import Codes
from .exclusions import Exclusions
from .variables import (
    add_beside,
    describe,
    dtype_of,
    holding,
    is_updated,
    is_variable,
    path_of,
    start_of,
    widened,
)

#: Before Keras 3.10, counting the step is left to `_backend_apply_gradients`.
_APPLY_COUNTS = tuple(map(int, keras.version().split(".")[:2])) >= (3, 10)


class Building:
    """Keras and TensorFlow do not look inside a plain object.

    Attributes:
        tensors: Each variable that has a rule, by its key.
    """

    def __init__(self, tensors: dict[Any, Tensor]) -> None:
        self.tensors = tensors


class RuleStep(keras.optimizers.Optimizer):
    """Takes the place of Keras's clipping, decay and update. A subclass keeps the state."""

    _kind: type[Rule]
    _exclusions = Exclusions()
    #: The slots that are stored with the opposite sign, unless as 8-bit codes.
    _negated: tuple[str, ...] = ()
    #: Whether int8 codes get a last axis of length 1.
    _pads_codes = False
    #: During the build, what it needs to know.
    _building: Building | None = None

    def _rule(self) -> Rule:
        """The rule that the attributes describe. Its lr is not the live one."""
        raise NotImplementedError

    def _tensor_rules(self, rule: Rule) -> list[Rule]:
        """The rule of each variable that the optimizer was built for."""
        raise NotImplementedError

    def _slots_of(self, variable: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _current_rule(self) -> Rule:
        return self._rule()._with(lr=rule_lr(self.learning_rate))

    def _falls_back(self, variables: list[Any]) -> bool:
        """Whether to leave this step to the next class."""
        return False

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

    # Making and resetting state.

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> Any:
        """As in Keras, but 16-bit gradients are accumulated in float32."""
        tensor = self._building and self._building.tensors.get(self._var_key(reference_variable))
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

    def _start_anew(self) -> None:
        """Give the count and the slots the values that they were built with."""
        for held in (self._iterations, *getattr(self, "_accumulated_gradients", ())):
            held.assign(np.zeros(held.shape, dtype_of(held)))
        for variable, rule in zip(
            self._trainable_variables, self._tensor_rules(self._rule()), strict=True
        ):
            tensor = Tensor((), *describe(variable), rule, -1)
            for slot, held in self._slots_of(variable).items() if is_updated(variable) else ():
                held.assign(start_of(tensor, slot))

    # The step.

    @BACKEND.untranslated
    def apply(self, grads: Iterable[Any], trainable_variables: Iterable[Any] | None = None) -> None:
        """Take one step. Every gradient is checked before any variable changes."""
        grads = list(grads)
        if trainable_variables is None and self.built:
            trainable_variables = self._trainable_variables
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
            if grads and not self._falls_back(trainable_variables):
                grads = self._checked(grads, trainable_variables)
        # In a graph, the count must wait too for the shapes that are checked only when it runs.
        with BACKEND.after(grads):
            super().apply(grads, trainable_variables)

    def _checked(self, grads: list[Any], variables: list[Any]) -> list[Any]:
        if len(grads) != len(variables):
            raise ValueError(f"got {len(grads)} gradients for {len(variables)} variables")
        parameters = [describe(variable) for variable in variables]
        BACKEND.check_variables(variables)
        for grad, parameter in zip(grads, parameters, strict=True):
            if grad is not None:
                check_parameter(parameter.path, parameter.dtype)
        grads = BACKEND.gradients(grads, parameters, keep_rows=self._goes_straight_to_rule())
        if self.loss_scale_factor and self._rule().rounding == "stochastic":
            # Unscaled in float16, a gradient would underflow after all.
            narrow = (g is not None and name_of(g.dtype) in HALF for g in grads)
            return [_cast(g, "float32") if x else g for g, x in zip(grads, narrow, strict=True)]
        return grads

    def _goes_straight_to_rule(self) -> bool:
        """Repeated rows are summed first, so all that precedes the rule needs the dense form."""
        changed = self.gradient_accumulation_steps or self.loss_scale_factor
        return not changed and BACKEND.replicas() == 1

    def _backend_apply_gradients(self, grads: list[Any], trainable_variables: list[Any]) -> None:
        """Keras calls this after unscaling, and before the constraints."""
        if self._falls_back(trainable_variables):
            return super()._backend_apply_gradients(grads, trainable_variables)
        # Summing here, ahead of every branch, leaves each replica to itself below.
        grads = self._summed(grads)
        if self.gradient_accumulation_steps:
            self._accumulate(grads, trainable_variables)
        else:
            self._update(grads, trainable_variables)
        if self.use_ema:
            self._move_averages()
        if not _APPLY_COUNTS:
            self._iterations.assign_add(1)
        return None

    def _summed(self, grads: list[Any]) -> list[Any]:
        return BACKEND.summed(grads)

    def _accumulate(self, grads: list[Any], variables: list[Any]) -> None:
        steps = self.gradient_accumulation_steps
        totals = [self._accumulated_gradients[self._get_variable_index(v)] for v in variables]
        for total, grad in zip(totals, grads, strict=True):
            BACKEND.write(total, averages.accumulated(total, grad))

        def update() -> None:
            self._update([averages.mean(total, steps) for total in totals], variables)
            self._backend_reset_gradient_accumulators()

        BACKEND.when((self._iterations + 1) % steps == 0, update, [*variables, *self.variables])

    def _move_averages(self) -> None:
        both = zip(self._trainable_variables, self._model_variables_moving_average, strict=True)
        pairs = [(variable, average) for variable, average in both if average is not None]
        has_16_bits = any(dtype_of(variable) in HALF for variable, _ in pairs)
        rules = self._tensor_rules(self._rule()) if has_16_bits else None
        for variable, average in pairs:
            if is_updated(variable):
                rule = rules and rules[self._get_variable_index(variable)]
                calls = (
                    self._iterations if rule and is_stochastic(rule, dtype_of(average)) else None
                )
                moved = averages.moved(average, variable, self.ema_momentum, self.iterations, calls)
                BACKEND.write(average, moved)
            else:  # Keras ends `fit` by assigning the averages, which must leave this one alone.
                BACKEND.write(average, BACKEND.copy(variable))
        if every := self.ema_overwrite_frequency:
            due = (self.iterations + 1) % every == 0
            BACKEND.when(due, partial(_overwrite, pairs), self._trainable_variables)

    def _update(self, grads: list[Any], variables: list[Any]) -> None:
        self._run_rule(grads, variables, self.learning_rate)

    def _run_rule(self, grads: list[Any], variables: list[Any], lr: Any) -> None:
        rule = self._rule()
        rules, updates, small = self._tensor_rules(rule), [], []
        for grad, variable in zip(grads, variables, strict=True):
            own, parameter = rules[self._get_variable_index(variable)], describe(variable)
            form = Form(parameter.shape, -1, parameter.path)
            program = program_for(own, parameter.dtype, name_of(grad.dtype), form)
            if BACKEND.is_rows(grad) and not is_row_local(own, parameter.dtype):
                grad = BACKEND.dense(grad, parameter)
            slots = self._slots_for(program, variable)
            # Stock keeps small slots in a dtype of its own, and may share one between tensors.
            small.append({k: slots.pop(k) for k in program.axes})
            values = {k: _cast(BACKEND.read(x), program.slots[k]) for k, x in small[-1].items()}
            held = {"param": variable, **slots}
            negated = tuple(name for name in self._negated if name not in program.coded)
            updates.append(Update(program, grad, held, negated, values))
        lr = BACKEND.read(lr) if is_variable(lr) else lr
        count = keras.ops.minimum(self.iterations, MAX_COUNT)
        results = BACKEND.apply_updates(updates, {**rule._hypers, "lr": lr}, count)
        pairs = zip(small, results, strict=True)
        new = {id(x): (x, found[k]) for held, found in pairs for k, x in held.items()}
        for variable, value in new.values():
            BACKEND.write(variable, _cast(value, dtype_of(variable)))

    def _slots_for(self, program: Any, variable: Any) -> dict[str, Any]:
        found = self._slots_of(variable)
        for name, dtype in program.slots.items():
            if name not in found or (name not in program.axes and dtype_of(found[name]) != dtype):
                raise slots_changed(found)
        return {name: found[name] for name in program.slots}


def is_stochastic(rule: Rule, dtype: str) -> bool:
    """Whether nothing may be lost to the rounding of a tensor's 16 bits."""
    return dtype in HALF and all(x.rounding == "stochastic" for x in rule._parts.values() or [rule])


def slots_changed(slots: Iterable[str]) -> ValueError:
    return ValueError(
        f"the optimizer was built with the slots {list(slots)}; "
        "a setting that adds, removes or converts a slot cannot change after that"
    )


def _overwrite(pairs: Iterable[tuple[Any, Any]]) -> None:
    for variable, average in pairs:
        BACKEND.write(variable, BACKEND.read(average))


def _cast(tensor: Any, dtype: str) -> Any:
    return tensor if name_of(tensor.dtype) == dtype else BACKEND.ops.cast(tensor, dtype)
