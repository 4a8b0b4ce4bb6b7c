"""Telling gradients that are wrong from gradients that have drifted.

Two ports round differently from the first step on. Their weights drift apart, and their gradients
with them, so a gap is a fault only if it is far larger than the gap between the weights.
"""

import math
from functools import lru_cache

import numpy as np

from lion_core import SGD, Rule
from lion_core._porting.trace import Loaded
from lion_core._reference import as_reals
from lion_core._util.lists import listed

from ..._common.arrays import wide
from .gaps import Arrays, Gaps, epsilon, percent, worst
from .pairing import Pairing
from .report import SIDES, Finding

#: The relative gap that rounding alone may leave, unless the dtype is so coarse that a few of its
#: spacings are more. Ports of small float32 networks stay below 1e-5.
TOLERANCE = 1e-4
_SPACINGS = 8
#: A gap between the weights may come back this many times larger in the gradients.
GAIN = 100
#: Or this many times more than it has so far: a network grows more sensitive as it trains.
_GROWTH = 10
#: Rounding can tip a ReLU or a maximum the other way. That changes the gradients behind it by about
#: the root of the weights' gap on average, and now and then by much more. But it is over after a
#: step, and leaves the layers in front of it alone.
_KINKS = 3
_STEPS_IN_A_ROW = 3
_GROSS = 0.5
_PLAIN = SGD()


