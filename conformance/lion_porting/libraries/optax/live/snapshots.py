"""`snapshot` and `restore`, for our transformations and optax's own."""

import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from lion_core import Rule
from lion_core._files.container import StrPath
from lion_jax._drop_in import states
from lion_jax._drop_in.states import Part
from lion_jax._engine.arguments import ScalarOrSchedule
from lion_jax._engine.trees import TREES, inexact_paths, placed_like
from lion_porting.schedules import from_optax
from lion_porting.snapshot import (
    Forecast,
    Other,
    Plan,
    Scheduled,
    Snapshot,
    Target,
    build_snapshot,
    check_snapshot,
    checked_schedule,
    forecast,
    warn,
)

from .run import Run, Trained, reading_of


def snapshot(
    state: Any,
    params: Any,
    rule: Rule | Mapping[Any, Rule],
    *,
    learning_rate: ScalarOrSchedule | None = None,
    mask: Any = None,
    batch_stats: Any = None,
) -> Snapshot:
    """A copy of the state's counts and slots, of the weights that it trains, and the rule.

    Args:
        state: Of one of our transformations or optax's, inside any of optax's usual wrappers.
        params: The parameters.
        rule: What the transformation computes, which its state does not say. For one of optax's
            own it has `like="optax"`. For `optax.partition` it may be a dict by label.
        learning_rate: As in `from_rule`: the number or optax schedule in place of the rule's lr.
        mask: As in `from_rule`: the tensors that get weight decay.
        batch_stats: A tree of batch-norm statistics, as flax keeps them beside the parameters.
    """
    run = Run(state, params, rule, learning_rate, mask)
    for part in run.parts:
        if part.kind == "MultiStepsState" and (pending := states.scalar(part.state.mini_step)):
            raise ValueError(
                f"MultiSteps has accumulated {pending} gradients: "
                "take the snapshot right after an update"
            )
    count = run.count()
    base, trained = run.trained(count or 0)
    for note in _left_out(run):
        warnings.warn(note, stacklevel=2)
    readers = {name: partial(reading_of, each, count) for name, each in trained.items()}
    ahead = _forecast(learning_rate, count or 0)
    forecasts = None if ahead is None else dict.fromkeys(trained, ahead)
    return build_snapshot(
        "jax",
        base,
        count,
        readers,
        scheduled=run.is_scheduled,
        forecasts=forecasts,
        schedules=_schedules(learning_rate, trained, count or 0),
        untrained={name: np.array(x) for name, (_, x) in _named(batch_stats).items()},
    )


def restore(
    snap: Snapshot,
    state: Any,
    params: Any,
    rule: Rule | Mapping[Any, Rule],
    mapping: Mapping[str, Any] | StrPath | None = None,
    weights: bool = False,
    *,
    accept: Collection[str] = (),
    learning_rate: ScalarOrSchedule | None = None,
    mask: Any = None,
    batch_stats: Any = None,
) -> tuple[Any, ...]:
    """The state with the slots and counts of a snapshot from any framework, and the parameters.

    Tensors are matched by their values, and then by name. If that is ambiguous, or the formula
    would change, it raises ValueError. Hyperparameters that differ are reported in a warning,
    and stay as they are.

    Args:
        snap: From any adapter's `snapshot`, or from `Snapshot.load`.
        state: From the transformation's `init`, or a later one.
        params: The parameters. Each slot gets its parameter's sharding, along the axes it has.
        rule: As in `snapshot`, and so are `learning_rate` and `mask`. It may be `snap.recipe`.
        mapping: By the parameters' paths, such as "dense/kernel": the snapshot's name;
            `(name, function)` or `(names, function)`, where the function makes this tensor of
            those NumPy arrays; or None to leave the tensor alone. Names may be patterns, and the
            dict a JSON file.
        weights: Return the snapshot's weights. Otherwise `params` must hold them already.
        accept: Options that may differ, such as "bias_correction".
        batch_stats: As in `snapshot`. It is returned third, with the snapshot's if `weights`.
    """
    run = Run(state, params, rule, learning_rate, mask)
    base, trained = run.trained(check_snapshot(snap).count)
    ahead, statistics = _forecast(learning_rate, snap.count), _named(batch_stats)
    others = {name: x for name, x in _named(params).items() if name not in trained} | statistics
    plan = Plan(
        snap,
        "jax",
        {name: _target(each, ahead) for name, each in trained.items()},
        mapping=mapping,
        weights=weights,
        accept=accept,
        scheduled=run.is_scheduled,
        others={name: _other(array) for name, (_, array) in others.items()},
    )
    has_schedule = run.is_scheduled or base.schedule is not None
    step = plan.shared_step(also_indexes=has_schedule and any(p.is_ours for p in run.parts))
    warn(plan, _left_out(run))

    slots: dict[tuple[str, str], jax.Array] = {}
    new_weights = {}
    for name in plan.names():
        tensor, param, held = trained[name]
        for slot, array in plan.slots(name).items():
            array = states.signed(held[slot][0], tensor.rule, slot, array)
            axes = tensor.program.axes.get(slot)
            slots[slot, name] = placed_like(array, param, axes)
        if weights:
            new_weights[tensor.keys] = placed_like(plan.weight(name), param)

    def changes(part: Part) -> dict[str, Any]:
        return _fields(part, slots, step, snap.count) if run.covers(part) else {}

    new_statistics: dict[Any, jax.Array] = {}
    for name, array in plan.untrained():
        keys, old = others[name]
        (new_statistics if name in statistics else new_weights)[keys] = placed_like(array, old)
    restored = states.rebuilt(state, rule, changes), TREES.replaced(params, new_weights)
    return (
        restored
        if batch_stats is None
        else (*restored, TREES.replaced(batch_stats, new_statistics))
    )


