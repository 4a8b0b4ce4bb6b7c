"""The NumPy reference: a rule's `init` and `step` over a nest of arrays."""

from dataclasses import dataclass
from typing import Any

from ._backends.numpy_ops import NUMPY
from ._compile.dense import run, step_numbers
from ._compile.driver import Driver, apply_no_decay, shared_slots
from ._define.definition import Definition
from ._define.mismatch import check_rule_id
from ._util.checks import MAX_COUNT, finite, whole_number

_DRIVER = Driver()
as_reals = _DRIVER.as_reals


@dataclass(frozen=True, eq=False)
class State:
    """What a rule remembers between steps.

    Attributes:
        count: The updates so far.
        rule_id: The number of the rule that made this state.
        slots: By name, a nest like the parameters, with None where a tensor has no such slot.
            A shared slot is one scalar.
    """

    count: int
    rule_id: int
    slots: dict[str, Any]


def init(rule: Definition, params: Any) -> State:
    tensors = apply_no_decay(rule, _DRIVER.describe(rule, params))
    return State(0, rule._id, _DRIVER.initial_slots(NUMPY, rule, tensors, params, rule._hypers))


def step(
    rule: Definition, params: Any, grads: Any, state: State, lr: float | None
) -> tuple[Any, State]:
    hypers = rule._hypers if lr is None else {**rule._hypers, "lr": finite("lr", lr)}
    tensors = apply_no_decay(rule, _DRIVER.describe(rule, params))
    _check(rule, state)
    count, arrays = whole_number("state.count", state.count), _DRIVER.leaves(params)
    grads = _DRIVER.matching(arrays, grads, "the gradients")
    moving, jobs = _DRIVER.jobs(rule, tensors, arrays, grads, state.slots)
    shared = shared_slots(rule, tensors)
    numbers = step_numbers(NUMPY, jobs, hypers | {x: state.slots[x] for x in shared.names}, count)
    results = run(NUMPY, jobs, numbers)
    params = _DRIVER.replaced(params, _DRIVER.outputs("param", moving, results))
    slots = _DRIVER.new_slots(state.slots, moving, results, shared.advanced(NUMPY, numbers))
    return params, State(min(count + 1, MAX_COUNT), rule._id, slots)


def eval_params(rule: Definition, state: State, params: Any) -> Any:
    _check(rule, state)
    tensors = apply_no_decay(rule, _DRIVER.describe(rule, params))
    return _DRIVER.evaluated(NUMPY, rule, tensors, params, state, rule._hypers)


def _check(rule: Definition, state: Any) -> None:
    if not isinstance(state, State):
        raise TypeError(f"state must come from the rule's init or step, got {type(state).__name__}")
    check_rule_id(rule, state.rule_id)
