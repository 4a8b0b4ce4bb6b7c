"""The run in a saved tree of parameters and optax's state."""

import warnings
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from lion_core import Rule
from lion_core._frontend import SharedSlots, name_of_id
from lion_core._util.lazy import Stored

from ..libraries.optax import codec
from ..snapshot import Averages, LossScale, Run
from . import optax_tree
from .given import Given
from .optax_checks import Slots, check_explained, check_injected, check_labels, unsaid
from .optax_tree import AVERAGED, Keys, Layout, Saved, Tree, as_slot, below, is_in, nearest, shown

_COUNTS = ("count", "gradient_step", "mini_step", "rule_id")
_FLAX_NAMES = ("kernel", "bias", "scale", "embedding", "lora_a")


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
    shared = _shared(inside, rule, ours)
    held = {keys: x for keys, x in held.items() if keys not in shared}
    counts = [keys for keys in inside if _is_count(keys, saved.arrays[keys]) and keys not in held]
    steps = _steps(saved.arrays, at)
    trained_keys = [(*at.root, *x.param) for x in held.values()]
    floats = [(*at.root, *keys) for keys, x in params.items() if _is_float(x)]
    replicated = list(dict.fromkeys([*(trained_keys or floats), *held, *shared, *counts]))
    stacked = [keys for keys in steps if saved.arrays[keys].shape]
    tree = optax_tree.unreplicated(saved, replicated, counts or stacked)
    check_explained(tree, at, [k for k in inside if k not in held and k not in (*shared, *counts)])

    names = _names(saved, at.root, bool(saved.boxed & {*counts, *steps}))
    model = {name: tree[(*at.root, *keys)] for keys, name in names.items()}
    slots: Slots = defaultdict(lambda: defaultdict(dict))
    for keys, (owner, field, param) in held.items():
        if _is_float(params[param]):
            slots[owner][field][names[param]] = tree[keys]
    numbers = {keys: int(np.asarray(tree[keys])) for keys in counts}
    codec.check_origin(rule, [n for keys, n in numbers.items() if keys[-1] == "rule_id"])
    parts = _parts(slots, numbers, {keys: tree[keys] for keys in shared})
    codec.check_between_updates(parts)
    count = _count(rule, parts, {keys: int(np.asarray(tree[keys])) for keys in steps})

    with_slots = {name for own in slots.values() for each in own.values() for name in each}
    weights = {
        name: x
        for name, x in model.items()
        if _is_float(x) and (name in with_slots or not _is_statistic(name, model))
    }
    trained = codec.decode([(rule, parts)], weights, count)
    empty = [keys for keys in saved.empty if at.state is not None and is_in(keys, at.state)]
    check_labels(rule, slots, trained, empty if weights.keys() - with_slots else [])
    check_injected({keys: tree[keys] for keys in inside}, slots, trained)
    run = Run("jax", count, trained, {n: x for n, x in model.items() if n not in trained})
    run = run._replace(lacks=unsaid(saved, empty, rule, slots, numbers))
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


def _shared(inside: list[Keys], rule: Rule, ours: bool) -> list[Keys]:
    """The paths of the shared slots."""
    if ours:
        ends = [("slots", name) for name in SharedSlots(rule, ()).names]
        return [keys for keys in inside if keys[-2:] in ends]
    fields = {x for own in codec.rules_in(rule) for x in codec.shared_fields(own).values()}
    return [keys for keys in inside if keys[-1] in fields - {"count"}]


def _is_float(array: Stored) -> bool:
    return array.dtype.kind not in "iub"


def _is_count(keys: Keys, array: Stored) -> bool:
    """Where optax has no count, a drop-in keeps a bare one for its rounding."""
    is_bare = keys[-1].isdecimal() and array.dtype == np.uint32
    return is_bare or (keys[-1] in _COUNTS and not _is_float(array))


def _steps(tree: Tree, at: Layout) -> list[Keys]:
    """The "step" of a TrainState or an nnx.Optimizer: the one that lies nearest to the state."""
    steps = [keys for keys, x in tree.items() if keys[-1] == "step" and not _is_float(x)]
    own = [x for x in steps if not any(is_in(x, path) for path in (at.root, *at.copies))]
    state = at.root if at.state is None else at.state
    found = nearest([x for x in own if is_in(state, x[:-1]) or "opt" in x[-2].lower()], state)
    shortest = [keys for keys in found if len(keys) == min(map(len, found))]
    return shortest if len(shortest) == 1 else []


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


def _parts(slots: Slots, numbers: Mapping[Keys, int], shared: Tree) -> list[codec.Part]:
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
            own = {keys[-1]: x for keys, x in shared.items() if is_in(keys, owner)}
            count = numbers.get((*owner, "count"))
            parts.append(codec.Part(role, count, slots.get(owner, {}), shared=own))
    return parts + [codec.Part("rounding", n) for k, n in numbers.items() if k[-1].isdecimal()]


def _count(rule: Rule, parts: list[codec.Part], steps: Mapping[Keys, int]) -> int | None:
    count = codec.count_of(parts)
    count = next(iter(steps.values()), None) if count is None else count
    if rule._has_schedule:
        if count is None:
            raise ValueError("it has no count of updates, which a schedule needs")
        indices = {x.count for x in parts if x.role == "schedule" and x.count is not None}
        if len(indices) > 1 and not any(x.role == "ours" for x in parts):
            raise ValueError(f"it has the counts {sorted(indices)}, and a schedule follows one")
    return count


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