def _named(tree: Any) -> dict[str, tuple[Any, Any]]:
    """The keys and the array of each leaf that holds floats."""
    leaves = TREES.leaves(tree)
    return {path: (keys, leaves[keys]) for keys, path in inexact_paths(tree).items()}


def _other(array: Any) -> Other:
    """It is not trainable: the state freezes it."""
    dtype = TREES.dtype_of(array)
    return Other(False, dtype, partial(np.asarray, array, dtype))


def _left_out(run: Run) -> list[str]:
    kinds = dict.fromkeys(run.foreign)
    notes = [f"the state of {kind} is not part of a snapshot" for kind in kinds]
    for name in run.unstated_schedules():
        remedy = ": pass the schedule as learning_rate=" if name == "learning_rate" else ""
        notes.append(f"optax schedules {name}, but the rule takes it for a constant{remedy}")
    return notes


def _forecast(learning_rate: Any, count: int) -> Forecast | None:
    if not callable(learning_rate):
        return None
    return forecast(lambda steps: learning_rate(count + steps))


def _schedules(
    learning_rate: Any, trained: Mapping[str, Trained], count: int
) -> dict[str, Scheduled]:
    """By tensor, our equal of an optax schedule, if there is one."""
    with suppress(ValueError):
        scheduled = from_optax(learning_rate)
        for rule in {each.tensor.rule for each in trained.values()}:
            checked_schedule(scheduled, rule, count)
        return dict.fromkeys(trained, scheduled)
    return {}


def _target(trained: Trained, ahead: Forecast | None) -> Target:
    tensor, param, held = trained
    dtypes = {slot: TREES.dtype_of(leaf) for slot, (_, leaf) in held.items()}
    return Target(
        tensor.rule, tensor.dtype, dtypes, partial(np.asarray, param, tensor.dtype), ahead
    )


def _fields(
    part: Part, slots: Mapping[tuple[str, str], jax.Array], step: int, count: int
) -> dict[str, Any]:
    """The new fields of one part of the state."""
    trees = {}
    for slot, tree in part.slots.items():
        paths = TREES.paths(tree)
        new = {keys: slots[slot, path] for keys, path in paths.items() if (slot, path) in slots}
        trees[slot] = TREES.replaced(tree, new)
    numbers = {part.count_field: step if part.corrects_bias else count} if part.count_field else {}
    if part.kind == "MultiStepsState":
        numbers |= {"mini_step": 0, "acc_grads": 0}
    filled = {name: _filled(getattr(part.state, name), number) for name, number in numbers.items()}
    return part.with_slots(trees) | filled


def _filled(tree: Any, number: int) -> Any:
    return jax.tree.map(lambda x: placed_like(np.full(x.shape, number, x.dtype), x), tree)
