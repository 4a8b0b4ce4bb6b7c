"""Where the parameters and the optimizer's state lie in a saved tree, which has lost its types."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lion_core._util.lazy import Stored
from lion_core._util.lists import listed

Keys = tuple[str, ...]
Tree = dict[Keys, Stored]

AVERAGED = re.compile(r"(^|[/_])(ema|avg|average[ds]?|swa|polyak)($|[/_])", re.IGNORECASE)
_COPIED = re.compile(r"(^|[/_])(target|best|slow|teacher|ref|init(ial)?)($|[/_])", re.IGNORECASE)
_USUAL_KEYS = ("params", "model")
_STATE = re.compile(r"opt(im|imi[sz]er)?_?state", re.IGNORECASE)
#: The keys that lead into a chain, or into one of optax's wrappers.
_INNER = re.compile(r"\d+|inner_\w+|fast_state|base_optimizer_state")


class Saved(NamedTuple):
    """A tree by the paths of its leaves.

    Attributes:
        empty: The leaves that are no arrays, such as the state of a stateless transformation.
        boxed: The arrays that lay alone under one more key, "value", as in a variable of flax.nnx.
        shards: The shape of each array's part on one device.
    """

    arrays: Tree
    empty: list[Keys]
    boxed: set[Keys]
    shards: dict[Keys, tuple[int, ...]]


class Held(NamedTuple):
    """A path read as a slot's: the state that holds it, its field, and its parameter's path."""

    owner: Keys
    field: str
    param: Keys


class Layout(NamedTuple):
    """The paths of the parameters and of their optimizer's state.

    Attributes:
        copies: The other trees that fit the state, such as averaged weights.
        others: The states and parameters of the other optimizers.
    """

    root: Keys
    state: Keys | None
    copies: list[Keys]
    others: list[Keys]


def below(tree: Tree, root: Keys) -> Tree:
    return {keys[len(root) :]: x for keys, x in tree.items() if is_in(keys, root)}


def is_in(keys: Keys, root: Keys) -> bool:
    return keys[: len(root)] == root


def shown(paths: Iterable[Keys]) -> str:
    return listed(["/".join(keys) for keys in paths])


def nearest(paths: Iterable[Keys], to: Keys) -> list[Keys]:
    shared = {keys: _shared(keys, to) for keys in paths}
    return [keys for keys, length in shared.items() if length == max(shared.values())]


def _shared(a: Keys, b: Keys) -> int:
    return sum(is_in(a, b[:end]) for end in range(1, len(b) + 1))


def as_slot(keys: Keys, fields: Container[str] | None) -> Iterator[Held]:
    """In optax's `fields`, or else in our state. A layer may be called "mu" too, as in a VAE."""
    for at, key in enumerate(keys):
        if key == "slots" and keys[at + 1 :] and (fields is None or keys[at + 1] == "carry"):
            yield Held(keys[:at], keys[at + 1], keys[at + 2 :])
        elif key in (fields or ()):
            yield Held(keys[:at], key, keys[at + 1 :])


def layout(
    saved: Saved, fields: Container[str] | None, weights: str | None, optimizer: str | None
) -> Layout:
    """By the slots, which repeat the parameters' paths. The last two are the user's choices."""
    pairs = _pairs(saved.arrays, fields)
    if not pairs:
        held = shown(saved.arrays)
        raise ValueError(f"it holds no parameters with that rule's state, but {held}")
    states = list(dict.fromkeys(state for _, state in pairs))
    if optimizer is not None:
        states = [_chosen(states, optimizer, [], "optimizer")]
    roots = list(dict.fromkeys(root for root, state in pairs if state in states))
    root = _chosen(roots, weights, _trained(roots, states[0]) * (len(states) == 1), "weights")
    fitting = [state for own, state in pairs if own == root and state in states]
    state = _chosen(fitting, optimizer, nearest(fitting, root), "optimizer")
    copies = [own for own, _ in pairs if not _overlap(own, root)]
    others = [
        keys
        for own, its in pairs
        for keys in (own, its)
        if its != state and keys != root and not AVERAGED.search("/".join(keys))
    ]
    return Layout(root, state, list(dict.fromkeys(copies)), others)


def layout_without_slots(saved: Saved, weights: str | None, optimizer: str | None) -> Layout:
    """By names alone, as for plain SGD."""
    tree = saved.arrays
    every = list(dict.fromkeys(keys[:at] for keys in tree for at in range(1, len(keys) + 1)))
    usual = [keys for keys in every if keys[-1] in _USUAL_KEYS]
    # Inside "model", flax's "params" lie beside its other collections.
    usual = [x for x in usual if x[-1] == "params" or (*x, "params") not in usual]
    usual = [x for x in usual if not any(x != outer and is_in(x, outer) for outer in usual)]
    root = _chosen(every, weights, _trained(usual, ()), "weights")
    params = below(tree, root).keys()
    leaf = max(params, key=len)
    alike = (x for x in every if (*x, *leaf) in tree and not _overlap(x, root))
    copies = [x for x in alike if below(tree, x).keys() == params]

    owners = [k[:-1] for k in tree if k[-1] in ("count", "rule_id")] + saved.empty
    in_chain = [
        x
        for x in owners
        if x and not _overlap(x, root) and (_INNER.fullmatch(x[-1]) or (*x, "rule_id") in tree)
    ]
    named = [x for x in every if _STATE.fullmatch(x[-1]) and not _overlap(x, root)]
    states = list(dict.fromkeys(_state_around(owner, root) for owner in (*named, *in_chain)))
    if not states and optimizer is None:
        return Layout(root, None, copies, [])
    likely = [x for x in states if _STATE.fullmatch(x[-1])] or states
    state = _chosen(states, optimizer, nearest(likely, root), "optimizer")
    return Layout(root, state, copies, [keys for keys in likely if keys != state])


