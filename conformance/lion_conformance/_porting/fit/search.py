"""The search over rules and their switches: from each rule's usual form, one switch at a time."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lion_core import SGD, Adagrad, Adam, Clip, Lamb, Lion, NoDecay, RMSprop, Rule, Yogi
from lion_core._clip import kind_and_limit
from lion_core._util.checks import OneOf, flag

from .model import Model
from .numbers import EXACT, Point, best_of, free_names, point, solve
from .sample import TOLERANCE, Sample

#: Where searches start. Simplest first, which is the one to report when two compute the same.
_FAMILIES: tuple[Rule, ...] = (
    SGD(),
    Lion(),
    Adagrad(initial_accumulator_value=0, eps=1e-10, eps_in_root=False),
    RMSprop(),
    RMSprop(alpha=0.9, eps_in_root=True, initial_accumulator_value=1.0),
    Adam(),
    Adam(bias_correction="lr"),
    Yogi(),
    Lamb(trust_ratio="always"),
    Lamb(trust_ratio="always", trust_clip=True),
)
#: Values that compute what another value does, with other numbers or as another rule.
_REDUNDANT = {"decay_scale": ("relative",), "trust_ratio": ("unless_no_decay", "never")}
_CLIPS = (None, Clip(value=1), Clip(norm=1), Clip(global_norm=1))
_EXPLORED = 4  # The families whose switches are tried before giving up.
_PROMISING = 0.3  # Beyond this loss, the family itself is wrong.
_TANGLED = ("beta2", "alpha", "eps", "eps_root", "initial_accumulator_value")


def search(sample: Sample, known: Mapping[str, Any]) -> Point:
    """The best point that the search finds. `known` settings are not searched for."""
    settings = {"maximize": _ascends(sample), **known}
    starts = []
    for family in _FAMILIES:
        start = _first_fit(family._with(**settings), sample)
        # Most rules turn into SGD with some absurd numbers, so that must be ruled out first.
        starts.append(climb(start, known) if isinstance(family, SGD) else start)
        if explains(starts[-1]):
            return climb(starts[-1], known)

    leaders: dict[type, Point] = {}
    for start in sorted(starts, key=lambda x: x.loss):
        leaders.setdefault(type(start.model.rule), start)
    best = None
    for start in list(leaders.values())[:_EXPLORED]:
        found = climb(start, known)
        if best is None or _beats(found, best):
            best = found
        if explains(best):
            break
    assert best is not None
    return _restarted(best, known)


def _restarted(best: Point, known: Mapping[str, Any]) -> Point:
    """Numbers that make up for a wrong switch lead away from the right one, so begin afresh."""
    if explains(best):
        return best
    rule = best.model.rule
    fresh = {name: value for name, value in type(rule)()._hypers.items() if name in _TANGLED}
    for name, other in switched(rule) if best.loss < _PROMISING else ():
        if name in ("bias_correction", "eps_in_root", "centered"):
            found = solve(moved(best, other, **fresh), rounds=3, rates_first=True)
            if found.loss < best.loss / 2:
                return climb(found, known)
    return best


def climb(start: Point, known: Mapping[str, Any]) -> Point:
    """Change the switch that helps most, until none does."""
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
    return bool(np.max(np.abs(found.model.errors(found.numbers))) <= TOLERANCE)


def _beats(found: Point, best: Point) -> bool:
    """Among fits that are down to rounding, a small gain is chance."""
    return found.loss < best.loss * (0.85 if explains(best) else 0.97)


def _ascends(sample: Sample) -> bool:
    """Whether the first step that moves anything goes with its gradient."""
    votes = np.sum(np.sign(sample.updates) * np.sign(sample.grads), axis=(1, 2))
    return bool(next((vote > 0 for vote in votes if vote), False))


def _first_fit(rule: Rule, sample: Sample) -> Point:
    model = Model(rule, sample)
    numbers = dict(rule._hypers)
    own = np.isnan(sample.lrs)
    if own.any():
        # Every update is about proportional to the lr.
        with np.errstate(all="ignore"):
            ratios = np.abs(sample.updates / model.updates(numbers))[own]
        ratios = ratios[np.isfinite(ratios) & (ratios > 0)]
        numbers["lr"] *= float(np.median(ratios)) if ratios.size else 0.0
    else:
        numbers["lr"] = float(sample.lrs.max())
    best = solve(point(model, numbers), rounds=1)
    # The wrong kind of decay can hide the right family.
    if best.loss > EXACT:
        other = rule._with(decay="decoupled" if rule.decay == "l2" else "l2")
        best = min(best, solve(moved(best, other), rounds=1), key=lambda x: x.loss)
    return best


def moved(start: Point, rule: Rule, **resets: float) -> Point:
    """The point's numbers under other switches."""
    model, kept = Model(rule, start.model.sample), start.numbers | resets
    numbers = {name: kept.get(name, value) for name, value in rule._hypers.items()}
    free = free_names(model)
    for name in {"clip_eps", "eps_root", "eps", "caution_factor"}.intersection(numbers):
        numbers[name] *= name in free
    found = point(model, numbers)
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


def switched(rule: Rule) -> Iterator[tuple[str, Rule]]:
    """Each switch of the formula, with the rule at each of its other values."""
    for name, about in rule._settings().items():
        check = about.check
        values = (False, True) if check is flag else ()
        for value in check.choices if isinstance(check, OneOf) else values:
            if name == "kahan" or value in (getattr(rule, name), *_REDUNDANT.get(name, ())):
                continue
            try:
                yield name, rule._with(**{name: value})
            except ValueError:  # The switch does not go with the others.
                continue


def _moves(best: Point, known: Mapping[str, Any]) -> Iterator[Rule]:
    rule = best.model.rule
    yield from (other for name, other in switched(rule) if name not in (*known, "maximize"))
    if "no_decay" not in known and best.numbers["weight_decay"]:
        choices = dict.fromkeys([None, NoDecay(max_rank=1), _undecayed(best)])
        yield from (rule._with(no_decay=x) for x in choices if x != rule.no_decay)
    if "clip" not in known:
        yield from (rule._with(clip=clip) for clip in _CLIPS if clip != rule.clip)


def _undecayed(best: Point) -> NoDecay | None:
    """The tensors that are explained better without weight decay."""
    sample = best.model.sample
    model = Model(best.model.rule._with(no_decay=None), sample)
    errors = model.errors({**best.numbers, "weight_decay": [best.numbers["weight_decay"], 0]})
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
