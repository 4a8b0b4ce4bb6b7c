"""Once no rule explains both runs: saying what differs between their optimizers."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from lion_conformance._common.arrays import flat_norm, wide
from lion_conformance._common.options import other_options
from lion_conformance._common.rounding import ROUNDINGS, spacing
from lion_core import Clip, Rule
from lion_core._frontend import kind_and_limit, program_for

from .. import fit as _fit
from ..differences import Difference
from ..fit.candidates import can_fit
from ..replay import sample
from ..trace import Trace
from . import schedules
from .clipping import loop_clips, same_clip
from .gaps import Gaps, only
from .optimizers import STORAGE, Optimizers, Pair, formula_differences
from .pairing import Pairing
from .replay import Miss, RunReplay
from .report import SIDES, Finding, shown

#: A gap between the gradients may come back this many times larger in the updates.
GAIN = 100


class Blame:
    """Judges the optimizers' steps. A side is 0 for A and 1 for B.

    Attributes:
        direct_from: The first step at which no rule could be replayed for both runs.
    """

    def __init__(self, traces: tuple[Trace, Trace], pairing: Pairing, optimizers: Optimizers):
        self._traces, self._pairing, self._optimizers = traces, pairing, optimizers
        self._drifted: dict[str, float] = {}  # The largest gap so far of each tensor's gradients.
        self.direct_from: int | None = None

    def judge(self, pair: Pair, gradients: Gaps, drift: float, tolerance: float) -> Finding | None:
        """Call it for each step, after `Optimizers.follow`."""
        optimizers, step = self._optimizers, pair[0].step.number
        for name, found in gradients.each.items():
            self._drifted[name] = max(self._drifted.get(name, 0), found.relative(), drift)
        if optimizers.agree:
            ours, theirs = optimizers.left_out
            names = ours | {self._name_in_a(1, name) for name in theirs}
            return self._direct(pair, tolerance, [x for x in names if optimizers.settings(pair, x)])
        follows = [optimizers.explains(side, side) for side in (0, 1)]
        for side in (0, 1):
            miss = optimizers.miss(1 - side, side)
            if miss and miss.step == step and follows[1 - side]:
                if finding := self._unclipped(pair, side, miss):
                    return finding
                if all(follows):
                    return self._stated(pair, side, miss)
                return self._unexplained(pair, side, miss)
        self.direct_from = self.direct_from or step
        return self._direct(pair, tolerance, self._pairing.links)

    def _name_in_a(self, side: int, name: str) -> str:
        return self._pairing.partners(1).get(name, name) if side else name

    def _unclipped(self, pair: Pair, side: int, miss: Miss) -> Finding | None:
        """The other's loop clips, and this side's steps are right but for that."""
        owed, without = self._optimizers.owed[side], self._optimizers.unclipped[side]
        rule = pair[side].step.entries[miss.tensor].rule
        if without and not without.miss:
            own = next(iter(loop_clips(pair[side])), None)
        elif owed and rule and self._optimizers.explains(side, side) and rule.clip:
            own = rule.clip
        else:
            return None
        if owed is None or same_clip(own, owed):
            return None
        message = f"{SIDES[1 - side]}'s loop clips before its optimizer. {_moved(side, miss)}"
        return self._finding(pair, side, miss, message, _by_side(side, "clip", own, owed))

    def _stated(self, pair: Pair, side: int, miss: Miss) -> Finding:
        """Each run follows its own rule, so the rules say what differs."""
        name = self._name_in_a(side, miss.tensor)
        settings = [s for s in self._optimizers.settings(pair, name) if s.setting not in STORAGE]
        message = f"Each run follows its own rule, but not the other's. {_moved(side, miss)}"
        if not settings:
            message += " The rules agree at this step: an earlier difference has come to light."
            return Finding("schedule", miss.step, name, "the lr of an earlier step", message)
        finding = self._finding(pair, side, miss, message, *settings)
        if [each.setting for each in settings] == ["lr"]:
            partner = self._pairing.partners(0)[name]
            found = schedules.relation(
                1, self._stated_lrs(1, partner, miss.step), self._lr(0, name)
            )
            return finding._replace(summary=found[0]) if found else finding
        return finding

    def _unexplained(self, pair: Pair, side: int, miss: Miss) -> Finding:
        """The other side follows its rule. This one has none, or does not follow it."""
        own, lent = pair[side].step.entries[miss.tensor], self._optimizers.lent[side][miss.tensor]
        assert lent.rule is not None
        assert lent.lr is not None
        who = SIDES[side]
        message = _moved(side, miss)
        if own.rule:
            message = f"{who}'s optimizer does not follow the rule in its own trace. {message}"
        told = own.rule is None and own.lr is not None
        if told and not self._optimizers.same_lr(own.lr or 0, lent.lr):
            lrs = self._stated_lrs(side, miss.tensor, miss.step)
        else:
            lrs = {} if told else self._observed_lrs(side, miss)
        partner = self._pairing.partners(side)[miss.tensor]
        summary, implied = schedules.relation(side, lrs, self._lr(1 - side, partner)) or ("", {})
        lr = (implied | lrs).get(miss.step)
        # An lr of its own at each step would also explain another bias correction.
        if not (summary or (told and lrs)) and (fitted := self._fitted(side, miss, lent.rule)):
            settings = [_by_side(side, *each[:3]) for each in fitted]
            message += f" {who}'s settings are fitted to its steps."
        else:
            settings = [] if lr is None else [_by_side(side, "lr", float(f"{lr:.6g}"), lent.lr)]
        finding = self._finding(pair, side, miss, message, *settings)
        if summary or (not settings and lent.lr == 0):
            summary = summary or f"the lr is 0 in {SIDES[1 - side]} alone"
            finding = finding._replace(cause="schedule", summary=summary)
        return finding._replace(side=who if own.rule else None)

    def _finding(
        self, pair: Pair, side: int, miss: Miss, message: str, *settings: Difference
    ) -> Finding:
        return _of_settings(pair, self._name_in_a(side, miss.tensor), message, settings)

    def _lr(self, side: int, name: str) -> Callable[[int], float | None]:
        """A tensor's lr as its trace states it, by step."""
        trace = self._traces[side]

        @cache
        def at(step: int) -> float | None:
            entry = trace.step(step).entries.get(name) if step in trace.numbers else None
            return entry.lr if entry else None

        return at

    def _stated_lrs(self, side: int, name: str, step: int) -> dict[int, float]:
        at, steps = self._lr(side, name), range(step, step + schedules.STEPS + schedules.FARTHEST)
        return {step: lr for step in steps if (lr := at(step)) is not None}

    def _observed_lrs(self, side: int, miss: Miss) -> dict[int, float]:
        """From the miss on, while each step is the other rule's with another lr."""
        trace, other = self._traces[side], self._traces[1 - side]
        lr = self._optimizers.lent[side][miss.tensor].lr
        lrs = {miss.step: miss.factor * lr} if lr and miss.factor is not None else {}
        replay = self._optimizers.borrowed[side] or self._optimizers.own[side]
        at = trace.numbers.index(miss.step) + 1
        for loaded in islice(trace, at, at + schedules.STEPS - len(lrs)) if lrs or not lr else ():
            if (step := loaded.step.number) not in other.numbers:
                break
            lent = self._optimizers.lend(side, loaded.step.entries, other.step(step).entries)
            (replay := RunReplay(replay)).follow(loaded, lent)
            factor = replay.miss.factor if replay.miss else 1
            if factor is None or miss.tensor not in lent or not (lr := lent[miss.tensor].lr):
                break
            lrs[step] = factor * lr
        return lrs

    def _fitted(self, side: int, miss: Miss, other: Rule) -> tuple[Difference, ...]:
        """How the side's formula differs from the `other`, if a fit can tell."""
        if miss.step > _fit.STEPS or not self._is_fresh(side):
            return ()
        lent = self._optimizers.lent[side]
        names = [name for name, entry in lent.items() if entry[:2] == lent[miss.tensor][:2]]
        near = other.replace(schedule=None)
        if not can_fit(near):
            found = (x for x in other_options(near) if self._explains(side, miss, names, x))
            options = next(found, {})
            return formula_differences(near.replace(**options), near)
        # With the other's lr first: an lr that is free at each step can hide an option.
        tries = [
            (names, 1 - side, near, False),
            (names, side, near, True),
            (names, side, None, True),
        ]
        if not program_for(near, "float64").is_elementwise:
            # A fit reads only part of a large tensor, which does not tell its mean or its norm.
            sizes = {name: x.size for name, x in self._traces[side].step(1).before.items()}
            smallest = min(names, key=lambda name: (sizes.get(name, 0) <= 1, sizes.get(name, 0)))
            tries.insert(1, ([smallest], 1 - side, near, False))
        fits = (self._fit(side, *each) for each in tries)
        return next((_firm_differences(fit, near) for fit in fits if fit and fit.explains), ())

    def _explains(self, side: int, miss: Miss, names: list[str], options: dict[str, Any]) -> bool:
        """Whether the other's rule with these options takes the steps, up to one past the miss."""
        replay, other = RunReplay(), self._traces[1 - side]
        for loaded in islice(self._traces[side], min(miss.step + 1, other.numbers[-1])):
            if loaded.step.number not in other.numbers:
                return False
            others = other.step(loaded.step.number).entries
            lent = self._optimizers.lend(side, loaded.step.entries, others)
            for name in lent.keys() & names:
                rule = lent[name].rule
                lent[name] = lent[name]._replace(rule=rule and rule.replace(**options))
            replay.follow(loaded, lent)
            if replay.miss:
                return False
        return True

    def _is_fresh(self, side: int) -> bool:
        trace = self._traces[side]
        return trace.numbers[0] == 1 and not any(e.updates for e in trace.step(1).entries.values())

    def _fit(
        self, side: int, names: list[str], lrs_of: int, near: Rule | None, varying: bool
    ) -> _fit.Fit | None:
        """`varying` lets each step have an lr of its own, unless the trace holds the lr."""
        trace, lender = self._traces[side], self._traces[lrs_of]
        first = trace.step(1)
        stated = first.entries[names[0]]
        if stated.lr is not None and stated.rule is None:
            lender, varying = trace, False
        key = names[0] if lender is trace else self._pairing.partners(side).get(names[0], "")

        def steps() -> Iterator[_fit.Step]:
            for loaded in islice(trace, _fit.STEPS):
                if loaded.changed or loaded.step.number not in lender.numbers:
                    return
                entry = lender.step(loaded.step.number).entries.get(key)
                yield _fit.Step(
                    loaded.grads, loaded.after, None if varying or not entry else entry.lr
                )

        run = _fit.Run(only(first.before, names), steps())
        try:
            return _fit.fit([run], near=near, varying_lr=varying)
        except (TypeError, ValueError):  # Nothing to fit, or a user's rule refuses what is tried.
            return None

    def _direct(self, pair: Pair, tolerance: float, names: Collection[str]) -> Finding | None:
        """Without a rule to replay, hold the two updates against each other."""
        a, b = pair
        before, after = self._pairing.as_a(b.before), self._pairing.as_a(b.after)
        for name in (name for name in after if name in a.after and name in names):
            settings = self._optimizers.settings(pair, name)
            places = sample(a.after[name].size)
            weights = [x[name].flat[places] for x in (a.before, a.after, before, after)]
            if not _updates_differ(weights, tolerance + GAIN * self._drifted.get(name, 0)):
                continue
            message = f"The updates of {name!r} differ by more than its gradients explain."
            if not settings and (settings := self._both_fitted(a.step.number)):
                message += " The settings of both are fitted to their steps."
            return _of_settings(pair, name, message, settings)
        return None

    def _both_fitted(self, step: int) -> tuple[Difference, ...]:
        if step > _fit.STEPS or not all(map(self._is_fresh, (0, 1))):
            return ()
        fits = []
        for side, trace in enumerate(self._traces):
            names = list(trace.step(1).entries)
            tries = (self._fit(side, names, side, None, varying) for varying in (False, True))
            if not (found := next((fit for fit in tries if fit and fit.explains), None)):
                return ()
            fits.append(found)
        lrs = [fit.lrs[min(step, len(fit.lrs)) - 1] if fit.lrs else fit.rule.lr for fit in fits]
        firm = {each.setting for each in _firm_differences(fits[1], fits[0].rule)}
        settings = [
            each for each in _firm_differences(fits[0], fits[1].rule) if each.setting in firm
        ]
        if not settings and not np.isclose(lrs[0], lrs[1], rtol=1e-3, atol=0):
            settings.append(Difference("lr", lrs[0], lrs[1], False))
        return tuple(settings)


