"""An orbax checkpoint, read through tensorstore. It names each array by its path in the tree."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lion_core import Rule
from lion_core._compile.dense import tensor_rules
from lion_core._define.mismatch import check_rule_id
from lion_core._define.registry import name_of_id
from lion_core._define.settings import hyperparameters
from lion_core._define.spelling import argument_names
from lion_core._util.lazy import Stored
from lion_core._util.lists import listed

from ..snapshot import Reading
from .files import Span, read_json, stored
from .run import Given, Run

Keys = tuple[str, ...]
Tree = dict[Keys, Stored]

_USUAL_KEYS = ("params", "model")


def items_in(path: Path) -> list[Path]:
    """The folders that hold a tree: this one, or the items of one step."""
    own = (path / "_METADATA").exists()
    return [path] if own else sorted(each.parent for each in path.glob("*/_METADATA"))


def read(path: Path, given: Given) -> Run:
    items = items_in(path)
    if "orbax-checkpoint-tmp" in path.name or any("orbax-checkpoint-tmp" in x.name for x in items):
        raise ValueError("orbax did not finish saving it")
    if steps := [item.name for item in items if item != path and item.name.isdecimal()]:
        raise ValueError(f"name the folder of one step, of {listed(steps)}")
    tree = {
        (*[item.name] * (len(items) > 1), *keys): array
        for item in items
        for keys, array in _arrays(item).items()
    }
    ids = [int(np.asarray(x)) for keys, x in tree.items() if keys[-1] == "rule_id"]
    if (rule := given.rule) is None:
        example = f"{name_of_id(ids[0])}(lr=...)" if ids else "AdamW(lr=..., like='optax')"
        raise ValueError(
            f'an optax state does not say what was computed. Give --rule (rule=): "{example}", '
            "with its schedule, clip and no_decay"
        )
    for number in ids:
        check_rule_id(rule, number)
    if not ids and any(own.like != "optax" for own in _rules_in(rule)):
        raise ValueError(f'its state is optax\'s own, so the rule needs like="optax", got {rule}')
    _check_injected(rule, tree)
    return _run(tree, rule, bool(ids) and not _is_drop_ins(tree, rule), given.weights)


def _is_drop_ins(tree: Tree, rule: Rule) -> bool:
    """Whether optax's fields hold the slots, and our state at their end at most a carry."""
    names = {keys[keys.index("slots") + 1] for keys in tree if "slots" in keys[:-1]}
    like_optax = all(own.like == "optax" for own in _rules_in(rule))
    return like_optax and bool(rule._all_slots) and not names & rule._all_slots.keys()


class _Held(NamedTuple):
    """A path read as a slot's: the state that holds it, its field, and its parameter's path."""

    owner: Keys
    field: str
    param: Keys


def _run(tree: Tree, rule: Rule, ours: bool, choice: str | None) -> Run:
    fields = None if ours else {field for own in _rules_in(rule) for field in _slot_names(own)}
    readings = [(keys, held) for keys in tree for held in _as_slot(keys, fields)]
    root = _root(tree, [held for _, held in readings] if rule._all_slots else None, choice)
    weights = _below(tree, root)
    readings = [
        (k, x) for k, x in readings if x.param in weights and not _is_in_state(root, x.owner)
    ]
    slots, owners = _slots(tree, readings), {x.param: x.owner for _, x in reversed(readings)}
    count, steps, has_schedule = _counts(tree, {held.owner for _, held in readings})

    floats = {"/".join(keys): keys for keys, x in weights.items() if x.dtype.kind not in "iub"}
    has_slotless = any(not own._all_slots for own in _rules_in(rule))
    shapes = {n: weights[keys].shape for n, keys in floats.items() if has_slotless or keys in slots}
    rules = tensor_rules(rule._for_model(shapes), list(shapes), list(map(len, shapes.values())))
    run = Run("jax", count, {}, {n: weights[keys] for n, keys in floats.items() if n not in shapes})
    for name, own in zip(shapes, rules, strict=True):
        held, needed = slots.get(floats[name], {}), own._slots_of(shapes[name]).keys()
        held = held if ours else _from_optax(held, own._alone(), needed)
        if held.keys() - {"carry"} != needed:
            raise ValueError(
                f"its state for {name!r} has the slots {list(held)}, but {own._alone()._name} "
                f"needs {list(needed)}"
            )
        step = steps.get(owners.get(floats[name]), 1 if count is None else count)
        run.readings[name] = Reading(own, step, weights[floats[name]], held)
    statistics = {"/".join(k): x for k, x in _below(tree, (*root[:-1], "batch_stats")).items()}
    unsaid = {"schedule": "its state has a count that may be a schedule's, but the rule has none"}
    lacks = unsaid if has_schedule and not rule.schedule else {}
    return run._replace(untrained={**run.untrained, **statistics}, lacks=lacks)


