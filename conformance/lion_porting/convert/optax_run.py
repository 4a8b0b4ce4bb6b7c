"""The run in a saved tree of parameters and optax's state. All of that state must be explained."""

import re
import warnings
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from lion_core import Rule
from lion_core._define.registry import BUILT_IN, name_of_id
from lion_core._util.lazy import Stored
from lion_core._util.lists import listed

from ..libraries.optax import codec
from ..snapshot import Averages, LossScale, Reading, Run
from . import optax_tree
from .given import Given
from .optax_tree import AVERAGED, Keys, Layout, Saved, Tree, as_slot, below, is_in, nearest, shown

_COUNTS = ("count", "gradient_step", "mini_step", "rule_id")
#: What else optax's wrappers keep, on which no later update depends, or which is checked.
_EXPLAINED = re.compile(
    r".*/(notfinite_count|last_finite|total_notfinite|ns_coeffs|hyperparams/\w+)"
    r"|.*/(acc_grads|found_nan|skip_state)(/.*)?"
)
_FLAX_NAMES = ("kernel", "bias", "scale", "embedding", "lora_a")

#: By the path of a state: by field, and then by the parameter's name.
_Slots = dict[Keys, dict[str, dict[str, Stored]]]


def read(saved: Saved, given: Given) -> Run:
    rule = _stated(saved.arrays, given.rule)
    ours = any(keys[-1] == "rule_id" for keys in saved.arrays) and not _is_drop_ins(saved, rule)
    fields = None if ours else {x for own in codec.rules_in(rule) for x in codec.slot_names(own)}
    if rule._all_slots:
        at = optax_tree.layout(saved, fields, given.weights, given.optimizer)
    else:
        at = optax_tree.layout_without_slots(saved, given.weights, given.optimizer)

    inside = [keys for keys in saved.arrays if at.state is not None and is_in(keys, at.state)]
    params = below(saved.arrays, at.root)
    held = {k: x for k in inside for x in [*as_slot(k, fields)][::-1] if x.param in params}
    counts = [keys for keys in inside if _is_count(keys, saved.arrays[keys]) and keys not in held]
    steps = _steps(saved.arrays, at)
    trained_keys = [(*at.root, *x.param) for x in held.values()]
    floats = [(*at.root, *keys) for keys, x in params.items() if _is_float(x)]
    replicated = list(dict.fromkeys([*(trained_keys or floats), *held, *counts]))
    tree = optax_tree.unreplicated(saved, replicated, counts or steps)
    _check_explained(tree, at, [k for k in inside if k not in held and k not in counts])

    names = _names(saved, at.root, bool(saved.boxed & {*counts, *steps}))
    model = {name: tree[(*at.root, *keys)] for keys, name in names.items()}
    slots: _Slots = defaultdict(lambda: defaultdict(dict))
    for keys, (owner, field, param) in held.items():
        if _is_float(params[param]):
            slots[owner][field][names[param]] = tree[keys]
    numbers = {keys: int(np.asarray(tree[keys])) for keys in counts}
    codec.check_origin(rule, [n for keys, n in numbers.items() if keys[-1] == "rule_id"])
    parts = _parts(slots, numbers)
    codec.check_between_updates(parts)
    count = _count(rule, parts, {keys: int(np.asarray(tree[keys])) for keys in steps})

    with_slots = {name for own in slots.values() for each in own.values() for name in each}
    weights = {
        name: x
        for name, x in model.items()
        if _is_float(x) and (name in with_slots or not _is_statistic(name, model))
    }
    trained = codec.decode([(rule, parts)], weights, count)
    _check_labels(rule, slots, trained)
    _check_injected({keys: tree[keys] for keys in inside}, slots, trained)
    run = Run("jax", count, trained, {n: x for n, x in model.items() if n not in trained})
    run = run._replace(lacks=_unsaid(saved, at, rule, slots, numbers))
    return _with_companions(run, saved._replace(arrays=tree), at, names)


