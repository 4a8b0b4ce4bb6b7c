"""A Keras optimizer's step as a rule takes it: from `apply` to the moving average.

It overrides Keras's private `_backend_apply_gradients`, and tests in tests/tf and tests/keras fail
if that changes. Keras would decay before the step, clip with sparse repeats unmerged, and sum over
replicas inside the branch on accumulation, where an all-reduce cannot be.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import keras

from lion_core import Rule
from lion_core._frontend import SharedSlots, Tensor, shared_slots
from lion_core._util.dtypes import HALF, SUPPORTED, check_parameter, name_of

from .._backends import BACKEND
from .._backends.base import Parameter, Step, Weight
from . import averages
from .variables import describe, dtype_of, is_updated, is_variable

#: Before Keras 3.10, counting the step is left to `_backend_apply_gradients`.
_APPLY_COUNTS = tuple(map(int, keras.version().split(".")[:2])) >= (3, 10)

_T = TypeVar("_T")


class Memo:
    """What steps have worked out. Keras and TensorFlow do not look inside a plain object."""

    #: An object of its own for each call of `apply`, while that lasts.
    call: object = None

    def __init__(self) -> None:
        self._latest: dict[str, tuple[Any, list[Any], Any]] = {}
        #: The variable of each shared slot.
        self.shared: dict[str, Any] = {}

    def get(self, name: str, key: Any, variables: list[Any], make: Callable[[], _T]) -> _T:
        """The value stays for as long as the key is equal and the variables are the same."""
        key, latest = (key, *map(id, variables)), self._latest.get(name)
        if latest is None or latest[0] != key:
            latest = self._latest[name] = key, list(variables), make()
        return latest[2]


class _Plan(NamedTuple):
    """Stock keeps `small` slots in a dtype of its own, and may share one between tensors.

    Attributes:
        small: For each variable, those slots, each with the dtype that its step takes.
    """

    step: Step
    small: list[dict[str, tuple[Any, str]]]


class RuleStep(keras.optimizers.Optimizer):
    """Takes the place of Keras's clipping, decay and update. A subclass keeps the state."""

    _kind: Any
    _own: Memo
    #: The slots that are stored with the opposite sign, unless as 8-bit codes.
    _negated: tuple[str, ...] = ()

    def _rule(self) -> Rule:
        """The rule that the attributes describe. Its lr is not the live one."""
        raise NotImplementedError

    def _tensors(self) -> list[Tensor]:
        """Each variable that the optimizer was built for, with its own rule."""
        raise NotImplementedError

    def _slots_of(self, variable: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _falls_back(self, variables: list[Any]) -> bool:
        """Whether to leave this step to the next class."""
        return False

    @BACKEND.untranslated
    def apply(self, grads: Iterable[Any], trainable_variables: Iterable[Any] | None = None) -> None:
        """Take one step. Every gradient is checked before any variable changes."""
        self._own.call = object()
        try:
            self._apply(list(grads), trainable_variables)
        finally:
            self._own.call = None

    def _apply(self, grads: list[Any], trainable_variables: Iterable[Any] | None) -> None:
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
        missing = [grad is None for grad in grads]
        described = partial(_described, variables, missing)
        parameters = self._own.get("parameters", missing, variables, described)
        BACKEND.check_variables(variables)
        # Repeated rows are summed first, so all that precedes the rule needs the dense form.
        changed = self.gradient_accumulation_steps or self.loss_scale_factor
        grads = BACKEND.gradients(grads, parameters, not changed and BACKEND.replicas() == 1)
        if self.loss_scale_factor and self._rule().rounding == "stochastic":
            # Unscaled in float16, a gradient would underflow after all.
            narrow = (g is not None and name_of(g.dtype) in HALF for g in grads)
            return [_cast(g, "float32") if x else g for g, x in zip(grads, narrow, strict=True)]
        return grads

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
        tensors = self._tensors() if has_16_bits else None
        for variable, average in pairs:
            if is_updated(variable):
                rule = tensors and tensors[self._get_variable_index(variable)].rule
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
        rule, lr, count = self._rule(), self.learning_rate, self.iterations
        key = rule, BACKEND.replicas()
        step, small = self._own.get("plan", key, variables, partial(self._plan, variables))
        held = {id(x): (x, dtype) for own in small for x, dtype in own.values()}
        old = {at: _cast(BACKEND.read(x), dtype) for at, (x, dtype) in held.items()}
        values = [{name: old[id(x)] for name, (x, _) in own.items()} for own in small]
        lr, count = (BACKEND.read(x) if is_variable(x) else x for x in (lr, count))
        shared = {name: BACKEND.read(x) for name, x in self._own.shared.items()}
        values, shared = step(grads, values, {**rule._hypers, "lr": lr, **shared}, count)
        for name, value in shared.items():
            BACKEND.write(self._own.shared[name], value)
        pairs = zip(small, values, strict=True)
        new = {id(x): found[name] for own, found in pairs for name, (x, _) in own.items()}
        for at, (variable, _) in held.items():
            BACKEND.write(variable, _cast(new[at], dtype_of(variable)))

    def _plan(self, variables: list[Any]) -> _Plan:
        tensors, weights, small = self._tensors(), [], []
        for at in (places := list(map(self._get_variable_index, variables))):
            variable, tensor = self._trainable_variables[at], tensors[at]
            program, found = tensor.program, self._slots_of(variable)
            for name, dtype in program.slots.items():
                fits = name in found and tuple(found[name].shape) == tensor.slot(name)[1]
                if not fits or (name not in program.axes and dtype_of(found[name]) != dtype):
                    raise slots_changed(found)
            full = {name: x for name, x in program.slots.items() if name not in program.axes}
            negated = tuple(name for name in self._negated if full.get(name, "int8") != "int8")
            rule = _negating(self._kind, negated)(tensor.rule) if negated else tensor.rule
            held = {"param": variable} | {name: found[name] for name in full}
            weights.append(Weight(describe(variable), rule, held))
            small.append({name: (found[name], program.slots[name]) for name in program.axes})
        _check_repeats(tensors, places)
        is_partial = len(variables) < sum(map(is_updated, self._trainable_variables))
        if (shared := shared_of(self._rule(), tensors)).names != list(self._own.shared):
            raise slots_changed(self._own.shared)
        return _Plan(BACKEND.stepper(weights, shared, is_partial), small)


def _check_repeats(tensors: list[Tensor], places: list[int]) -> None:
    """A variable may take two turns in a step, unless a total reads what the first one changes."""
    for tensor in (tensors[at] for at, turns in Counter(places).items() if turns > 1):
        if any(x.operands != ["grad"] for x in tensor.program.rounds.values()):
            raise ValueError(
                f"{tensor.path!r} is listed twice, but its rule sums over the model: "
                "list it once, with the sum of its gradients"
            )


def shared_of(rule: Rule, tensors: list[Tensor]) -> SharedSlots:
    return shared_slots(rule, [tensor for tensor in tensors if tensor.dtype in SUPPORTED])


def is_stochastic(rule: Rule, dtype: str) -> bool:
    """Whether nothing may be lost to the rounding of a tensor's 16 bits."""
    return dtype in HALF and all(x.rounding == "stochastic" for x in rule._parts.values() or [rule])


def slots_changed(slots: Iterable[str]) -> ValueError:
    return ValueError(
        f"the optimizer was built with the slots {list(slots)}; "
        "a setting that adds, removes or converts a slot cannot change after that"
    )


@cache
def _negating(kind: Any, slots: tuple[str, ...]) -> Callable[[Rule], Rule]:
    """From a rule to one that stores those slots negated, which then costs no pass of its own."""

    class Negating(kind, name=f"{kind._name} with -{', -'.join(slots)}"):  # type: ignore[call-arg]
        def update(self, p: Any, g: Any, s: Any) -> Any:
            for name in slots:
                setattr(s, name, -getattr(s, name))
            update = super().update(p, g, s)
            for name in slots:
                setattr(s, name, -getattr(s, name))
            return update

    return lru_cache(lambda rule: Negating(**rule.__getstate__()))


def _described(variables: list[Any], missing: list[bool]) -> list[Parameter]:
    """Those whose gradient is not `missing` must have a dtype that rules take."""
    parameters = [describe(variable) for variable in variables]
    for parameter, is_missing in zip(parameters, missing, strict=True):
        if not is_missing:
            check_parameter(parameter.path, parameter.dtype)
    return parameters


def _overwrite(pairs: Iterable[tuple[Any, Any]]) -> None:
    for variable, average in pairs:
        BACKEND.write(variable, BACKEND.read(average))


def _cast(tensor: Any, dtype: str) -> Any:
    return tensor if name_of(tensor.dtype) == dtype else BACKEND.ops.cast(tensor, dtype)
