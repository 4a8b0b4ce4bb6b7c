"""`snapshot` and `restore`, for our transformations and optax's own."""

import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import jax

from lion_core import Rule
from lion_core._files.container import StrPath
from lion_core._frontend import Form, program_for
from lion_jax._drop_in import states
from lion_jax._drop_in.states import Part
from lion_jax._engine.arguments import ScalarOrSchedule
from lion_jax._engine.trees import TREES, placed_like
from lion_porting.schedules import from_optax
from lion_porting.snapshot import (
    Forecast,
    Model,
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
from . import companions
from .model import Leaf, arrays_of, known_of, replaced, state_of
from .state import LiveState

_BATCH_NORM = re.compile(r"batch_?norm", re.IGNORECASE)


def snapshot(
    state: Any,
    params: Any,
    rule: Rule | Mapping[Any, Rule],
    *,
    learning_rate: ScalarOrSchedule | None = None,
    mask: Any = None,
    batch_stats: Any = None,
    averages: Any = None,
    ema_decay: float | None = None,
    loss_scale: Any = None,
    out: StrPath | None = None,
) -> Snapshot:
    """A copy of the state's counts and slots, of the model's arrays, and the rule.

    Only the rule's slots can be checked against the state. Constant numbers inside
    `inject_hyperparams` override the rule's. The labels of `contrib.muon` are "muon" and "adam".
    Under `lookahead`, pass `params.fast`, and `averages=params.slow`. The state of other
    transformations in a chain moves to the same chain.

    Args:
        state: Of one of our transformations or optax's, inside any of optax's usual wrappers.
        params: The parameters, frozen ones too. They may be a module of equinox or flax.nnx.
        rule: What the transformation computes, which its state does not say. For one of optax's
            own it has `like="optax"`. For `optax.partition` it may be a dict by label.
        learning_rate: As in `from_rule`: the number or optax schedule in place of the rule's lr.
        mask: As in `from_rule`: the tensors that get weight decay.
        batch_stats: A tree with the rest of the model's state, such as batch-norm statistics.
        averages: Averaged weights: a tree like `params`, or the state of an `optax.ema` over them.
        ema_decay: Their decay. `optax.ema`'s state needs it.
        loss_scale: flax's `DynamicScale` or jmp's `DynamicLossScale`.
        out: Write the snapshot to this file, one tensor at a time, instead of into memory.
    """
    live = LiveState(state, params, rule, learning_rate, mask)
    codec.check_between_updates(parts := live.plain())
    count = codec.count_of(parts)
    base, trained = live.trained(count)
    own, rest = state_of(params, batch_stats)
    notes = _unstated(live, averages)
    norms = [name for name in own if _BATCH_NORM.search(name)]
    if batch_stats is None and norms and all(name in trained for name in norms):
        notes.append(
            f"{norms[0]!r} is a batch norm's, whose statistics are missing: pass batch_stats="
        )
    for note in notes:
        warnings.warn(note, stacklevel=2)
    ahead = _forecast(learning_rate, count or 0)
    run = Run(
        "jax",
        count,
        trained,
        {name: leaf.stored for name, leaf in (own | rest).items() if name not in trained},
        dict.fromkeys(trained if live.is_scheduled else ()),
        _schedules(learning_rate, trained, count or 0),
        loss_scale=companions.loss_scale_of(loss_scale),
        averages=companions.averages_of(averages, ema_decay, own | rest),
        other_state={name: leaf.stored for name, leaf in _other_state(live).items()},
        known=known_of(params),
    )
    return run.taken(base, {} if ahead is None else dict.fromkeys(trained, ahead), out)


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
    averages: Any = None,
    ema_decay: float | None = None,
    loss_scale: Any = None,
) -> tuple[Any, ...]:
    """The state with the slots and counts of a snapshot from any framework, and the parameters.

    Tensors are matched by their values, and then by name. If that is ambiguous, or the formula
    would change, it raises ValueError. Hyperparameters that differ are reported in a warning,
    and stay as they are. Each of `batch_stats`, `averages` and `loss_scale` that is passed is
    returned too, in that order.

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
        batch_stats: As in `snapshot`. It gets the snapshot's if `weights`.
        averages: As in `snapshot`, and so are `ema_decay` and `loss_scale`.
    """
    live = LiveState(state, params, rule, learning_rate, mask)
    base, trained = live.trained(check_snapshot(snap).count)
    ahead, other_state = _forecast(learning_rate, snap.count), _other_state(live)
    own, rest = state_of(params, batch_stats)
    leaves = own | rest
    plan = Plan(
        snap,
        Model(known_of(params), {name: leaf.stored for name, leaf in leaves.items()}),
        {name: _target(each, ahead) for name, each in trained.items()},
        mapping=mapping,
        weights=weights,
        accept=accept,
        scheduled=live.is_scheduled,
        loss_scale=companions.loss_scale_of(loss_scale),
        averages=companions.averages_of(averages, ema_decay, leaves),
        other_state={name: leaf.stored for name, leaf in other_state.items()},
    )
    has_schedule = live.is_scheduled or base._has_schedule
    step = plan.shared_step(also_indexes=has_schedule and any(p.is_ours for p in live.parts))
    holders, shared = live.plain(), []
    for holder in holders:
        held = {name for arrays in holder.slots.values() for name in arrays} or trained
        keys = {name: x.rule._shared_keys for name, x in trained.items() if name in held}
        shared.append(plan.shared_by_key(keys) if holder.shared else {})
    warn(plan, _unstated(live, averages))

    slots: dict[tuple[str, str], jax.Array] = {}
    for name in plan.names():
        param, (its, _, weight, _) = own[name].array, trained[name]
        axes = program_for(its, weight.dtype.name, form=Form(weight.shape, -1, name)).axes
        for slot, array in plan.slots(name):
            holder = next(part for part in holders if name in part.slots.get(slot, ()))
            array = codec.signed(array, its, slot, holder)
            slots[slot, name] = placed_like(array, param, axes.get(slot))
    others = {n: other_state[n].like(x) for n, x in plan.companions.other_state().items()}
    owners = iter(live.foreign)

    def changes(part: Part) -> dict[str, Any]:
        if live.covers(part):
            return _fields(part, slots, shared.pop(0), step, snap.count)
        owner = next(owners)
        return replaced(part.own_fields, _leaves_of(owner, part), others)

    new = {name: leaves[name].like(array) for name, array in plan.weights()}
    restored = [states.rebuilt(state, rule, changes), replaced(params, own, new)]
    if batch_stats is not None:
        restored.append(replaced(batch_stats, rest, new))
    if averages is not None:
        present = {n: Leaf(x.keys, new.get(n, x.array)).stored for n, x in leaves.items()}
        arrays = plan.companions.averages(present)
        restored.append(companions.with_averages(averages, arrays, plan.companions.count))
    if scale := plan.companions.loss_scale:
        restored.append(companions.with_loss_scale(loss_scale, scale))
    return tuple(restored)