def _by_side(side: int, setting: str, own: Any, other: Any) -> Difference:
    return Difference(setting, *((other, own) if side else (own, other)), False)


def _of_settings(pair: Pair, name: str, message: str, settings: Sequence[Difference]) -> Finding:
    """`name` is A's, of the tensor at which the settings differ."""
    summary = "; ".join(f"{x.setting} is {shown(x.a)} in A and {shown(x.b)} in B" for x in settings)
    names = [each.setting for each in settings]
    if names == ["no_decay"] or (names == ["weight_decay"] and _is_masked(pair, settings[0])):
        summary = f"the weight decay's mask, which covers {name!r} in only one of them"
    cause = "schedule" if names[:1] == ["lr"] else "formula"
    summary = summary or f"the optimizer's formula, settings or state, at {name!r}"
    return Finding(cause, pair[0].step.number, name, summary, message, None, tuple(settings))


def _is_masked(pair: Pair, decay: Difference) -> bool:
    """Whether the side without decay for a tensor has the other's for some more."""
    if decay.a and decay.b:
        return False
    entries = pair[bool(decay.a)].step.entries.values()
    decays = {entry.rule.weight_decay for entry in entries if entry.rule}
    return any(np.isclose(each, decay.a or decay.b, rtol=0.05, atol=0) for each in decays)


