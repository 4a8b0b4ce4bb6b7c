"""`snapshot` and `restore`, for our transformations and optax's own."""

import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from lion_core import Rule
from lion_core._compile.tracing import program_for
from lion_core._files.container import StrPath
from lion_core._ir.shapes import Form
from lion_jax._drop_in import states
from lion_jax._drop_in.states import Part
from lion_jax._engine.arguments import ScalarOrSchedule
from lion_jax._engine.trees import TREES, placed_like
from lion_porting.schedules import from_optax
from lion_porting.snapshot import (
    Forecast,
    Other,
    Plan,
    Reading,
    Run,
    Scheduled,
    Snapshot,
    Target,
    check_snapshot,
    checked_schedule,
    forecast,
    warn,
)

from .. import codec
from .state import LiveState, named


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
    live = LiveState(state, params, rule, learning_rate, mask)
    codec.check_between_updates(parts := live.plain())
    count = codec.count_of(parts)
    base, trained = live.trained(count)
    for note in _left_out(live):
        warnings.warn(note, stacklevel=2)
    ahead = _forecast(learning_rate, count or 0)
    run = Run(
        "jax",
        count,
        trained,
        {name: np.asarray(x) for name, (_, x) in named(batch_stats).items()},
        dict.fromkeys(trained if live.is_scheduled else ()),
        _schedules(learning_rate, trained, count or 0),
    )
    return run.snapshot(base, {} if ahead is None else dict.fromkeys(trained, ahead), copy=True)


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
    live = LiveState(state, params, rule, learning_rate, mask)
    base, trained = live.trained(check_snapshot(snap).count)
    ahead, statistics = _forecast(learning_rate, snap.count), named(batch_stats)
    own = named(params)
    others = {name: x for name, x in own.items() if name not in trained} | statistics
    plan = Plan(
        snap,
        "jax",
        {name: _target(each, ahead) for name, each in trained.items()},
        mapping=mapping,
        weights=weights,
        accept=accept,
        scheduled=live.is_scheduled,
        others={name: _other(array) for name, (_, array) in others.items()},
    )
    has_schedule = live.is_scheduled or base.schedule is not None
    step = plan.shared_step(also_indexes=has_schedule and any(p.is_ours for p in live.parts))
    warn(plan, _left_out(live))

    slots: dict[tuple[str, str], jax.Array] = {}
    new_weights, holders = {}, live.plain()
    for name in plan.names():
        (keys, param), (its, _, weight, _) = own[name], trained[name]
        axes = program_for(its, weight.dtype.name, form=Form(weight.shape, -1, name)).axes
        for slot, array in plan.slots(name).items():
            holder = next(part for part in holders if name in part.slots.get(slot, ()))
            array = codec.signed(array, its, slot, holder)
            slots[slot, name] = placed_like(array, param, axes.get(slot))
        if weights:
            new_weights[keys] = placed_like(plan.weight(name), param)

    def changes(part: Part) -> dict[str, Any]:
        return _fields(part, slots, step, snap.count) if live.covers(part) else {}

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


def _other(array: Any) -> Other:
    """It is not trainable: the state freezes it."""
    dtype = TREES.dtype_of(array)
    return Other(False, dtype, partial(np.asarray, array, dtype))


def _left_out(live: LiveState) -> list[str]:
    kinds = dict.fromkeys(live.foreign)
    notes = [f"the state of {kind} is not part of a snapshot" for kind in kinds]
    for name in live.unstated_schedules():
        remedy = ": pass the schedule as learning_rate=" if name == "learning_rate" else ""
        notes.append(f"optax schedules {name}, but the rule takes it for a constant{remedy}")
    return notes


def _forecast(learning_rate: Any, count: int) -> Forecast | None:
    if not callable(learning_rate):
        return None
    return forecast(lambda steps: learning_rate(count + steps))


def _schedules(
    learning_rate: Any, trained: Mapping[str, Reading], count: int
) -> dict[str, Scheduled]:
    """By tensor, our equal of an optax schedule, if there is one."""
    with suppress(ValueError):
        scheduled = from_optax(learning_rate)
        for rule in {each.rule for each in trained.values()}:
            checked_schedule(scheduled, rule, count)
        return dict.fromkeys(trained, scheduled)
    return {}


def _target(trained: Reading, ahead: Forecast | None) -> Target:
    rule, _, weight, slots = trained
    dtypes = {slot: array.dtype.name for slot, array in slots.items()}
    return Target(rule, weight.dtype.name, dtypes, partial(np.asarray, weight), ahead)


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
