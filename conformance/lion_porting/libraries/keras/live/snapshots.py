"""`snapshot` and `restore`, for our Keras optimizers and the stock ones."""

import warnings
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import keras
import numpy as np

from lion_core import Rule
from lion_core._compile.tracing import program_for
from lion_core._define.mismatch import check_slot_names
from lion_core._files.container import StrPath
from lion_core._ir.dtypes import to_numpy
from lion_core._ir.shapes import Form
from lion_core._util.lazy import Stored
from lion_porting.snapshot import (
    Forecast,
    Other,
    Plan,
    Snapshot,
    Target,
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

from .. import codec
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
    rules = variable_rules(inner, rule, variables)
    trained = {name: _plain(inner, variables[name], own) for name, own in rules.items()}
    iterations = int(inner._iterations.numpy())
    run = codec.decode(_config(inner), iterations, trained, stock.is_stock(inner))
    check_lr(inner.learning_rate)
    try:
        for scheduled in set(run.schedules.values()):
            checked_schedule(scheduled, rule, run.count or 0)
    except ValueError:
        run = run._replace(schedules={})
    for note in _left_out(inner):
        warnings.warn(note, stacklevel=2)
    others, ahead = _others(model, variables), _forecast(inner, run.count or 0)
    run = run._replace(untrained={n: _to_array(v) for n, v in others.items() if is_statistic(n)})
    return run.snapshot(rule, {} if ahead is None else dict.fromkeys(rules, ahead), copy=True)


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
            arrays = plan.slots(name)
            for slot, held in stock.slots_of(inner, variables[name]).items():
                own = codec.signed(arrays[slot], slot, rule, stock.is_stock(inner))
                held.assign(shared.get(slot, own))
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


def _config(optimizer: Any) -> dict[str, Any]:
    """What the codec reads of it. A schedule of the user's own need not have a config."""
    kind, lr = type(optimizer._learning_rate), None
    if _is_scheduled(optimizer):
        config = (
            optimizer._learning_rate.get_config() if kind.__module__.startswith("keras.") else {}
        )
        lr = {"module": kind.__module__, "class_name": kind.__name__, "config": config}
    return {
        "learning_rate": lr,
        "gradient_accumulation_steps": optimizer.gradient_accumulation_steps,
    }


def _others(model: Any, trained: Mapping[str, Any]) -> dict[str, Any]:
    """The weights that the optimizer does not train."""
    named = named_variables(model)
    weights = set(map(id, getattr(model, "weights", named.values())))  # No metrics or seeds.
    return {n: v for n, v in named.items() if n not in trained and id(v) in weights}


def _to_array(variable: Any) -> np.ndarray:
    """A copy in the stored dtype: under mixed precision a Keras variable may cast its value."""
    return np.array(BACKEND.known(BACKEND.read(variable)))


def _plain(optimizer: Any, variable: Any, rule: Rule) -> codec.Trained:
    def stored(x: Any) -> Stored:
        return Stored(tuple(x.shape), to_numpy(dtype_of(x)), lambda: BACKEND.known(BACKEND.read(x)))

    slots = stock.slots_of(optimizer, variable) if optimizer.built else {}
    return rule, stored(variable), {slot: stored(held) for slot, held in slots.items()}


def _target(optimizer: Any, variable: Any, rule: Rule, ahead: Forecast | None) -> Target:
    dtype = dtype_of(variable)
    form = Form(tuple(variable.shape), -1)
    slots = program_for(stock.as_stored(optimizer, rule, dtype), dtype, form=form).slots
    if optimizer.built:
        check_slot_names(rule, stock.slots_of(optimizer, variable), slots)
    return Target(rule, dtype, slots, partial(_to_array, variable), ahead)