def _stated(tree: Tree, rule: Rule | None) -> Rule:
    if rule is None:
        ids = [np.asarray(x).flat[0] for keys, x in tree.items() if keys[-1] == "rule_id"]
        example = f"{name_of_id(int(ids[0]))}(lr=...)" if ids else "AdamW(lr=..., like='optax')"
        raise ValueError(
            f'an optax state does not say what was computed. Give --rule (rule=): "{example}", '
            "with its schedule, clip and no_decay"
        )
    if not any(keys[-1] == "rule_id" for keys in tree):
        codec.check_origin(rule, [])
    return rule


def _is_drop_ins(saved: Saved, rule: Rule) -> bool:
    """Whether optax's fields hold the slots, and our state at their end at most a carry."""
    names = {keys[keys.index("slots") + 1] for keys in saved.arrays if "slots" in keys[:-1]}
    like_optax = all(own.like == "optax" for own in codec.rules_in(rule))
    return like_optax and bool(rule._all_slots) and not names & rule._all_slots.keys()


def _is_float(array: Stored) -> bool:
    return array.dtype.kind not in "iub"


def _is_count(keys: Keys, array: Stored) -> bool:
    """Where optax has no count, a drop-in keeps a bare one for its rounding."""
    is_bare = keys[-1].isdecimal() and array.dtype == np.uint32
    return is_bare or (keys[-1] in _COUNTS and not _is_float(array))


def _steps(tree: Tree, at: Layout) -> list[Keys]:
    """The "step" of a TrainState or an nnx.Optimizer, which lies beside the state or above it."""
    state = at.root if at.state is None else at.state
    steps = ((*state[:end], "step") for end in range(len(state), -1, -1))
    return [keys for keys in steps if keys in tree and not is_in(keys, at.root)][:1]


def _check_explained(tree: Tree, at: Layout, rest: list[Keys]) -> None:
    """Refuses what a transformation keeps that the rule does not compute, wherever it lies."""
    strays = [keys for keys in rest if not _EXPLAINED.fullmatch("/".join(keys))]
    known = [at.root, *at.copies, *at.others, *([] if at.state is None else [at.state])]
    fields = {field for kind in BUILT_IN.values() for field in codec.slot_names(kind)} - {"ema"}
    for keys in tree:
        if not any(is_in(keys, path) for path in known):
            strays += [keys for x in as_slot(keys, fields) if (*at.root, *x.param) in tree][:1]
    strays += [keys for x in at.copies if x[-1] in fields for keys in tree if is_in(keys, x)]
    if strays:
        raise ValueError(
            f"the rule has no slot, or no parameter, for {shown(strays)}: "
            "it computes something else than the transformation that kept those"
        )


def _names(saved: Saved, root: Keys, is_nnx: bool) -> dict[Keys, str]:
    """In flax.nnx, "value" ends every path and is in no name. Elsewhere it is a key like others."""
    own = list(below(saved.arrays, root))
    boxed = {keys for keys in own if (*root, *keys) in saved.boxed}
    is_nnx = is_nnx or any(keys[-1] in _FLAX_NAMES for keys in boxed if keys)
    kept = set() if is_nnx and len(boxed) == len(own) else boxed
    names = {keys: "/".join((*keys, *["value"] * (keys in kept))) for keys in own}
    if len(set(names.values())) < len(names):
        raise ValueError("two of its parameters share a path, since a key has a slash in it")
    return names


def _is_statistic(name: str, model: Container[str]) -> bool:
    """flax.nnx keeps batch norm's among the parameters."""
    layer = name.removesuffix("mean") if name.endswith("mean") else name.removesuffix("var")
    return layer != name and f"{layer}mean" in model and f"{layer}var" in model