def _moved(side: int, miss: Miss) -> str:
    place = f"{miss.tensor}{list(miss.element) or ''}"
    return (
        f"{SIDES[side]} moved {place} by {miss.actual:.6g}; from the same gradients, "
        f"{SIDES[1 - side]}'s optimizer moves it by {miss.expected:.6g}."
    )


def _firm_differences(fit: _fit.Fit, other: Rule) -> tuple[Difference, ...]:
    """Without those settings where the other's value fits just as well."""

    def is_firm(found: Difference) -> bool:
        if found.setting in STORAGE:
            return False
        try:
            return not fit.allows(fit.rule.replace(**{found.setting: found.b}))
        except (TypeError, ValueError):  # Another kind of rule, or a value that does not go here.
            return True

    firm = tuple(filter(is_firm, formula_differences(fit.rule, other)))
    if {found.setting for found in firm} == {"eps", "clip"} and fit.rule.clip:
        # Where every step is clipped, Adam shows only the ratio of the limit to eps.
        (kind, limit), eps = kind_and_limit(fit.rule.clip), vars(other)["eps"]
        limit = float(f"{limit * eps / (vars(fit.rule)['eps'] or np.inf):.4g}")
        if limit and fit.allows(scaled := fit.rule.replace(eps=eps, clip=Clip(**{kind: limit}))):
            return tuple(x for x in formula_differences(scaled, other) if x.setting == "clip")
    return firm


def _updates_differ(weights: list[np.ndarray], allowed: float) -> bool:
    """A few elements may differ by any amount: a gradient near zero can have either sign."""
    noise = sum(ROUNDINGS * spacing(wide(x), x.real.dtype.name) for x in weights[1::2])
    with np.errstate(invalid="ignore"):
        ours, theirs = wide(weights[1]) - wide(weights[0]), wide(weights[3]) - wide(weights[2])
        moving = np.isfinite(ours) & np.isfinite(theirs) & ((ours != 0) | (theirs != 0))
        size = max(flat_norm(ours[moving]), flat_norm(theirs[moving])) / np.sqrt(moving.sum() or 1)
        apart = np.sum(moving & (np.abs(ours - theirs) > noise + allowed * size))
    return bool(apart > moving.sum() * np.sqrt(allowed) + min(2, moving.sum() // 4))
