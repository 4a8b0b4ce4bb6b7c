"""`snapshot` and `restore`, for our Keras optimizers and the stock ones."""

import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import keras
import numpy as np

from lion_core import Rule
from lion_core._compile.tracing import program_for
from lion_core._define.mismatch import check_slot_names
from lion_core._files.container import StrPath
from lion_core._ir.shapes import Form
from lion_porting.schedules import from_keras
from lion_porting.snapshot import (
    Forecast,
    Other,
    Plan,
    Reading,
    Scheduled,
    Snapshot,
    Target,
    build_snapshot,
    check_snapshot,
    checked_schedule,
    forecast,
    is_statistic,
    warn,
)
from lion_tf._backends import BACKEND
from lion_tf._keras.arguments import check_lr, rule_lr
from lion_tf._keras.optimizer import RuleOptimizer
from lion_tf._keras.variables import dtype_of

from . import stock
from .model import Model, named_variables, trained_variables, variable_rules


def snapshot(optimizer: keras.optimizers.Optimizer, model: Model) -> Snapshot:
    """A copy of the optimizer's rule, count and slots, and of the weights that it trains.

    Args:
        optimizer: One of ours or of `keras.optimizers`, alone or in a `LossScaleOptimizer`.
        model: A model, or variables in a list or by name.
    """
    inner = stock.unwrapped(optimizer)
    rule, variables = _rule_and_variables(inner, model)
    count, pending = divmod(int(inner._iterations.numpy()), inner.gradient_accumulation_steps or 1)
    if pending:
        raise ValueError(
            f"the optimizer has accumulated {pending} of {inner.gradient_accumulation_steps} "
            "gradients: take the snapshot right after an update"
        )
    check_lr(inner.learning_rate)
    for note in _left_out(inner):
        warnings.warn(note, stacklevel=2)
    rules = variable_rules(inner, rule, variables)
    readers = {name: partial(_read, inner, variables[name], rules[name], count) for name in rules}
    ahead = _forecast(inner, count)
    forecasts = None if ahead is None else dict.fromkeys(rules, ahead)
    return build_snapshot(
        "keras",
        rule,
        count,
        readers,
        scheduled=_is_scheduled(inner),
        forecasts=forecasts,
        schedules=dict.fromkeys(rules, known) if (known := _schedule(inner, rule, count)) else {},
        untrained={
            n: _to_array(v) for n, v in _others(model, variables).items() if is_statistic(n)
        },
    )


def restore(
    snap: Snapshot,
    optimizer: keras.optimizers.Optimizer,
    model: Model,
    mapping: Mapping[str, Any] | StrPath | None = None,
    weights: bool = False,
    *,
    accept: Collection[str] = (),
) -> None:
    """Give the optimizer the slots and count of a snapshot from any framework.

    Tensors are matched by their values, and then by name. If that is ambiguous, or the formula
    would change, it raises ValueError and changes nothing. Hyperparameters that differ are
    reported in a warning, and stay as they are.

    Args:
        snap: From any adapter's `snapshot`, or from `Snapshot.load`.
        optimizer: One of ours or of `keras.optimizers`. It is built if it is not yet.
        model: A built model, or variables in a list or by name.
        mapping: By the variables' paths: the snapshot's name; `(name, function)` or
            `(names, function)`, where the function makes this tensor of those NumPy arrays; or
            None to leave the tensor alone. Names may be patterns, and the dict a JSON file.
        weights: Also set the weights, and batch-norm statistics.
            Otherwise the model must have the snapshot's already.
        accept: Options that may differ, such as "bias_correction".
    """
    inner = stock.unwrapped(optimizer)
    rule, variables = _rule_and_variables(inner, model)
    per_update = inner.gradient_accumulation_steps or 1
    count = check_snapshot(snap).count
    if isinstance(inner._learning_rate, keras.optimizers.schedules.LearningRateSchedule):
        rule = rule._with(lr=rule_lr(inner._learning_rate(count * per_update)))
    rules = variable_rules(inner, rule, variables)
    ahead, others = _forecast(inner, count), _others(model, variables)
    plan = Plan(
        snap,
        "keras",
        {name: _target(inner, variables[name], rules[name], ahead) for name in rules},
        mapping=mapping,
        weights=weights,
        accept=accept,
        scheduled=_is_scheduled(inner),
        others={
            n: Other(v.trainable, dtype_of(v), partial(_to_array, v)) for n, v in others.items()
        },
    )
    step = plan.shared_step(also_indexes=_is_scheduled(inner) or rule.schedule is not None)
    shared, notes = _shared_scalars(inner, rule, plan)
    warn(plan, _left_out(inner) + notes)

    with BACKEND.scope(inner):
        if not optimizer.built:
            optimizer.build(list(variables.values()))
        for name in plan.names():
            arrays = stock.converted(inner, rule, dtype_of(variables[name]), plan.slots(name))
            for slot, held in stock.slots_of(inner, variables[name]).items():
                held.assign(shared.get(slot, arrays[slot]))
            if weights:
                variables[name].assign(plan.weight(name))
        for name, array in plan.untrained():
            others[name].assign(array)
        inner._iterations.assign(step * per_update)
        for accumulator in getattr(inner, "_accumulated_gradients", ()):
            accumulator.assign(keras.ops.zeros(accumulator.shape, accumulator.dtype))