def _parts(slots: _Slots, numbers: Mapping[Keys, int]) -> list[codec.Part]:
    """Around MultiSteps, a count is one of micro-batches."""
    accumulating = [keys[:-1] for keys in numbers if keys[-1] == "gradient_step"]
    parts = [
        codec.Part("schedule", numbers[(*x, "gradient_step")], {}, numbers[(*x, "mini_step")])
        for x in accumulating
    ]
    counted = [keys[:-1] for keys in numbers if keys[-1] == "count"]
    for owner in dict.fromkeys([*slots, *counted]):
        if owner in slots or not accumulating or any(is_in(owner, x) for x in accumulating):
            is_ours = (*owner, "rule_id") in numbers
            role: Any = "ours" if is_ours else "slots" if owner in slots else "schedule"
            parts.append(codec.Part(role, numbers.get((*owner, "count")), slots.get(owner, {})))
    return parts + [codec.Part("rounding", n) for k, n in numbers.items() if k[-1].isdecimal()]


def _count(rule: Rule, parts: list[codec.Part], steps: Mapping[Keys, int]) -> int | None:
    count = codec.count_of(parts)
    count = next(iter(steps.values()), None) if count is None else count
    if any(own.schedule for own in codec.rules_in(rule)):
        if count is None:
            raise ValueError("it has no count of updates, which a schedule needs")
        indices = {x.count for x in parts if x.role == "schedule" and x.count is not None}
        if len(indices) > 1 and not any(x.role == "ours" for x in parts):
            raise ValueError(f"it has the counts {sorted(indices)}, and a schedule follows one")
    return count


def _label(keys: Keys) -> str | None:
    return keys[keys.index("inner_states") + 1] if "inner_states" in keys[:-1] else None


def _check_labels(rule: Rule, slots: _Slots, trained: Mapping[str, Reading]) -> None:
    """`optax.partition` shows which tensors share a transformation, though not its settings."""
    rules: dict[str, set[Rule]] = defaultdict(set)
    for owner, fields in slots.items():
        if (label := _label(owner)) is not None:
            rules[label] |= {trained[name].rule for own in fields.values() for name in own}
    mixed = [
        x for x, own in rules.items() if len({r._alone().excluded_from_decay() for r in own}) > 1
    ]
    if mixed or (len(rules) > 1 and not rule._parts and len(set().union(*rules.values())) == 1):
        raise ValueError(
            f"optax.partition divides its tensors into {listed(list(rules))}, and the rule does "
            "not: give --rule (rule=) a Partition with a Part for each"
        )


def _check_injected(state: Tree, slots: _Slots, trained: Mapping[str, Reading]) -> None:
    """Refuses a rule that contradicts the settings in the state, as of `inject_hyperparams`."""
    for keys, array in state.items():
        is_injected = keys[-2:-1] == ("hyperparams",)
        if not is_injected and keys[-1] != "ns_coeffs":
            continue
        owner, argument, saved = keys[: -1 - is_injected], keys[-1], np.asarray(array)
        names = [n for x in slots if is_in(x, owner) for own in slots[x].values() for n in own]
        rules = list(dict.fromkeys(trained[name].rule._alone() for name in names or trained))
        moving = state.get((*owner, "hyperparams_states", argument, "count"))
        if not is_injected:
            own: Any = getattr(rules[0], "ns_coefficients", saved)
            fits = not names or (np.size(own) == saved.size and np.allclose(own, saved, 1e-2))
        elif moving is None:
            found = [codec.moved(rule, {argument: saved}) for rule in rules]
            fits = not all(found)
            own = fits or rules[0]._hypers[found[0][argument][0]]
        elif argument == "learning_rate":  # It is that of the last update.
            own = rules[0]._next_lr(max(int(np.asarray(moving)) - 1, 0))
            error = max(1e-4, 2 * float(np.spacing(saved.dtype.type(1))))
            fits = not rules[0].schedule or np.isclose(own, float(saved), error, 1e-6 * rules[0].lr)
        else:
            note = f"optax schedules {argument}, but the rule takes it for a constant"
            warnings.warn(f"{note}: its last value was {float(saved):.6g}", stacklevel=5)
            continue
        if not fits:
            value = ", ".join(f"{float(x):.6g}" for x in saved.flat)
            raise ValueError(f"its state has {argument}={value}, but the rule has {own}")


