"""A rule as two pure functions over any `tf.nest`, for federated and functional loops."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from lion_core import Rule
from lion_core._compile.dense import Job, run, tensor_rules
from lion_core._compile.tracing import program_for, stored_slots
from lion_core._define.mismatch import check_rule_id, check_slot_dtype, check_slot_names
from lion_core._rule import check_rule
from lion_core._util.checks import MAX_COUNT, whole_number

from ._engine import nest as _nest
from ._engine.hyperparams import check_hyperparams, hyperparams_of, refilled, with_live_decay
from ._engine.ops import TF
from ._engine.tensors import (
    Parameter,
    as_reals,
    check_static_shape,
    dense_gradients,
    describe,
    from_reals,
    initial_slots,
    require,
)


class State(NamedTuple):
    """What `functional` remembers between steps.

    Attributes:
        count: The updates so far, an int32 scalar.
        rule_id: The number of the rule that made this state, an int32 scalar. It is 0 in a state
            that was reset by zeroing it, until the next step.
        hyperparams: Float64 scalars by name, such as "lr". A loop may replace them.
        slots: By name, a nest like the weights. A weight that lacks the slot has an empty tensor.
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
        parameters, _ = self._describe(specs)
        starts = [initial_slots(self._rule, parameter) for parameter in parameters]
        slots = {}
        for name in self._slot_names(parameters):
            filled = [
                tf.fill(parameter.shape, start[name]) if name in start else tf.zeros(0, tf.int16)
                for parameter, start in zip(parameters, starts, strict=True)
            ]
            slots[name] = _nest.rebuild(specs, filled)
        hyperparams = {k: TF.constant(x, "float64") for k, x in hyperparams_of(self._rule).items()}
        return State(tf.constant(0), tf.constant(self._rule._id), hyperparams, slots)

    @tf.autograph.experimental.do_not_convert
    def next(self, state: State, weights: Any, gradients: Any) -> tuple[State, Any]:
        """One step. Returns the new state and weights, and changes no argument.

        A gradient may be sparse. One that is None leaves its weight and slots alone. The results
        have no derivative.
        """
        parameters, rules = self._describe(weights)
        state = self._checked(state, parameters)
        grads = dense_gradients(_nest.matching(weights, gradients, "the gradients"), parameters)
        flat = {
            name: _nest.matching(weights, nest, f"slot {name!r}")
            for name, nest in state.slots.items()
        }
        flat["param"] = [tf.convert_to_tensor(x) for _, x in _nest.leaves(weights)]
        jobs = {
            at: _job(rules[at], parameters[at], grad, {name: x[at] for name, x in flat.items()})
            for at, grad in enumerate(grads)
            if grad is not None
        }

        results = run(TF, list(jobs.values()), self._rule._hypers | state.hyperparams, state.count)
        for (at, job), result in zip(jobs.items(), results, strict=True):
            for name, dtype in {"param": parameters[at].dtype, **job.program.slots}.items():
                flat[name][at] = from_reals(result[name], dtype)
                flat[name][at].set_shape(parameters[at].shape)
        nests = {name: _nest.rebuild(weights, leaves) for name, leaves in flat.items()}
        new_weights = nests.pop("param")
        return state._replace(
            count=tf.minimum(state.count + 1, MAX_COUNT), slots=nests
        ), new_weights

    def _describe(self, weights: Any) -> tuple[list[Parameter], list[Rule]]:
        parameters = [describe(path, leaf) for path, leaf in _nest.leaves(weights)]
        paths, ranks = [p.path or None for p in parameters], [len(p.shape) for p in parameters]
        return parameters, tensor_rules(with_live_decay(self._rule), paths, ranks)

    def _slot_names(self, parameters: list[Parameter]) -> list[str]:
        return stored_slots(self._rule, (parameter.dtype for parameter in parameters))

    def _checked(self, state: State, parameters: list[Parameter]) -> State:
        """The state with its scalars as tensors, once they have passed their checks."""
        if not isinstance(state, State):
            raise TypeError(f"state must come from initialize or next, got {type(state).__name__}")
        rule, hyperparams = self._rule, state.hyperparams
        if (known := tf.get_static_value(state.rule_id)) is not None:
            check_rule_id(rule, int(known))
        if known != rule._id:
            rule_id = TF.constant(state.rule_id, "int32")
            was_reset = tf.equal(rule_id, 0)
            rule_id = tf.where(was_reset, rule._id, rule_id)
            require(tf.equal(rule_id, rule._id), f"the state is not that of {rule._name}")
            hyperparams = refilled(rule, hyperparams, was_reset)
            state = state._replace(rule_id=rule_id)
        if (count := tf.get_static_value(state.count)) is not None:
            whole_number("state.count", count)
        check_slot_names(rule, state.slots, self._slot_names(parameters))
        return state._replace(
            count=TF.constant(state.count, "int32"),
            hyperparams=check_hyperparams(rule, hyperparams),
        )


def functional(rule: Rule) -> Functional:
    """A rule of lion_core as `initialize(specs)` and `next(state, weights, gradients)`.

    >>> import lion_core
    >>> optimizer = functional(lion_core.Lion(lr=0.25))
    >>> state = optimizer.initialize({"w": tf.TensorSpec([2])})
    >>> state, weights = optimizer.next(state, {"w": tf.ones(2)}, {"w": tf.constant([3.0, -3.0])})
    >>> weights["w"].numpy().tolist()
    [0.75, 1.25]
    """
    return Functional(check_rule(rule))


def _job(rule: Rule, parameter: Parameter, grad: Any, held: Mapping[str, Any]) -> Job:
    program = program_for(rule, parameter.dtype, grad.dtype.name)
    operands = {"param": held["param"], "grad": grad}
    for name, dtype in program.slots.items():
        if held[name] is None:
            raise ValueError(f"the state has no slot {name!r} for {parameter.path!r}")
        slot = tf.convert_to_tensor(held[name])
        check_static_shape(f"slot {name!r}", slot.shape, parameter)
        check_slot_dtype(name, parameter.path, slot.dtype.name, dtype)
        known = slot.shape.is_fully_defined()
        operands[name] = slot if known else tf.ensure_shape(slot, parameter.shape)
    # The derivative of the flush and of the norms would be wrong, and none is better than that.
    return Job(program, {name: as_reals(tf.stop_gradient(x)) for name, x in operands.items()})