class Gradients:
    """The gradients of two runs, compared step by step.

    Attributes:
        gaps: Those of the latest step.
        prepared: Whether they are of the gradients as each rule clips and negates them.
    """

    def __init__(self, pairing: Pairing, tolerance: float | None) -> None:
        self._pairing, self._tolerance = pairing, tolerance
        self._peak = 0.0  # Near a minimum gradients shrink, but their rounding errors do not.
        self._gain: float = GAIN
        self._suspects: dict[str, Finding] = {}
        self._forgiven: Finding | None = None
        self._blind_from: int | None = None
        self.gaps, self.prepared = Gaps({}, {}), False

    def measure(self, a: Loaded, b: Loaded) -> dict[str, float]:
        """One loop may clip before the optimizer, and the other in it. The nearer pair counts."""
        self.gaps, self.prepared = Gaps(a.grads, self._pairing.as_a(b.grads)), False
        if self.gaps.overall.apart and {*_preparations(a).values()} != {*_preparations(b).values()}:
            gaps = Gaps(_prepared(a), self._pairing.as_a(_prepared(b)))
            if gaps.overall.relative() < self.gaps.overall.relative():
                self.gaps, self.prepared = gaps, True
        self._peak = max(self._peak, self.gaps.overall.size)
        return self.gaps.relative(self._peak)

    def tolerance(self, a: Loaded, b: Loaded) -> float:
        if self._tolerance is not None:
            return self._tolerance
        return max(TOLERANCE, _SPACINGS * epsilon(*a.after.values(), *b.after.values()))

    def judge(self, a: Loaded, b: Loaded, drift: float, first: bool) -> Finding | None:
        """For the step that was measured last. `drift` is the weights' gap before it."""
        step = a.step.number
        if finding := self._lopsided(a, b):
            return finding
        gaps, telling = self.gaps.relative(self._peak), self.gaps.significant(self._peak)
        noise = drift + float(np.finfo(np.float32).eps) if not first else drift
        allowed = self.tolerance(a, b) + self._gain * noise
        if allowed >= 1:
            self._blind_from = self._blind_from or step
        if len(telling) > 1 and all(gaps[name] > allowed for name in telling):
            return self._finding(a, b, worst(gaps), drift, "So do those of all others.")
        if noise and telling:
            self._gain = max(self._gain, _GROWTH * min(gaps[name] for name in telling) / noise)
        allowed += _KINKS * math.sqrt(drift + np.finfo(np.float32).eps)
        beyond = {name: gap for name, gap in gaps.items() if gap > allowed}
        extent = f"Of {len(gaps)} tensors, those that differ are {listed(list(beyond))}."
        if beyond and (first or max(beyond.values()) > _GROSS):
            return self._finding(a, b, worst(beyond), drift, extent)
        for name in self._suspects.keys() - beyond.keys():
            self._forgiven = self._forgiven or self._suspects[name]
        self._suspects = {
            name: self._suspects.get(name) or self._finding(a, b, name, drift, extent)
            for name in beyond
        }
        lasting = (f for f in self._suspects.values() if step - f.step + 1 >= _STEPS_IN_A_ROW)
        return next(lasting, None)

    def notes(self) -> list[str]:
        notes = []
        if kink := self._forgiven or next(iter(self._suspects.values()), None):
            notes.append(
                f"At step {kink.step} the gradient of {kink.tensor!r} differed briefly, "
                "as it does when rounding tips a ReLU or a maximum the other way."
            )
        if self._blind_from:
            notes.append(
                f"From step {self._blind_from} on the weights are so far apart that a fault in the "
                "gradients would not show."
            )
        return notes

    def _lopsided(self, a: Loaded, b: Loaded) -> Finding | None:
        """A gradient that only one side has. None is as good as zeros."""
        sides = a.grads, self._pairing.as_a(b.grads)
        for side, (own, other) in enumerate((sides, sides[::-1])):
            for name in self._pairing.links:
                if name in other and name not in own and np.any(as_reals(other[name])):
                    message = f"{SIDES[side]} has no gradient for {name!r}, but the other has one."
                    return Finding("gradients", a.step.number, name, message)
        return None

    def _finding(self, a: Loaded, b: Loaded, name: str, drift: float, extent: str) -> Finding:
        found = self.gaps.each[name]
        ours, theirs = wide(a.grads[name]), wide(self._pairing.links[name].apply(b.grads))
        finite = [bool(np.isfinite(x).all()) for x in (ours, theirs)]
        if finite[0] != finite[1]:
            side = SIDES[finite.index(False)]
            message = f"The gradient of {name!r} is not finite in {side} alone."
            return Finding("gradients", a.step.number, name, message, side)
        weights = f"weights that differ by {percent(drift)}" if drift else "the same weights"
        message = (
            f"The gradients of {name!r} differ by {percent(found.relative())}, from {weights}."
        )
        message += f" {extent}"
        if all(finite) and ours.shape == theirs.shape and ours.any():
            factor = float(ours @ theirs / (ours @ ours))
            if np.linalg.norm(theirs - factor * ours) <= 0.01 * np.linalg.norm(theirs - ours):
                message += f" B's is {factor:.5g} times A's: look at the loss's scale, or clipping."
        return Finding("gradients", a.step.number, name, message)


def _preparations(loaded: Loaded) -> dict[str, SGD]:
    """For each tensor, the rule whose update is the gradient as its own rule sees it."""
    return {name: _preparation(loaded.step.entries[name].rule or _PLAIN) for name in loaded.grads}


@lru_cache(maxsize=64)
def _preparation(rule: Rule) -> SGD:
    clip_eps = rule.clip_eps * bool(rule.clip)
    return SGD(1.0, maximize=not rule.maximize, clip=rule.clip, clip_eps=clip_eps)


def _prepared(loaded: Loaded) -> Arrays:
    rules = _preparations(loaded)
    prepared: dict[str, np.ndarray] = {}
    for rule in set(rules.values()):
        grads = {name: loaded.grads[name] for name, own in rules.items() if own == rule}
        grads = {n: g.astype(complex if g.dtype.kind == "c" else float) for n, g in grads.items()}
        zeros = {name: np.zeros_like(grad) for name, grad in grads.items()}
        prepared |= rule.step(zeros, grads, rule.init(zeros))[0]
    return {name: prepared[name] for name in loaded.grads}