def _below(tree: Tree, root: Keys) -> Tree:
    return {keys[len(root) :]: x for keys, x in tree.items() if keys[: len(root)] == root}


def _rules_in(rule: Rule) -> list[Rule]:
    return list(rule._parts.values()) or [rule]


def _slot_names(rule: Rule) -> dict[str, str]:
    """Ours, by optax's."""
    return {its: slot for x in rule.dialects["optax"]._family() for slot, its in x.slots.items()}


def _from_optax(
    held: Mapping[str, Stored], rule: Rule, needed: Container[str]
) -> dict[str, Stored]:
    """With our names and signs. Adafactor has an array of shape (1,) where it needs no slot."""
    slots = {_slot_names(rule).get(field, field): array for field, array in held.items()}
    buffer = slots.get("momentum_buffer")
    # optax applies the lr together with the minus sign, so a buffer that has one has both.
    if buffer and getattr(rule, "lr_in_buffer", False) and buffer.dtype != np.int8:
        slots["momentum_buffer"] = replace(buffer, read=lambda: np.asarray(-buffer.read()))
    return {k: x for k, x in slots.items() if k in needed or k == "carry" or x.shape != (1,)}


def _as_slot(keys: Keys, fields: Container[str] | None) -> Iterator[_Held]:
    """In optax's `fields`, or else in our state. A layer may be called "mu" too, as in a VAE."""
    for at, key in enumerate(keys):
        if key == "slots" and keys[at + 1 :] and (fields is None or keys[at + 1] == "carry"):
            yield _Held(keys[:at], keys[at + 1], keys[at + 2 :])
        elif key in (fields or ()):
            yield _Held(keys[:at], key, keys[at + 1 :])


def _root(tree: Tree, slots: list[_Held] | None, choice: str | None) -> Keys:
    """The path of the parameters: that of the tree outside the state which has the most slots."""
    starts: dict[Keys, list[Keys]] = defaultdict(list)
    for keys in tree:
        for at in range(1, len(keys) + 1):
            starts[keys[at:]].append(keys[:at])
    if slots is None:
        roots = list(dict.fromkeys(x for end, own in starts.items() if end for x in own))
    else:
        found = {
            (root, x.param): 1
            for x in slots
            for root in starts[x.param]
            if not _is_in_state(root, x.owner)
        }
        scores = Counter(root for root, _ in found)
        roots = [root for root, score in scores.items() if score == max(scores.values())]
    if not roots:
        raise ValueError(f"it holds no parameters with that rule's state, but {_listed(tree)}")
    named = {"/".join(root): root for root in roots}
    usual = [name for name, root in named.items() if root[-1] in _USUAL_KEYS]
    names = [choice] if choice else (usual[:1] if slots is None else usual) or list(named)
    if len(names) != 1 or names[0] not in named:
        raise ValueError(f"give --weights (weights=): the parameters' key, of {listed([*named])}")
    return named[names[0]]


def _is_in_state(root: Keys, owner: Keys) -> bool:
    return root[: len(owner)] == owner or owner[: len(root)] == root


def _slots(tree: Tree, readings: list[tuple[Keys, _Held]]) -> dict[Keys, dict[str, Stored]]:
    """By each parameter's path. Refuses a state that has more than these."""
    slots: dict[Keys, dict[str, Stored]] = defaultdict(dict)
    for keys, (_, field, param) in readings:
        if field in slots[param]:
            raise ValueError(f"its state has the slot {field!r} of {'/'.join(param)!r} twice")
        slots[param][field] = tree[keys]
    read = {keys for keys, _ in readings}
    for owner in {held.owner for _, held in readings}:
        held = (own for own in _below(tree, owner) if own[1:])
        if strays := ["/".join(own) for own in held if (*owner, *own) not in read]:
            raise ValueError(f"the rule has no slot, or no parameter, for {listed(strays)}")
    return slots


