"""Once no rule explains both runs: saying what differs between their optimizers."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from lion_core import Rule
from lion_core._compile.tracing import program_for
from lion_core._porting.differences import Difference
from lion_core._porting.trace import Trace

from ..._common.arrays import wide
from ..._common.rounding import ROUNDINGS, spacing
from .. import fit as _fit
from .gaps import Gaps, rms
from .gradients import GAIN
from .optimizers import STORAGE, Optimizers, Pair, formula_differences
from .pairing import Pairing
from .replay import Miss
from .report import SIDES, Finding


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
            return None
        follows = [optimizers.explains(side, side) for side in (0, 1)]
        for side in (0, 1):
            miss = optimizers.miss(1 - side, side)
            if miss and miss.step == step and follows[1 - side]:
                if all(follows):
                    return self._stated(pair, side, miss)
                return self._unexplained(pair, side, miss)
        self.direct_from = self.direct_from or step
        return self._direct(pair, tolerance)

    def _name_in_a(self, side: int, name: str) -> str:
        return self._pairing.partners(1).get(name, name) if side else name

    def _stated(self, pair: Pair, side: int, miss: Miss) -> Finding:
        """Each run follows its own rule, so the rules say what differs."""
        name = self._name_in_a(side, miss.tensor)
        settings = tuple(
            s for s in self._optimizers.settings(pair, name) if s.setting not in STORAGE
        )
        cause = "schedule" if not settings or settings[0].setting == "lr" else "formula"
        message = f"Each run follows its own rule, but not the other's. {_moved(side, miss)}"
        if not settings:
            message += " The rules agree at this step: an earlier difference has come to light."
        return Finding(cause, miss.step, name, message, None, settings)

    def _unexplained(self, pair: Pair, side: int, miss: Miss) -> Finding:
        """The other side follows its rule. This one has none, or does not follow it."""
        own, lent = pair[side].step.entries[miss.tensor], self._optimizers.lent[side][miss.tensor]
        name, who = self._name_in_a(side, miss.tensor), SIDES[side]
        opening = "does not follow the rule in its own trace" if own.rule else "has no rule"
        message = f"{who}'s optimizer {opening}. {_moved(side, miss)}"
        cause = "formula"
        settings: tuple[Difference, ...] = ()
        assert lent.rule is not None
        assert lent.lr is not None
        if (
            own.rule is None
            and own.lr is not None
            and not self._optimizers.same_lr(own.lr, lent.lr)
        ):
            cause, settings = "schedule", (Difference("lr", own.lr, lent.lr, False),)
        elif fitted := self._fitted(side, miss, lent.rule):
            settings = fitted
            message += f" {who}'s settings are fitted to its steps."
        elif miss.factor is not None and (own.rule or own.lr is None):
            cause = "schedule"
            settings = (Difference("lr", float(f"{miss.factor * lent.lr:.5g}"), lent.lr, False),)
            message += f" All its updates are {miss.factor:.5g} times as large, as from another lr."
        elif lent.lr == 0 and own.lr is None:
            cause = "schedule"
            message += " The other's lr is 0."
        if side:
            settings = tuple(s._replace(a=s.b, b=s.a) for s in settings)
        return Finding(cause, miss.step, name, message, who if own.rule else None, settings)

    def _fitted(self, side: int, miss: Miss, other: Rule) -> tuple[Difference, ...]:
        """How the side's formula differs from the `other`, if a fit can tell."""
        if miss.step > _fit.STEPS or not self._is_fresh(side):
            return ()
        lent = self._optimizers.lent[side]
        names = [name for name, entry in lent.items() if entry[:2] == lent[miss.tensor][:2]]
        near = other._with(schedule=None)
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

        run = _fit.Run(
            {name: first.before[name] for name in names if name in first.before}, steps()
        )
        try:
            return _fit.fit([run], near=near, varying_lr=varying)
        except (TypeError, ValueError):  # Nothing to fit, or a user's rule refuses what is tried.
            return None

    def _direct(self, pair: Pair, tolerance: float) -> Finding | None:
        """Without a rule to replay, hold the two updates against each other."""
        a, b = pair
        before, after = self._pairing.as_a(b.before), self._pairing.as_a(b.after)
        for name in filter(a.after.__contains__, after):
            settings = self._optimizers.settings(pair, name)
            weights = [a.before[name], a.after[name], before[name], after[name]]
            if not _updates_differ(weights, tolerance + GAIN * self._drifted.get(name, 0)):
                continue
            message = f"The updates of {name!r} differ by more than its gradients explain."
            if not settings and (settings := self._both_fitted(a.step.number)):
                message += " The settings of both are fitted to their steps."
            cause = "schedule" if settings and settings[0].setting == "lr" else "formula"
            return Finding(cause, a.step.number, name, message, None, settings)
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
            return not fit.allows(fit.rule._with(**{found.setting: found.b}))
        except (TypeError, ValueError):  # Another kind of rule, or a value that does not go here.
            return True

    return tuple(filter(is_firm, formula_differences(fit.rule, other)))


def _updates_differ(weights: list[np.ndarray], allowed: float) -> bool:
    """A few elements may differ by any amount: a gradient near zero can have either sign."""
    noise = sum(ROUNDINGS * spacing(wide(x), x.real.dtype.name) for x in weights[1::2])
    with np.errstate(invalid="ignore"):
        ours, theirs = wide(weights[1]) - wide(weights[0]), wide(weights[3]) - wide(weights[2])
        moving = np.isfinite(ours) & np.isfinite(theirs) & ((ours != 0) | (theirs != 0))
        size = max(rms(ours[moving]), rms(theirs[moving]))
        apart = np.sum(moving & (np.abs(ours - theirs) > noise + allowed * size))
    return bool(apart > moving.sum() * np.sqrt(allowed) + min(2, moving.sum() // 4))
