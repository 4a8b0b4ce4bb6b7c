"""A rule as two pure functions over any `tf.nest`, for federated and functional loops."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from lion_core import Rule
from lion_core._backend import NUMPY, run, step_numbers
from lion_core._frontend import Tensor, apply_no_decay, check_rule, check_rule_id, shared_slots
from lion_core._util.checks import MAX_COUNT, whole_number
from lion_engines.tensorflow.ops import TF

from .._backends.tf_tensors import Parameter, checked_gradients, require
from .._keras.migration import REAL_LR, functional_id, real_hyperparams
from .edits import check_codes, remember_codes
from .hyperparams import check_hyperparams, hyperparams_of, refilled, with_live_decay
from .nest import NEST


class State(NamedTuple):
    """What `functional` remembers between steps.

    Attributes:
        count: The updates so far, an int32 scalar.
        rule_id: The number of the rule that made this state, an int32 scalar. It is 0 in a state
            that was reset by zeroing it, until the next step.
        hyperparams: Float64 scalars by name, such as "lr". A loop may replace them.
        slots: By name, a nest like the weights. A weight that lacks the slot has an empty tensor.
            A shared slot is one scalar.
    """

    count: Any
    rule_id: Any
    hyperparams: dict[str, Any]
    slots: dict[str, Any]


@dataclass(frozen=True)
class Functional:
    """An optimizer without variables. `functional` makes one."""

    _rule: Rule

    @tf.autograph.experimental.do_not_convert
    def initialize(self, specs: Any) -> State:
        """The state before the first step, for a nest of `tf.TensorSpec`s, tensors or variables."""
        rule, tensors = self._rule, self._describe(specs)
        slots = NEST.initial_slots(NUMPY, rule, tensors, specs, rule._hypers, tf.zeros(0, tf.int16))
        hyperparams = {k: TF.constant(x, "float64") for k, x in hyperparams_of(rule).items()}
        return State(tf.constant(0), tf.constant(self._id), hyperparams, slots)

    @tf.autograph.experimental.do_not_convert
    def next(self, state: State, weights: Any, gradients: Any) -> tuple[State, Any]:
        """One step. Returns the new state and weights, and changes no argument.

        A gradient may be sparse. One that is None leaves its weight and slots alone. The results
        have no derivative.
        """
        tensors, leaves = self._describe(weights), NEST.leaves(weights)
        state, was_reset = self._checked(state)
        grads = NEST.matching(leaves, gradients, "the gradients")
        arrays = {t.keys: tf.convert_to_tensor(leaves[t.keys]) for t in tensors}
        parameters = [Parameter(t.path, t.shape, t.dtype) for t in tensors]
        checked = checked_gradients([grads[k] for k in arrays], parameters)
        grads |= zip(arrays, checked, strict=True)
        moving, jobs = NEST.jobs(self._rule, tensors, leaves | arrays, grads, state.slots)
        shared, hypers = shared_slots(self._rule, tensors), self._rule._hypers | state.hyperparams
        for name, start in shared.initial(TF, hypers).items():
            held = tf.stop_gradient(TF.constant(state.slots[name], shared.work))
            hypers[name] = tf.where(was_reset, start, held)
        numbers = step_numbers(TF, jobs, hypers, state.count)
        results = run(TF, jobs, numbers)
        weights = NEST.replaced(weights, arrays | NEST.outputs("param", moving, results))
        slots = NEST.new_slots(state.slots, moving, results, shared.advanced(TF, numbers))
        count = tf.minimum(state.count + 1, MAX_COUNT)
        if self._rule._has_int8:
            remember_codes(count, slots)
        return state._replace(count=count, slots=slots), weights

    @tf.autograph.experimental.do_not_convert
    def eval_params(self, state: State, weights: Any) -> Any:
        """The weights to evaluate and ship. Without `evaluate` they are the `weights`."""
        tensors, leaves = self._describe(weights), NEST.leaves(weights)
        weights = NEST.replaced(weights, {t.keys: tf.identity(leaves[t.keys]) for t in tensors})
        state, _ = self._checked(state)
        hypers = self._rule._hypers | state.hyperparams
        return NEST.evaluated(TF, self._rule, tensors, weights, state, hypers)

    def __reduce__(self) -> tuple[Any, ...]:
        return functional, (self._rule,)

    @property
    def _id(self) -> int:
        return functional_id(self._rule)

    def _describe(self, weights: Any) -> list[Tensor]:
        return apply_no_decay(with_live_decay(self._rule), NEST.describe(self._rule, weights))

    def _checked(self, state: State) -> tuple[State, Any]:
        """The state with its checked scalars as tensors, and whether it had been zeroed."""
        if not isinstance(state, State):
            raise TypeError(f"state must come from initialize or next, got {type(state).__name__}")
        rule, hyperparams, was_reset = self._rule, state.hyperparams, False
        check_codes(state.count, state.slots)
        if (known := tf.get_static_value(state.rule_id)) is not None:
            check_rule_id(rule, int(known) % REAL_LR)
        if known != self._id:
            rule_id = TF.constant(state.rule_id, "int32")
            was_reset = tf.equal(rule_id, 0)
            is_older = tf.equal(rule_id, rule._id)
            hyperparams = real_hyperparams(TF, rule, hyperparams, is_older)
            rule_id = tf.where(was_reset | is_older, self._id, rule_id)
            require(tf.equal(rule_id, self._id), f"the state is not that of {rule._name}")
            hyperparams = refilled(rule, hyperparams, was_reset)
            state = state._replace(rule_id=rule_id)
        if (count := tf.get_static_value(state.count)) is not None:
            whole_number("state.count", count)
        count, hyperparams = TF.constant(state.count, "int32"), check_hyperparams(rule, hyperparams)
        return state._replace(count=count, hyperparams=hyperparams), was_reset


def functional(rule: Rule) -> Functional:
    """A rule of lion_core as `initialize(specs)` and `next(state, weights, gradients)`.

    A loop may change any of `state.hyperparams`, such as "lr", "beta1" or "clip_limit", except a
    term that the rule was built with at 0, which its formula then lacks: `momentum`, `eps_root`, or
    `weight_decay` in a rule of your own.

    Zeroing a state resets it. The next step gives the rule's value to each hyperparameter that is
    still a tensor of 0, so set a 0 that you mean as a Python number.

    Eagerly, every value in the state is checked. A graph checks the rule's number and those zeros,
    and XLA only structure, shapes and dtypes. `no_decay` sees paths such as "layers/0/bias". `next`
    has no derivative.

    `eval_params(state, weights)` gives the weights to evaluate and ship.

    >>> import lion_core
    >>> optimizer = functional(lion_core.Lion(lr=0.25))
    >>> state = optimizer.initialize({"w": tf.TensorSpec([2])})
    >>> state, weights = optimizer.next(state, {"w": tf.ones(2)}, {"w": tf.constant([3.0, -3.0])})
    >>> weights["w"].numpy().tolist()
    [0.75, 1.25]
    """
    return Functional(check_rule(rule))


State.__module__ = functional.__module__ = "lion_tf"