def _unsaid(
    saved: Saved, at: Layout, rule: Rule, slots: _Slots, numbers: Mapping[Keys, int]
) -> dict[str, str]:
    """What the state shows a trace of, and the rule lacks."""
    rules, found = codec.rules_in(rule), {}
    empty = [keys for keys in saved.empty if at.state is not None and is_in(keys, at.state)]
    injected = {keys[:-2] for keys in saved.arrays if keys[-2:-1] == ("hyperparams",)}
    ours = {keys[:-1] for keys in numbers if keys[-1] == "rule_id"}
    counted = {keys[:-1] for keys in numbers if keys[-1] == "count"} - {*slots, *ours, *injected}
    indexed = [x for x in counted if "hyperparams_states" not in x or x[-1] == "learning_rate"]
    if indexed and not any(own.schedule for own in rules):
        found["schedule"] = "its state has a count that may be a schedule's, but the rule has none"
    masks = [k for k in empty if k[-1] == "inner_state" and k[-3:-2] != ("inner_states",)]
    is_masked = any(keys[:-1] not in injected for keys in masks)
    if is_masked and not any(x.no_decay or not x.lr for x in rules):
        found["no_decay"] = (
            "its state shows a mask, but the rule has none. If it freezes tensors, they need a "
            "Part with lr=0 in --rule. If it is for weight decay"
        )
    chained = [keys for keys in empty if keys[-1].isdecimal()]
    first = min(slots, default=())
    is_preceded = any(is_in(first, k[:-1]) and k < first[: len(k)] for k in chained)
    if is_preceded and not any(x.clip or (x.weight_decay and x.decay == "l2") for x in rules):
        found["clip"] = "its chain begins with a step that may be a clip, but the rule has none"
    return found


def _with_companions(run: Run, saved: Saved, at: Layout, names: Mapping[Keys, str]) -> Run:
    """With the statistics, averages and loss scale. A note names the tensors that are left."""
    tree, used = saved.arrays, [at.root, *at.others, *([] if at.state is None else [at.state])]

    def sole(paths: list[Keys]) -> Keys | None:
        """Of those that belong to no other optimizer's run, the one next to the parameters."""
        own = [x for x in dict.fromkeys(paths) if not any(is_in(x, y) for y in used)]
        own = [x for x in own if at.root in nearest([at.root, *at.others], x)]
        found = nearest([x for x in own if not AVERAGED.search("/".join(x))] or own, at.root)
        used.extend(found if len(found) == 1 else ())
        return found[0] if len(found) == 1 else None

    if average := sole([keys for keys in at.copies if AVERAGED.search("/".join(keys))]):
        arrays = {names[k]: x for k, x in below(tree, average).items() if k in names}
        count = tree.get((*average[:-1], "count")) if average[-1] == "ema" else None
        run = run._replace(averages=Averages(arrays))
        if count is not None:  # The state of optax.ema.
            run = run._replace(averages=Averages(arrays, int(np.asarray(count)), None, True))
    if path := sole([k[: k.index("batch_stats") + 1] for k in tree if "batch_stats" in k]):
        own = _names(saved, path, False)
        statistics = {name: tree[(*path, *keys)] for keys, name in own.items()}
        run = run._replace(untrained={**run.untrained, **statistics})
    if path := sole([keys[:-1] for keys in tree if keys[-1] == "fin_steps"]):  # A DynamicScale.
        scale, steps = (np.asarray(tree[(*path, key)]).item() for key in ("scale", "fin_steps"))
        run = run._replace(loss_scale=LossScale(scale, steps))
    tensors = (keys for keys, x in tree.items() if x.shape and _is_float(x))
    if left := [keys for keys in tensors if not any(is_in(keys, x) for x in used)]:
        warnings.warn(f"the snapshot leaves out {shown(left)}", stacklevel=5)
    return run