def _pairs(tree: Tree, fields: Container[str] | None) -> list[tuple[Keys, Keys]]:
    """Each optimizer's state, after each tree that has the most of its slots' parameters."""
    starts: dict[Keys, list[Keys]] = defaultdict(list)
    for keys in tree:
        for at in range(1, len(keys) + 1):
            starts[keys[at:]].append(keys[:at])
    slots: dict[tuple[Keys, str], set[Keys]] = defaultdict(set)
    for held in (held for keys in tree for held in as_slot(keys, fields)):
        slots[held[:2]].add(held.param)
    # A slot's tree is a part of its parameters' tree, so any one leaf finds the candidates.
    fitting = [
        (root, owner, field, params)
        for (owner, field), params in slots.items()
        for root in starts[max(params, key=len)]
        if not _overlap(root, owner) and all((*root, *param) in tree for param in params)
        if any(params) or tree[root].shape == tree.get((*owner, field), tree[root]).shape
    ]
    trees = {(*owner, *own) for _, owner, x, _ in fitting for own in ([x], ["slots", x])}
    found: dict[tuple[Keys, Keys], set[Keys]] = defaultdict(set)
    for root, owner, _, params in fitting:
        if root not in trees:
            found[root, _state_around(owner, root)] |= params

    def rank(pair: tuple[Keys, Keys]) -> tuple[int, ...]:
        return -len(found[pair]), -max(map(len, found[pair]))

    pairs: list[tuple[Keys, Keys]] = []
    for root, state in sorted(found, key=lambda x: (rank(x), x[0][-1] not in _USUAL_KEYS)):
        is_worse = any(
            _overlap(its, state) and rank((own, its)) < rank((root, state)) for own, its in pairs
        )
        if not is_worse and not any(_overlap(root, s) or _overlap(state, r) for r, s in pairs):
            pairs.append((root, state))
    return [x for x in pairs if not any(_overlap(x[0], state) for _, state in pairs)] or pairs


def _overlap(a: Keys, b: Keys) -> bool:
    return is_in(a, b) or is_in(b, a)


def _state_around(owner: Keys, root: Keys) -> Keys:
    """The whole chain that one transformation's state is in. The parameters lie outside of it."""
    first = _shared(owner, root) + 1
    ends = range(first, len(owner) + 1)
    if named := [end for end in ends if _STATE.fullmatch(owner[end - 1])]:
        return owner[: named[0]]
    end = len(owner)
    while end > first and (_INNER.fullmatch(owner[end - 1]) or owner[end - 2] == "inner_states"):
        end -= 1
    return owner[:end]


def _trained(roots: list[Keys], state: Keys) -> list[Keys]:
    """Of trees that fit alike, those whose names say that they are the ones that train."""
    own = {root: "/".join(root[_shared(root, state) :]) for root in roots}
    roots = [x for x in roots if not AVERAGED.search(own[x]) and not _COPIED.search(own[x])]
    return nearest([root for root in roots if root[-1] in _USUAL_KEYS], state) or roots


def _chosen(paths: list[Keys], choice: str | None, likely: list[Keys], option: str) -> Keys:
    found = likely if choice is None else [keys for keys in paths if "/".join(keys) == choice]
    if len(found) != 1:
        what = "the trained parameters" if option == "weights" else "the optimizer's state"
        options = shown(sorted(paths, key=len)) or "none"
        raise ValueError(f"give --{option} ({option}=): the key of {what}, of {options}")
    return found[0]


def unreplicated(saved: Saved, run: list[Keys], counts: list[Keys]) -> Tree:
    """Without the leading axes that `pmap` gives a run's arrays, if they have any.

    Outside of the `run`, as in batch-norm statistics, replicas may differ, and the first counts.
    """
    tree = saved.arrays
    leads = {tree[keys].shape for keys in counts} or {tree[keys].shape[:1] for keys in run}
    if not any(leads) or (not counts and not _look_replicated(saved, run, leads)):
        return tree
    lead = max(leads, key=len)
    for keys in run:
        if tree[keys].shape[: len(lead)] != lead:
            raise ValueError(f"its count has the shape {lead} of replicas, unlike {shown([keys])}")
        if not _are_equal(tree[keys], lead):
            raise ValueError(
                f"it holds {np.prod(lead)} runs that differ in {shown([keys])}, as from vmap or "
                "from pmap without pmean: save one of them"
            )

    def first(array: Stored) -> np.ndarray:
        return np.array(np.asarray(array)[(0,) * len(lead)])

    return {
        keys: replace(x, shape=x.shape[len(lead) :], read=partial(first, x))
        if x.shape[: len(lead)] == lead
        else x
        for keys, x in tree.items()
    }


def _look_replicated(saved: Saved, run: list[Keys], leads: set[tuple[int, ...]]) -> bool:
    """With no count to show it: equal slices, which lay one on each device or are not constant."""
    lead, arrays = min(leads), [saved.arrays[keys] for keys in run]
    if len(leads) > 1 or lead == (1,) or not all(_are_equal(x, lead) for x in arrays):
        return False
    is_split = all(saved.shards[keys][0] == 1 for keys in run)
    return is_split or not all(_are_equal(x, x.shape) for x in arrays)


def _are_equal(array: Stored, lead: tuple[int, ...]) -> bool:
    rows = np.ascontiguousarray(array).reshape(int(np.prod(lead)), -1).view(np.uint8)
    return bool((rows[1:] == rows[:1]).all())