def _rule_and_variables(optimizer: Any, model: Model) -> tuple[Rule, dict[str, Any]]:
    stock.rule_of(optimizer)  # What is no known optimizer is refused first.
    variables = trained_variables(optimizer, model)
    return stock.rule_of(optimizer, list(variables.values())), variables


def _shared_scalars(optimizer: Any, rule: Rule, plan: Plan) -> tuple[dict[str, Any], list[str]]:
    """For each slot that all weights share, the value that has moved furthest; and the warnings."""
    shared, notes = {}, []
    for slot in stock.scalar_slots(optimizer, rule):
        values = np.unique([plan.slots(name)[slot] for name in plan.names()])
        shared[slot] = values[np.argmax(abs(values - rule.slots[slot].initial))]
        if len(values) > 1:
            notes.append(f"the tensors differ in {slot!r}, but Keras keeps one: {shared[slot]:.6g}")
    return shared, notes


def _left_out(optimizer: Any) -> list[str]:
    held = ["the moving average of the weights (use_ema)"] if optimizer.use_ema else []
    if isinstance(optimizer, RuleOptimizer) and optimizer._guard.state.added:
        held.append(f"the state that {type(optimizer).__name__} adds")
    return [f"{what} is not part of a snapshot" for what in held]


def _is_scheduled(optimizer: Any) -> bool:
    return callable(optimizer._learning_rate)


def _forecast(optimizer: Any, count: int) -> Forecast | None:
    schedule, per_update = optimizer._learning_rate, optimizer.gradient_accumulation_steps or 1
    if not isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        return None
    dtype = optimizer._iterations.dtype
    return forecast(lambda steps: schedule(keras.ops.array((count + steps) * per_update, dtype)))


def _schedule(optimizer: Any, rule: Rule, count: int) -> Scheduled | None:
    """Our equal of its schedule, if there is one. With accumulation, Keras's counts gradients."""
    schedule = optimizer._learning_rate
    is_stock = type(schedule).__module__.startswith("keras.") and hasattr(schedule, "get_config")
    if is_stock and not optimizer.gradient_accumulation_steps:
        with suppress(ValueError):
            saved = {"class_name": type(schedule).__name__, "config": schedule.get_config()}
            return checked_schedule(from_keras(saved), rule, count)
    return None


def _others(model: Any, trained: Mapping[str, Any]) -> dict[str, Any]:
    """The weights that the optimizer does not train."""
    named = named_variables(model)
    weights = set(map(id, getattr(model, "weights", named.values())))  # No metrics or seeds.
    return {n: v for n, v in named.items() if n not in trained and id(v) in weights}


def _to_array(variable: Any) -> np.ndarray:
    """A copy in the stored dtype: under mixed precision a Keras variable may cast its value."""
    return np.array(BACKEND.known(BACKEND.read(variable)))


def _read(optimizer: Any, variable: Any, rule: Rule, count: int) -> Reading:
    found = stock.slots_of(optimizer, variable) if optimizer.built else {}
    slots = {slot: _to_array(held) for slot, held in found.items()}
    slots = stock.converted(optimizer, rule, dtype_of(variable), slots)
    return Reading(rule, count, _to_array(variable), slots)


def _target(optimizer: Any, variable: Any, rule: Rule, ahead: Forecast | None) -> Target:
    dtype = dtype_of(variable)
    form = Form(tuple(variable.shape), -1)
    slots = program_for(stock.as_stored(optimizer, rule, dtype), dtype, form=form).slots
    if optimizer.built:
        check_slot_names(rule, stock.slots_of(optimizer, variable), slots)
    return Target(rule, dtype, slots, partial(_to_array, variable), ahead)