def _counts(tree: Tree, owners: set[Keys]) -> tuple[int | None, dict[Any, int], bool]:
    """The updates, each state's own count, and whether some count may be a schedule's."""
    numbers: dict[str, dict[Keys, int]] = defaultdict(dict)
    for keys, array in tree.items():
        if not array.shape and array.dtype.kind in "iu":
            # Where optax has no count, a drop-in keeps a bare one for its rounding.
            is_bare = keys[-1].isdecimal() and array.dtype == np.uint32
            numbers["" if is_bare else keys[-1]][keys[:-1]] = int(np.asarray(array))
    if pending := max(numbers["mini_step"].values(), default=0):
        raise ValueError(f"MultiSteps had accumulated {pending} gradients when it was saved")
    counts, injected = numbers["count"], {k[:-2] for k in tree if k[-2:-1] == ("hyperparams",)}
    own = {owner: n for owner, n in counts.items() if owner in owners | numbers["rule_id"].keys()}
    best = own or numbers["gradient_step"] or counts or numbers[""] or numbers["step"]
    return max(best.values(), default=None), own, bool(counts.keys() - own.keys() - injected)


def _check_injected(rule: Rule, tree: Tree) -> None:
    """Refuses a rule that contradicts the constants of `optax.inject_hyperparams`."""
    moving = {k[k.index("hyperparams_states") + 1] for k in tree if "hyperparams_states" in k[:-1]}
    injected = {
        k[-1]: x for k, x in tree.items() if k[-2:-1] == ("hyperparams",) and k[-1] not in moving
    }
    for setting, arguments in argument_names(type(rule), "optax").items():
        numbers = hyperparameters(setting, getattr(rule, setting)).values()
        for argument, number in zip(arguments, numbers, strict=False):
            if argument in injected and (
                saved := np.asarray(injected[argument])
            ) != saved.dtype.type(number):
                raise ValueError(f"its state has {argument}={saved:.6g}, but the rule has {number}")


def _listed(tree: Tree) -> str:
    return listed(["/".join(keys) for keys in tree])


def _arrays(folder: Path) -> Tree:
    try:
        import tensorstore
    except ModuleNotFoundError:
        raise ModuleNotFoundError("orbax checkpoints need tensorstore: pip install it") from None
    metadata = read_json(Span.of(folder / "_METADATA"))
    base = {"driver": "file", "path": f"{folder.resolve()}/"}
    store: Any = {"driver": "ocdbt", "base": base} if (folder / "manifest.ocdbt").exists() else base
    # Each thread would keep the memory of its last chunks.
    one = tensorstore.Context({f"{x}_concurrency": {"limit": 1} for x in ("data_copy", "file_io")})
    shared = tensorstore.KvStore.open(store, context=one).result()
    spec: dict[str, Any] = {"driver": "zarr3" if metadata.get("use_zarr3") else "zarr"}
    if metadata.get("store_array_data_equal_to_fill_value"):
        spec["fill_missing_data_reads"] = False  # A lost chunk would read as zeros.
    found = {}
    for entry in metadata["tree_metadata"].values():
        about, keys = entry["value_metadata"], tuple(str(x["key"]) for x in entry["key_metadata"])
        if about["skip_deserialize"] or about["value_type"] not in (
            "jax.Array",
            "np.ndarray",
            "scalar",
        ):
            continue
        try:
            array = tensorstore.open(
                spec, kvstore=shared / f"{'.'.join(keys)}/", read=True, context=one
            ).result()
        except ValueError as error:
            raise ValueError(
                f"{'/'.join(keys)} is missing or damaged: {str(error)[:120]}"
            ) from None
        keys = keys[:-1] if len(keys) > 1 and keys[-1] == "value" else keys  # In flax.nnx.
        found[keys] = stored(folder, array.shape, array.dtype.numpy_dtype, partial(_read, array))
    return found


def _read(array: Any) -> np.ndarray:
    return array.read().result()
