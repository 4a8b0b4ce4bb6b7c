"""`snapshot` and `restore`, for our Keras optimizers and the stock ones."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import keras
import numpy as np

from lion_core import Rule
from lion_core._define.mismatch import check_slot_names
from lion_core._files.container import StrPath
from lion_core._frontend import Form, program_for
from lion_core._util.dtypes import to_numpy
from lion_core._util.lazy import Stored
from lion_core._util.lists import listed
from lion_porting.snapshot import (
    RESTORE_IN_TRAIN_MODE,
    Averages,
    Forecast,
    LossScale,
    Plan,
    Snapshot,
    Target,
    check_snapshot,
    checked_schedule,
    forecast,
    in_train_mode,
    own_copy,
    warn,
)
from lion_porting.snapshot import Model as Restored
from lion_tf._backends import BACKEND
from lion_tf._keras.arguments import rule_lr
from lion_tf._keras.own import RuleOptimizer
from lion_tf._keras.variables import dtype_of, is_updated

from .. import codec
from . import stock
from .model import Model, known_of, layers_of, named_variables, trained_variables, variable_rules


def snapshot(
    optimizer: keras.optimizers.Optimizer, model: Model, *, out: StrPath | None = None
) -> Snapshot:
    """A copy of the optimizer's rule, count, slots, averages and loss scale, and of all weights.

    Args:
        optimizer: One of ours or of `keras.optimizers`, alone or in a `LossScaleOptimizer`.
        model: A model, or variables in a list or by name.
        out: Write the snapshot to this file, one tensor at a time, instead of into memory.
    """
    optimizer, inner = _outermost(optimizer, model), stock.unwrapped(optimizer)
    rule, variables = _rule_and_variables(inner, model)
    rules = variable_rules(inner, rule, variables)
    trained = {name: _plain(inner, variables[name], own) for name, own in rules.items()}
    iterations = int(inner._iterations.numpy())
    run = codec.decode(_config(inner), iterations, trained, stock.is_stock(inner))
    if stock.is_evaluating(inner):
        kept = dict(zip((id(x) for x, _ in inner._swapped()), inner._own.kept or (), strict=False))
        for name, reading in run.readings.items():
            own = kept.get(id(variables[name]))
            run.readings[name] = in_train_mode(reading, None if own is None else _stored(own))
    try:
        for scheduled in set(run.schedules.values()):
            checked_schedule(scheduled, rule, run.count or 0)
    except ValueError:
        run = run._replace(schedules={})
    for note in _left_out(inner) + _vocabularies(model):
        warnings.warn(note, stacklevel=2)
    run = run._replace(
        untrained={n: _stored(v) for n, v in _weights(model, variables).items() if n not in rules},
        known=known_of(model),
        loss_scale=_loss_scale(optimizer),
        averages=_averages(inner, variables) if iterations else None,  # Until then they are zeros.
    )
    ahead = _forecast(inner, run.count or 0)
    return run.taken(rule, {} if ahead is None else dict.fromkeys(rules, ahead), out)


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

    Keras's `Nadam` has one `mu_product` for all tensors. If the snapshot's differ, it warns and
    takes that of the tensor with the most updates.

    Args:
        snap: From any adapter's `snapshot`, or from `Snapshot.load`.
        optimizer: One of ours or of `keras.optimizers`. It is built if it is not yet.
        model: A built model, or variables in a list or by name.
        mapping: By the variables' paths: the snapshot's name; `(name, function)` or
            `(names, function)`, where the function makes this tensor of those NumPy arrays; or
            None to leave the tensor alone. Names may be patterns, and the dict a JSON file.
        weights: Also set the weights, trainable or not.
            Otherwise the model must have the snapshot's already.
        accept: Options that may differ, such as "bias_correction".
    """
    optimizer, inner = _outermost(optimizer, model), stock.unwrapped(optimizer)
    rule, variables = _rule_and_variables(inner, model)
    if stock.is_evaluating(inner):
        raise ValueError(RESTORE_IN_TRAIN_MODE)
    per_update = inner.gradient_accumulation_steps or 1
    count = check_snapshot(snap).count
    if isinstance(inner._learning_rate, keras.optimizers.schedules.LearningRateSchedule):
        rule = rule.replace(lr=rule_lr(inner._learning_rate(count * per_update)))
    rules = variable_rules(inner, rule, variables)
    ahead, held = _forecast(inner, count), _weights(model, variables)
    present = {name: _stored(variable) for name, variable in held.items()}
    trainable = [name for name, x in held.items() if x.trainable and name not in variables]
    plan = Plan(
        snap,
        Restored(known_of(model), present, trainable),
        {name: _target(inner, variables[name], rules[name], ahead) for name in rules},
        mapping=mapping,
        weights=weights,
        accept=accept,
        scheduled=_is_scheduled(inner),
        loss_scale=_loss_scale(optimizer),
        averages=_averages(inner, variables),
    )
    step = plan.shared_step(also_indexes=_is_scheduled(inner) or rule._has_schedule)
    shared, notes = _shared_scalars(inner, rule, plan)
    scalars = plan.shared_by_key({name: own._shared_keys for name, own in rules.items()})
    if inner.use_ema and snap.averages and plan.companions.count and not step:
        notes.append("the snapshot's optimizer kept no count, so Keras starts the average anew")
    warn(plan, _left_out(inner) + _vocabularies(model) * weights + notes)

    with BACKEND.scope(inner):
        if not optimizer.built:
            optimizer.build(list(variables.values()))
        for name in plan.names():
            for slot, variable in stock.slots_of(inner, variables[name]).items():
                own = codec.signed(plan.slot(name, slot), slot, rule, stock.is_stock(inner))
                variable.assign(shared.get(slot, own))
        for key, value in scalars.items():
            inner._own.shared[key].assign(np.array(value, dtype_of(inner._own.shared[key])))
        for name, array in plan.weights():
            held[name].assign(_own(array, held[name]))
        for layer in layers_of(model) if weights else ():
            if hasattr(layer, "finalize_state") and layer.weights:  # It works from copies of them.
                layer.finalize_state()
        averages = _average_variables(inner, variables)
        for name, array in plan.companions.averages(present):
            averages[name].assign(_own(array, averages[name]))
        if scale := plan.companions.loss_scale:
            optimizer.dynamic_scale.assign(scale.scale)
            optimizer.step_counter.assign(scale.finite_steps)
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
        values = np.unique([plan.slot(name, slot) for name in plan.names()])
        shared[slot] = values[np.argmax(abs(values - rule.slots[slot].initial))]
        if len(values) > 1:
            notes.append(f"the tensors differ in {slot!r}, but Keras keeps one: {shared[slot]:.6g}")
    return shared, notes