def _other_state(live: LiveState) -> dict[str, Leaf]:
    return {n: x for each in live.foreign.items() for n, x in _leaves_of(*each).items()}


def _leaves_of(owner: str, part: Part) -> dict[str, Leaf]:
    return {f"{owner}/{name}": leaf for name, leaf in arrays_of(part.own_fields).items()}


def _unstated(live: LiveState, averages: Any) -> list[str]:
    is_slow = "LookaheadState" in live.foreign and averages is None
    notes = ["lookahead's slow weights are left out: pass averages=params.slow"] * is_slow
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
    dtypes = {slot: array.dtype.name for slot, array in slots.items() if slot not in rule._shared}
    return Target(rule, weight.dtype.name, dtypes, ahead)


def _fields(
    part: Part,
    slots: Mapping[tuple[str, str], jax.Array],
    shared: Mapping[str, float],
    step: int,
    count: int,
) -> dict[str, Any]:
    """The new fields of one part of the state."""
    trees = {}
    for slot, tree in part.slots.items():
        paths = TREES.paths(tree)
        new = {keys: slots[slot, path] for keys, path in paths.items() if (slot, path) in slots}
        trees[slot] = TREES.replaced(tree, new)
    trees |= {key: companions.filled(trees[key], x) for key, x in shared.items() if key in trees}
    numbers = dict.fromkeys(part.count_fields, step if part.corrects_bias else count)
    if part.kind == "ScheduleFreeState":
        numbers["step_count"] = step + 1
    if part.kind == "MultiStepsState":
        numbers |= {"mini_step": 0, "acc_grads": 0}
    filled = {n: companions.filled(getattr(part.state, n), x) for n, x in numbers.items()}
    return part.with_slots(trees) | filled
