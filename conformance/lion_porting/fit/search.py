"""The search over rules and their options: from each rule's usual form, one option at a time."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lion_core import Clip, NoDecay, Rule
from lion_core._frontend import kind_and_limit

from .candidates import families, own_settings, variants
from .model import Model
from .sample import TOLERANCE, Sample
from .solving import EXACT, LOSS, Point, best_of, point, solve

_CLIPS = (None, Clip(value=1), Clip(norm=1), Clip(global_norm=1))
_EXPLORED = 4  # The families whose options are tried before giving up.
_PROMISING = 0.3  # Beyond this loss, the family itself is wrong.


def search(sample: Sample, known: Mapping[str, Any]) -> Point:
    """The best point that the search finds. `known` settings are not searched for."""
    settings = {"maximize": _ascends(sample), **known}
    starts: list[Point] = []
    for family in families():
        start = _first_fit([rule.replace(**settings) for rule in family], sample)
        # Most rules turn into the simplest with absurd hyperparameters, so rule that out first.
        starts.append(start if starts else climb(start, known))
        if explains(starts[-1]):
            return climb(starts[-1], known)

    ends = []
    for start in sorted(starts, key=LOSS)[:_EXPLORED]:
        ends.append(climb(start, known))
        if explains(ends[-1]):
            return ends[-1]
    for end in sorted(ends, key=LOSS):
        for start in _restarts(end) if end.loss < _PROMISING else ():
            if (found := solve(start, rounds=3, rates_first=True)).loss < end.loss / 2:
                ends.append(end := climb(found, known))
                if explains(end):
                    return end
    # AdEMAMix can be Adam, so it is always a little nearer. A further slot must halve the loss.
    return min(ends, key=lambda end: end.loss * 2 ** len(end.model.rule.slots))


def _restarts(end: Point) -> Iterator[Point]:
    """Values that make up for a wrong option lead away from the right one, so begin afresh."""
    rule = end.model.rule
    own = own_settings(rule)
    fresh = {name: x for name, x in type(rule)()._hypers.items() if end.model.owners[name] in own}
    others = (other for name, other in variants(rule) if name in own)
    return (moved(end, other, **fresh) for other in (rule, *others))


def climb(start: Point, known: Mapping[str, Any]) -> Point:
    """Change the option that helps most, until none does."""
    best = solve(start, rounds=3)
    while best.loss > EXACT:
        leader = best
        for rule in _moves(best, known):
            found = solve(moved(best, rule, eps_root=0.0), rounds=1)
            if found.loss < leader.loss or leader is best:
                leader = found
            if leader.loss < best.loss / 30:
                break
        leader = solve(leader, rounds=3)
        if not _beats(leader, best):
            break
        best = leader
    return best


def explains(found: Point) -> bool:
    """Whether rounding explains every error."""
    return bool(np.max(np.abs(found.model.errors(found.hypers))) <= TOLERANCE)


def _beats(found: Point, best: Point) -> bool:
    """Among fits that are down to rounding, a small gain is chance."""
    return found.loss < best.loss * (0.85 if explains(best) else 0.97)


def _ascends(sample: Sample) -> bool:
    """Whether the first step that moves anything goes with its gradient."""
    votes = np.sum(np.sign(sample.updates) * np.sign(sample.grads), axis=(1, 2))
    return bool(next((vote > 0 for vote in votes if vote), False))


def _first_fit(family: Sequence[Rule], sample: Sample) -> Point:
    """From the form that is nearest as it stands."""
    best = solve(min((_with_lr(rule, sample) for rule in family), key=LOSS), rounds=1)
    # The wrong kind of decay can hide the right family.
    if best.loss > EXACT:
        rule = best.model.rule
        other = rule.replace(decay="decoupled" if rule.decay == "l2" else "l2")
        best = min(best, solve(moved(best, other), rounds=1), key=LOSS)
    return best


def _with_lr(rule: Rule, sample: Sample) -> Point:
    model = Model(rule, sample)
    hypers = dict(rule._hypers)
    own = np.isnan(sample.lrs)
    if own.any():
        # Every update is about proportional to the lr.
        with np.errstate(all="ignore"):
            ratios = np.abs(sample.updates / model.updates(hypers))[own]
        ratios = ratios[np.isfinite(ratios) & (ratios > 0)]
        hypers["lr"] *= float(np.median(ratios)) if ratios.size else 0.0
    else:
        hypers["lr"] = float(sample.lrs.max())
    return point(model, hypers)


def moved(start: Point, rule: Rule, **resets: float) -> Point:
    """The point's hyperparameters under other options."""
    model, kept = Model(rule, start.model.sample), start.hypers | resets
    hypers = rule._hypers | {name: kept[name] for name in ("lr", *model.free) if name in kept}
    found = point(model, hypers | dict.fromkeys(model.summed, 0.0))
    if rule.clip and rule.clip != start.model.rule.clip:
        limits = _limits(rule.clip, model.sample)
        found = best_of(found._replace(loss=np.inf), {"clip_limit": limits})
    return found


def _limits(clip: Clip, sample: Sample) -> np.ndarray:
    """Limits that clip all, some or few of the gradients."""
    sizes = {
        "value": np.abs(sample.grads),
        "norm": sample.tensor_norms,
        "global_norm": sample.global_norms,
    }[kind_and_limit(clip)[0]]
    limits = np.quantile(sizes, [0, 0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.97, 0.995])
    return np.maximum([*limits, limits[0] / 3, limits[0] / 10], 1e-30)


def _moves(best: Point, known: Mapping[str, Any]) -> Iterator[Rule]:
    rule = best.model.rule
    yield from (other for name, other in variants(rule) if name not in (*known, "maximize"))
    if "no_decay" not in known and best.hypers["weight_decay"]:
        choices = dict.fromkeys([None, NoDecay(max_rank=1), _undecayed(best)])
        yield from (rule.replace(no_decay=x) for x in choices if x != rule.no_decay)
    if "clip" not in known:
        yield from (rule.replace(clip=clip) for clip in _CLIPS if clip != rule.clip)


def _undecayed(best: Point) -> NoDecay | None:
    """The tensors that are explained better without weight decay."""
    sample = best.model.sample
    model = Model(best.model.rule.replace(no_decay=None), sample)
    errors = model.errors({**best.hypers, "weight_decay": [best.hypers["weight_decay"], 0]})
    losses = sample.by_tensor(np.sum(errors**2, axis=0))
    gains = dict.fromkeys((tensor.name for tensor in sample.tensors), 0.0)
    for tensor, gain in zip(sample.tensors, losses[0] - losses[-1], strict=True):
        gains[tensor.name] += gain
    names = [name for name, gain in gains.items() if gain > 0]
    if not 0 < len(names) < len(gains):
        return None
    if set(names) == {tensor.name for tensor in sample.tensors if tensor.rank <= 1}:
        return NoDecay(max_rank=1)
    return NoDecay([_pattern(name, list(gains)) for name in names])


def _pattern(name: str, names: list[str]) -> str:
    alone = sum(name in other for other in names) == 1
    return re.escape(name) if alone else f"^{re.escape(name)}$"