def _left_out(optimizer: Any) -> list[str]:
    adds = isinstance(optimizer, RuleOptimizer) and bool(optimizer._guard.state.added)
    return [f"the state that {type(optimizer).__name__} adds is not part of a snapshot"] * adds


def _vocabularies(model: Any) -> list[str]:
    names = [layer.name for layer in layers_of(model) if hasattr(layer, "get_vocabulary")]
    return [f"the vocabulary of {listed(names)} is not part of a snapshot"] * bool(names)


def _outermost(optimizer: Any, model: Any) -> Any:
    """`compile` wraps the optimizer of a float16 model without being asked."""
    compiled = getattr(model, "optimizer", None)
    return compiled if stock.unwrapped(compiled) is optimizer else optimizer


def _loss_scale(optimizer: Any) -> LossScale | None:
    if optimizer is stock.unwrapped(optimizer):
        return None
    fresh = LossScale(optimizer.initial_scale, 0, optimizer.dynamic_growth_steps, 2.0, 0.5)
    if not optimizer.built:
        return fresh
    scale, steps = (
        np.asarray(_stored(x)) for x in (optimizer.dynamic_scale, optimizer.step_counter)
    )
    return fresh._replace(scale=float(scale), finite_steps=int(steps))


def _averages(optimizer: Any, variables: Mapping[str, Any]) -> Averages | None:
    if not optimizer.use_ema:
        return None
    held = {name: _stored(x) for name, x in _average_variables(optimizer, variables).items()}
    count = int(optimizer._iterations.numpy())
    return Averages(held, count, float(optimizer.ema_momentum))


def _average_variables(optimizer: Any, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Until it is built, the variables stand for their averages, which will be like them."""
    if not optimizer.use_ema or not optimizer.built:
        return {name: x for name, x in variables.items() if is_updated(x)}
    pairs = zip(variables, optimizer._model_variables_moving_average, strict=True)
    return {name: x for name, x in pairs if x is not None and is_updated(variables[name])}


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


def _weights(model: Any, trained: Mapping[str, Any]) -> dict[str, Any]:
    """All of them, but no metrics or seeds."""
    named = named_variables(model)
    weights = set(map(id, getattr(model, "weights", named.values())))
    return {n: v for n, v in named.items() if n in trained or id(v) in weights}


def _stored(variable: Any) -> Stored:
    """In the stored dtype: under mixed precision a Keras variable may cast its value."""
    dtype = to_numpy(dtype_of(variable))
    return Stored(tuple(variable.shape), dtype, lambda: BACKEND.known(BACKEND.read(variable)))


def _own(array: np.ndarray, variable: Any) -> np.ndarray:
    return own_copy(array, dtype_of(variable))


def _plain(optimizer: Any, variable: Any, rule: Rule) -> codec.Trained:
    slots = {}
    if optimizer.built:
        slots = stock.slots_of(optimizer, variable) | stock.shared_of(optimizer, rule)
    return rule, _stored(variable), {slot: _stored(held) for slot, held in slots.items()}


def _target(optimizer: Any, variable: Any, rule: Rule, ahead: Forecast | None) -> Target:
    dtype = dtype_of(variable)
    form = Form(tuple(variable.shape), -1)
    slots = program_for(stock.as_stored(optimizer, rule, dtype), dtype, form=form).slots
    if optimizer.built:
        check_slot_names(rule, stock.slots_of(optimizer, variable), slots)
    return Target(rule, dtype, slots, ahead)
