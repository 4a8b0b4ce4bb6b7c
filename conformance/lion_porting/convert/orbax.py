"""An orbax checkpoint, read through tensorstore. It names each array by its path in the tree."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lion_core import Rule
from lion_core._define.registry import name_of_id
from lion_core._util.lazy import Stored
from lion_core._util.lists import listed

from ..libraries.optax import codec
from ..snapshot import Run
from .files import Span, check_fetched, read_json, stored
from .given import Given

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
    check_fetched(path)
    if steps := [item.name for item in items if item != path and item.name.isdecimal()]:
        raise ValueError(f"name the folder of one step, of {listed(steps)}")
    tree = {
        (*[item.name] * (len(items) > 1), *keys): array
        for item in items
        for keys, array in _arrays(item).items()
    }
    ids = list(_numbers(tree, "rule_id").values())
    if (rule := given.rule) is None:
        example = f"{name_of_id(ids[0])}(lr=...)" if ids else "AdamW(lr=..., like='optax')"
        raise ValueError(
            f'an optax state does not say what was computed. Give --rule (rule=): "{example}", '
            "with its schedule, clip and no_decay"
        )
    codec.check_origin(rule, ids)
    _check_injected(rule, tree)
    return _run(tree, rule, bool(ids) and not _is_drop_ins(tree, rule), given.weights)


def _is_drop_ins(tree: Tree, rule: Rule) -> bool:
    """Whether optax's fields hold the slots, and our state at their end at most a carry."""
    names = {keys[keys.index("slots") + 1] for keys in tree if "slots" in keys[:-1]}
    like_optax = all(own.like == "optax" for own in codec.rules_in(rule))
    return like_optax and bool(rule._all_slots) and not names & rule._all_slots.keys()


class _Held(NamedTuple):
    """A path read as a slot's: the state that holds it, its field, and its parameter's path."""

    owner: Keys
    field: str
    param: Keys


def _run(tree: Tree, rule: Rule, ours: bool, choice: str | None) -> Run:
    fields = (
        None if ours else {field for own in codec.rules_in(rule) for field in codec.slot_names(own)}
    )
    readings = [(keys, held) for keys in tree for held in _as_slot(keys, fields)]
    root = _root(tree, [held for _, held in readings] if rule._all_slots else None, choice)
    weights = _below(tree, root)
    readings = [
        (k, x) for k, x in readings if x.param in weights and not _is_in_state(root, x.owner)
    ]
    parts, may_be_scheduled = _parts(tree, root, readings)
    codec.check_between_updates(parts)
    if (count := codec.count_of(parts)) is None:  # A TrainState's.
        count = max(_numbers(tree, "step").values(), default=None)
    floats = {"/".join(keys): x for keys, x in weights.items() if x.dtype.kind not in "iub"}
    trained = codec.decode([(rule, parts)], floats, count)
    statistics = {"/".join(k): x for k, x in _below(tree, (*root[:-1], "batch_stats")).items()}
    untrained = {name: x for name, x in floats.items() if name not in trained} | statistics
    unsaid = {"schedule": "its state has a count that may be a schedule's, but the rule has none"}
    lacks = unsaid if may_be_scheduled and not rule.schedule else {}
    return Run("jax", count, trained, untrained, lacks=lacks)


def _below(tree: Tree, root: Keys) -> Tree:
    return {keys[len(root) :]: x for keys, x in tree.items() if keys[: len(root)] == root}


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


def _parts(
    tree: Tree, root: Keys, readings: list[tuple[Keys, _Held]]
) -> tuple[list[codec.Part], bool]:
    """The state, and whether some count may be a schedule's. Refuses one that has other slots."""
    slots: dict[Keys, dict[str, dict[str, Stored]]] = defaultdict(lambda: defaultdict(dict))
    for keys, (owner, field, param) in readings:
        if tree[(*root, *param)].dtype.kind not in "iub":
            slots[owner][field]["/".join(param)] = tree[keys]
    read = {keys for keys, _ in readings}
    for owner in slots:
        held = (own for own in _below(tree, owner) if own[1:])
        if strays := ["/".join(own) for own in held if (*owner, *own) not in read]:
            raise ValueError(f"the rule has no slot, or no parameter, for {listed(strays)}")

    # Other things count too: a model's random streams, metrics, and what is around MultiSteps.
    ours, accumulating = _numbers(tree, "rule_id"), _numbers(tree, "gradient_step")
    tops = [*accumulating] or [tuple(takewhile(_is_outside, x)) for x in (*slots, *ours)] or [()]
    counts = {
        owner: count
        for owner, count in _numbers(tree, "count").items()
        if owner[: len(root)] != root and any(owner[: len(top)] == top for top in tops)
    }
    pending = _numbers(tree, "mini_step")
    parts = [codec.Part("schedule", n, {}, pending[owner]) for owner, n in accumulating.items()]
    for owner in dict.fromkeys([*slots, *counts]):
        role: Any = "ours" if owner in ours else "slots" if owner in slots else "schedule"
        parts.append(codec.Part(role, counts.get(owner), slots.get(owner, {})))
    # Where optax has no count, a drop-in keeps a bare one for its rounding.
    bare = (
        x for k, x in tree.items() if k[-1].isdecimal() and (x.shape, x.dtype) == ((), "uint32")
    )
    parts += [codec.Part("rounding", int(np.asarray(x))) for x in bare]
    injected = {keys[:-2] for keys in tree if keys[-2:-1] == ("hyperparams",)}
    return parts, bool(counts.keys() - {*slots, *ours, *injected})


def _is_outside(key: str) -> bool:
    """Whether a key is not one of those that lead into a chain or one of optax's wrappers."""
    return not key.isdecimal() and not key.startswith("inner_")


def _numbers(tree: Tree, field: str) -> dict[Keys, int]:
    """By the path of each state that has that field."""
    own = {keys[:-1]: x for keys, x in tree.items() if keys[-1] == field}
    return {k: int(np.asarray(x)) for k, x in own.items() if not x.shape and x.dtype.kind in "iu"}


def _check_injected(rule: Rule, tree: Tree) -> None:
    """Refuses a rule that contradicts the constants of `optax.inject_hyperparams`."""
    moving = {k[k.index("hyperparams_states") + 1] for k in tree if "hyperparams_states" in k[:-1]}
    injected = {
        k[-1]: x for k, x in tree.items() if k[-2:-1] == ("hyperparams",) and k[-1] not in moving
    }
    for argument, (name, saved) in codec.moved(rule, injected).items():
        raise ValueError(
            f"its state has {argument}={saved:.6g}, but the rule has {rule._hypers[name]}"
        )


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
            cause = str(error)[:200]
            raise ValueError(f"tensorstore cannot open {'/'.join(keys)}: {cause}") from None
        keys = keys[:-1] if len(keys) > 1 and keys[-1] == "value" else keys  # In flax.nnx.
        found[keys] = stored(folder, array.shape, array.dtype.numpy_dtype, partial(_read, array))
    return found


def _read(array: Any) -> np.ndarray:
    return array.read().result()
